// Hands the rings and doorbells of an mlx5 queue pair in host memory to a device's kernels.
#pragma once

#include <memory>

#include "mori/device/device.h"
#include "mori/queue/host/backend.h"
#include "mori/verbs/device_context.h"

namespace mori::queue {

bool IsMlx5(const RdmaDeviceContext& nic);

// `options` has a timeout, and neither a completion queue nor a shared receive queue.
absl::StatusOr<std::unique_ptr<Backend>> OpenMlx5(Device& device, const RdmaDeviceContext& nic,
                                                  const RdmaEndpointOptions& options);

}  // namespace mori::queue
