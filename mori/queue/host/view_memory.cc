#include "mori/queue/host/view_memory.h"

#include <vector>

#include "mori/base/status.h"
#include "mori/device/device_op_queue.h"

namespace mori::queue {
namespace {

struct Head {
  Progress sends;
  Progress receives;
  alignas(128) uint64_t failure;
};

}  // namespace

absl::StatusOr<ViewMemory> ViewMemory::Create(Device& device, QueueView view,
                                              absl::Duration timeout) {
  const size_t sends = view.sends.rings.work.size;
  const size_t receives = view.receives.rings.work.size;
  const std::vector<char> zeros(sizeof(Head) + (sends + 2 * receives) * sizeof(uint64_t));
  MORI_ASSIGN_OR_RETURN(Memory on_device, device.Allocate(std::ssize(zeros)));
  MORI_RETURN_IF_ERROR(device.Copy(on_device.get(), zeros.data(), std::ssize(zeros), nullptr));
  MORI_RETURN_IF_ERROR(device.Synchronize(nullptr));
  static_assert(sizeof(Control) <= Device::kHostPageBytes);
  MORI_ASSIGN_OR_RETURN(Memory control, device.AllocateHostPage());

  auto* const head = reinterpret_cast<Head*>(on_device.get());
  view.sends.progress = &head->sends;
  view.receives.progress = &head->receives;
  view.failure = &head->failure;
  view.sends.marks = reinterpret_cast<uint64_t*>(head + 1);
  view.receives.marks = view.sends.marks + sends;
  view.receives.lengths = view.receives.marks + receives;
  view.control = reinterpret_cast<Control*>(control.get());
  MORI_ASSIGN_OR_RETURN(view.control->late_device_ops, DeviceOpQueue::LateRingOf(device));
  view.timeout_ticks = static_cast<uint64_t>(absl::ToDoubleSeconds(timeout) *
                                             static_cast<double>(device.info().ticks_per_second));
  return ViewMemory{view, std::move(on_device), std::move(control)};
}

}  // namespace mori::queue
