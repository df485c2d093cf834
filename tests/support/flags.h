// The command-line flags that every test takes.
#pragma once

#include <string>

namespace mori::testing {

struct Flags {
  // --require_gpu: a test that finds no GPU fails, and is not skipped.
  bool require_gpu = false;
  // --rank_of_job N: this process is a rank of the test's Nth job.
  int rank_of_job = -1;
  // --nodes LAYOUT: the ranks are on several nodes; see nodes.h.
  std::string nodes;
  // --jitter: they have four connections to each peer, which delay and reorder.
  bool jitter = false;
  // --nic mlx5|bnxt: their kernels drive software NICs with queues of that format.
  std::string nic;
  // --rails delaying|shuffling|failing: NICs in software join them; see soft_network.h.
  std::string rails;
  // --gpus distinct|isolated: the ranks act as if each had a GPU of its own; see own_gpu.h.
  std::string gpus;
  // --brief: long tests take as few rounds as on a slow platform.
  bool brief = false;
};

inline Flags& TheFlags() {
  static Flags flags;
  return flags;
}

}  // namespace mori::testing
