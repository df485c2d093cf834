#include "mori/queue/proxy/regions.h"

#include <cstring>

#include "absl/strings/numbers.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::queue {
namespace {

QueueStatus Refusal(const Regions::Extent& extent) {
  return extent.by_peer ? QueueStatus::kRemoteAccess : QueueStatus::kLocalAccess;
}

}  // namespace

absl::StatusOr<Regions::Stage*> Regions::StageOf(Device& device) {
  if (!device.info().simt()) return nullptr;
  const std::scoped_lock lock(stages_mutex_);
  if (const auto found = stages_.find(&device); found != stages_.end()) return &found->second;
  MORI_ASSIGN_OR_RETURN(DeviceOpQueue ops, DeviceOpQueue::Create(device));
  MORI_ASSIGN_OR_RETURN(Memory bytes, device.AllocateStaging());
  return &stages_.try_emplace(&device, std::move(ops), std::move(bytes)).first->second;
}

absl::StatusOr<QueueRegion> Regions::Add(const void* data, int64_t bytes,
                                         const RdmaRegionOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, INT64_MAX));
  MORI_RETURN_IF_ERROR(CheckRange("access", static_cast<int>(options.access), 0, 2));
  MORI_ASSIGN_OR_RETURN(Device* const device,
                        options.device != nullptr ? options.device : Device::Open("cpu"));
  if (bytes > 0) {
    if (data == nullptr) return InvalidArgument("data is null");
    MORI_RETURN_IF_ERROR(device->CheckUserMemory(data, bytes));
  }
  MORI_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  QueueAddress start{reinterpret_cast<uintptr_t>(data)};
  std::ignore = absl::SimpleHexAtoi(random.substr(0, 8), &start.key);

  MORI_ASSIGN_OR_RETURN(Stage* const stage, StageOf(*device));
  const std::scoped_lock lock(mutex_);
  while (start.key == 0 || regions_.contains(start.key)) ++start.key;
  regions_[start.key] = {start.address, bytes, options.access, stage};
  const auto remove = [self = shared_from_this(), key = start.key](const void* /*data*/) {
    const std::scoped_lock relock(self->mutex_);
    self->regions_.erase(key);
  };
  return QueueRegion{start, start, {data, remove}};
}

const Regions::Region* Regions::Find(const Extent& extent, bool written) const {
  const auto found = regions_.find(extent.at.key);
  if (found == regions_.end()) return nullptr;
  const Region& region = found->second;
  const bool inside =
      extent.bytes <= region.bytes &&
      extent.at.address - region.address <= static_cast<uint64_t>(region.bytes - extent.bytes);
  const bool forbidden = (written && region.access == RdmaAccess::kReadOnly) ||
                         (extent.by_peer && region.access == RdmaAccess::kLocal);
  return inside && !forbidden ? &region : nullptr;
}

QueueStatus Regions::Read(const Extent& whole, int64_t offset, std::span<char> to) {
  if (to.empty()) return QueueStatus::kOk;
  const std::shared_lock lock(mutex_);
  const Region* const region = Find(whole, /*written=*/false);
  if (region == nullptr) return Refusal(whole);
  const char* const from = reinterpret_cast<const char*>(whole.at.address) + offset;
  Stage* const stage = region->stage;
  if (stage == nullptr) {
    std::memcpy(to.data(), from, to.size());
    return QueueStatus::kOk;
  }
  const std::scoped_lock staging(stage->mutex);
  stage->ops.Copy(stage->PlaceFor(from), from, std::ssize(to));
  const QueueStatus status = stage->Finish();
  if (status == QueueStatus::kOk) std::memcpy(to.data(), stage->PlaceFor(from), to.size());
  return status;
}

QueueStatus Regions::Write(const Extent& whole, int64_t offset, std::span<const char> from) {
  if (from.empty()) return QueueStatus::kOk;
  const std::shared_lock lock(mutex_);
  const Region* const region = Find(whole, /*written=*/true);
  if (region == nullptr) return Refusal(whole);
  char* const to = reinterpret_cast<char*>(whole.at.address) + offset;
  const bool is_word = from.size() == 8 && reinterpret_cast<uintptr_t>(to) % 8 == 0;
  uint64_t word = 0;
  if (is_word) std::memcpy(&word, from.data(), 8);
  if (Stage* const stage = region->stage) {
    const std::scoped_lock staging(stage->mutex);
    std::memcpy(stage->PlaceFor(to), from.data(), from.size());
    is_word ? stage->ops.Store(to, 8, word)
            : stage->ops.Copy(to, stage->PlaceFor(to), std::ssize(from));
    return stage->Finish();
  }
  if (is_word) {
    CpuLane::StoreRelease(reinterpret_cast<uint64_t*>(to), word);  // after earlier writes
  } else {
    std::memcpy(to, from.data(), from.size());
  }
  return QueueStatus::kOk;
}

QueueStatus Regions::Change(const QueueRequest& request, uint64_t& before) {
  const std::shared_lock lock(mutex_);
  const Region* const region = Find({request.remote, 8, /*by_peer=*/true}, /*written=*/true);
  if (region == nullptr) return QueueStatus::kRemoteAccess;
  const AtomicOp op = request.op == QueueOp::kFetchAdd ? AtomicOp::kAdd : AtomicOp::kCompareSwap;
  auto* const word = reinterpret_cast<uint64_t*>(request.remote.address);
  Stage* const stage = region->stage;
  if (stage == nullptr) {
    before = CpuLane::Atomic(op, word, request.operand, request.expected);
    return QueueStatus::kOk;
  }
  const std::scoped_lock staging(stage->mutex);
  stage->ops.Atomic(op, word, 8, request.operand, request.expected, reinterpret_cast<uint64_t*>(stage->bytes.get()));
  const QueueStatus status = stage->Finish();
  before = *reinterpret_cast<uint64_t*>(stage->bytes.get());
  return status;
}

}  // namespace mori::queue
