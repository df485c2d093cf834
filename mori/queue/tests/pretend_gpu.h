// A device that calls itself a GPU and has the CPU's memory, for the set-up of direct queues.
#pragma once

#include <sys/eventfd.h>
#include <sys/mman.h>

#include <algorithm>

#include "mori/base/status.h"
#include "tests/support/forwarding_device.h"

namespace mori::testing {

class PretendGpu final : public ForwardingDevice {
 public:
  // Unless the `host_reaches` its segments, any access to one is a fault.
  explicit PretendGpu(bool host_reaches = true)
      : ForwardingDevice(*Open("cpu").value(), InfoOfAGpu()), host_reaches_(host_reaches) {}

  absl::StatusOr<Memory> MapSegments(std::span<const int> fds, int64_t bytes,
                                     std::span<const int> ordinals) override {
    MORI_ASSIGN_OR_RETURN(Memory mapped, ForwardingDevice::MapSegments(fds, bytes, ordinals));
    std::fill_n(mapped.get(), bytes, 0x5a);
    segments_.push_back({mapped, bytes});
    return mapped;
  }
  absl::Status ClearSegment(void* data, int64_t bytes) override {
    std::fill_n(static_cast<char*>(data), bytes, 0);
    if (!host_reaches_ && mprotect(data, bytes, PROT_NONE) != 0) return SystemError("mprotect");
    return absl::OkStatus();
  }
  absl::StatusOr<Memory> MapHostMemory(void* data, int64_t bytes, HostMemoryKind kind) override {
    ++host_mappings;
    return ForwardingDevice::MapHostMemory(data, bytes, kind);
  }
  // The dma-buf is the latest segment.
  absl::StatusOr<DmaBuf> ExportDmaBuf(const void* data, int64_t /*bytes*/) override {
    return DmaBuf{Fd(eventfd(0, EFD_CLOEXEC)), static_cast<const char*>(data) - latest_segment()};
  }

  char* latest_segment() const { return segments_.back().memory.lock().get(); }
  bool Holds(const void* data) const {
    return std::ranges::any_of(segments_, [&](const Mapped& segment) {
      const Memory memory = segment.memory.lock();
      return memory != nullptr && data >= memory.get() && data < memory.get() + segment.bytes;
    });
  }
  int64_t CountSegments() const {
    return std::ranges::count_if(segments_,
                                 [](const Mapped& one) { return !one.memory.expired(); });
  }

  int host_mappings = 0;

 private:
  struct Mapped {
    std::weak_ptr<char> memory;
    int64_t bytes;
  };

  static DeviceInfo InfoOfAGpu() {
    DeviceInfo info = Open("cpu").value()->info();
    info.workers_per_block = 2;
    return info;
  }

  bool host_reaches_;
  std::vector<Mapped> segments_;
};

}  // namespace mori::testing
