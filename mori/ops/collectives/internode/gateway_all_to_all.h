// The all-to-all across nodes, with any counts. A rank packs all that it has for a node into one
// *stream*, and sends that to its gateway there, a message in each round. That node's ranks fetch
// their portions from the gateway's inbox. The stream for a rank's own node stays in its outbox.
//
// A stream starts with a head, which says how many rounds its sender needs and where each portion
// lies. Every rank reads the head of every other, so all have the same rounds.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/internode/exchanges.h"

namespace mori::collectives {

struct AllToAllCut {
  // The head of a stream has one entry for the rounds, and then one for each portion.
  static MORI_HOST_DEVICE int64_t HeadBytes(int portions) { return kMessageUnit * (1 + portions); }

  int64_t rounds = 1;  // what this rank's longest stream needs
  int32_t message_bytes = 0;
  int32_t piece_bytes = 0;
  Divisor pieces;  // in a message
  int32_t largest_node = 0;
};

struct GatewayAllToAllArgs : InternodeArgs {
  // A launch's arguments are limited. So with more ranks than this, earlier launches only store
  // spans in the workspace's table.
  static constexpr int kMaxSpans = 64;
  static int64_t TableBytes(int ranks) {
    return int64_t{sizeof(PairSpans)} * kMaxSpans * ((ranks - 1) / kMaxSpans);
  }
  // The scratch memory beyond that of the Exchanges.
  static int64_t PairBytes(int ranks) { return ranks * int64_t{3 * sizeof(int64_t)}; }

  AllToAllCut cut;
  const char* input = nullptr;
  char* output = nullptr;
  int64_t even_bytes = -1;  // what every pair has, or -1 if there are spans
  int64_t table = 0;        // where that starts in the region
  bool only_stores = false;
  int32_t first = 0;  // the rank of the first of the spans
  PairSpans spans[kMaxSpans] = {};
};

template <class W>
class GatewayAllToAll {
 public:
  MORI_DEVICE GatewayAllToAll(W& worker, const GatewayAllToAllArgs& args)
      : args_(args),
        exchanges_(worker, args),
        pairs_(reinterpret_cast<Pair*>(exchanges_.scratch())) {}

  MORI_DEVICE void Run() {
    if (args_.only_stores) {
      return worker().BlockForEach(GatewayAllToAllArgs::kMaxSpans,
                                   [&](int i) { table()[args_.first + i] = args_.spans[i]; });
    }
    if (!exchanges_.Begin(/*uses_rails=*/true)) return;
    LayOutStreams();
    Send(0);
    // A rank of this node that is in another call may never let the first round end.
    if (!exchanges_.MeetNode(AccessKind::kRead)) return;
    const PairSpans own = SpansOf(rank());
    CopyTogether(worker(), args_.output + own.receive.begin, args_.input + own.send.begin,
                 own.send.size());
    MORI_NO_UNROLL
    for (int64_t round = 0, sent = 1; round < sent; ++round) {
      if (!Receive(round)) return;
      while (sent <= round + args_.rails.window() && IsNeeded(sent)) Send(sent++);
    }
    exchanges_.rails().End();
  }

 private:
  using Lane = typename W::Lane;
  static constexpr int64_t kUnknown = INT64_MAX / 2;

  struct Pair {
    int64_t sent_at;       // where the portion for the peer lies in this rank's stream
    int64_t received_at;   // where this rank's lies in the peer's stream, once the head has said so
    uint64_t rounds : 56;  // what the peer needs
    uint64_t first : 8;    // the number of the call's first round on the link to the peer's gateway
  };
  static_assert(sizeof(Pair) == 3 * sizeof(int64_t));

