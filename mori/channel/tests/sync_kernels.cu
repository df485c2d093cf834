// The GPU entry points of sync_kernels.h.
#define MORI_ONE_NODE

#include "mori/channel/tests/sync_kernels.h"
#include "mori/kernels/gpu_kernel.h"

MORI_GPU_KERNEL(probe_handshake, mori::testing::HandshakeKernel)
MORI_GPU_KERNEL(probe_exchange, mori::testing::ExchangeKernel)
