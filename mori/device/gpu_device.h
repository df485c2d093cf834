// NVIDIA and AMD GPUs as devices, with one implementation for both.
#pragma once

#include <optional>

#include "mori/device/device.h"

namespace mori {

absl::StatusOr<int> CountGpus(DeviceKind kind);

// Without an ordinal, opens the thread's current GPU, or the first if it has none.
absl::StatusOr<Device*> OpenGpu(DeviceKind kind, std::optional<int> ordinal);

}  // namespace mori
