// How the proxy reads and writes its rank's memory. A GPU's goes through pinned memory, as device
// ops.
#pragma once

#include <map>
#include <optional>
#include <span>

#include "mori/device/device_op_queue.h"

namespace mori::proxy {

// A Staging is not thread-safe. Writes take effect in order. The first error sticks, and Finish()
// gives it.
class Staging {
 public:
  static constexpr int64_t kPinnedBytes = 3 << 20;

  // The result uses kPinnedBytes at `pinned`.
  static absl::StatusOr<Staging> Create(Device& device, char* pinned, bool staged);

  // Whether the rank's memory goes through pinned memory. If not, sockets can read and write the
  // memory in place.
  bool staged() const { return device_ops_.has_value(); }

  // What peers can reach: `memory` has the addresses from `key` on.
  void Expose(uint64_t key, std::span<char> memory) { exposed_[key] = memory; }
  std::span<char> Withdraw(uint64_t key);
  // Null unless all of the bytes are in one exposed memory.
  char* Find(uint64_t address, uint64_t bytes) const;

  // Where to receive next, when the first `bytes` are for Write() to take to `to`.
  std::span<char> Inbox(const char* to, size_t bytes);
  // Copies bytes of the last Inbox() to staged memory.
  void Write(char* to, const char* from, int64_t bytes);
  // Stores to an aligned word of 4 or 8 bytes. It does not wait.
  void Store(char* word, int bytes, uint64_t value);
  // Applies an atomic to an aligned word of 4 or 8 bytes. It does not wait.
  void Change(AtomicOp op, char* word, int bytes, uint64_t operand, uint64_t expected);
  // Applies an atomic to an aligned word of 4 or 8 bytes, and waits for the word's old value.
  uint64_t Fetch(AtomicOp op, char* word, int bytes, uint64_t operand, uint64_t expected);

  // Starts a batch of copies of staged memory that are to be sent, and returns its number.
  uint64_t NewBatch();
  uint64_t batch() const { return batch_; }
  // Whether the copies of `batch` are still there, as those of the last two batches are.
  bool Holds(uint64_t batch) const { return batch != 0 && batch + 2 > batch_; }
  // Adds a copy of as much of `memory` as there is room for to the newest batch. The copy is ready
  // after Finish(), and lasts while Holds() its batch.
  std::span<char> Stage(std::span<const char> memory);
  // Copies from staged memory to any host memory. It waits, and makes new batches.
  void Read(char* to, std::span<const char> memory);

  // Lets the writes begin.
  void Start();
  absl::Status Finish();
  // Whether a word has been written since the last call, for which a rank may be waiting.
  bool TakeSignals() { return std::exchange(signalled_, false); }

 private:
  explicit Staging(char* pinned) : pinned_(pinned) {}

  char* pinned_;  // the inboxes, and then two batches
  std::optional<DeviceOpQueue> device_ops_;
  bool signalled_ = false;
  uint64_t fetched_ = 0;
  std::map<uint64_t, std::span<char>> exposed_;
  size_t received_bytes_ = 0;
  uint64_t batch_ = 0;
  size_t staged_bytes_ = 0;  // the bytes in the newest batch
};

}  // namespace mori::proxy
