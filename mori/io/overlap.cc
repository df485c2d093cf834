#include "mori/io/overlap.h"

#include <algorithm>

#include "mori/base/status.h"

namespace mori::io {
namespace {

uintptr_t LocalAddress(const Part& part) { return reinterpret_cast<uintptr_t>(part.local->data()); }

// Addresses of this process that the remote side of a part has.
struct AddressRange {
  uintptr_t begin;
  uintptr_t end;
  size_t part;
};

// Sorts the ranges, and cuts from each the bytes that an earlier one has.
std::vector<AddressRange> Disjoint(std::vector<AddressRange> ranges) {
  std::ranges::sort(ranges, {}, &AddressRange::begin);
  size_t kept = 0;
  for (AddressRange range : ranges) {
    if (kept > 0) range.begin = std::max(range.begin, ranges[kept - 1].end);
    if (range.begin < range.end) ranges[kept++] = range;
  }
  ranges.resize(kept);
  return ranges;
}

// Returns the disjoint `ranges` that overlap the `bytes` at `begin`.
std::span<const AddressRange> Intersecting(std::span<const AddressRange> ranges, uintptr_t begin,
                                           int64_t bytes) {
  const auto first = std::ranges::upper_bound(ranges, begin, {}, &AddressRange::end);
  return {first,
          std::ranges::lower_bound(first, ranges.end(), begin + bytes, {}, &AddressRange::begin)};
}

// Whether a local region of the plan shares memory with a remote one. It looks at no piece, so that
// plans without an overlap cost next to nothing.
bool RegionsOverlap(const Plan& plan) {
  std::vector<AddressRange> remote;
  for (const Part& part : plan.parts) {
    if (const uintptr_t begin = part.remote->own_address; begin != 0)
      remote.push_back({begin, begin + part.remote->size});
  }
  if (remote.empty()) return false;
  remote = Disjoint(std::move(remote));
  return std::ranges::any_of(plan.parts, [&](const Part& part) {
    return !Intersecting(remote, LocalAddress(part), part.local->size()).empty();
  });
}

std::vector<AddressRange> RemotePieces(const Plan& plan) {
  std::vector<AddressRange> ranges;
  for (size_t i = 0; i < plan.parts.size(); ++i) {
    const uintptr_t base = plan.parts[i].remote->own_address;
    if (base == 0) continue;
    for (const Piece& piece : plan.parts[i].pieces)
      ranges.push_back({base + piece.remote, base + piece.remote + piece.bytes, i});
  }
  return Disjoint(std::move(ranges));
}

// A step without pieces. Its part i has the regions of the plan's part i, and part count + i joins
// the temporary buffer to that remote region. Both steps name all regions, so that none is taken
// for unused between them.
Plan EmptyStep(Op op, const Plan& plan) {
  Plan step{.op = op};
  for (const Part& part : plan.parts) step.parts.push_back({part.local, part.remote});
  for (const Part& part : plan.parts) step.parts.push_back({nullptr, part.remote});
  return step;
}

void Add(Plan& step, size_t part, Piece piece) {
  step.parts[part].Add(piece);
  step.bytes += piece.bytes;
}

}  // namespace

// Local bytes that overlap are also bytes of a remote region. So the session can copy them to or
// from the temporary buffer, over any link, as it copies any other.
absl::StatusOr<std::shared_ptr<const StagedPlan>> StagedPlan::Of(const Plan& plan) {
  if (!RegionsOverlap(plan)) return nullptr;
  const std::vector<AddressRange> remote = RemotePieces(plan);
  auto staged = std::make_shared<StagedPlan>();
  staged->read_ = EmptyStep(Op::kRead, plan);
  staged->write_ = EmptyStep(Op::kWrite, plan);
  Plan& asked = plan.op == Op::kWrite ? staged->write_ : staged->read_;
  Plan& extra = plan.op == Op::kWrite ? staged->read_ : staged->write_;
  const size_t count = plan.parts.size();
  for (size_t i = 0; i < count; ++i) {
    const Part& part = plan.parts[i];
    for (const Piece& piece : part.pieces) {
      const uintptr_t begin = LocalAddress(part) + piece.local;
      int64_t done = 0;
      for (const AddressRange& range : Intersecting(remote, begin, piece.bytes)) {
        const RemoteBuffer& alias = *plan.parts[range.part].remote;
        if (!alias.writable) {
          return InvalidArgument(
              "it reads into bytes that it also reads from, through a region that is read-only; "
              "make that region writable, or read to other memory");
        }
        const int64_t from = std::max(range.begin, begin) - begin;
        const int64_t bytes = std::min<int64_t>(range.end - begin, piece.bytes) - from;
        const int64_t in_alias = begin + from - alias.own_address;
        Add(asked, i, {piece.local + done, piece.remote + done, from - done});
        Add(asked, count + i, {staged->temporary_bytes_, piece.remote + from, bytes});
        Add(extra, count + range.part, {staged->temporary_bytes_, in_alias, bytes});
        staged->temporary_bytes_ += bytes;
        staged->gpu_ = part.local->gpu();
        done = from + bytes;
      }
      Add(asked, i, {piece.local + done, piece.remote + done, piece.bytes - done});
    }
  }
  if (staged->temporary_bytes_ == 0) return nullptr;
  for (Plan* step : {&asked, &extra}) {
    std::erase_if(step->parts,
                  [](const Part& part) { return part.local == nullptr && part.pieces.empty(); });
  }
  return staged;
}

absl::StatusOr<StagedPlan::Steps> StagedPlan::NewSteps() const {
  MORI_ASSIGN_OR_RETURN(Device* const device, gpu_ != nullptr ? gpu_ : Device::Open("cpu"));
  const auto temporary = Buffer::Allocate(temporary_bytes_, *device, /*writable=*/true);
  MORI_RETURN_IF_ERROR(Annotate(
      temporary.status(), "its source and destination overlap, which takes a temporary copy"));
  (*temporary)->CloseSegments();
  const auto with_temporary = [&](const Plan& step) {
    auto plan = std::make_shared<Plan>(step);
    for (Part& part : plan->parts) {
      if (part.local == nullptr) part.local = *temporary;
    }
    return plan;
  };
  return Steps{with_temporary(read_), with_temporary(write_)};
}

bool OverlapsItself(const Part& part, const Piece& piece) {
  if (part.remote->own_address == 0) return false;
  const uintptr_t local = LocalAddress(part) + piece.local;
  const uintptr_t remote = part.remote->own_address + piece.remote;
  return local < remote + piece.bytes && remote < local + piece.bytes;
}

}  // namespace mori::io
