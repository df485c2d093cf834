// Reads the clock by which kernels time their waits and phases.
#pragma once

#include <cstdint>

#include "mori/kernels/images.h"
#include "mori/kernels/worker.h"

namespace mori {

struct ClockKernel {
  struct Args {
    uint64_t* ticks;
  };
  static constexpr char kName[] = "mori_clock";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    worker.ForEach(1, [&](int) { W::Lane::Store(args.ticks, W::Lane::Now()); });
  }
};

// Built from clock_kernel.cu.
extern const KernelImages kClockImages;

}  // namespace mori