  MORI_DEVICE W& worker() const { return exchanges_.worker(); }
  MORI_DEVICE const Topology& topology() const { return exchanges_.topology(); }
  MORI_DEVICE const AllToAllCut& cut() const { return args_.cut; }
  MORI_DEVICE int rank() const { return args_.call.context.rank; }
  MORI_DEVICE int size() const { return args_.call.context.size; }
  MORI_DEVICE PairSpans* table() const {
    return args_.call.region.template Own<PairSpans>(rank(), args_.table);
  }
  MORI_DEVICE PairSpans SpansOf(int peer) const {
    if (args_.even_bytes < 0)
      return peer < args_.first ? table()[peer] : args_.spans[peer - args_.first];
    const Range span{peer * args_.even_bytes, (peer + 1) * args_.even_bytes};
    return {span, span};
  }
  // A rank's own portion is in no stream.
  MORI_DEVICE int64_t StreamBytes(int peer, Range span) const {
    return peer == rank() ? 0 : span.size();
  }
  // The rank whose portion is `i`th in the stream for `node`. Ranks start at different ones, so
  // that all ranks of that node have bytes to fetch in each round.
  MORI_DEVICE int Receiver(int node, int i) const {
    return topology().RankAt(node, (args_.index + i) % topology().SizeOf(node));
  }
  MORI_DEVICE int64_t EndOfPortion(int peer) const {
    return pairs_[peer].sent_at + RoundUp(StreamBytes(peer, SpansOf(peer).send), kMessageUnit);
  }
  // The part of a stream that is in a piece of the message of `round`.
  MORI_DEVICE Range PieceOf(int64_t round, int piece) const {
    return PartOf({round * cut().message_bytes, (round + 1) * cut().message_bytes},
                  cut().piece_bytes, piece);
  }
  static MORI_DEVICE Range Common(Range piece, int64_t at, int64_t bytes) {
    return {Max(piece.begin, at), Min(piece.end, at + bytes)};
  }
  MORI_DEVICE char* Outbox(int of_rank, int node, int64_t round) const {
    const int64_t index = (round & (2 * args_.rails.window() - 1)) * args_.nodes + node;
    return args_.call.region.At(of_rank, args_.outboxes + index * cut().message_bytes);
  }
  // The message that `round` has brought to this node from `source`.
  MORI_DEVICE const char* MessageFrom(int source, int64_t round) const {
    if (topology().IsIntranode(source)) return Outbox(source, args_.node, round);
    return args_.call.region.At(
        topology().LocalGateway(source),
        args_.rails.Inbox(LinkOfRank(topology(), source, args_.node),
                          static_cast<uint32_t>(pairs_[source].first + round)));
  }

  MORI_DEVICE void LayOutStreams() const {
    worker().BlockForEach(args_.nodes, [&](int node) {
      int64_t at = AllToAllCut::HeadBytes(topology().SizeOf(node));
      MORI_NO_UNROLL
      for (int i = 0; i < topology().SizeOf(node); ++i) {
        const int peer = Receiver(node, i);
        pairs_[peer] = {at, kUnknown, 0, 0};
        at = EndOfPortion(peer);
        if (worker().block() != 0) continue;
        KernelCounters& counters = *args_.call.context.CountersOf(peer);
        Lane::Add(&counters.operations, 1);
        Lane::Add(&counters.bytes, SpansOf(peer).send.size());
      }
    });
  }

  MORI_DEVICE bool IsNeeded(int64_t round) const {
    return !worker().BlockAll(
        size(), [&](int peer) { return pairs_[peer].rounds <= static_cast<uint64_t>(round); });
  }

  // Fills the outboxes of `round`, and sends them. A rail peer that is not this rank's gateway gets
  // only the flag.
  MORI_DEVICE_COLD void Send(int64_t round) {
    Turns<W>(worker()).Share(int64_t{args_.nodes} * cut().pieces.value(), [&](int64_t task) {
      const auto i = static_cast<int>(task);
      Pack(i / cut().pieces, round, PieceOf(round, i % cut().pieces));
    });
    exchanges_.rails().Send(args_.rails.links(), [&](int link) {
      if (link % topology().peers_per_node != 0) return RailMessage{link};
      const int node = (args_.node + 1 + link / topology().peers_per_node) % args_.nodes;
      const int64_t stream = EndOfPortion(Receiver(node, topology().SizeOf(node) - 1));
      return RailMessage{link, Outbox(rank(), node, round),
                         Part(stream, cut().message_bytes, round).size()};
    });
  }

