// How a proxy reaches a GPU's memory without calling the driver, and without needing a stream to
// move while one of mori's waits is running there. See kernels/device_op.h.
#pragma once

#include <cstdint>
#include <memory>

#include "mori/device/device.h"
#include "mori/kernels/atomic_op.h"

namespace mori {

struct DeviceOp;

// A queue of copies, stores and atomics on memory that kernels can reach. Not thread-safe. The ops
// take effect in order, and have done so after Finish(). The first error sticks, and Finish() gives
// it.
class DeviceOpQueue {
 public:
  // A copy is fastest between addresses that are a multiple of this apart.
  static constexpr size_t kAlignment = 128;
  // A waiting lane may have to run a copy, and a lane is a thousand times as slow as the kernel.
  static constexpr int64_t kLongestCopy = 256 << 10;
  // How much to add to `buffer` to put it a multiple of kAlignment away from `other`.
  static size_t PaddingFor(const void* buffer, const void* other) {
    return (reinterpret_cast<uintptr_t>(other) - reinterpret_cast<uintptr_t>(buffer)) % kAlignment;
  }

  // Making a queue can wait for the device's running kernels, so it belongs in set-up.
  // A kernel that `lingers` waits a while for more ops, which spares those a launch, but keeps
  // other processes from the GPU meanwhile. Only such a queue's ops can be run by a waiting lane.
  static absl::StatusOr<DeviceOpQueue> Create(Device& device, bool lingers = true);
  // The word that RunLateDeviceOps() takes, which points to a late ring if there is one. It lasts
  // as long as the process, and is null for the CPU. The first call for a device can wait for
  // running kernels, so it belongs in set-up.
  static absl::StatusOr<const uint64_t*> LateRingOf(Device& device);

  DeviceOpQueue(DeviceOpQueue&&) = default;
  DeviceOpQueue& operator=(DeviceOpQueue&&) = delete;
  ~DeviceOpQueue();

  void Copy(void* to, const void* from, int64_t bytes);
  // Copies an aligned word of 8 bytes, which the GPU then need not fetch from the host's memory.
  void CopyWord(void* word, uint64_t value);
  // Stores to an aligned word of 4 or 8 bytes. Whoever sees the word change sees all earlier ops.
  void Store(void* word, int bytes, uint64_t value);
  // An atomic on an aligned word of 4 or 8 bytes, ordered after earlier ops as Store() is. The
  // word's old value goes to `old`, which kernels can reach, unless that is null.
  void Atomic(AtomicOp op, void* word, int bytes, uint64_t operand, uint64_t expected,
              uint64_t* old);

  // How many ops have been posted, and how many of them have taken effect.
  uint64_t posted() const;
  uint64_t done() const;
  // How many more ops can be posted without waiting. A copy is one op for each kLongestCopy bytes.
  int room() const;

  // Lets the GPU begin or go on with the ops so far, and does not wait. It must be called until
  // they are done.
  absl::Status Poll();
  // Waits until all ops have taken effect.
  absl::Status Finish();

 private:
  class Launching;

  explicit DeviceOpQueue(std::shared_ptr<Launching> launching) : launching_(std::move(launching)) {}
  void Post(const DeviceOp& op);

  std::shared_ptr<Launching> launching_;
};

}  // namespace mori
