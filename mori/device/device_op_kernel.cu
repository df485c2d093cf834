// The GPU's entry point for device_op_kernel.h.
#include "mori/device/device_op_kernel.h"
#include "mori/kernels/gpu_kernel.h"

MORI_GPU_KERNEL(mori_device_ops, mori::DeviceOpKernel)
