// Memory that links move bytes from and to: this process's, and a peer's.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <span>

#include "mori/device/device.h"
#include "mori/transport/nics.h"

namespace mori::transport {

// Thread-safe.
class Buffer {
 public:
  // `gpu` is null for the host's memory.
  static absl::StatusOr<std::shared_ptr<Buffer>> Wrap(void* data, int64_t bytes, Device* gpu,
                                                      bool writable);
  // Zeroed memory that a peer on this node can map.
  static absl::StatusOr<std::shared_ptr<Buffer>> Allocate(int64_t bytes, Device& device,
                                                          bool writable);
  // A page of the host's that `gpu` copies from, as if it were its own.
  static absl::StatusOr<std::shared_ptr<Buffer>> HostPageFor(Device& gpu);

  uint64_t key() const { return key_; }  // random, and a secret
  char* data() const { return data_; }
  int64_t size() const { return size_; }
  Device* gpu() const { return gpu_; }
  bool writable() const { return writable_; }
  bool owns_memory() const { return owner_ != nullptr; }
  // Empty unless it was allocated here, and once no peer is to map it any more.
  SegmentList segments() const;
  void CloseSegments();

  // A region for each of `nics`, which in all calls are the start of one list. It registers once
  // with each.
  absl::StatusOr<std::span<const RdmaMemoryRegion>> RegisteredWith(std::span<const Nic> nics);

  // No new work uses it after the first, and the second is for when no old work does.
  void Withdraw() { withdrawn_ = true; }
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

  mutable std::mutex mutex_;
  SegmentList segments_;
  absl::Status refusal_;
  std::vector<RdmaMemoryRegion> registered_;
};

// The buffers that peers can ask for. Thread-safe.
class Directory {
 public:
  void Add(std::shared_ptr<Buffer> buffer);
  void Remove(uint64_t key);

  // A peer comes with the epoch in which it was told a key. Barring one starts a new epoch, and
  // voids all that it was told before.
  int64_t epoch() const;
  void Bar(const std::string& peer_name);
  absl::StatusOr<std::shared_ptr<Buffer>> Find(uint64_t key, const std::string& peer_name,
                                               int64_t epoch) const;

 private:
  mutable std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Buffer>> buffers_;
  std::map<std::string, int64_t> barred_before_;
  int64_t epoch_ = 0;
};

// A peer's buffer. Its session guards it.
struct RemoteBuffer {
  // What a direct link has made of the offer. It goes when either side lets go of the buffer.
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
  int64_t attachments = 0;  // that have not been detached
  int64_t users = 0;        // parts of work that has not finished
};

}  // namespace mori::transport
