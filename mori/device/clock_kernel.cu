// The GPU's entry point for clock_kernel.h.
#include "mori/device/clock_kernel.h"
#include "mori/kernels/gpu_kernel.h"

MORI_GPU_KERNEL(mori_clock, mori::ClockKernel)
