#include "mori/net/region.h"

namespace mori::net {

absl::StatusOr<const Registration*> Region::RegisteredWith(const std::shared_ptr<Nic>& nic) {
  const MutexLock lock(mutex_);
  if (has_left_) return absl::FailedPreconditionError("the region has been deregistered");
  auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return !entry.nic.owner_before(nic) && !nic.owner_before(entry.nic);
  });
  if (found == entries_.end()) {
    std::erase_if(entries_, [](const Entry& entry) { return entry.nic.expired(); });
    found = entries_.insert(entries_.end(), {nic, nic->Register(memory_, gpu_, access_)});
  }
  if (!found->registration.ok()) return found->registration.status();
  return found->registration->get();
}

absl::Status Region::RegisterWithNearest(const Nics& nics) {
  absl::Status status;
  const NicSet nearest = memory_.empty() ? NicSet() : Nearest(nics, gpu_);
  for (size_t i = 0; i < nics.size(); ++i) {
    if (nearest[i]) status.Update(RegisteredWith(nics[i]).status());
  }
  return status;
}

void Region::LeaveNics() {
  const MutexLock lock(mutex_);
  has_left_ = true;
  entries_.clear();
}

Place RegionTable::Find(RemoteAddress at, uint64_t bytes, Use use) const {
  const auto after = regions_.upper_bound(at);
  if (after == regions_.begin() || std::prev(after)->first.key != at.key) {
    const bool has_key = after != regions_.end() && after->first.key == at.key;
    return {has_key ? Verdict::kOutOfRange : Verdict::kUnknownKey};
  }
  Region& region = *std::prev(after)->second;
  const uint64_t offset = at.address - region.start().address;
  if (!Fits(offset, bytes, region.size())) return {Verdict::kOutOfRange};
  const bool writes = use == Use::kPeerWrites || use == Use::kOwnWrite;
  const bool by_peer = use == Use::kPeerReads || use == Use::kPeerWrites;
  if ((writes && region.access() == RdmaAccess::kReadOnly) ||
      (by_peer && region.access() == RdmaAccess::kLocal)) {
    return {Verdict::kForbidden};
  }
  return {Verdict::kDone, &region, region.data() + offset};
}

}  // namespace mori::net
