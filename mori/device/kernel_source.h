// Makes the KernelSource of a kernel struct, which compiles that kernel for the CPU.
#pragma once

#include <type_traits>

#include "mori/device/kernel.h"
#include "mori/kernels/cpu_worker.h"
#include "mori/kernels/images.h"

namespace mori {

// `K` is a kernel as worker.h describes it, and its GPU code is in `images`.
template <class K>
KernelSource SourceOf(const KernelImages& images) {
  using Args = typename K::Args;
  static_assert(std::is_trivially_copyable_v<Args>);
  return {
      K::kName, &images,
      [](CpuWorker& worker, const void* args) { K::Run(worker, *static_cast<const Args*>(args)); },
      sizeof(Args)};
}

}  // namespace mori
