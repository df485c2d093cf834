#include "mori/queue/host/gpu_rings.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori::queue {

absl::StatusOr<std::unique_ptr<GpuRings>> GpuRings::Choose(
    Device& device, absl::FunctionRef<absl::Status(GpuRings*)> self_test) {
  if (!device.info().simt()) {
    MORI_RETURN_IF_ERROR(self_test(nullptr));
    return nullptr;
  }
  const LogSource source{.device = device.name()};
  std::string reasons;
  for (const auto& [way, how] :
       {std::pair(Way::kDmaBuf, "as a dma-buf"), std::pair(Way::kPeerMemory, "as peer memory")}) {
    auto rings = std::make_unique<GpuRings>(device, way);
    const absl::Status status = self_test(rings.get());
    if (status.ok()) {
      Log(LogLevel::kInfo, source,
          absl::StrCat("direct queues have their rings in GPU memory, ", how));
      return rings;
    }
    absl::StrAppend(&reasons, "; ", how, ": ", status.message());
  }
  MORI_RETURN_IF_ERROR(self_test(nullptr));
  Log(LogLevel::kInfo, source,
      absl::StrCat("direct queues have their rings in host memory, as GPU memory failed", reasons));
  return nullptr;
}

absl::StatusOr<Memory> GpuRings::Take(int64_t bytes) {
  constexpr int64_t kLeastSegmentBytes = 2 << 20;
  const MutexLock lock(mutex_);
  Memory segment = segment_.lock();
  if (segment == nullptr || used_ + bytes > size_) {
    const DeviceInfo& info = device_.info();
    const int64_t size = RoundUp(std::max(bytes, kLeastSegmentBytes), info.segment_alignment);
    // Unlike Allocate(), a segment is made for NICs to reach, and for kernels to see their writes.
    MORI_ASSIGN_OR_RETURN(const Segment made, device_.NewSegment(size));
    const int fd = made.fd->get();
    MORI_ASSIGN_OR_RETURN(segment, device_.MapSegments({&fd, 1}, size, {&info.ordinal, 1}));
    MORI_RETURN_IF_ERROR(device_.ClearSegment(segment.get(), size));
    segment_ = segment;
    size_ = size;
    used_ = 0;
  }
  char* const data = segment.get() + std::exchange(used_, used_ + bytes);
  return Memory(std::move(segment), data);
}

// The kernel's own accesses fail with EFAULT where the process's would be a fault.
bool HostReaches(char* data) {
  int ends[2] = {};
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return false;
  const Fd out(ends[0]);
  const Fd in(ends[1]);
  return write(in.get(), data, 1) == 1 && read(out.get(), data, 1) == 1;
}

}  // namespace mori::queue
