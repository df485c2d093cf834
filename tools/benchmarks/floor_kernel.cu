// The GPU entry point of the floor's copy.
#include "mori/kernels/gpu_kernel.h"
#include "tools/benchmarks/floor_kernel.h"

MORI_GPU_KERNEL(mori_bench_floor, mori::bench::FloorKernel)
