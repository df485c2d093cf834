// Memory that links move bytes from and to: this process's, and a peer's.
#pragma once

#include <atomic>
#include <map>

#include "mori/base/mutex.h"
#include "mori/device/device.h"
#include "mori/net/region.h"

namespace mori::io {

class NodeAccess;

// How ops name the first byte of the buffer that has `key`. No buffer has more than 2^56 bytes.
inline net::RemoteAddress StartOf(uint64_t key) {
  return {static_cast<uint32_t>(key), key >> 32 << 56};
}

// A range of this process's memory, on the host or a GPU. Thread-safe.
class Buffer : public net::Region {
 public:
  static constexpr int64_t kMaxBytes = int64_t{1} << 56;
  static constexpr int64_t kMaxKey = (int64_t{1} << 40) - 1;

  // `gpu` is null for the host's memory.
  static absl::StatusOr<std::shared_ptr<Buffer>> Wrap(void* data, int64_t bytes, Device* gpu,
                                                      bool writable);
  // Zeroed memory that a peer on this node can map.
  static absl::StatusOr<std::shared_ptr<Buffer>> Allocate(int64_t bytes, Device& device,
                                                          bool writable);
  // A page of host memory that `gpu` copies from, and that links treat as that GPU's memory.
  static absl::StatusOr<std::shared_ptr<Buffer>> HostPageFor(Device& gpu);
  ~Buffer() { LeaveNics(); }

  uint64_t key() const { return key_; }  // no other buffer of the process has had it
  bool writable() const { return access() == RdmaAccess::kReadWrite; }
  bool owns_memory() const { return owner_ != nullptr; }
  // The segments by which a peer maps the buffer. Empty unless Allocate() made it, and after
  // CloseSegments(), which is for when no peer is to map it any more.
  SegmentList segments() const;
  void CloseSegments();

  // Keeps new work from using the buffer.
  void Withdraw() { withdrawn_ = true; }
  bool withdrawn() const { return withdrawn_; }

 private:
  static absl::StatusOr<std::shared_ptr<Buffer>> Make(std::span<char> memory, Device* gpu,
                                                      bool writable, Memory owner = {},
                                                      SegmentList segments = {});
  Buffer(uint64_t key, std::span<char> memory, Device* gpu, RdmaAccess access, Memory owner,
         SegmentList segments)
      : Region(StartOf(key), memory, gpu, access),
        key_(key),
        owner_(std::move(owner)),
        segments_(std::move(segments)) {}

  const uint64_t key_;
  const Memory owner_;
  std::atomic<bool> withdrawn_ = false;

  mutable Mutex segments_mutex_;
  SegmentList segments_ ABSL_GUARDED_BY(segments_mutex_);
};

// A peer's buffer. Its session's loop guards it.
struct RemoteBuffer {
  uint64_t key = 0;
  std::string proof;  // of the pass with which it was asked for
  bool answered = false;
  absl::Status status;  // why it cannot be used
  int64_t size = 0;
  bool writable = false;
  bool on_gpu = false;
  uintptr_t own_address = 0;  // if the peer is in this process
  absl::Status nic_refusal;   // why the peer's NICs do not reach it

  std::shared_ptr<NodeAccess> access;  // within a node, until either side lets go of the buffer
  int64_t attachments = 0;             // Attach() calls that have had no Detach()
  int64_t users = 0;                   // parts of work that has not finished, and set-ups

  // It is taken before the loop's lock.
  Mutex setting_up;
  // The GPUs that it has been set up for, and whether each maps it.
  std::map<Device*, bool> is_mapped_by ABSL_GUARDED_BY(setting_up);
};

}  // namespace mori::io