  MORI_DEVICE void Pack(int node, int64_t round, Range piece) const {
    const int portions = topology().SizeOf(node);
    char* const outbox = Outbox(rank(), node, round);
    const int64_t start = round * cut().message_bytes;
    const Range head = Common(piece, 0, AllToAllCut::HeadBytes(portions));
    worker().ForEach(head.size() / kMessageUnit, [&](int64_t i) {
      const int64_t at = head.begin + i * kMessageUnit;
      WordPair entry{{static_cast<uint64_t>(cut().rounds)}};
      if (at > 0) {
        const int peer = topology().RankAt(node, static_cast<int>(at / kMessageUnit) - 1);
        const PairSpans spans = SpansOf(peer);
        entry = {{static_cast<uint64_t>(pairs_[peer].sent_at),
                  SignatureOf(spans.send.size(), spans.receive.size())}};
      }
      Lane::StorePair(reinterpret_cast<uint64_t*>(outbox + (at - start)), entry);
    });
    MORI_NO_UNROLL
    for (int i = 0; i < portions; ++i) {
      const int peer = topology().RankAt(node, i);
      const Range span = SpansOf(peer).send;
      const int64_t at = pairs_[peer].sent_at;
      const Range bytes = Common(piece, at, StreamBytes(peer, span));
      if (bytes.size() <= 0) continue;
      Copy(worker(), outbox + (bytes.begin - start), args_.input + (span.begin + bytes.begin - at),
           bytes.size());
    }
  }

  // The first round within the node says that its ranks' messages have all come, and the second
  // that they have been read.
  MORI_DEVICE bool Receive(int64_t round) {
    if (!exchanges_.AwaitRails(args_.rails.links(), [](int link) { return link; }) ||
        !exchanges_.MeetNode(AccessKind::kWrote) ||
        !worker().BlockAll(size(), [&](int source) { return ReadHead(source, round); })) {
      return false;
    }
    // Sources with the same index have their bytes for this rank in the same rounds. They are
    // neighbours here, so that those bytes fall to all blocks.
    const int sources = cut().largest_node * args_.nodes;
    Turns<W>(worker()).Share(int64_t{sources} * cut().pieces.value(), [&](int64_t task) {
      const auto i = static_cast<int>(task);
      const int node = i / cut().pieces % args_.nodes;
      const int index = i / cut().pieces / args_.nodes;
      if (index < topology().SizeOf(node))
        Fetch(topology().RankAt(node, index), round, PieceOf(round, i % cut().pieces));
    });
    return exchanges_.MeetNode(AccessKind::kRead);
  }

  // Takes the entries of the head of `source` that are for this rank and have come in `round`.
  MORI_DEVICE bool ReadHead(int source, int64_t round) const {
    Pair& pair = pairs_[source];
    const auto entry_at = [&](int64_t at) {
      return Lane::LoadPair(reinterpret_cast<const uint64_t*>(MessageFrom(source, round) + at));
    };
    if (round == 0) {
      // The gateway has sent the first round, and sends no other before this one has been read.
      if (!topology().IsIntranode(source)) {
        pair.first = static_cast<uint8_t>(Lane::Load(args_.call.region.template At<uint64_t>(
            topology().LocalGateway(source),
            args_.rails.Rounds(LinkOfRank(topology(), source, args_.node)))));
      }
      pair.rounds = entry_at(0).words[0];
    }
    const int64_t at = AllToAllCut::HeadBytes(args_.index) - round * cut().message_bytes;
    if (at < 0 || at >= cut().message_bytes) return true;
    const WordPair entry = entry_at(at);
    const PairSpans spans = SpansOf(source);
    pair.received_at = static_cast<int64_t>(entry.words[0]);
    return entry.words[1] == SignatureOf(spans.receive.size(), spans.send.size()) ||
           Raise<Lane>(args_.call.context, FaultKind::kOtherCounts, source, spans.send.size(),
                       spans.receive.size());
  }

  MORI_DEVICE void Fetch(int source, int64_t round, Range piece) const {
    const Range span = SpansOf(source).receive;
    const int64_t at = pairs_[source].received_at;
    const Range bytes = Common(piece, at, StreamBytes(source, span));
    if (bytes.size() <= 0) return;
    Copy(worker(), args_.output + (span.begin + bytes.begin - at),
         MessageFrom(source, round) + (bytes.begin - round * cut().message_bytes), bytes.size());
  }

  const GatewayAllToAllArgs& args_;
  Exchanges<W> exchanges_;
  Pair* pairs_;
};

struct GatewayAllToAllKernel : InternodeKernel<GatewayAllToAll, GatewayAllToAllArgs> {
  static constexpr const char* kName = "mori_gateway_all_to_all";
};

}  // namespace mori::collectives
