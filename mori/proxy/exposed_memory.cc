#include "mori/proxy/exposed_memory.h"

#include <algorithm>

namespace mori::proxy {

void ExposedMemory::Add(const KeptRegion& kept) {
  net::Region& region = *kept.region;
  runtime_.regions().Add(kept.region);
  by_address_[region.start().address] = {kept};
  by_data_.emplace(reinterpret_cast<uintptr_t>(region.data()), &region);
  largest_ = std::max<uintptr_t>(largest_, region.size());
}

bool ExposedMemory::HasOnlyFlags(uint64_t address) const {
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return false;
  const auto& [start, entry] = *std::prev(after);
  return entry.has_only_flags && std::cmp_less(address - start, entry.kept.region->size());
}

net::Region* ExposedMemory::Holding(const char* data, int64_t bytes) const {
  const auto place = reinterpret_cast<uintptr_t>(data);
  // Registrations can overlap, so the nearest start may not be the region that holds the bytes.
  for (auto it = std::make_reverse_iterator(by_data_.upper_bound(place));
       it != by_data_.rend() && place - it->first < largest_; ++it) {
    if (net::Fits(place - it->first, bytes, it->second->size())) return it->second;
  }
  return nullptr;
}

void ExposedMemory::Remove(const net::Region& region) {
  runtime_.regions().Remove(region);
  Removed& removed =
      removed_.emplace_back(by_address_.extract(region.start().address).mapped().kept);
  for (const RingReader& ring : rings_)
    removed.ends.push_back(ring.EndOfUse({region.data(), static_cast<size_t>(region.size())}));
  RetireThoseDone();
}

bool ExposedMemory::IsRemoving(const net::Region& region) const {
  return std::ranges::any_of(
      removed_, [&](const Removed& removed) { return removed.kept.region.get() == &region; });
}

void ExposedMemory::Retire(KeptRegion kept) {
  const auto [first, last] = by_data_.equal_range(reinterpret_cast<uintptr_t>(kept.region->data()));
  by_data_.erase(std::find_if(
      first, last, [&](const auto& entry) { return entry.second == kept.region.get(); }));
  runtime_.Retire(std::move(kept));
}

void ExposedMemory::RetireThoseDone() {
  removed_.remove_if([this](Removed& removed) {
    if (!std::ranges::equal(rings_, removed.ends, std::greater_equal(), &RingReader::done))
      return false;
    Retire(std::move(removed.kept));
    return true;
  });
}

void ExposedMemory::Clear() {
  for (auto& [address, entry] : std::exchange(by_address_, {})) {
    runtime_.regions().Remove(*entry.kept.region);
    Retire(std::move(entry.kept));
  }
  for (Removed& removed : std::exchange(removed_, {})) Retire(std::move(removed.kept));
}

}  // namespace mori::proxy
