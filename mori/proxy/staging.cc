#include "mori/proxy/staging.h"

#include <algorithm>
#include <cstring>

#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

constexpr size_t kStageBytes = (768 << 10) - 128;
constexpr size_t kInboxesBytes = Staging::kPinnedBytes - 256 - 2 * kStageBytes;
// The GPU takes this much of a long payload while the next comes.
constexpr size_t kPayloadBytes = 256 << 10;
// What is read beyond a frame is copied once more on a host, and may be badly aligned for a GPU.
constexpr size_t kBeyondBytes = 8 << 10;

}  // namespace

absl::StatusOr<Staging> Staging::Create(Device& device, char* pinned, bool staged) {
  Staging staging(pinned);
  if (!staged) return staging;
  MORI_ASSIGN_OR_RETURN(DeviceOpQueue ops, DeviceOpQueue::Create(device));
  staging.device_ops_.emplace(std::move(ops));
  return staging;
}

std::span<char> Staging::Withdraw(uint64_t key) {
  const auto entry = exposed_.extract(key);
  return entry.empty() ? std::span<char>() : entry.mapped();
}

char* Staging::Find(uint64_t address, uint64_t bytes) const {
  const auto after = exposed_.upper_bound(address);
  if (after == exposed_.begin()) return nullptr;
  const auto& [key, memory] = *std::prev(after);
  const uint64_t offset = address - key;
  return bytes <= memory.size() && offset <= memory.size() - bytes ? memory.data() + offset
                                                                   : nullptr;
}

std::span<char> Staging::Inbox(const char* to, size_t bytes) {
  if (!device_ops_) return {pinned_, kBeyondBytes};
  const size_t size = std::min(bytes, kPayloadBytes) + kBeyondBytes;
  if (received_bytes_ + DeviceOpQueue::kAlignment + size > kInboxesBytes) {
    Finish().IgnoreError();
    received_bytes_ = 0;
  }
  const size_t start = received_bytes_ + DeviceOpQueue::PaddingFor(pinned_ + received_bytes_, to);
  received_bytes_ = start + size;
  return {pinned_ + start, size};
}

void Staging::Write(char* to, const char* from, int64_t bytes) {
  if (device_ops_) device_ops_->Copy(to, from, bytes);
}

void Staging::Store(char* word, int bytes, uint64_t value) {
  signalled_ = true;
  if (device_ops_) return device_ops_->Store(word, bytes, value);
  CpuLane::FlushWrites();  // a long copy may have used streaming stores
  const Unwatched unwatched;
  bytes == 8 ? CpuLane::StoreRelease(reinterpret_cast<uint64_t*>(word), value)
             : CpuLane::StoreRelease(reinterpret_cast<uint32_t*>(word), value);
}

void Staging::Change(AtomicOp op, char* word, int bytes, uint64_t operand, uint64_t expected) {
  signalled_ = true;
  if (device_ops_) return device_ops_->Atomic(op, word, bytes, operand, expected, reinterpret_cast<uint64_t*>(pinned_ + kPinnedBytes - 8));
  const Unwatched unwatched;
  fetched_ =
      bytes == 8
          ? CpuLane::Atomic<uint64_t>(op, reinterpret_cast<uint64_t*>(word), operand, expected)
          : CpuLane::Atomic<uint32_t>(op, reinterpret_cast<uint32_t*>(word), operand, expected);
}

uint64_t Staging::Fetch(AtomicOp op, char* word, int bytes, uint64_t operand, uint64_t expected) {
  Change(op, word, bytes, operand, expected);
  Finish().IgnoreError();
  return device_ops_ ? *reinterpret_cast<uint64_t*>(pinned_ + kPinnedBytes - 8) : fetched_;
}

uint64_t Staging::NewBatch() {
  staged_bytes_ = 0;
  return ++batch_;
}

std::span<char> Staging::Stage(std::span<const char> memory) {
  char* const stage = pinned_ + kInboxesBytes + batch_ % 2 * kStageBytes;
  const size_t start = std::min(
      staged_bytes_ + DeviceOpQueue::PaddingFor(stage + staged_bytes_, memory.data()), kStageBytes);
  const std::span copy(stage + start, std::min(memory.size(), kStageBytes - start));
  staged_bytes_ = start + copy.size();
  Write(copy.data(), memory.data(), std::ssize(copy));
  return copy;
}

void Staging::Read(char* to, std::span<const char> memory) {
  for (size_t done = 0; done < memory.size();) {
    NewBatch();
    const std::span<char> copy = Stage(memory.subspan(done));
    if (!Finish().ok()) return;
    std::memcpy(to + done, copy.data(), copy.size());
    done += copy.size();
  }
}

void Staging::Start() {
  if (device_ops_) device_ops_->Poll().IgnoreError();
}

absl::Status Staging::Finish() { return device_ops_ ? device_ops_->Finish() : absl::OkStatus(); }

}  // namespace mori::proxy
