// Rounds between pairs of teams, which carry any amount of data through buffers of a fixed size.
//
// In a round, each of two teams may fill its outbox to the other, sends a flag, and waits for the
// other's. It may then read its inbox until it sends its next flag to that peer. Even and odd
// rounds have buffers and flags of their own. So a team that fills round n + 2 has seen flag n + 1,
// which says that round n has been read. The count goes on from call to call, so any order of calls
// is safe, and nothing is ever reset.
//
// A call's first flag also says that all earlier work on the sender's stream has ended. Every flag
// carries the call's signature. So if each call's first round includes both neighbours, ranks that
// are in different calls find out at once.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"
#include "mori/channel/exchange_layout.h"

namespace mori {

// What every kernel that uses an Exchange is given.
struct ExchangeCall {
  ChannelContext context;  // its call is the signature
  Region region;
  ExchangeLayout layout;
  int64_t peer_bytes = 0;  // for the counters of every peer; negative if the kernel counts itself
  bool brief = false;      // whether no round carries more than ExchangeLayout::kBriefBytes
};

// `count` ranks, from `first` on in steps of `step`, wrapping around.
struct Peers {
  int first;
  int count = 1;
  int step = 1;
};

// Says nothing in a round, and accepts whatever it hears.
struct Silence {
  MORI_DEVICE uint64_t operator()(int /*peer*/, int /*word*/) const { return 0; }
  MORI_DEVICE bool operator()(int /*peer*/, int /*word*/, uint64_t /*said*/) const { return true; }
};

// All workers of a team make the calls. After a failure they must make no more.
template <Worker W>
class Exchange {
 public:
  using Lane = typename W::Lane;
  using Layout = ExchangeLayout;

  MORI_DEVICE Exchange(W& worker, const ExchangeCall& call)
      : channels_(worker, call.context, call.region),
        call_(call),
        scratch_(reinterpret_cast<uint32_t*>(worker.scratch())) {}

  MORI_DEVICE W& worker() const { return channels_.worker(); }
  MORI_DEVICE const Channels<W>& channels() const { return channels_; }
  MORI_DEVICE const Layout& layout() const { return call_.layout; }
  MORI_DEVICE int rank() const { return call_.context.rank; }
  MORI_DEVICE int size() const { return call_.context.size; }
  // For a number from 0 to twice the size.
  MORI_DEVICE int Wrap(int peer) const { return peer < size() ? peer : peer - size(); }
  MORI_DEVICE Peers Others() const { return {rank() + 1, size() - 1}; }
  MORI_DEVICE Peers Neighbours() const {
    return {Wrap(rank() + size() - 1), Min(2, size() - 1), 2};
  }
  MORI_DEVICE int PeerAt(Peers peers, int i) const { return Wrap(peers.first + i * peers.step); }

  // The team's scratch memory beyond the exchange's own.
  MORI_DEVICE char* scratch() const { return worker().scratch() + layout().scratch_bytes(); }

  // Comes first. Fails if the communicator has.
  MORI_DEVICE bool Begin() {
    return worker().TeamAll(size() + 1, [&](int i) {
      const uint64_t failed = Lane::Load(&call_.context.ControlOf(rank())->failed);
      const auto rounds = static_cast<uint32_t>(Lane::Load(Counter(layout().Rounds(team(), i))));
      heard(i) = earlier(i) = rounds;
      sent(i) = i == size() ? 0 : rounds;
      if (i == size() && team() == 0 && failed == 0 && call_.peer_bytes >= 0) {
        Lane::Add(&call_.context.TallyOfAll()->operations, 1);
        Lane::Add(&call_.context.TallyOfAll()->bytes, call_.peer_bytes);
      }
      return failed == 0;
    });
  }

  // Known after Begin(). The first is zero, for the call's lanes to set bits in.
  MORI_DEVICE uint32_t& marks() const { return sent(size()); }
  MORI_DEVICE uint32_t packet_calls() const { return heard(size()); }

