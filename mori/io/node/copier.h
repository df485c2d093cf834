// Copies lists of byte ranges on a GPU, with one kernel for a list, on a stream of its own.
#pragma once

#include <array>
#include <deque>

#include "mori/device/device.h"
#include "mori/io/node/copy_kernels.h"
#include "mori/io/session/work.h"

namespace mori::io {

class Copier {
 public:
  // Names a launch. Tickets count from 1, and launches end in their order.
  using Ticket = uint64_t;
  static constexpr int kLaunches = 16;  // the most that can be in flight
  static constexpr int64_t kMoves = Device::kStagingBytes / kLaunches / sizeof(Move);
  static constexpr int64_t kMoveBytes = 16 << 10;

  static absl::StatusOr<std::unique_ptr<Copier>> Create(Device& gpu);
  ~Copier() { Finish(); }

  // Whether kLaunches are in flight. Launch() and Copy() require that they are not.
  bool full() const { return events_.size() == kLaunches; }

  // How many more bytes the next list can take, if they are one range.
  int64_t room() const { return (kMoves - next_->count) * kMoveBytes; }
  // Adds a range of at most room() bytes to the next list.
  void Add(char* to, const char* from, int64_t bytes);
  // Launches a list of the work's next pieces, which `add` takes from its cursor and passes to
  // Add(). If their plan has run lately, its list is still there, and `add` is not called.
  absl::StatusOr<Ticket> Launch(Work& work, absl::FunctionRef<void()> add);

  // Starts to copy one long range, by the GPU's own copy and not a kernel.
  absl::StatusOr<Ticket> Copy(char* to, const char* from, int64_t bytes);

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
  absl::StatusOr<Ticket> Launch(List& list);
  absl::StatusOr<Ticket> Mark(const absl::Status& started);

  Device& gpu_;
  Kernel move_;
  Stream stream_;
  std::unique_ptr<Launcher> launcher_;
  Memory staging_;
  std::array<List, kLaunches> lists_;
  List* next_ = nullptr;  // the list that Add() fills
  Ticket ended_ = 0;
  std::deque<Event> events_;
};

}  // namespace mori::io
