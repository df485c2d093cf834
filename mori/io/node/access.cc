#include "mori/io/node/access.h"

#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/wire.h"
#include "mori/device/cpu_device.h"

namespace mori::io {

absl::StatusOr<std::shared_ptr<NodeAccess>> NodeAccess::Parse(
    absl::string_view offer, std::vector<std::shared_ptr<const Fd>> fds, int64_t size,
    bool same_process) {
  auto access = std::make_shared<NodeAccess>();
  WireReader reader(offer);
  access->same_process_ = same_process;
  access->size_ = size;
  access->address_ = reinterpret_cast<char*>(reader.Int());
  access->sharing_ = static_cast<Sharing>(reader.Int(0, 2));
  access->kind_ = static_cast<DeviceKind>(reader.Int(0, 2));
  access->ordinal_ = reader.Int(0, INT32_MAX);
  access->segments_ = {std::move(fds), reader.Int<int64_t>(0, Buffer::kMaxBytes),
                       reader.Int<int64_t>(0, Buffer::kMaxBytes)};
  access->handle_ = reader.String();
  MORI_RETURN_IF_ERROR(reader.Finish("a peer's offer"));
  return access;
}

Memory NodeAccess::Map(Device* gpu) {
  absl::StatusOr<Memory> mapped = TryToMap(gpu);
  if (!mapped.ok()) {
    Log(LogLevel::kWarning,
        absl::StrCat("a peer's region cannot be mapped, so transfers will be slower: ",
                     mapped.status().message()));
    return nullptr;
  }
  // Only a second GPU of this process could need the descriptors, and there can be thousands.
  if (*mapped != nullptr && (gpu == nullptr || segments_.fds.size() > 1)) {
    segments_ = {};
    sharing_ = Sharing::kNone;
  }
  return *std::move(mapped);
}

absl::StatusOr<Memory> NodeAccess::TryToMap(Device* gpu) const {
  Device& device = gpu == nullptr ? CpuDevice::Instance() : *gpu;
  if (device.info().kind != kind_) return Memory();
  // Peer access reaches only what has a handle.
  if (same_process_ && (sharing_ == Sharing::kHandle || ordinal_ == device.info().ordinal)) {
    MORI_RETURN_IF_ERROR(device.ReachDevice(ordinal_));
    return Memory(Memory(), address_);
  }
  if (sharing_ == Sharing::kHandle) return device.ImportUserMemory(handle_);
  if (sharing_ == Sharing::kNone) return Memory();
  std::vector<int> fds;
  fds.reserve(segments_.fds.size());
  for (const auto& fd : segments_.fds) fds.push_back(fd->get());
  if (segments_.segment_bytes == 0 ||
      DivideUp(segments_.offset + size_, segments_.segment_bytes) > std::ssize(fds))
    return InvalidArgument("its segments do not cover it");
  MORI_ASSIGN_OR_RETURN(const Memory window, device.MapSegments(fds, segments_.segment_bytes,
                                                                {&device.info().ordinal, 1}));
  return Memory(window, window.get() + segments_.offset);
}

}  // namespace mori::io
