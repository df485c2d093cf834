// GPU memory for the rings of direct queues. A kernel then writes its requests and polls its
// completions without crossing the bus.
#pragma once

#include <memory>

#include "absl/functional/function_ref.h"
#include "mori/base/mutex.h"
#include "mori/device/device.h"

namespace mori::queue {

// Thread-safe. What it hands out can outlive it.
class GpuRings {
 public:
  // How a NIC's driver is to find the memory: as a dma-buf, or by its address, which takes the
  // GPU's peer-memory module.
  enum class Way : uint8_t { kDmaBuf, kPeerMemory };

  // Gives the first way with which `self_test` passes, or null if that takes host memory, for which
  // it is given null. If it never passes, the error is that of host memory.
  static absl::StatusOr<std::unique_ptr<GpuRings>> Choose(
      Device& device, absl::FunctionRef<absl::Status(GpuRings*)> self_test);

  GpuRings(Device& device, Way way) : device_(device), way_(way) {}

  Way way() const { return way_; }
  // `bytes` are whole pages of the host's size. They read as zeros.
  absl::StatusOr<Memory> Take(int64_t bytes);

 private:
  Device& device_;
  const Way way_;
  // A GPU's segments are large, so many rings share one. No page is handed out twice, and a segment
  // goes with the last of its rings.
  Mutex mutex_;
  std::weak_ptr<char> segment_ ABSL_GUARDED_BY(mutex_);
  int64_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t size_ ABSL_GUARDED_BY(mutex_) = 0;
};

// Whether the host's own loads and stores reach the byte at `data`, which nothing else may be
// using. That is so for the memory of some GPUs.
bool HostReaches(char* data);

}  // namespace mori::queue
