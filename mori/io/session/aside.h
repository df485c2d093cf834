// Keeps what can take long out of a loop's turns, where it would hold up other peers: mapping and
// freeing a GPU's memory, which wait for its kernels, and setting up NICs.
#pragma once

#include <functional>

namespace mori::io {

// Runs `job` on a thread that ends with it. An exit waits a few seconds for such jobs.
void RunAside(std::function<void()> job);

// Says that this thread holds a loop's lock, for a scope.
class InTurn {
 public:
  InTurn() { ++depth_; }
  InTurn(const InTurn&) = delete;
  InTurn& operator=(const InTurn&) = delete;
  ~InTurn() { --depth_; }

  static bool now() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

}  // namespace mori::io