  // The `bytes` that the next round takes to `peer`. For a mapped peer, they are its inbox itself.
  MORI_DEVICE char* Outbox(int peer, int64_t bytes) const {
    if (channels_.Maps(peer)) return Slot(rank(), peer, heard(peer) + 1);
    Lane::Store(Counter(layout().Filled(team(), peer)), bytes);
    return channels_.Local(layout().Outbox(team(), peer, heard(peer) + 1));
  }
  // What the last round brought.
  MORI_DEVICE const char* Inbox(int peer) const { return Slot(peer, rank(), heard(peer)); }
  // A slot that no peer uses.
  MORI_DEVICE char* Spare() const { return channels_.Local(layout().Inbox(team(), rank(), 0)); }

  // The flags carry say(peer, word) for each word before the signature. It fails if a
  // hear(peer, word, what that peer said) does.
  template <class Say = Silence, class Hear = Silence>
  MORI_DEVICE bool Round(Peers peers, PeerAccess access, Say say = {}, Hear hear = {}) {
    return RoundAmong(peers, [](int) { return true; }, access, say, hear);
  }

  // With only those of the peers for whose index takes(i) holds.
  template <class Takes, class Say = Silence, class Hear = Silence>
  MORI_DEVICE bool RoundAmong(Peers peers, Takes takes, PeerAccess access, Say say = {},
                              Hear hear = {}) {
    if (access == PeerAccess::kWrote) Lane::FlushWrites();
    worker().TeamSync();
    channels_.Enter(Phase::kRound);
    const int lanes = peers.count * Layout::kWords;
    worker().TeamForEach(lanes, [&](int i) {
      if (takes(i / Layout::kWords)) SendInLane(peers, i, access, say);
    });
    // Any round may be the call's last.
    if (!channels_.MapsAll()) {
      worker().TeamForEach(1, [&](int) { channels_.StartFlushInLane(); });
    }
    const bool met = worker().TeamAll(
        lanes, [&](int i) { return !takes(i / Layout::kWords) || AwaitInLane(peers, i, hear); });
    channels_.Enter(Phase::kMove);
    return met;
  }

  // The halves of a round, for each i below kWords for each peer. A team barrier lies between them.
  template <class Say = Silence>
  MORI_DEVICE void SendInLane(Peers peers, unsigned i, PeerAccess access, Say say = {}) {
    const int peer = PeerAt(peers, i / Layout::kWords);
    const int word = i % Layout::kWords;
    const uint32_t round = heard(peer) + 1;
    const Target flag{peer, layout().Flag(team(), rank(), round, word)};
    const uint64_t value = uint64_t{round} << Layout::kPayloadBits |
                           (word == Layout::kSignature ? signature() : say(peer, word));
    if (word != Layout::kSignature) return channels_.GrantInLane(flag, value);
    sent(peer) = round;
    if (!channels_.Maps(peer)) CarryOutbox(peer, round);
    if (access == PeerAccess::kWrote) {
      channels_.SignalInLane(flag, value);
    } else {
      channels_.GrantInLane(flag, value);
      channels_.RingInLane(peer);
    }
    Lane::Store(Counter(layout().Rounds(team(), peer)), round);
  }

  template <class Hear = Silence>
  MORI_DEVICE bool AwaitInLane(Peers peers, unsigned i, Hear hear = {}) {
    const int peer = PeerAt(peers, i / Layout::kWords);
    // The signature is sent last, and so comes first here.
    const int word = Layout::kSignature - i % Layout::kWords;
    const uint32_t round = sent(peer);
    const auto* flag = channels_.template Local<uint64_t>(layout().Flag(team(), peer, round, word));
    uint64_t seen = 0;
    const auto ready = [&](uint64_t value) { return IsOf(round, seen = value); };
    if (!Glance<Lane>(call_.context, flag, ready)) [[unlikely]] {
      if (!AwaitLong(call_, scratch_, team(), peer, word)) return false;
      seen = Lane::Load(flag);
    }
    const uint64_t payload = seen & Layout::kPayloadMask;
    if (word != Layout::kSignature) return hear(peer, word, payload);
    heard(peer) = round;
    if (payload == signature()) [[likely]]
      return true;
    return Raise<Lane>(call_.context, FaultKind::kOtherCollective, peer, payload);
  }

