// MORI_GPU_KERNEL(name, Kernel): the GPU entry point of a kernel (see worker.h), for a .cu file
// that kernel_images() compiles for each vendor. `name` must spell Kernel::kName.
#pragma once

#include "mori/kernels/simt_worker.h"

#ifdef __HIP__
#include "mori/kernels/hip_lane.h"
#define MORI_GPU_LANE ::mori::HipLane
#define MORI_GPU_ENTRY __attribute__((global, amdgpu_flat_work_group_size(1, 1024)))
#define MORI_GPU_CONSTANT [[maybe_unused]]
// The arguments are read in place. Taking the parameter's own address would give every lane a copy
// of it.
#define MORI_GPU_ARGS(Args, args) (*(const Args*)__builtin_amdgcn_kernarg_segment_ptr())
#else
#include "mori/kernels/cuda_lane.h"
#define MORI_GPU_LANE ::mori::CudaLane
#define MORI_GPU_ENTRY __attribute__((global, launch_bounds(1024, 1)))
#define MORI_GPU_CONSTANT __attribute__((grid_constant))
#define MORI_GPU_ARGS(Args, args) args
#endif

// MORI_FETCH_ARGS is defined by a .cu file whose kernels are short, have many arguments and start
// early.
#ifdef MORI_FETCH_ARGS
#define MORI_GPU_FETCH(args) MORI_GPU_LANE::FetchArgs(args)
#else
#define MORI_GPU_FETCH(args)
#endif

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a name and a type.
#define MORI_GPU_KERNEL(name, Kernel)                                              \
  extern "C" MORI_GPU_ENTRY void name(MORI_GPU_CONSTANT const Kernel::Args args) { \
    MORI_GPU_FETCH(MORI_GPU_ARGS(Kernel::Args, args));                             \
    MORI_GPU_LANE::AwaitEarlierKernels();                                          \
    ::mori::SimtWorker<MORI_GPU_LANE> worker;                                      \
    Kernel::Run(worker, MORI_GPU_ARGS(Kernel::Args, args));                        \
  }
// NOLINTEND(bugprone-macro-parentheses)
