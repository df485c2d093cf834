// Rounds between pairs of blocks on one node, which carry any amount of data through buffers of a
// fixed size. rail_exchange.h has the rounds between nodes.
//
// In a round, each of two blocks may fill its outbox to the other, sends a flag, and waits for the
// other's. It may then read its inbox until it sends its next flag to that peer. Even and odd
// rounds have buffers and flags of their own. So before a block fills round n + 2, it has seen the
// flag of round n + 1, which says that round n has been read. The count goes on from call to call,
// so any order of calls is safe, and nothing is ever reset.
//
// A call's first flag also says that all earlier work on the sender's stream has ended. Every flag
// carries the call's signature. So if each call's first round includes both neighbours, ranks that
// are in different calls find out at once.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mori/channel/access/peer_access.h"
#include "mori/channel/sync/exchange_layout.h"

namespace mori {

// What every kernel that uses an Exchange is given.
struct ExchangeCall {
  ChannelContext context;  // `context.call` is the signature
  Region region;
  ExchangeLayout layout;
  // To add to every peer's counters; negative if the kernel does its own counting.
  int64_t peer_bytes = 0;
  bool brief = false;  // whether no round carries more than ExchangeLayout::kBriefBytes
};

// `count` ranks, from `first` on in steps of `step`, wrapping around.
struct Peers {
  int first;
  int count = 1;
  int step = 1;
};

// The default `say` and `hear` of a round: sends zeros, and accepts any payload.
struct NoPayload {
  MORI_DEVICE uint64_t operator()(int /*peer*/, int /*word*/) const { return 0; }
  MORI_DEVICE bool operator()(int /*peer*/, int /*word*/, uint64_t /*said*/) const { return true; }
};

// The members of an exchange among all of a communicator's ranks. An exchange knows its members by
// their numbers from zero, and RankOf() gives a member's rank in the communicator.
struct AllRanks {
  static MORI_DEVICE int Own(const ChannelContext& context) { return context.rank; }
  static MORI_DEVICE int Count(const ChannelContext& context) { return context.size; }
  static MORI_DEVICE int RankOf(int member) { return member; }
};

// The members of an exchange within one of a communicator's nodes.
struct NodeRanks {
  MORI_DEVICE int Own(const ChannelContext& /*context*/) const { return own; }
  MORI_DEVICE int Count(const ChannelContext& /*context*/) const { return count; }
  MORI_DEVICE int RankOf(int member) const { return ranks[member]; }

  int own;
  int count;
  const int32_t* ranks;
};

// One block's side of the rounds. All workers of the block make the calls, and after a failure they
// must make no more.
template <Worker W, class Members = AllRanks>
class Exchange {
 public:
  using Lane = typename W::Lane;
  using Layout = ExchangeLayout;

  MORI_DEVICE Exchange(W& worker, const ExchangeCall& call, Members members = {})
      : access_(worker, call.context, call.region),
        call_(call),
        scratch_(reinterpret_cast<uint32_t*>(worker.scratch())),
        members_(members) {}

  MORI_DEVICE W& worker() const { return access_.worker(); }
  MORI_DEVICE const PeerAccess<W>& access() const { return access_; }
  MORI_DEVICE const Layout& layout() const { return call_.layout; }
  MORI_DEVICE int rank() const { return members_.Own(call_.context); }
  MORI_DEVICE int size() const { return members_.Count(call_.context); }
  // `peer` modulo the size, for a `peer` below twice the size.
  MORI_DEVICE int Wrap(int peer) const { return peer < size() ? peer : peer - size(); }
  MORI_DEVICE Peers Others() const { return {rank() + 1, size() - 1}; }
  MORI_DEVICE Peers Neighbours() const {
    return {Wrap(rank() + size() - 1), Min(2, size() - 1), 2};
  }
  MORI_DEVICE int PeerAt(Peers peers, int i) const { return Wrap(peers.first + i * peers.step); }

  // The block's scratch memory beyond the exchange's own.
  MORI_DEVICE char* scratch() const { return worker().scratch() + layout().scratch_bytes(); }

