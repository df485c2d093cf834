// The GPU entry point of the queues' self-test.
#include "mori/kernels/gpu_kernel.h"
#include "mori/queue/host/self_test_kernel.h"

MORI_GPU_KERNEL(mori_queue_self_test, mori::queue::SelfTestKernel)
