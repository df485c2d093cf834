// Copies lists of byte ranges on a GPU, with one kernel for a list, on a stream of its own.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "mori/device/device.h"
#include "mori/transport/copy_kernels.h"
#include "mori/transport/work.h"

namespace mori::transport {

class Copier {
 public:
  // Names a launch. Tickets count from 1, and launches end in their order.
  using Ticket = uint64_t;
  static constexpr int kLaunches = 16;  // the most that can be in flight
  static constexpr int64_t kMoves = Device::kStagingBytes / kLaunches / sizeof(Move);
  static constexpr int64_t kMoveBytes = 16 << 10;

  static absl::StatusOr<std::unique_ptr<Copier>> Create(Device& gpu);
  ~Copier() { Finish(); }

  // Whether kLaunches are in flight. Launch(), Copy() and Atomic() require that they are not.
  bool full() const { return events_.size() == kLaunches; }

  // How many more bytes the next list can take, if they are one range.
  int64_t room() const { return (kMoves - count_) * kMoveBytes; }
  // Adds a range of at most room() bytes to the next list.
  void Add(char* to, const char* from, int64_t bytes);
  // Starts the kernel that copies the list which Add() has built.
  absl::StatusOr<Ticket> Launch();
  // Launches a list of the work's next pieces, which `add` takes from its cursor and passes to
  // Add(). If their plan has run lately, its list is still there, and `add` is not called.
  absl::StatusOr<Ticket> Launch(Work& work, absl::FunctionRef<void()> add);

  // Starts to copy one long range, by the GPU's own copy and not a kernel.
  absl::StatusOr<Ticket> Copy(char* to, const char* from, int64_t bytes);

  // Starts an atomic on `word`. Fetched() has the word's old value once the atomic has ended, until
  // the next call that starts something.
  absl::StatusOr<Ticket> Atomic(AtomicOp op, uint64_t* word, uint64_t operand, uint64_t expected);
  uint64_t Fetched() const { return *fetched(); }

  absl::StatusOr<bool> HasEnded(Ticket ticket);
  // Waits for all launches to end. It is for the rare time when memory is wanted back.
  void Finish();

 private:
  struct List {
    Move* moves = nullptr;
    int64_t count = 0;
    Ticket launch = 0;  // the list's latest launch
    // The plan and the span of its pieces that the list was made of, if any.
    std::weak_ptr<const Plan> plan;
    std::optional<Cursor> begin;
    std::optional<Cursor> end;
  };

  explicit Copier(Device& gpu) : gpu_(gpu) {}
  List& NextList();
  absl::StatusOr<Ticket> Launch(List& list);
  uint64_t* fetched() const { return reinterpret_cast<uint64_t*>(page_.get()); }
  absl::StatusOr<Ticket> Mark(const absl::Status& started);

  Device& gpu_;
  Kernel move_;
  Kernel atomic_;
  Stream stream_;
  std::unique_ptr<Launcher> launcher_;
  Memory staging_;
  Memory page_;
  std::array<List, kLaunches> lists_;
  List* next_ = nullptr;
  int64_t count_ = 0;  // the moves in the next list
  Ticket ended_ = 0;
  std::deque<Event> events_;
};

// A Copier for each GPU, made on first use.
class Copiers {
 public:
  absl::StatusOr<Copier*> For(Device& gpu);

 private:
  std::map<Device*, std::unique_ptr<Copier>> copiers_;
};

}  // namespace mori::transport
