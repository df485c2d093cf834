#include "mori/memory/heap.h"

#include <algorithm>

#include "mori/base/memory_claims.h"
#include "mori/base/status.h"
#include "mori/base/wire.h"

namespace mori {
namespace {

constexpr absl::string_view kAllocating = "allocating symmetric memory";

// What a rank says of its segment.
struct SegmentInfo {
  static SegmentInfo Read(const Payload& payload) {
    WireReader reader(payload.bytes);
    SegmentInfo info{reader.Int(0, INT32_MAX), std::vector<std::string>(reader.Int(0, 1024))};
    for (std::string& limit : info.limits) limit = reader.String();
    return info;
  }
  std::string Write() const {
    WireWriter writer;
    writer.Int(ordinal).Int(std::ssize(limits));
    for (const std::string& limit : limits) writer.String(limit);
    return writer.Take();
  }

  int ordinal;
  std::vector<std::string> limits;  // the ids of the MemoryLimits that the rank is under
};

// Maps the segments of this node for all ranks of this process, and clears those ranks' segments.
absl::StatusOr<Memory> MapAll(const Group& group, Device& device,
                              const std::vector<Payload>& payloads, int64_t stride,
                              const std::vector<MemoryLimit>& limits) {
  std::vector<int> fds;
  std::vector<int> ordinals;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (payloads[rank].fd == nullptr && group.OnThisNode(rank))
      return absl::ResourceExhaustedError("cannot take a file descriptor (raise `ulimit -n`)");
    fds.push_back(group.OnThisNode(rank) ? payloads[rank].fd->get() : -1);
    const int ordinal = SegmentInfo::Read(payloads[rank]).ordinal;
    if (group.InThisProcess(rank) && std::ranges::count(ordinals, ordinal) == 0) {
      ordinals.push_back(ordinal);
    }
  }
  MORI_ASSIGN_OR_RETURN(Memory window, device.MapSegments(fds, stride, ordinals));
  std::vector<MemoryClaim> claims;
  for (int rank = 0; rank < group.size(); ++rank) {
    char* const part = group.OnThisNode(rank) ? window.get() + rank * stride : nullptr;
    if (group.InThisProcess(rank)) MORI_RETURN_IF_ERROR(device.ClearSegment(part, stride));
    SegmentInfo info = SegmentInfo::Read(payloads[rank]);
    if (!info.limits.empty()) claims.push_back({part, stride, std::move(info.limits)});
  }
  return ClaimMemory(std::move(window), std::move(claims), limits);
}

}  // namespace

absl::StatusOr<SymmetricMemory> AllocateSymmetric(Group& group, Device& device, int64_t bytes) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, kMaxSymmetricBytes));
  const int64_t stride = RoundUp(Max<int64_t>(bytes, 1), device.info().segment_alignment);
  // A GPU's driver backs its memory at once, so only the CPU's needs the host's limits.
  const std::vector<MemoryLimit> limits =
      device.info().kind == DeviceKind::kCpu ? ReadMemoryLimits() : std::vector<MemoryLimit>();
  SegmentInfo info{device.info().ordinal, {}};
  for (const MemoryLimit& limit : limits) info.limits.push_back(limit.id);
  const absl::StatusOr<Segment> segment = device.NewSegment(stride);
  MORI_ASSIGN_OR_RETURN(
      const std::vector<Payload> payloads,
      group.AllGather(kAllocating, {{"bytes", bytes}, {"the page-rounded size", stride}},
                      segment.status(), {info.Write(), segment.value_or(Segment{}).fd}));

  // The ranks of a process share one mapping, which the first of them makes.
  int first = 0;
  while (!group.InThisProcess(first)) ++first;
  absl::StatusOr<Memory> window = Memory();
  if (first == group.rank()) window = MapAll(group, device, payloads, stride, limits);
  MORI_ASSIGN_OR_RETURN(
      const std::vector<Payload> mapped,
      group.AllGather(kAllocating, {}, window.status(), {.object = window.value_or(nullptr)}));
  const Region region{static_cast<char*>(mapped[first].object.get()), stride};
  std::vector<bool> internode(group.size());
  for (int rank = 0; rank < group.size(); ++rank) internode[rank] = !group.OnThisNode(rank);
  return SymmetricMemory(std::make_shared<SymmetricMemory::State>(SymmetricMemory::State{
      .view = {.local = region.At(group.rank(), 0), .bytes = bytes, .region = region},
      .ranks = group.size(),
      .internode = std::move(internode),
      .owner = mapped[first].object}));
}

absl::Status FreeSymmetric(Group& group, SymmetricMemory& memory) {
  constexpr absl::string_view kFreeing = "freeing symmetric memory";
  const bool registered = memory.registered();
  // The caller will free a registration's bytes, so no copy may keep a peer's mapping of them open.
  const absl::Status alone =
      registered && memory.state().use_count() > 1
          ? InvalidArgument("drop the other copies of a registration before freeing it")
          : absl::OkStatus();
  MORI_RETURN_IF_ERROR(
      group
          .AllGather(kFreeing,
                     {{"bytes", memory.bytes()}, {"which memory it is", memory.view().region.key}},
                     alone)
          .status());
  memory = {};
  // The drivers want peers to unmap a user's memory before that is freed.
  return registered ? group.AllGather(kFreeing).status() : absl::OkStatus();
}

}  // namespace mori
