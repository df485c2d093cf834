// The GPU entry points of the queues' suite.
#include "mori/kernels/gpu_kernel.h"
#include "mori/queue/tests/kernels.h"

MORI_GPU_KERNEL(mori_test_queue_script, mori::testing::ScriptKernel)
MORI_GPU_KERNEL(mori_test_queue_producers, mori::testing::ProducersKernel)
MORI_GPU_KERNEL(mori_test_queue_messages, mori::testing::MessagesKernel)
