// Ties a device's clock to the host's.
#pragma once

#include <cstdint>

#include "mori/device/device.h"

namespace mori {

// One moment by the device's clock and by the host's, to within a few microseconds.
struct ClockReading {
  uint64_t ticks = 0;
  int64_t unix_ns = 0;
};

// The first call for a device loads and runs a kernel, so it belongs in set-up. Later ones give the
// same reading, so that the ranks of one process agree.
absl::StatusOr<ClockReading> ReadClocks(Device& device);

}  // namespace mori
