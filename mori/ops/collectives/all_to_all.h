// The all-to-all on one node, with any counts. Only the two ranks of a pair know what passes
// between them, so each pair has as many rounds as it needs. If their inputs lie in the same
// symmetric allocation, each reads the other's in place. Otherwise chunks go through the exchange's
// slots.
#pragma once

#include <cstdint>

#include "mori/base/signature.h"
#include "mori/channel/sync/exchange.h"
#include "mori/ops/collectives/pieces.h"

namespace mori::collectives {

// What this rank sends to one peer and receives from it, in bytes from the start of the input and
// of the output.
struct PairSpans {
  Range send;
  Range receive;
};

struct AllToAllArgs {
  // The most peers of one launch, whose arguments are limited. Two ranks meet in the launch that
  // holds the sum of their numbers, modulo the size. With several launches, ranks that are in
  // another call may be found only at the deadline.
  static constexpr int kMaxPeers = 64;
  static int64_t ScratchBytes(int peers) { return peers * int64_t{7 * sizeof(int64_t)}; }

  ExchangeCall call;
  const char* input = nullptr;
  char* output = nullptr;
  uint64_t key = 0;  // the key of the input's allocation, or zero to have the input staged
  Region allocation;
  int64_t piece_bytes = 0;
  Peers peers{};
  Divisor peer_count;
  PairSpans spans[kMaxPeers] = {};
};

template <Worker W>
class AllToAll {
 public:
  MORI_DEVICE AllToAll(W& worker, const AllToAllArgs& args)
      : args_(args),
        exchange_(worker, args.call),
        pieces_(worker, args.piece_bytes),
        pairs_(reinterpret_cast<Pair*>(exchange_.scratch())) {}

  MORI_DEVICE void Run() {
    if (!exchange_.Begin()) return;
    exchange_.worker().BlockForEach(args_.peers.count, [&](int i) {
      pairs_[i] = {ShareOf(args_.spans[i].send), ShareOf(args_.spans[i].receive), {}};
    });
    MORI_NO_UNROLL
    for (int turn = 0; args_.key == 0 && turn < args_.peers.count; ++turn) {
      const int i = Staggered(exchange_.worker(), turn, args_.peer_count);
      if (PeerAt(i) != exchange_.rank()) Send(i, 0);
    }
    if (!Open()) return;
    MORI_NO_UNROLL
    for (int64_t round = 0; Step(round); ++round) {
      const auto goes_on = [&](int i) { return GoesOn(i, round); };
      if (!exchange_.RoundAmong(args_.peers, goes_on, AccessKind::kWrote)) return;
    }
  }

 private:
  enum Word : uint8_t { kKey, kOffset, kCounts };
  // This block's share of a pair's bytes, and the payloads of the peer's first flag.
  struct Pair {
    Range send;
    Range receive;
    uint64_t said[ExchangeLayout::kSignature];
  };
  static_assert(sizeof(Pair) == 7 * sizeof(int64_t));

  MORI_DEVICE bool Open() {
    const auto index = [&](int peer) {
      return exchange_.Wrap(peer + exchange_.size() - args_.peers.first);
    };
    const auto counts = [](Range first, Range second) {
      return SignatureOf(first.size(), second.size()) & ExchangeLayout::kPayloadMask;
    };
    const auto say = [&](int peer, int word) -> uint64_t {
      const int i = index(peer);
      if (word == kCounts) return counts(args_.spans[i].send, args_.spans[i].receive);
      if (word == kKey || args_.key == 0) return args_.key;
      return args_.input + pairs_[i].send.begin - args_.allocation.At(exchange_.rank(), 0);
    };
    const auto hear = [&](int peer, int word, uint64_t said) {
      pairs_[index(peer)].said[word] = said;
      return true;
    };
    const AccessKind kind = args_.key == 0 ? AccessKind::kWrote : AccessKind::kRead;
    // The counts mean something only once the signatures have matched.
    return exchange_.Round(args_.peers, kind, say, hear) &&
           exchange_.worker().BlockAll(args_.peers.count, [&](int i) {
             const PairSpans& spans = args_.spans[i];
             if (exchange_.worker().block() == 0) {
               KernelCounters& counters = *args_.call.context.CountersOf(PeerAt(i));
               W::Lane::Add(&counters.operations, 1);
               W::Lane::Add(&counters.bytes, spans.send.size());
             }
             return pairs_[i].said[kCounts] == counts(spans.receive, spans.send) ||
                    Raise<typename W::Lane>(args_.call.context, FaultKind::kOtherCounts, PeerAt(i),
                                            spans.send.size(), spans.receive.size());
           });
  }

