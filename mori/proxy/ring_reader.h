// The proxy's end of one ring: it takes commands in order, and they end in any order.
#pragma once

#include <array>
#include <span>
#include <utility>

#include "mori/kernels/cpu_lane.h"
#include "mori/queue/device/proxy_ring.h"

namespace mori::proxy {

class RingReader;

// A command that has been taken. Each of its holds keeps it from being done.
struct Ticket {
  RingReader* ring = nullptr;
  uint64_t number = 0;
};

class RingReader {
 public:
  explicit RingReader(queue::ProxySlots& slots) : slots_(slots) {}

  // Whether the next command has been committed, and then its header. An optional would go through
  // memory, which is slow.
  bool Peek(queue::ProxyHeader& header) const {
    header = HeaderOf(taken_);
    if (header.lap != queue::ProxySlots::LapOf(taken_)) return false;
    __builtin_prefetch(&slots_[taken_ + kAhead]);
    return true;
  }
  bool has_next() const { return IsCommitted(taken_); }
  queue::ProxyCommand& next() const { return slots_[taken_]; }
  // How many of the next command's bytes have been posted.
  int64_t& posted_bytes() { return posted_bytes_; }
  Ticket Take() {
    posted_bytes_ = 0;
    return {this, taken_++};
  }
  // How many commands must be done before none that has been committed names `memory`.
  uint64_t EndOfUse(std::span<const char> memory) const {
    for (uint64_t end = done_ + queue::ProxySlots::kDepth; end > done_; --end) {
      if (!IsCommitted(end - 1)) continue;
      const queue::ProxyOp op = HeaderOf(end - 1).op;
      if ((op == queue::ProxyOp::kPut || op == queue::ProxyOp::kGet) &&
          slots_[end - 1].words[0] - reinterpret_cast<uintptr_t>(memory.data()) < memory.size()) {
        return end;
      }
    }
    return 0;
  }
  uint64_t done() const { return done_; }

  void Hold(uint64_t number, int peer) {
    ++StateOf(number).holds;
    NoteHolder(number, peer);
  }
  // Sets the peer that a lane's wait for the command is blamed on.
  void NoteHolder(uint64_t number, int peer) { StateOf(number).peer = static_cast<uint16_t>(peer); }
  void Release(uint64_t number) { --StateOf(number).holds; }
  // In place of Release(), once the answer is in the slot. The command is done when its lane has
  // read the answer.
  void Answer(uint64_t number) {
    Release(number);
    StateOf(number).answered = true;
    queue::Commit<CpuLane>(slots_, number, {queue::ProxyOp::kAnswered});
    has_answered_ = true;
  }

  // Tells the lanes what is done. Returns whether there is news for them.
  bool Publish() {
    const uint64_t before = done_;
    for (; done_ < taken_ && StateOf(done_).holds == 0; ++done_) {
      State& state = StateOf(done_);
      if (state.answered && HeaderOf(done_).op != queue::ProxyOp::kReleased) break;
      state.answered = false;
    }
    if (done_ != before) CpuLane::StoreRelease(&slots_.done, done_);
    if (done_ < taken_) CpuLane::Store(&slots_.awaited_peer, StateOf(done_).peer);
    return std::exchange(has_answered_, false) || done_ != before;
  }
  // Tells the lanes that the ring's next command has to wait for `peer`.
  void Blame(int peer) { CpuLane::Store(&slots_.awaited_peer, peer); }

  // Whether Publish() would free a slot that a lane has released.
  bool has_released() const {
    return done_ < taken_ && HeaderOf(done_).op == queue::ProxyOp::kReleased;
  }

 private:
  // How many slots ahead to prefetch, since a GPU's writes are in no cache of this core.
  static constexpr int kAhead = 24;

  struct State {
    uint16_t holds = 0;
    uint16_t peer = 0;
    bool answered = false;
  };

  State& StateOf(uint64_t number) { return states_[number % states_.size()]; }
  bool IsCommitted(uint64_t number) const {
    return HeaderOf(number).lap == queue::ProxySlots::LapOf(number);
  }
  queue::ProxyHeader HeaderOf(uint64_t number) const {
    return BitCast<queue::ProxyHeader>(CpuLane::LoadAcquire(&slots_[number].commit));
  }

  queue::ProxySlots& slots_;
  uint64_t taken_ = 0;
  int64_t posted_bytes_ = 0;
  uint64_t done_ = 0;
  bool has_answered_ = false;
  std::array<State, queue::ProxySlots::kDepth> states_{};
};

}  // namespace mori::proxy
