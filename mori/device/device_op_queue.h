// How a proxy reaches a GPU's memory without calling the driver, and without needing a stream to
// move while one of mori's waits is running there. See kernels/device_op.h.
#pragma once

#include <cstdint>
#include <memory>

#include "mori/device/device.h"
#include "mori/kernels/atomic_op.h"

namespace mori {

struct DeviceOp;

// Not thread-safe. The calls take effect in order, on memory that kernels can reach, and have done
// so after Finish(). The first error sticks, and Finish() gives it.
class DeviceOpQueue {
 public:
  // A copy is fastest between addresses that are a multiple of this apart.
  static constexpr size_t kAlignment = 128;
  // How much to add to `buffer` for that.
  static size_t PaddingFor(const void* buffer, const void* other) {
    return (reinterpret_cast<uintptr_t>(other) - reinterpret_cast<uintptr_t>(buffer)) % kAlignment;
  }

  // The first calls of these for a device can wait for running kernels, so they belong in set-up.
  static absl::StatusOr<DeviceOpQueue> Create(Device& device);
  // For RunLateDeviceOps(). It lasts as long as the process, and is null for the CPU.
  static absl::StatusOr<const uint64_t*> LateRingOf(Device& device);

  DeviceOpQueue(DeviceOpQueue&&) = default;
  DeviceOpQueue& operator=(DeviceOpQueue&&) = delete;
  ~DeviceOpQueue();

  void Copy(void* to, const void* from, int64_t bytes);
  // These two are on an aligned word of 4 or 8 bytes. Whoever sees it change sees all before.
  void Store(void* word, int bytes, uint64_t value);
  void Atomic(AtomicOp op, void* word, int bytes, uint64_t operand, uint64_t expected);
  // After Finish(): the old value of the last atomic.
  uint64_t fetched() const;

  // Lets the GPU begin, and does not wait.
  void Start();
  absl::Status Finish();

 private:
  class Launching;

  explicit DeviceOpQueue(std::shared_ptr<Launching> launching) : launching_(std::move(launching)) {}
  void Post(const DeviceOp& op);

  std::shared_ptr<Launching> launching_;
};

}  // namespace mori
