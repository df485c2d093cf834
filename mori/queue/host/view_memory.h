// The memory behind a QueueView, apart from its rings.
#pragma once

#include "absl/time/time.h"
#include "mori/device/device.h"
#include "mori/queue/view.h"

namespace mori::queue {

struct ViewMemory {
  // `view` comes with its provider, and with each queue's rings and depth.
  static absl::StatusOr<ViewMemory> Create(Device& device, QueueView view, absl::Duration timeout);

  QueueView view;
  Memory on_device;
  Memory control;
};

}  // namespace mori::queue
