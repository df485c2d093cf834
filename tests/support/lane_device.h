// A device that runs kernels in the lane simulator, so that tests cover the GPUs' code without one.
#pragma once

#include "mori/device/device.h"
#include "mori/kernels/tests/lane_simulator.h"

namespace mori::testing {

// `width` is 32 or 64.
Device& LaneDevice(int width);

using LaneEntry = void (*)(int width, const void* args);
bool AddLaneKernel(const char* name, LaneEntry entry);

// The simulator's counterpart of MORI_GPU_KERNEL: call it to initialize a constant.
template <class... Kernels>
bool AddLaneKernels() {
#ifdef MORI_SANITIZER  // under which the simulator does not run
  return false;
#else
  return (AddLaneKernel(Kernels::kName,
                        [](int width, const void* erased) {
                          const auto& args = *static_cast<const typename Kernels::Args*>(erased);
                          SimulatedWorker<32> narrow;
                          SimulatedWorker<64> wide;
                          width == 32 ? Kernels::Run(narrow, args) : Kernels::Run(wide, args);
                        }) &&
          ...);
#endif
}

}  // namespace mori::testing
