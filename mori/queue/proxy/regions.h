// The memory that a proxy reaches for endpoints without a NIC. It checks keys, bounds and rights as
// a NIC would.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>

#include "mori/device/device_op_queue.h"
#include "mori/queue/region.h"
#include "mori/verbs/memory_region.h"

namespace mori::queue {

// Thread-safe. A shared_ptr must own it.
class Regions : public std::enable_shared_from_this<Regions> {
 public:
  // All that a request names on one side.
  struct Extent {
    QueueAddress at;
    int64_t bytes = 0;
    bool by_peer = false;
  };

  // Dropping the result waits for the copy that is using it, if one is.
  absl::StatusOr<QueueRegion> Add(const void* data, int64_t bytes,
                                  const RdmaRegionOptions& options);

  static constexpr int64_t kMaxPartBytes = Device::kStagingBytes - DeviceOpQueue::kAlignment;
  // These copy a part of `whole`, of at most kMaxPartBytes, if all of that is allowed. An
  // aligned word is written at once and after all earlier bytes, so a kernel can wait for it.
  QueueStatus Read(const Extent& whole, int64_t offset, std::span<char> to);
  QueueStatus Write(const Extent& whole, int64_t offset, std::span<const char> from);

  // Runs a peer's atomic, whose word is aligned.
  QueueStatus Change(const QueueRequest& request, uint64_t& before);

 private:
  // A GPU's memory goes through pinned memory.
  struct Stage {
    Stage(DeviceOpQueue its_ops, Memory its_bytes)
        : bytes(std::move(its_bytes)), ops(std::move(its_ops)) {}
    char* PlaceFor(const void* other) const {
      return bytes.get() + DeviceOpQueue::PaddingFor(bytes.get(), other);
    }
    QueueStatus Finish() { return ops.Finish().ok() ? QueueStatus::kOk : QueueStatus::kNicFault; }

    std::mutex mutex;  // guards the rest
    Memory bytes;
    DeviceOpQueue ops;
  };

  struct Region {
    uint64_t address;
    int64_t bytes;
    RdmaAccess access;
    Stage* stage;  // null for the host's memory
  };

  // Null for the CPU.
  absl::StatusOr<Stage*> StageOf(Device& device);
  const Region* Find(const Extent& extent, bool written) const;

  std::shared_mutex mutex_;  // shared during a copy
  std::map<uint32_t, Region> regions_;
  std::mutex stages_mutex_;  // apart, since making one can wait for a kernel
  std::map<Device*, Stage> stages_;
};

}  // namespace mori::queue
