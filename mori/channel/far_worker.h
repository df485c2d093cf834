// A GPU's kernel has code for other nodes, and for tracing, only if it runs on a FarWorker. The
// plain one is smaller, and at a few microseconds, fetching code is much of a kernel's time.
#pragma once

#include "mori/kernels/worker.h"

namespace mori {

template <Worker W>
struct FarWorker : W {
  static constexpr bool kFar = true;
};
template <Worker W>
inline constexpr bool kReachesFar = !kOnGpu || requires { W::kFar; };

}  // namespace mori
