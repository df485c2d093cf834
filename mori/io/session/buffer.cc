#include "mori/io/session/buffer.h"

#include "mori/base/memory_claims.h"
#include "mori/base/status.h"
#include "mori/device/device_op_kernel.h"
#include "mori/device/kernel_source.h"
#include "mori/io/node/copy_kernels.h"
#include "mori/io/session/aside.h"

namespace mori::io {

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::Make(std::span<char> memory, Device* gpu,
                                                     bool writable, Memory owner,
                                                     SegmentList segments) {
  if (gpu != nullptr) {
    // Loading can wait for running kernels, so it belongs in set-up.
    MORI_RETURN_IF_ERROR(gpu->Load(SourceOf<MoveKernel>(kImages)).status());
    MORI_RETURN_IF_ERROR(gpu->Load(SourceOf<DeviceOpKernel>(kDeviceOpImages)).status());
  }
  static std::atomic<int64_t> last_key = 0;
  const int64_t key = ++last_key;
  MORI_RETURN_IF_ERROR(CheckRange("the number of this process's regions", key, 1, kMaxKey));
  const RdmaAccess access = writable ? RdmaAccess::kReadWrite : RdmaAccess::kReadOnly;
  return std::shared_ptr<Buffer>(
      new Buffer(key, memory, gpu, access, std::move(owner), std::move(segments)),
      [](Buffer* buffer) {
        const bool waits = buffer->gpu() != nullptr && buffer->owns_memory();
        waits&& InTurn::now() ? RunAside([buffer] { delete buffer; }) : delete buffer;
      });
}

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::Wrap(void* data, int64_t bytes, Device* gpu,
                                                     bool writable) {
  MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, kMaxBytes));
  if (bytes > 0) {
    if (data == nullptr) return InvalidArgument("data is null");
    MORI_ASSIGN_OR_RETURN(Device* const device, gpu != nullptr ? gpu : Device::Open("cpu"));
    MORI_RETURN_IF_ERROR(device->CheckUserMemory(data, bytes));
  }
  return Make(std::span(static_cast<char*>(data), bytes), gpu, writable);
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
  return Make(std::span(memory.get(), bytes), info.kind == DeviceKind::kCpu ? nullptr : &device,
              writable, memory, {{segment.fd}, rounded});
}

absl::StatusOr<std::shared_ptr<Buffer>> Buffer::HostPageFor(Device& gpu) {
  MORI_ASSIGN_OR_RETURN(const Memory page, gpu.AllocateHostPage());
  return Make(std::span(page.get(), Device::kHostPageBytes), &gpu, /*writable=*/false, page);
}

SegmentList Buffer::segments() const {
  const MutexLock lock(segments_mutex_);
  return segments_;
}

void Buffer::CloseSegments() {
  const MutexLock lock(segments_mutex_);
  segments_ = {};
}

}  // namespace mori::io
