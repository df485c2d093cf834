// The plain copy that a benchmark's floor is measured with on a GPU.
#pragma once

#include <cstdint>

#include "mori/kernels/worker.h"

namespace mori::bench {

struct FloorKernel {
  struct Args {
    void* to;
    const void* from;
    int64_t bytes;
  };
  static constexpr char kName[] = "mori_bench_floor";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    CopyTogether(worker, args.to, args.from, args.bytes);
  }
};

}  // namespace mori::bench
