#include "mori/io/node/target.h"

#include <sys/resource.h>

#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/device/cpu_device.h"

namespace mori::io {

absl::StatusOr<std::unique_ptr<NodeTarget>> NodeTarget::Create(Message& greeting) {
  Device& cpu = CpuDevice::Instance();
  MORI_ASSIGN_OR_RETURN(const Segment segment, cpu.NewSegment(cpu.info().segment_alignment));
  const int fd = segment.fd->get();
  auto target = std::make_unique<NodeTarget>();
  MORI_ASSIGN_OR_RETURN(target->page_, cpu.MapSegments({&fd, 1}, cpu.info().segment_alignment, {}));
  MORI_ASSIGN_OR_RETURN(const std::string process, ProcessId());
  greeting = {
      WireWriter().String(process).Int(reinterpret_cast<intptr_t>(target->page_.get())).Take(),
      segment.fd};
  return target;
}

NodeTarget::Offer NodeTarget::OfferOf(const Buffer& buffer) {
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
  const Sharing sharing = !segments.fds.empty() ? Sharing::kSegments
                          : handle.empty()      ? Sharing::kNone
                                                : Sharing::kHandle;
  WireWriter offer;
  offer.Int(reinterpret_cast<intptr_t>(buffer.data())).Int(static_cast<int>(sharing));
  offer.Int(gpu == nullptr ? 0 : static_cast<int>(gpu->info().kind))
      .Int(gpu == nullptr ? 0 : gpu->info().ordinal);
  offer.Int(segments.segment_bytes).Int(segments.offset).String(handle);
  return {offer.Take(), std::move(segments.fds)};
}

}  // namespace mori::io
