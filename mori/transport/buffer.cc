#include "mori/transport/buffer.h"

#include "absl/strings/numbers.h"
#include "mori/base/memory_claims.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/kernel_source.h"
#include "mori/transport/copy_kernels.h"

namespace mori::transport {

constexpr int64_t kMaxBytes = int64_t{1} << 56;

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::Wrap(void* data, int64_t bytes, Device* gpu,
                                                     bool writable) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, kMaxBytes));
  if (bytes > 0) {
    if (data == nullptr) return InvalidArgument("data is null");
    MORI_ASSIGN_OR_RETURN(Device* const device, gpu != nullptr ? gpu : Device::Open("cpu"));
    MORI_RETURN_IF_ERROR(device->CheckUserMemory(data, bytes));
  }
  if (gpu != nullptr) {
    // Loading can wait for running kernels, so it belongs in set-up.
    MORI_RETURN_IF_ERROR(gpu->Load(SourceOf<MoveKernel>(kImages)).status());
    MORI_RETURN_IF_ERROR(gpu->Load(SourceOf<AtomicKernel>(kImages)).status());
  }
  auto buffer = std::make_shared<Buffer>();
  MORI_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  std::ignore = absl::SimpleHexAtoi(random.substr(0, 16), &buffer->key_);
  buffer->data_ = static_cast<char*>(data);
  buffer->size_ = bytes;
  buffer->gpu_ = gpu;
  buffer->writable_ = writable;
  return buffer;
}

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::Allocate(int64_t bytes, Device& device,
                                                         bool writable) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, kMaxBytes));
  const DeviceInfo& info = device.info();
  const int64_t rounded = RoundUp(std::max<int64_t>(bytes, 1), info.segment_alignment);
  MORI_ASSIGN_OR_RETURN(const Segment segment, device.NewSegment(rounded));
  const int fd = segment.fd->get();
  MORI_ASSIGN_OR_RETURN(Memory memory, device.MapSegments({&fd, 1}, rounded, {&info.ordinal, 1}));
  MORI_RETURN_IF_ERROR(device.ClearSegment(memory.get(), rounded));
  if (info.kind == DeviceKind::kCpu) {
    MORI_ASSIGN_OR_RETURN(memory, ClaimMemory(memory, {{memory.get(), rounded}}));
  }
  MORI_ASSIGN_OR_RETURN(
      auto buffer,
      Wrap(memory.get(), bytes, info.kind == DeviceKind::kCpu ? nullptr : &device, writable));
  buffer->owner_ = std::move(memory);
  buffer->segments_ = {{segment.fd}, rounded};
  return buffer;
}

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::HostPageFor(Device& gpu) {
  MORI_ASSIGN_OR_RETURN(Memory page, gpu.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(auto buffer, Wrap(page.get(), 0, &gpu, /*writable=*/false));
  buffer->size_ = Device::kHostPageBytes;
  buffer->owner_ = std::move(page);
  return buffer;
}

SegmentList Buffer::segments() const {
  const MutexLock lock(mutex_);
  return segments_;
}

void Buffer::CloseSegments() {
  const MutexLock lock(mutex_);
  segments_ = {};
}

absl::StatusOr<std::span<const RdmaMemoryRegion>> Buffer::RegisteredWith(
    std::span<const Nic> nics) {
  const MutexLock lock(mutex_);
  const RdmaRegionOptions options{writable_ ? RdmaAccess::kReadWrite : RdmaAccess::kReadOnly, gpu_};
  // Earlier callers hold spans of `registered_`, so its elements must not move or be removed.
  registered_.reserve(kMaxNics);
  const size_t in_use = registered_.size();
  while (refusal_.ok() && registered_.size() < nics.size()) {
    auto region = nics[registered_.size()].context.RegisterRdmaMemoryRegion(data_, size_, options);
    refusal_ = region.status();
    if (region.ok()) registered_.push_back(*std::move(region));
  }
  if (registered_.size() >= nics.size())
    return std::span<const RdmaMemoryRegion>(registered_).first(nics.size());
  registered_.resize(in_use);
  return refusal_;
}

void Buffer::LeaveNics() {
  const MutexLock lock(mutex_);
  registered_.clear();
  refusal_ = absl::FailedPreconditionError("the region has been deregistered");
}

void Directory::Add(std::shared_ptr<Buffer> buffer) {
  const MutexLock lock(mutex_);
  buffers_[buffer->key()] = std::move(buffer);
}

void Directory::Remove(uint64_t key) {
  const MutexLock lock(mutex_);
  buffers_.erase(key);
}

int64_t Directory::epoch() const {
  const MutexLock lock(mutex_);
  return epoch_;
}

void Directory::Bar(const std::string& peer_name) {
  const MutexLock lock(mutex_);
  barred_before_[peer_name] = ++epoch_;
}

absl::StatusOr<std::shared_ptr<Buffer>> Directory::Find(uint64_t key, const std::string& peer_name,
                                                        int64_t epoch) const {
  const MutexLock lock(mutex_);
  if (const auto bar = barred_before_.find(peer_name);
      bar != barred_before_.end() && epoch < bar->second)
    return absl::PermissionDeniedError("it has revoked this peer since it made the descriptor");
  const auto found = buffers_.find(key);
  if (found != buffers_.end()) return found->second;
  return absl::PermissionDeniedError("it has no such region; that may have been deregistered");
}

}  // namespace mori::transport
