// Makes a bnxt queue pair on rings of our own, and hands those and the doorbell to a device's
// kernels.
#pragma once

#include <memory>

#include "mori/device/device.h"
#include "mori/queue/host/backend.h"
#include "mori/queue/host/gpu_rings.h"
#include "mori/verbs/device_context.h"

namespace mori::queue {

bool IsBnxt(const RdmaDeviceContext& nic);

// `options` has a timeout, and neither a completion queue nor a shared receive queue. Without
// `gpu_rings`, the rings are in host memory.
absl::StatusOr<std::unique_ptr<Backend>> OpenBnxt(Device& device, const RdmaDeviceContext& nic,
                                                  const RdmaEndpointOptions& options,
                                                  GpuRings* gpu_rings = nullptr);

}  // namespace mori::queue
