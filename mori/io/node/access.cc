#include "mori/io/node/access.h"

#include <sys/resource.h>

#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/wire.h"
#include "mori/device/cpu_device.h"

namespace mori::io {

NodeAccess::Offer NodeAccess::OfferOf(const Buffer& buffer) {
  Device* const gpu = buffer.gpu();
  SegmentList segments = buffer.segments();
  std::string handle;
  if (gpu != nullptr && segments.fds.empty() && buffer.size() > 0) {
    if (auto exported = gpu->ExportUserMemory(buffer.data()); exported.ok()) {
      handle = *std::move(exported);
    } else if (auto listed = gpu->ExportSegments(buffer.data(), buffer.size()); listed.ok()) {
      segments = *std::move(listed);
    } else {
      Log(LogLevel::kInfo, absl::StrCat("a region will be staged: ", listed.status().message()));
    }
  }
  if (rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit) == 0 && segments.fds.size() > limit.rlim_cur / 4) {
    Log(LogLevel::kWarning, absl::StrCat("a region will be staged, as sharing it takes ",
                                         segments.fds.size(), " descriptors; raise `ulimit -n`"));
    segments = {};
  }
  WireWriter offer;
  offer.Int(gpu == nullptr ? 0 : static_cast<int>(gpu->info().kind))
      .Int(gpu == nullptr ? 0 : gpu->info().ordinal);
  offer.Int(segments.segment_bytes).Int(segments.offset).String(handle);
  return {offer.Take(), std::move(segments.fds)};
}

absl::StatusOr<std::shared_ptr<NodeAccess>> NodeAccess::Parse(Offer offer, int64_t address,
                                                              int64_t size, bool same_process) {
  auto access = std::make_shared<NodeAccess>();
  WireReader reader(offer.bytes);
  access->same_process_ = same_process;
  access->size_ = size;
  access->address_ = reinterpret_cast<char*>(address);
  access->kind_ = static_cast<DeviceKind>(reader.Int(0, 2));
  access->ordinal_ = reader.Int(0, INT32_MAX);
  access->segments_ = {std::move(offer.fds), reader.Int<int64_t>(0, Buffer::kMaxBytes),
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
  if (*mapped != nullptr && (gpu == nullptr || segments_.fds.size() > 1)) segments_ = {};
  return *std::move(mapped);
}

absl::StatusOr<Memory> NodeAccess::TryToMap(Device* gpu) const {
  Device& device = gpu == nullptr ? CpuDevice::Instance() : *gpu;
  if (device.info().kind != kind_) return Memory();
  // Peer access reaches only what has a handle.
  if (same_process_ && (!handle_.empty() || ordinal_ == device.info().ordinal)) {
    MORI_RETURN_IF_ERROR(device.ReachDevice(ordinal_));
    return Memory(Memory(), address_);
  }
  if (!handle_.empty()) return device.ImportUserMemory(handle_);
  if (segments_.fds.empty()) return Memory();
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
