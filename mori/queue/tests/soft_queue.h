// A NIC's side of one queue, in software. It shares no code with the encodings that it reads, and
// fails the running test when a kernel breaks a rule of its format.
#pragma once

#include <memory>

#include "mori/queue/device/format.h"

namespace mori::testing {

struct SoftRequest {
  QueueRequest request;
  bool signaled = true;
};

// Counts start at zero and never wrap.
class SoftQueue {
 public:
  virtual ~SoftQueue() = default;

  // How many requests the kernels have handed over. It acquires them.
  virtual uint64_t Published() = 0;
  // Decodes the request `index`. It is called once for each request, in order.
  virtual SoftRequest Parse(uint64_t index) = 0;

  // How many completions the kernels have given back.
  virtual uint64_t Acknowledged() = 0;
  // Writes the completion `tail`, for the request `index`.
  virtual void Complete(uint64_t tail, uint64_t index, QueueStatus status, uint32_t bytes) = 0;
};

// The rings are zeros at first.
std::unique_ptr<SoftQueue> NewSoftMlx5Queue(const queue::Rings& rings);
std::unique_ptr<SoftQueue> NewSoftBnxtQueue(const queue::Rings& rings);

// Moves `count` on to the next value that is `low` modulo `modulus`, which is a power of two.
inline uint64_t CatchUp(uint64_t& count, uint64_t low, uint64_t modulus) {
  return count += (low - count) & (modulus - 1);
}

}  // namespace mori::testing
