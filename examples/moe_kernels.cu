// The GPU entry points of the example's kernels.
#include "examples/moe_kernels.h"
#include "mori/kernels/gpu_kernel.h"

MORI_GPU_KERNEL(example_router, example::RouterKernel)
MORI_GPU_KERNEL(example_experts, example::ExpertsKernel)
