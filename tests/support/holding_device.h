// A device whose kernel for device ops can be held up, as a busy GPU or its driver may hold it.
#pragma once

#include <memory>

#include "mori/device/device.h"

namespace mori::testing {

// Passes every call on to `device`. It lasts as long as the process.
Device& HoldingDevice(Device& device);

// While the result lives, no HoldingDevice of this process launches the kernel for device ops.
std::shared_ptr<void> HoldDeviceOps();

}  // namespace mori::testing
