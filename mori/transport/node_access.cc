#include "mori/transport/node_access.h"

#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/wire.h"
#include "mori/device/cpu_device.h"

namespace mori::transport {

absl::StatusOr<NodeAccess*> NodeAccess::Of(RemoteBuffer& remote, bool same_process) {
  if (remote.access == nullptr) {
    auto access = std::make_unique<NodeAccess>();
    WireReader offer(remote.offer);
    access->same_process_ = same_process;
    access->size_ = remote.size;
    access->address_ = reinterpret_cast<char*>(offer.Int());
    access->sharing_ = static_cast<Sharing>(offer.Int(0, 2));
    access->kind_ = static_cast<DeviceKind>(offer.Int(0, 2));
    access->ordinal_ = offer.Int(0, INT32_MAX);
    access->segments_ = {std::move(remote.offered_fds), offer.Int<int64_t>(0, int64_t{1} << 56),
                         offer.Int<int64_t>(0, int64_t{1} << 56)};
    access->handle_ = offer.String();
    MORI_RETURN_IF_ERROR(offer.Finish("a peer's offer"));
    remote.access = std::move(access);
  }
  return static_cast<NodeAccess*>(remote.access.get());
}

char* NodeAccess::MappedFor(Device* gpu) {
  const auto [entry, added] = mappings_.try_emplace(gpu);
  if (added) {
    absl::StatusOr<Memory> mapped = Map(gpu);
    if (mapped.ok()) {
      entry->second = *std::move(mapped);
      // Only a second GPU of this process could need the descriptors, and there can be thousands.
      if (entry->second != nullptr && (gpu == nullptr || segments_.fds.size() > 1)) {
        segments_ = {};
        sharing_ = Sharing::kNone;
      }
    } else {
      Log(LogLevel::kWarning,
          absl::StrCat("a peer's region cannot be mapped, so transfers will be slower: ",
                       mapped.status().message()));
    }
  }
  return entry->second.get();
}

absl::StatusOr<Memory> NodeAccess::Map(Device* gpu) const {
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

}  // namespace mori::transport
