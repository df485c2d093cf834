// Makes an mlx5 endpoint whose rings, completions and doorbell records are in a GPU's memory.
#pragma once

#include <memory>

#include "mori/queue/host/backend.h"
#include "mori/queue/host/gpu_rings.h"
#include "mori/verbs/device_context.h"

namespace mori::queue {

// Fails where the provider or the kernel has no DEVX, or the NIC cannot reach `rings`.
absl::StatusOr<std::unique_ptr<Backend>> OpenMlx5OnGpu(Device& device, const RdmaDeviceContext& nic,
                                                       const RdmaEndpointOptions& options,
                                                       GpuRings& rings);

}  // namespace mori::queue
