// Proves that a device's kernels can drive a NIC, before a program relies on that.
#pragma once

#include "absl/status/status.h"
#include "mori/device/device.h"
#include "mori/queue/host/self_test_kernel.h"

namespace mori::queue {

// Fails if an operation gives a wrong result. If an endpoint has failed, its status says more.
absl::Status RunSelfTest(Device& device, const SelfTestKernel::Args& args);

}  // namespace mori::queue
