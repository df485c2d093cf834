// The GPU entry point of the kernel that copies.
#include "mori/io/node/copy_kernels.h"
#include "mori/kernels/gpu_kernel.h"

MORI_GPU_KERNEL(mori_io_move, mori::io::MoveKernel)
