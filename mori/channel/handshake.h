// The two exchanges around a collective kernel, which make any order of calls safe.
//
//   Open    Each rank tells every rank which call it is in, with a few numbers such as row counts.
//           That grants its buffers: all that its stream did before the call has ended.
//   Close   Each team tells every rank that it has finished with that rank's buffers. Team 0 waits
//           to hear that from all teams of all ranks, so no team waits for another of its own.
//
// Every word has one writer and carries the call's number. A rank cannot open call n + 1 before all
// have closed call n, and cannot close it before all have opened it. So no word is overwritten
// before it has been read, and none needs a second copy or a reset.
#pragma once

#include <cstdint>

#include "mori/base/divisor.h"
#include "mori/channel/channel.h"

namespace mori {

// Where a handshake keeps its words: at the start of each rank's part of a region, zero at first.
class HandshakeLayout {
 public:
  // The words of an opening. The call's numbers follow these two.
  static constexpr int kSignature = 0;
  static constexpr int kTeams = 1;
  static constexpr int kPreamble = 2;
  // How many calls have ended. Only its own rank uses it.
  static constexpr int64_t kCalls = 0;

  HandshakeLayout() = default;
  HandshakeLayout(int ranks, int values, int max_teams)
      : ranks_(ranks),
        words_(kPreamble + values),
        row_bytes_(RoundUp<int64_t>((kPreamble + values + max_teams) * kWord, 64)) {}

  int64_t bytes() const { return Opening(ranks_.value(), 0); }
  MORI_HOST_DEVICE const Divisor& ranks() const { return ranks_; }
  MORI_HOST_DEVICE const Divisor& words() const { return words_; }

  MORI_HOST_DEVICE int64_t Opening(int from, int word) const {
    return 128 + from * row_bytes_ + word * kWord;
  }
  MORI_HOST_DEVICE int64_t Closing(int from, int team) const {
    return Opening(from, words_.value() + team);
  }

  // The scratch memory that a Handshake needs, in 32-bit words, aligned to 8 bytes.
  MORI_HOST_DEVICE int scratch_words() const { return ranks_.value() + 3; }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);

  Divisor ranks_;
  Divisor words_;
  int64_t row_bytes_ = 0;
};

// What a team did between opening and closing.
enum class PeerAccess : uint8_t { kRead, kWrote };

// All workers of a launch make these calls, in this order. After a failure they must make no more,
// so peers are never told of work that was left undone.
template <Worker W>
class Handshake {
 public:
  using Lane = typename W::Lane;
  using Layout = HandshakeLayout;

  // Starts its loads early, so that other work hides them.
  MORI_DEVICE Handshake(Channels<W> channels, const Layout& layout, uint32_t* scratch)
      : channels_(channels), layout_(layout), scratch_(scratch) {
    if (channels.worker().index() != 0) return;
    calls_before_ = Lane::Load(channels.template Local<uint64_t>(Layout::kCalls));
    failed_ = Lane::Load(&channels.context().ControlOf(rank())->failed);
  }

  // Known after Announce(). It is kept in scratch memory, to leave the registers to the rows.
  MORI_DEVICE uint64_t call() const { return *reinterpret_cast<uint64_t*>(scratch_) + 1; }

  // Sends value(i) for each of the layout's numbers, even if the call has no use for them: a peer
  // in another call must get far enough to see the signature. Fails if the communicator has.
  template <class Value>
  MORI_DEVICE bool Announce(uint32_t signature, Value value) {
    W& worker = channels_.worker();
    if (!worker.TeamAll(1, [&](int) {
          *reinterpret_cast<uint64_t*>(scratch_) = calls_before_;
          team_bound() = 0;
          return failed_ == 0;
        })) {
      return false;
    }
    if (worker.team() != 0) return true;
    worker.TeamForEach(size() * layout_.words().value(), [&](int i) {
      const int word = i % layout_.words();
      uint32_t payload = word == Layout::kSignature ? signature : worker.teams();
      if (word >= Layout::kPreamble) payload = value(word - Layout::kPreamble);
      channels_.GrantInLane({i / layout_.words(), layout_.Opening(rank(), word)},
                            call() << 32 | payload);
    });
    if constexpr (Lane::kSleeps) {
      worker.TeamForEach(size(), [&](int peer) { channels_.RingInLane(peer); });
    }
    return true;
  }

  // Waits for every rank's announcement, and calls take(rank, i, value) for its first `values`
  // numbers. Fails if a rank has another signature.
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take) {
    return channels_.worker().TeamAll(size() * (Layout::kPreamble + values), [&](int i) {
      const int peer = i % layout_.ranks();
      const int word = i / layout_.ranks();
      uint32_t payload = 0;
      if (!channels_.WaitInLane(peer, layout_.Opening(peer, word), [&](uint64_t seen) {
            payload = static_cast<uint32_t>(seen);
            return seen >> 32 == static_cast<uint32_t>(call());
          })) {
        return false;
      }
      if (word >= Layout::kPreamble)
        take(peer, word - Layout::kPreamble, static_cast<int32_t>(payload));
      if (word == Layout::kTeams) {
        teams_of(peer) = payload;
        Lane::ScratchOr(&team_bound(), payload);
      }
      return word != Layout::kSignature || payload == signature ||
             Raise<Lane>(channels_.context(), FaultKind::kOtherCall, peer);
    });
  }

  MORI_DEVICE void Close(PeerAccess access) {
    W& worker = channels_.worker();
    if (access == PeerAccess::kWrote) Lane::FlushWrites();
    worker.TeamSync();
    worker.TeamForEach(size(), [&](int peer) {
      const Target word{peer, layout_.Closing(rank(), worker.team())};
      if (access == PeerAccess::kWrote) return channels_.SignalInLane(word, call());
      channels_.GrantInLane(word, call());
      channels_.RingInLane(peer);
    });
  }

  // For team 0 alone.
  MORI_DEVICE bool AwaitClose() {
    W& worker = channels_.worker();
    const bool closed = worker.TeamAll(size() * static_cast<int>(team_bound()), [&](int i) {
      const int peer = i % layout_.ranks();
      const int team = i / layout_.ranks();
      return team >= static_cast<int>(teams_of(peer)) ||
             channels_.WaitInLane(peer, layout_.Closing(peer, team),
                                  [&](uint64_t seen) { return seen == call(); });
    });
    // This rank's teams have closed too, so all of them have read the old number.
    worker.TeamForEach(closed ? 1 : 0, [&](int) {
      Lane::Store(channels_.template Local<uint64_t>(Layout::kCalls), call());
    });
    return closed;
  }

 private:
  MORI_DEVICE int rank() const { return channels_.context().rank; }
  MORI_DEVICE int size() const { return channels_.context().size; }
  // At least as many teams as any rank has.
  MORI_DEVICE uint32_t& team_bound() const { return scratch_[2]; }
  MORI_DEVICE uint32_t& teams_of(int peer) const { return scratch_[3 + peer]; }

  // A copy: an object that points into itself stays in memory on a GPU, and not in registers.
  Channels<W> channels_;
  const Layout& layout_;
  uint32_t* scratch_;
  uint64_t calls_before_ = 0;
  uint64_t failed_ = 0;
};

}  // namespace mori