  // Takes what `round` has brought, and fills the next round. Returns whether any pair needs a next
  // round.
  MORI_DEVICE bool Step(int64_t round) {
    bool more = false;
    MORI_NO_UNROLL
    for (int turn = 0; turn < args_.peers.count; ++turn) {
      const int i = Staggered(exchange_.worker(), turn, args_.peer_count);
      more = more || GoesOn(i, round);
      const Pair& pair = pairs_[i];
      const int peer = PeerAt(i);
      const int64_t chunk = ChunkIn(i, round);
      Range range = pair.receive;
      const char* from = args_.input + pair.send.begin;
      if (InPlace(i)) {
        if (round > 0) continue;
        if (peer != exchange_.rank()) from = args_.allocation.At(peer, pair.said[kOffset]);
      } else {
        range = chunk < 0 ? Range{} : PartOf(range, slot_bytes(), chunk);
        from = exchange_.Inbox(peer);
        Send(i, chunk + 1);
      }
      pieces_.Copy(args_.output + range.begin, from, range.size());
    }
    return more;
  }

  MORI_DEVICE void Send(int i, int64_t chunk) {
    const Range range = PartOf(pairs_[i].send, slot_bytes(), chunk);
    pieces_.Copy(exchange_.Outbox(PeerAt(i)), args_.input + range.begin, range.size());
  }

  // Whether pair `i` has a round after `round`. In place, the second round says that both ranks
  // have read.
  MORI_DEVICE bool GoesOn(int i, int64_t round) const {
    if (InPlace(i)) return round == 0 && PeerAt(i) != exchange_.rank();
    return (ChunkIn(i, round) + 1) * slot_bytes() <
           Max(pairs_[i].send.size(), pairs_[i].receive.size());
  }
  MORI_DEVICE bool InPlace(int i) const {
    return PeerAt(i) == exchange_.rank() || (args_.key != 0 && pairs_[i].said[kKey] == args_.key);
  }
  // The chunk that `round` carries for pair `i`, or -1. The first round carries one only if neither
  // rank has offered its input to be read in place.
  MORI_DEVICE int64_t ChunkIn(int i, int64_t round) const {
    return (args_.key | pairs_[i].said[kKey]) == 0 ? round : round - 1;
  }

  MORI_DEVICE Range ShareOf(Range span) const {
    const W& worker = exchange_.worker();
    return PartOf(span, RoundUp<int64_t>(DivideUp<int64_t>(span.size(), worker.blocks()), 512),
                  worker.block());
  }
  MORI_DEVICE int PeerAt(int i) const { return exchange_.PeerAt(args_.peers, i); }
  MORI_DEVICE int64_t slot_bytes() const { return exchange_.layout().slot_bytes(); }

  const AllToAllArgs& args_;
  Exchange<W> exchange_;
  PieceScheduler<W> pieces_;
  Pair* pairs_;
};

struct AllToAllKernel {
  using Args = AllToAllArgs;
  static constexpr const char* kName = "mori_all_to_all";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.call.context);
    AllToAll<W>(worker, args).Run();
  }
};

}  // namespace mori::collectives
