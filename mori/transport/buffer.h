// Memory that links move bytes from and to: this process's, and a peer's.
#pragma once

#include <atomic>
#include <map>
#include <span>

#include "mori/base/mutex.h"
#include "mori/device/device.h"
#include "mori/transport/nics.h"

namespace mori::transport {

// A range of this process's memory, on the host or a GPU. Thread-safe.
class Buffer {
 public:
  // `gpu` is null for the host's memory.
  static absl::StatusOr<std::shared_ptr<Buffer>> Wrap(void* data, int64_t bytes, Device* gpu,
                                                      bool writable);
  // Zeroed memory that a peer on this node can map. It sets the new buffer's segments without the
  // mutex, as no other thread has the buffer yet.
  static absl::StatusOr<std::shared_ptr<Buffer>> Allocate(
      int64_t bytes, Device& device, bool writable) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  // A page of host memory that `gpu` copies from, and that links treat as that GPU's memory.
  static absl::StatusOr<std::shared_ptr<Buffer>> HostPageFor(Device& gpu);

  uint64_t key() const { return key_; }  // random, and a secret
  char* data() const { return data_; }
  int64_t size() const { return size_; }
  Device* gpu() const { return gpu_; }
  bool writable() const { return writable_; }
  bool owns_memory() const { return owner_ != nullptr; }
  // The segments by which a peer maps the buffer. Empty unless Allocate() made it, and after
  // CloseSegments(), which is for when no peer is to map it any more.
  SegmentList segments() const;
  void CloseSegments();

  // Returns the buffer's registration with each of `nics`, and registers it with those that are
  // new. In all calls, `nics` must be a prefix of the same list.
  absl::StatusOr<std::span<const RdmaMemoryRegion>> RegisteredWith(std::span<const Nic> nics);

  // Keeps new work from using the buffer.
  void Withdraw() { withdrawn_ = true; }
  // Deregisters the buffer from all NICs, for good. No work may be using it any more.
  void LeaveNics();
  bool withdrawn() const { return withdrawn_; }

 private:
  uint64_t key_ = 0;
  char* data_ = nullptr;
  int64_t size_ = 0;
  Device* gpu_ = nullptr;
  bool writable_ = false;
  Memory owner_;
  std::atomic<bool> withdrawn_ = false;

  mutable Mutex mutex_;
  SegmentList segments_ ABSL_GUARDED_BY(mutex_);
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  std::vector<RdmaMemoryRegion> registered_ ABSL_GUARDED_BY(mutex_);
};

// The buffers that peers can ask for. Thread-safe.
class Directory {
 public:
  void Add(std::shared_ptr<Buffer> buffer);
  void Remove(uint64_t key);

  // The current epoch. A peer presents a key together with the epoch in which it was told that key.
  int64_t epoch() const;
  // Starts a new epoch, and voids all keys that this peer was told in earlier ones.
  void Bar(const std::string& peer_name);
  absl::StatusOr<std::shared_ptr<Buffer>> Find(uint64_t key, const std::string& peer_name,
                                               int64_t epoch) const;

 private:
  mutable Mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Buffer>> buffers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> barred_before_ ABSL_GUARDED_BY(mutex_);
  int64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A peer's buffer. Only whoever drives its session may use it.
struct RemoteBuffer {
  // The direct link's means to reach the buffer, such as a mapping, made from `offer`. It goes when
  // either side lets go of the buffer.
  struct Access {
    virtual ~Access() = default;
  };

  uint64_t key = 0;
  bool answered = false;
  absl::Status status;  // why it cannot be used
  int64_t size = 0;
  bool writable = false;
  bool on_gpu = false;
  uintptr_t own_address = 0;  // if the peer is in this process

  std::string offer;
  std::vector<std::shared_ptr<const Fd>> offered_fds;
  std::unique_ptr<Access> access;
  int64_t attachments = 0;  // Attach() calls that have had no Detach()
  int64_t users = 0;        // parts of work that has not finished
};

}  // namespace mori::transport