  // Loads the block's counts of rounds, and comes before every other call. Fails if the
  // communicator has.
  MORI_DEVICE bool Begin() {
    return worker().BlockAll(size() + 1, [&](int i) {
      const uint64_t failed = Lane::Load(&call_.context.ControlOf(call_.context.rank)->failed);
      const auto rounds = static_cast<uint32_t>(Lane::Load(Counter(layout().Rounds(block(), i))));
      heard(i) = earlier(i) = rounds;
      sent(i) = i == size() ? 0 : rounds;
      if (i == size() && block() == 0 && failed == 0 && call_.peer_bytes >= 0) {
        Lane::Add(&call_.context.CountersOfAll()->operations, 1);
        Lane::Add(&call_.context.CountersOfAll()->bytes, call_.peer_bytes);
      }
      return failed == 0;
    });
  }

  // A word in which the call's lanes can set bits. Begin() clears it.
  MORI_DEVICE uint32_t& marks() const { return sent(size()); }
  // How many earlier calls of this block used LL packets. It is known after Begin().
  MORI_DEVICE uint32_t packet_calls() const { return heard(size()); }

  // Where to put what the next round takes to `peer`, which is that peer's inbox itself.
  MORI_DEVICE char* Outbox(int peer) const { return Slot(rank(), peer, heard(peer) + 1); }
  // What the last round brought from `peer`.
  MORI_DEVICE const char* Inbox(int peer) const { return Slot(peer, rank(), heard(peer)); }
  // A slot that no peer uses.
  MORI_DEVICE char* Spare() const { return access_.Local(layout().Inbox(block(), rank(), 0)); }

  // Has one round with `peers`. The flags carry say(peer, word) in each word before the signature.
  // Fails if hear(peer, word, what that peer said) returns false.
  template <class Say = NoPayload, class Hear = NoPayload>
  MORI_DEVICE bool Round(Peers peers, AccessKind kind, Say say = {}, Hear hear = {}) {
    return RoundAmong(peers, [](int) { return true; }, kind, say, hear);
  }

  // Round(), with only those of the `peers` for whose index takes(i) holds.
  template <class Takes, class Say = NoPayload, class Hear = NoPayload>
  MORI_DEVICE bool RoundAmong(Peers peers, Takes takes, AccessKind kind, Say say = {},
                              Hear hear = {}) {
    if (kind == AccessKind::kWrote) Lane::FlushWrites();
    worker().BlockSync();
    access_.Enter(Phase::kRound);
    const int lanes = peers.count * Layout::kWords;
    access_.BlockSignalEach(lanes, [&](int i) {
      if (takes(i / Layout::kWords)) SendInLane(peers, i, kind, say);
    });
    const bool met = worker().BlockAll(
        lanes, [&](int i) { return !takes(i / Layout::kWords) || AwaitInLane(peers, i, hear); });
    access_.Enter(Phase::kMove);
    return met;
  }

  // The first half of a round, for each `i` below kWords times the number of peers, in
  // PeerAccess::BlockSignalEach().
  template <class Say = NoPayload>
  MORI_DEVICE void SendInLane(Peers peers, unsigned i, AccessKind kind, Say say = {}) {
    const int peer = PeerAt(peers, i / Layout::kWords);
    const int word = i % Layout::kWords;
    const uint32_t round = heard(peer) + 1;
    const PeerAddress flag{members_.RankOf(peer), layout().Flag(block(), rank(), round, word)};
    const uint64_t value = uint64_t{round} << Layout::kPayloadBits |
                           (word == Layout::kSignature ? signature() : say(peer, word));
    if (word != Layout::kSignature) return access_.GrantInLane(flag, value);
    sent(peer) = round;
    if (kind == AccessKind::kWrote) {
      access_.SignalInLane(flag, value);
    } else {
      access_.GrantInLane(flag, value);
      access_.WakeInLane(flag.rank);
    }
    Lane::Store(Counter(layout().Rounds(block(), peer)), round);
  }

  // The second half of a round, for each `i` that SendInLane() had.
  template <class Hear = NoPayload>
  MORI_DEVICE bool AwaitInLane(Peers peers, unsigned i, Hear hear = {}) {
    const int peer = PeerAt(peers, i / Layout::kWords);
    // The signature is sent last, and so comes first here.
    const int word = Layout::kSignature - i % Layout::kWords;
    const uint32_t round = sent(peer);
    const auto* flag = access_.template Local<uint64_t>(layout().Flag(block(), peer, round, word));
    uint64_t seen = 0;
    const auto ready = [&](uint64_t value) { return IsOf(round, seen = value); };
    if (!Glance<Lane>(call_.context, flag, ready)) [[unlikely]] {
      if constexpr (std::is_empty_v<Members>) {
        if (!AwaitLong(call_, scratch_, block(), peer, word)) return false;
      } else {
        if (!AwaitLong(call_, scratch_, block(), peer, word, members_)) return false;
      }
      seen = Lane::Load(flag);
    }
    const uint64_t payload = seen & Layout::kPayloadMask;
    if (word != Layout::kSignature) return hear(peer, word, payload);
    heard(peer) = round;
    if (payload == signature()) [[likely]]
      return true;
    return Raise<Lane>(call_.context, FaultKind::kOtherCollective, members_.RankOf(peer), payload);
  }