 private:
  enum : uint8_t { kHeard, kSent, kEarlier, kPerPeer = 4 };

  static MORI_DEVICE bool IsOf(uint32_t round, uint64_t word) {
    return word >> Layout::kPayloadBits == static_cast<uint8_t>(round);
  }
  static MORI_DEVICE_COLD bool AwaitLong(const ExchangeCall& call, const uint32_t* scratch,
                                         int team, int peer, int word) {
    const auto round = [&](int rank) { return scratch[kPerPeer * rank + kSent]; };
    const auto flag = [&](int rank, int which) {
      return call.region.At<uint64_t>(call.context.rank,
                                      call.layout.Flag(team, rank, round(rank), which));
    };
    const auto begun = [&](int rank) { return round(rank) - scratch[kPerPeer * rank + kEarlier]; };
    // Only if all ranks meet in the first round is one that misses it known not to have begun.
    bool opens = true;
    MORI_NO_UNROLL
    for (int rank = 0; opens && rank < call.context.size; ++rank)
      opens = rank == call.context.rank || begun(rank) == 1;
    const auto awaited = [&](int rank) {
      return Awaited{rank, opens ? Step::kBegin : Step::kRound,
                     team == 0 && word == Layout::kSignature, begun(rank) - 1};
    };
    const auto survey = [&] {
      for (int rank = 0; rank < call.context.size; ++rank) {
        if (round(rank) != scratch[kPerPeer * rank + kHeard] &&
            !IsOf(round(rank), Lane::Load(flag(rank, Layout::kSignature)))) {
          MarkMissing<Lane>(call.context, awaited(rank));
        }
      }
    };
    const auto ready = [wanted = round(peer)](uint64_t seen) { return IsOf(wanted, seen); };
    return KeepWaiting<Lane>(call.context, awaited(peer), flag(peer, word), ready, survey);
  }

  MORI_DEVICE void CarryOutbox(int peer, uint32_t round) const {
    uint64_t* const filled = Counter(layout().Filled(team(), peer));
    const auto bytes = static_cast<int64_t>(Lane::Load(filled));
    if (bytes == 0) return;
    channels_.CarryInLane({peer, layout().Inbox(team(), rank(), round)},
                          channels_.Local(layout().Outbox(team(), peer, round)), bytes);
    Lane::Store(filled, 0);
  }

  MORI_DEVICE char* Slot(int from, int to, uint32_t round) const {
    if constexpr (Lane::kWidth == 1) {
      if (!channels_.Maps(from)) return channels_.Local(layout().Inbox(team(), from, round));
      if (call_.brief) return channels_.PeerPointer({to, layout().Brief(team(), from, round)});
      // A CPU's outbox is the inbox that it read two rounds ago, whose lines its cache still owns.
      // Between cores that share no cache, that is up to three times as fast.
      if (round / 2 % 2 == 1)
        return channels_.PeerPointer({from, layout().Inbox(team(), to, round)});
    }
    return channels_.PeerPointer({to, layout().Inbox(team(), from, round)});
  }

  MORI_DEVICE uint64_t signature() const { return call_.context.call.bits(); }
  MORI_DEVICE int team() const { return worker().team(); }
  MORI_DEVICE uint64_t* Counter(int64_t offset) const {
    return channels_.template Local<uint64_t>(offset);
  }
  // The last round that each peer has been heard from in, and sent to. With two copies, each half
  // of a round writes the one that its other lanes do not read.
  MORI_DEVICE uint32_t& heard(int peer) const { return scratch_[kPerPeer * peer + kHeard]; }
  MORI_DEVICE uint32_t& sent(int peer) const { return scratch_[kPerPeer * peer + kSent]; }
  // Its rounds before this call.
  MORI_DEVICE uint32_t& earlier(int peer) const { return scratch_[kPerPeer * peer + kEarlier]; }

  Channels<W> channels_;
  const ExchangeCall& call_;
  uint32_t* scratch_;
};

}  // namespace mori
