// The two exchanges around a collective kernel, which make any order of calls safe.
//
//   Open    Each rank tells every rank which call it is in, with a few numbers such as row counts.
//           That grants its buffers: all that its stream did before the call has ended.
//   Close   Each rank tells every rank that it has finished with that rank's buffers.
//
// Every word has one writer and carries the call's number. A rank cannot open call n + 1 before all
// have closed call n, and cannot close it before all have opened it. So no word is overwritten
// before it has been read, and none needs a second copy or a reset.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"

namespace mori {

// Where a handshake keeps its words in each rank's part of a region, which starts as zeros.
class HandshakeLayout {
 public:
  HandshakeLayout() = default;
  // Takes the start of the region. Every call sends `values` numbers.
  HandshakeLayout(int ranks, int values)
      : values_(values), row_bytes_(RoundUp<int64_t>((values + 2) * kWord, 64)), ranks_(ranks) {}

  int64_t bytes() const { return kStateBytes + ranks_ * row_bytes_; }
  MORI_HOST_DEVICE int values() const { return values_; }

  // Only the owner uses these two.
  static constexpr int64_t kCalls = 0;
  static constexpr int64_t kArrivals = 128;

  // Word 0 has the signature, and the others the numbers.
  MORI_HOST_DEVICE int64_t Opening(int from, int word) const {
    return kStateBytes + from * row_bytes_ + word * kWord;
  }
  MORI_HOST_DEVICE int64_t Closing(int from) const { return Opening(from, values_ + 1); }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);
  static constexpr int64_t kStateBytes = 256;

  int values_ = 0;
  int64_t row_bytes_ = 0;
  int ranks_ = 0;
};

// What a rank did between Open() and Close().
enum class PeerAccess : uint8_t { kRead, kWrote };

// All workers of a launch make these calls. After a failure they must make no more.
template <Worker W>
class Handshake {
 public:
  using Lane = typename W::Lane;

  // Starts its loads early, so that other work hides them.
  MORI_DEVICE Handshake(Channels<W> channels, const HandshakeLayout& layout)
      : channels_(channels),
        layout_(layout),
        calls_before_(Lane::Load(channels.template Local<uint64_t>(HandshakeLayout::kCalls))),
        failed_(HasFailed<Lane>(channels.context())) {}

  MORI_DEVICE uint32_t call() const { return static_cast<uint32_t>(calls_before_ + 1); }

  // Sends value(i) for each of the layout's numbers. Fails if the communicator has.
  template <class Value>
  MORI_DEVICE bool Announce(uint32_t signature, Value value) {
    W& worker = channels_.worker();
    if (!worker.TeamAll(1, [&](int) { return !failed_; })) return false;
    if (worker.team() != 0) return true;
    const int words = layout_.values() + 1;
    worker.TeamForEach(size() * words, [&](int i) {
      const int word = i % words;
      const auto payload = word == 0 ? signature : static_cast<uint32_t>(value(word - 1));
      channels_.GrantInLane({i / words, layout_.Opening(rank(), word)}, Tagged(payload));
    });
    RingAll();
    return true;
  }

  // Waits for every rank's announcement, and calls take(rank, i, value) for its first `values`
  // numbers. Fails if a rank has another signature.
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take) {
    return channels_.worker().TeamAll(size() * (values + 1), [&](int i) {
      const int peer = i / (values + 1);
      const int word = i % (values + 1);
      uint32_t payload = 0;
      if (!Await(peer, layout_.Opening(peer, word), payload)) return false;
      if (word > 0) take(peer, word - 1, static_cast<int32_t>(payload));
      return word > 0 || payload == signature ||
             Raise<Lane>(channels_.context(), FaultKind::kOtherCall, peer);
    });
  }

  // Returns true in the one team that finishes last, which must then call Close(). A team that has
  // failed never arrives, so peers are never told of work that was left undone.
  MORI_DEVICE bool ArriveLast() {
    W& worker = channels_.worker();
    Lane::FlushWrites();
    worker.TeamSync();
    if (worker.teams() == 1) return true;
    return worker.TeamAll(1, [&](int) {
      auto* arrivals = channels_.template Local<uint64_t>(HandshakeLayout::kArrivals);
      // Releases this team's accesses to the last one, which acquires them.
      if (Lane::FetchAdd(arrivals, 1) + 1 != static_cast<uint64_t>(worker.teams())) return false;
      Lane::Store(arrivals, 0);
      return true;
    });
  }

  MORI_DEVICE bool Close(PeerAccess access) {
    W& worker = channels_.worker();
    worker.TeamForEach(size(), [&](int peer) {
      const Target word{peer, layout_.Closing(rank())};
      if (access == PeerAccess::kWrote) {
        channels_.SignalInLane(word, Tagged(0));
      } else {
        channels_.GrantInLane(word, Tagged(0));
        channels_.RingInLane(peer);
      }
      if (peer == 0)
        Lane::Store(channels_.template Local<uint64_t>(HandshakeLayout::kCalls), call());
    });
    return worker.TeamAll(size(), [&](int peer) {
      uint32_t payload = 0;
      return Await(peer, layout_.Closing(peer), payload);
    });
  }

 private:
  MORI_DEVICE int rank() const { return channels_.context().rank; }
  MORI_DEVICE int size() const { return channels_.context().size; }
  MORI_DEVICE uint64_t Tagged(uint32_t payload) const { return uint64_t{call()} << 32 | payload; }

  MORI_DEVICE bool Await(int peer, int64_t offset, uint32_t& payload) const {
    return channels_.WaitInLane(peer, offset, [&](uint64_t word) {
      payload = static_cast<uint32_t>(word);
      return word >> 32 == call();
    });
  }

  MORI_DEVICE void RingAll() {
    if constexpr (Lane::kSleeps) {
      channels_.worker().TeamForEach(size(), [&](int peer) { channels_.RingInLane(peer); });
    }
  }

  // A copy: an object that points into itself stays in memory on a GPU, and not in registers.
  Channels<W> channels_;
  const HandshakeLayout& layout_;
  uint64_t calls_before_;
  bool failed_;
};

}  // namespace mori
