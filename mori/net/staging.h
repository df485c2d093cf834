// The only way from a loop to a GPU's memory: slots of pinned memory, and device ops that copy
// between the two. It never calls the GPU's driver. The staging for the host's memory copies at
// once, and serves memory that a NIC has not registered.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "mori/base/deadline.h"
#include "mori/device/device_op_queue.h"
#include "mori/net/poller.h"
#include "mori/net/region.h"

namespace mori::net {

// Copies, stores and atomics take effect in order. Each needs room().
class Staging {
 public:
  // A slot holds any op's bytes, at their PlaceFor().
  static constexpr int64_t kSlotBytes = kMaxOpBytes + 4096;

  // `lingers` is as for DeviceOpQueue::Create().
  static absl::StatusOr<std::unique_ptr<Staging>> Create(Device* gpu, bool lingers);

  // The first place from `next` on from which a copy to or from `other` is fastest.
  static char* PlaceFor(char* next, const void* other) {
    return next + DeviceOpQueue::PaddingFor(next, other);
  }

  // A free slot, or null if there is none.
  char* Take();
  // The slot is free again once the device ops so far are done.
  void GiveBack(char* slot) { free_.push_back({slot, ticket()}); }
  // Whether so few slots are left that a connection whose peer is slow should keep none.
  bool scarce() const;
  // How many slots the GPU fills for one socket ahead of it. They hide a launch where there is one
  // for each batch, and otherwise would only hold up other peers' flags.
  int slots_ahead() const { return lingers_ ? 6 : 16; }
  // The region that holds a slot, for NICs.
  Region& RegionOf(const char* slot) const;

  int room() const { return ops_ ? ops_->room() : INT32_MAX; }
  // Copies at most kMaxOpBytes.
  void Copy(char* to, const char* from, int64_t bytes);
  // For a GPU's memory only.
  DeviceOpQueue& ops() { return *ops_; }

  // Stands for the device ops so far.
  uint64_t ticket() const { return ops_ ? ops_->posted() : 0; }
  bool IsDone(uint64_t ticket) const { return ticket == 0 || ops_->done() >= ticket; }
  // The GPU's first error, after which no device op is ever done.
  const absl::Status& status() const { return status_; }
  // Starts the device ops so far, for a caller that is about to take long.
  void Start() { status_.Update(ops_->Poll()); }
  // Keeps the device ops going. The loop calls it in every turn.
  Pace Poll();

  // Whether Finish(), and if `reads` also Read(), should return soon: nothing is left to wait for,
  // or the GPU has just done a device op. If not, it sees to it that the GPU has one to do.
  bool Responds(bool reads);
  // These wait for the GPU, and are for the rare time when memory is wanted back.
  void Finish();
  void Read(char* to, const char* from, int64_t bytes);

 private:
  struct Free {
    char* slot;
    uint64_t ticket;
  };

  std::vector<Memory> blocks_;
  std::vector<std::unique_ptr<Region>> regions_;  // of the blocks
  std::vector<Free> free_;
  char* reserve_ = nullptr;           // the slot of Read()
  std::optional<DeviceOpQueue> ops_;  // after the blocks, so that it ends before they go
  bool lingers_ = false;
  uint64_t seen_done_ = 0;
  bool has_moved_ = false;                     // in the last Poll()
  Deadline just_moved_{absl::ZeroDuration()};  // so that several GPUs can respond at one time
  absl::Status status_;
};

}  // namespace mori::net
