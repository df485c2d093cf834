// A CPU's kernels wake their proxy by a futex, and a loop sleeps on descriptors. A relay is a
// thread that sleeps on the futex, and gives the loop a turn at each wake-up, and once a second.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "mori/kernels/worker.h"
#include "mori/net/loop.h"

namespace mori::queue {

// `waker` and `loop` must outlive the relay. It is destroyed with the loop unlocked, once no task
// calls Arm().
class FutexRelay {
 public:
  static absl::StatusOr<std::unique_ptr<FutexRelay>> Start(Waker& waker, net::Loop& loop);
  ~FutexRelay();

  // Sets whether kernels wake the relay, which costs them a system call. Once they do, the caller
  // must look for their work again before it sleeps. It needs the loop's lock.
  void Arm(bool armed);

 private:
  explicit FutexRelay(Waker& waker) : waker_(waker) {}
  void Run(net::Loop& loop, uint32_t seen);

  Waker& waker_;
  bool armed_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace mori::queue
