// The worker type of kernels that use the network. A GPU's kernel has code for other nodes, and for
// tracing, only if it runs on a NetWorker. A kernel without that code is smaller, and at a few
// microseconds, fetching code is much of a kernel's time.
#pragma once

#include "mori/kernels/worker.h"

namespace mori {

template <Worker W>
struct NetWorker : W {
  static constexpr bool kNetwork = true;
};
template <Worker W>
inline constexpr bool kUsesNetwork = !kOnGpu || requires { W::kNetwork; };

}  // namespace mori
