#include "mori/net/staging.h"

#include <algorithm>
#include <cstring>

#include "mori/base/status.h"

namespace mori::net {
namespace {

constexpr int kBlocks = 3;
constexpr size_t kFewSlots = 12;
constexpr absl::Duration kJustNow = absl::Microseconds(500);
static_assert(kMaxOpBytes <= DeviceOpQueue::kLongestCopy);

}  // namespace

absl::StatusOr<std::unique_ptr<Staging>> Staging::Create(Device* gpu, bool lingers) {
  MORI_ASSIGN_OR_RETURN(Device* const device, gpu != nullptr ? gpu : Device::Open("cpu"));
  auto staging = std::make_unique<Staging>();
  for (int i = 0; i < kBlocks; ++i) {
    MORI_ASSIGN_OR_RETURN(const Memory block, device->AllocateStaging());
    staging->blocks_.push_back(block);
    staging->regions_.push_back(
        std::make_unique<Region>(RemoteAddress(), std::span(block.get(), Device::kStagingBytes),
                                 nullptr, RdmaAccess::kLocal));
    for (int64_t at = 0; at + kSlotBytes <= Device::kStagingBytes; at += kSlotBytes)
      staging->free_.push_back({block.get() + at, 0});
  }
  staging->reserve_ = staging->Take();
  staging->lingers_ = lingers;
  if (gpu == nullptr) return staging;
  MORI_ASSIGN_OR_RETURN(DeviceOpQueue ops, DeviceOpQueue::Create(*gpu, lingers));
  staging->ops_.emplace(std::move(ops));
  return staging;
}

// The slot that was used last is the likeliest to be in a cache.
char* Staging::Take() {
  const auto found = std::find_if(free_.rbegin(), free_.rend(),
                                  [this](const Free& free) { return IsDone(free.ticket); });
  if (found == free_.rend()) return nullptr;
  char* const slot = found->slot;
  free_.erase(std::next(found).base());
  return slot;
}

bool Staging::scarce() const { return free_.size() < kFewSlots; }

Region& Staging::RegionOf(const char* slot) const {
  return **std::ranges::find_if(regions_, [slot](const std::unique_ptr<Region>& region) {
    return reinterpret_cast<uintptr_t>(slot) - reinterpret_cast<uintptr_t>(region->data()) <
           static_cast<uintptr_t>(region->size());
  });
}

void Staging::Copy(char* to, const char* from, int64_t bytes) {
  ops_ ? ops_->Copy(to, from, bytes) : void(std::memcpy(to, from, bytes));
}

Pace Staging::Poll() {
  has_moved_ = false;
  if (seen_done_ == ticket() || !status_.ok()) return Pace::kIdle;
  const uint64_t before = std::exchange(seen_done_, ops_->done());
  status_ = ops_->Poll();
  // The tasks may not have seen what has just been done, or has just failed.
  has_moved_ = seen_done_ != before;
  if (has_moved_) just_moved_ = Deadline(kJustNow);
  return has_moved_ || !status_.ok() ? Pace::kMoving : Pace::kPolling;
}

bool Staging::Responds(bool reads) {
  if (!ops_ || has_moved_ || !just_moved_.passed() || !status_.ok()) return true;
  if (!IsDone(ticket())) return false;
  if (reads) Copy(reserve_, reserve_ + DeviceOpQueue::kAlignment, 1);
  return !reads;
}

void Staging::Finish() {
  if (ops_) status_.Update(ops_->Finish());
}

void Staging::Read(char* to, const char* from, int64_t bytes) {
  char* const place = PlaceFor(reserve_, from);
  Copy(place, from, bytes);
  Finish();
  std::memcpy(to, place, bytes);
}

}  // namespace mori::net
