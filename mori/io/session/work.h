// What a link is asked to do, and how far it has got.
#pragma once

#include <functional>
#include <optional>

#include "mori/io/session/buffer.h"
#include "mori/kernels/atomic_op.h"

namespace mori::io {

enum class Op : uint8_t { kWrite = 1, kRead = 2, kAtomic = 3 };

struct Piece {
  int64_t local = 0;  // offsets
  int64_t remote = 0;
  int64_t bytes = 0;
};

struct Part {
  // Leaves out an empty piece, and merges one that continues the last piece in both buffers.
  void Add(Piece piece) {
    Piece* const last = pieces.empty() ? nullptr : &pieces.back();
    if (last != nullptr && last->local + last->bytes == piece.local &&
        last->remote + last->bytes == piece.remote) {
      last->bytes += piece.bytes;
    } else if (piece.bytes > 0) {
      pieces.push_back(piece);
    }
  }

  std::shared_ptr<Buffer>
      local;  // for an atomic, where the word's old value goes; null for a signal
  std::shared_ptr<RemoteBuffer> remote;
  std::vector<Piece> pieces;
};

// What to move. Any number of works can share a plan. Its pieces lie within their buffers.
//
// An atomic has one piece, which is an aligned 64-bit word. It takes effect after all earlier work
// of its session. The word's owner carries it out, which makes it atomic with the owner's own
// atomics and with those from any other peer, whatever their links. One that `signals` only stores
// its operand, which a NIC can do.
struct Plan {
  Op op = Op::kWrite;
  std::vector<Part> parts;
  int64_t bytes = 0;
  AtomicOp atomic{};
  uint64_t operand = 0;
  uint64_t expected = 0;
  bool signals = false;  // also for a write, which is then refused after a failed one
};

// A place in a plan.
class Cursor {
 public:
  explicit Cursor(const Plan& plan) : part_(plan.parts.data()), end_(part_ + plan.parts.size()) {
    SkipEnded();
  }

  bool operator==(const Cursor&) const = default;

  // The part that has the next piece, or null at the end.
  const Part* part() const { return part_ == end_ ? nullptr : part_; }

  // Returns up to `most` bytes of the next piece, and moves past them.
  Piece Take(int64_t most) {
    const Piece& whole = part_->pieces[piece_];
    const Piece taken{whole.local + done_, whole.remote + done_,
                      std::min(whole.bytes - done_, most)};
    done_ += taken.bytes;
    if (done_ == whole.bytes) {
      done_ = 0;
      ++piece_;
      SkipEnded();
    }
    return taken;
  }

 private:
  void SkipEnded() {
    for (; part_ != end_ && piece_ == part_->pieces.size(); ++part_) piece_ = 0;
  }

  const Part* part_;
  const Part* end_;
  size_t piece_ = 0;
  int64_t done_ = 0;
};

class Link;

// One run of a plan. Its session's loop guards it.
struct Work {
  explicit Work(std::shared_ptr<const Plan> its_plan) : plan(std::move(its_plan)), cursor(*plan) {}

  const std::shared_ptr<const Plan> plan;
  // If `after` is set, the work starts when that event, of the GPU `after_on`, has passed.
  Event after;
  Device* after_on = nullptr;
  // Called once, when no local memory is in use any more. On success, the bytes are readable at
  // their destination.
  std::function<void(Work&)> finished;

  absl::Status status;

  // Nanoseconds since 1970. `started_ns` stays zero if no link has had the work.
  int64_t posted_ns = 0;
  int64_t started_ns = 0;

  // The rest is for the session and its links.
  uint64_t number = 0;
  Link* link = nullptr;
  Cursor cursor;
  int64_t in_flight = 0;
  bool queued = false;  // the work is in its link, with pieces left to start
};

using WorkPtr = std::shared_ptr<Work>;

}  // namespace mori::io
