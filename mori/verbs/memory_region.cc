#include "mori/verbs/memory_region.h"

#include <map>

#include "mori/verbs/internal/address_map.h"
#include "mori/verbs/internal/registration.h"

namespace mori {
namespace {

using verbs::AddressMap;

// Joins the maps that `map` picks. `regions` gets each region of the runs once.
template <class Region>
absl::StatusOr<AddressMap::Ptr> Join(const std::vector<RdmaRun<Region>>& runs, int64_t repeats,
                                     AddressMap::Ptr Region::* map,
                                     std::map<const Region*, int64_t>& regions) {
  regions.clear();
  std::vector<const AddressMap*> parts;
  std::vector<verbs::Run> joined;
  joined.reserve(runs.size());
  for (const RdmaRun<Region>& run : runs) {
    if (run.region == nullptr || run.region->*map == nullptr)
      return InvalidArgument("run ", joined.size(), " has no region");
    const auto [entry, added] = regions.try_emplace(run.region, std::ssize(parts));
    if (added) parts.push_back((run.region->*map).get());
    joined.push_back({entry->second, run.offset, run.bytes, run.stride});
  }
  return AddressMap::Join(parts, std::move(joined), repeats);
}

}  // namespace

absl::StatusOr<RdmaRemoteRegion> RdmaRemoteRegion::Parse(absl::string_view descriptor) {
  RdmaRemoteRegion region;
  MORI_ASSIGN_OR_RETURN(region.map_, AddressMap::Parse(descriptor));
  return region;
}

absl::StatusOr<RdmaRemoteRegion> RdmaRemoteRegion::Layout(
    const std::vector<RdmaRun<RdmaRemoteRegion>>& runs, int64_t repeats) {
  RdmaRemoteRegion layout;
  std::map<const RdmaRemoteRegion*, int64_t> regions;
  MORI_ASSIGN_OR_RETURN(layout.map_, Join(runs, repeats, &RdmaRemoteRegion::map_, regions));
  return layout;
}

int64_t RdmaRemoteRegion::size() const { return map_ == nullptr ? 0 : map_->size(); }

absl::StatusOr<RdmaMemoryRegion> RdmaMemoryRegion::Layout(
    const std::vector<RdmaRun<RdmaMemoryRegion>>& runs, int64_t repeats) {
  RdmaMemoryRegion layout;
  std::map<const RdmaMemoryRegion*, int64_t> regions;
  MORI_ASSIGN_OR_RETURN(layout.local_, Join(runs, repeats, &RdmaMemoryRegion::local_, regions));
  MORI_ASSIGN_OR_RETURN(layout.remote_, Join(runs, repeats, &RdmaMemoryRegion::remote_, regions));
  layout.is_layout_ = true;
  layout.registrations_.resize(regions.size());
  for (const auto& [region, index] : regions)
    layout.registrations_[index] = region->registrations_[0];
  return layout;
}

int64_t RdmaMemoryRegion::size() const { return local_ == nullptr ? 0 : local_->size(); }

RdmaMemoryKind RdmaMemoryRegion::kind() const {
  return registrations_.empty() ? RdmaMemoryKind::kHost : registrations_[0]->kind;
}

std::string RdmaMemoryRegion::Descriptor() const {
  return remote_ == nullptr ? "" : remote_->Serialize();
}

}  // namespace mori