 private:
  enum : uint8_t { kHeard, kSent, kEarlier, kPerPeer = 4 };

  static MORI_DEVICE bool IsOf(uint32_t round, uint64_t word) {
    return word >> Layout::kPayloadBits == static_cast<uint8_t>(round);
  }
  // Members that have no state are not passed, since that would change the registers of the kernels
  // for one node.
  template <class... State>
  static MORI_DEVICE_COLD bool AwaitLong(const ExchangeCall& call, const uint32_t* scratch,
                                         int block, int peer, int word, State... state) {
    const Members members{state...};
    const auto round = [&](int rank) { return scratch[kPerPeer * rank + kSent]; };
    const auto flag = [&](int rank, int which) {
      return call.region.At<uint64_t>(call.context.rank,
                                      call.layout.Flag(block, rank, round(rank), which));
    };
    const auto begun = [&](int rank) { return round(rank) - scratch[kPerPeer * rank + kEarlier]; };
    // A rank that misses a round is known not to have begun only if that is a first round in which
    // all ranks meet.
    bool opens = true;
    MORI_NO_UNROLL
    for (int rank = 0; opens && rank < members.Count(call.context); ++rank)
      opens = rank == members.Own(call.context) || begun(rank) == 1;
    const auto awaited = [&](int rank) {
      return Awaited{members.RankOf(rank), opens ? Step::kBegin : Step::kRound,
                     block == 0 && word == Layout::kSignature, begun(rank) - 1};
    };
    const auto survey = [&] {
      for (int rank = 0; rank < members.Count(call.context); ++rank) {
        if (round(rank) != scratch[kPerPeer * rank + kHeard] &&
            !IsOf(round(rank), Lane::Load(flag(rank, Layout::kSignature)))) {
          MarkMissing<Lane>(call.context, awaited(rank));
        }
      }
    };
    const auto ready = [wanted = round(peer)](uint64_t seen) { return IsOf(wanted, seen); };
    return KeepWaiting<Lane>(call.context, awaited(peer), flag(peer, word), ready, survey);
  }

  MORI_DEVICE char* Slot(int from, int to, uint32_t round) const {
    if constexpr (Lane::kWidth == 1) {
      if (call_.brief) return At(to, layout().Brief(block(), from, round));
      // On a CPU, the outbox is the inbox that this rank read two rounds ago, whose lines its cache
      // still owns. Between cores that share no cache, that is up to three times as fast.
      if (round / 2 % 2 == 1) return At(from, layout().Inbox(block(), to, round));
    }
    return At(to, layout().Inbox(block(), from, round));
  }
  MORI_DEVICE char* At(int member, int64_t offset) const {
    return access_.PeerPointer({members_.RankOf(member), offset});
  }

  MORI_DEVICE uint64_t signature() const { return call_.context.call.bits(); }
  MORI_DEVICE int block() const { return worker().block(); }
  MORI_DEVICE uint64_t* Counter(int64_t offset) const {
    return access_.template Local<uint64_t>(offset);
  }
  // heard() is the last round that came from `peer`, and sent() the last that went to it. With two
  // counts, each half of a round writes the one that its other lanes do not read.
  MORI_DEVICE uint32_t& heard(int peer) const { return scratch_[kPerPeer * peer + kHeard]; }
  MORI_DEVICE uint32_t& sent(int peer) const { return scratch_[kPerPeer * peer + kSent]; }
  // How many rounds this block had with `peer` before this call.
  MORI_DEVICE uint32_t& earlier(int peer) const { return scratch_[kPerPeer * peer + kEarlier]; }

  PeerAccess<W> access_;
  const ExchangeCall& call_;
  uint32_t* scratch_;
  [[no_unique_address]] Members members_;
};

}  // namespace mori
