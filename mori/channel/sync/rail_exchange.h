// Rounds between ranks on different nodes. A rank has a *link* to each of its gateways and rail
// peers (see topology.h), and to no other rank.
//
// In a round, each end of a link sends the other one put, which may be empty, and one flag word.
// The rank's blocks count among themselves, and the last to arrive sends for all of them.
//
// A link has a *window* of w rounds in flight: a rank sends round n + w only when it has awaited
// round n, and has finished with that round's inbox. So the flag of round n + 2w comes from a peer
// that knows round n to have been read, and a link needs 2w inboxes. The count goes on from call to
// call, so any order of calls is safe, and nothing is ever reset. Every flag carries the call's
// signature.
#pragma once

#include <cstdint>

#include "mori/channel/access/net_channel.h"
#include "mori/channel/sync/exchange.h"
#include "mori/channel/sync/rail_exchange_layout.h"

namespace mori {

// The first link from `own_node` to the `other` node, which leads to a rank's gateway there. Links
// are numbered from the next node on, so nodes that send in that order start at different peers.
MORI_HOST_DEVICE int LinkBetween(const Topology& topology, int own_node, int other) {
  return (other - own_node - 1 + (other < own_node ? topology.nodes : 0)) * topology.peers_per_node;
}

// The link by which `rank` is known to its peers on another node.
MORI_HOST_DEVICE int LinkOfRank(const Topology& topology, int rank, int on_node) {
  return LinkBetween(topology, on_node, topology.NodeOf(rank)) +
         topology.IndexOf(rank) / topology.SizeOf(on_node);
}

// The rank at the other end of a link of `rank`, or -1 if that link is not used.
MORI_HOST_DEVICE int PeerOfLink(const Topology& topology, int rank, int link) {
  const int own_node = topology.NodeOf(rank);
  const int node = (own_node + 1 + link / topology.peers_per_node) % topology.nodes;
  const int further = link % topology.peers_per_node;
  if (further == 0) return topology.Gateway(rank, node);
  const int index = topology.IndexOf(rank) + further * topology.SizeOf(own_node);
  return index < topology.SizeOf(node) ? topology.RankAt(node, index) : -1;
}

// What a round takes to one peer. A negative link is none. `from` lies in the exchange's region,
// and is in use until the peer has sent a round that shows it to have awaited this one.
struct RailMessage {
  int link = -1;
  const char* from = nullptr;
  int64_t bytes = 0;
};

// One block's side of the rounds. All workers of all blocks make the same calls, and after a
// failure they must make no more.
template <Worker W>
class RailExchange {
 public:
  using Lane = typename W::Lane;
  using Layout = RailExchangeLayout;

  static_assert(Layout::kRingScratchBytes == kMaxRings * sizeof(uint32_t));

  // `call` gives the context and the region. `scratch` has the layout's scratch_bytes().
  MORI_DEVICE RailExchange(W& worker, const ExchangeCall& call, const Layout& layout, void* scratch)
      : worker_(worker),
        call_(call),
        layout_(layout),
        last_send_(static_cast<uint32_t*>(scratch)),
        links_(reinterpret_cast<Link*>(last_send_ + kMaxRings)),
        rings_(call.context.network->rings) {}

  // Loads the counts of rounds, and comes before every other call. No count changes before all
  // blocks have reached their first Send().
  MORI_DEVICE void Begin(const Topology& topology) {
    if (worker_.blocks() > 1) earlier_sends_ = Lane::Load(Word(layout_.Sends()));
    worker_.BlockForEach(kMaxRings, [&](int ring) { last_send_[ring] = 0; });
    worker_.BlockForEach(layout_.links(), [&](int i) {
      const auto rounds = static_cast<uint32_t>(Lane::Load(Word(layout_.Rounds(i))));
      const int rank = context().rank;
      const int peer = PeerOfLink(topology, rank, i);
      const int back = peer < 0 ? -1 : LinkOfRank(topology, rank, topology.NodeOf(peer));
      links_[i] = {peer, back, rounds, rounds, rounds};
    });
  }

  // Sends a round with message_of(i) for every `i` below `count`, once all blocks have called this.
  // It does not wait for them.
  template <class MessageOf>
  MORI_DEVICE void Send(int count, MessageOf message_of) {
    Lane::FlushWrites();  // the messages' bytes come before the arrival, and so before the puts
    worker_.BlockSync();
    const bool posts = ArrivesLast();
    ++sends_;
    worker_.BlockForEach(count, [&](int i) {
      const RailMessage message = message_of(i);
      if (!IsUsed(message.link)) return;
      const int ring = RingOf(++links_[message.link].sent);
      last_send_[ring] = static_cast<uint32_t>(sends_);
      if (posts) Post(ring, message);
    });
    if (!posts) return;
    // A CPU rank sends to all peers before it asks whether any bytes have left.
    if constexpr (kDrives<Lane>) NetChannel<Lane>(context(), 0).Push();
    // Any round may be the call's last, so each starts the flush that End() waits for.
    worker_.BlockForEach(rings_, [&](int ring) {
      if (last_send_[ring] == static_cast<uint32_t>(sends_)) StartFlush(ring);
    });
    if (worker_.blocks() == 1) return;
    worker_.BlockForEach(1, [&](int) {
      Lane::FetchAdd(Word(layout_.Sends()), 1);
      Lane::Wake(&context().OwnControl()->waker);
    });
  }

  // Waits for the next round of link_of(i), for every `i` below `count`. These are the links of the
  // oldest Send() that has not been awaited, and all of this rank's blocks have then reached it.
  template <class LinkOf>
  MORI_DEVICE bool Await(int count, LinkOf link_of) {
    worker_.BlockForEach(count, [&](int i) {
      if (const int link = link_of(i); IsUsed(link)) ++links_[link].awaited;
    });
    const uint64_t sends = earlier_sends_ + ++awaits_;
    return worker_.BlockAll(count, [&](int i) {
      const int link = link_of(i);
      return !IsUsed(link) || AwaitFlag(link);
    }) && (worker_.blocks() == 1 || worker_.BlockAll(1, [&](int) {
             return AwaitOwnBlocks(context(), Word(layout_.Sends()), sends);
           }));
  }

  // What the last Await() of `link` has brought. A barrier must come between its use and the next
  // Await().
  MORI_DEVICE const char* Inbox(int link) const {
    return call_.region.Own(context().rank, layout_.Inbox(link, links_[link].awaited));
  }

  // Follows the last Await(). Waits until all that was sent has left the machine, so that the next
  // call may overwrite it, and the process may end.
  MORI_DEVICE void End() const {
    if (worker_.block() != 0 || sends_ == 0) return;
    const int queues = context().network->direct == nullptr ? 0 : layout_.links();
    worker_.BlockForEach(rings_ + queues, [&](int i) {
      if (HasFailed<Lane>(context())) return;
      const NetChannel<Lane> net(context(), i);
      if (i < rings_) {
        if (last_send_[i] != 0) net.AwaitFlushes();
      } else if (const Link& link = links_[i - rings_]; link.sent != link.earlier) {
        net.FlushDirect(link.peer);
      }
    });
  }

 private:
  struct Link {
    int32_t peer;
    int32_t back;  // the link's number at the peer
    // The last rounds before this call, that was sent, and that was awaited.
    uint32_t earlier;
    uint32_t sent;
    uint32_t awaited;
  };
  static_assert(sizeof(Link) == Layout::kLinkScratchBytes);

  MORI_DEVICE const ChannelContext& context() const { return call_.context; }
  MORI_DEVICE uint64_t* Word(int64_t offset) const {
    return call_.region.Own<uint64_t>(context().rank, offset);
  }
  MORI_DEVICE bool IsUsed(int link) const { return link >= 0 && links_[link].peer >= 0; }
  static MORI_DEVICE bool IsOf(uint32_t round, uint64_t flag) {
    return flag >> ExchangeLayout::kPayloadBits == static_cast<uint8_t>(round);
  }

  MORI_DEVICE bool ArrivesLast() const {
    return worker_.blocks() == 1 || worker_.BlockAll(1, [&](int) {
      uint64_t* const arrivals = Word(layout_.Arrivals(static_cast<uint32_t>(sends_)));
      if (Lane::FetchAdd(arrivals, 1) + 1 < static_cast<uint64_t>(worker_.blocks())) return false;
      Lane::Store(arrivals, 0);  // no block uses the word again before it has awaited this send
      return true;
    });
  }

  // Rounds take the rings in turn, since each ring may have a connection of its own. An inbox
  // always has the same ring, so a put that is sent again after a failover cannot land on a later
  // round.
  MORI_DEVICE int RingOf(uint32_t round) const {
    return static_cast<int>(round & (2 * layout_.window() - 1) & (rings_ - 1));
  }

  // Beside direct queues a ring is usually unused, and their next flag would wait for its flush.
  MORI_DEVICE void StartFlush(int ring) const {
    const Network& network = *context().network;
    const RingProgress& progress = network.counters[ring];
    if (network.direct == nullptr ||
        Lane::LoadAcquire(&progress.quiet) != Lane::Load(&progress.ring.reserved)) {
      NetChannel<Lane>(context(), ring).StartFlush();
    }
  }

  MORI_DEVICE void Post(int ring, const RailMessage& message) const {
    const NetChannel<Lane> net(context(), ring);
    const Link& link = links_[message.link];
    const uint64_t key = call_.region.key;
    net.PutSignal({link.peer, key + layout_.Inbox(link.back, link.sent)}, message.from,
                  message.bytes, /*pageable=*/false,
                  {link.peer, key + layout_.Flag(link.back, link.sent)}, AtomicOp::kSwap,
                  uint64_t{link.sent} << ExchangeLayout::kPayloadBits | context().call.bits());
    Lane::Store(Word(layout_.Rounds(message.link)), link.sent);
  }

  MORI_DEVICE_COLD bool AwaitFlag(int link) const {
    const auto flag = [&](int of) { return Word(layout_.Flag(of, links_[of].awaited)); };
    const auto awaited = [&](int of) {
      return Awaited{links_[of].peer, Step::kRound, worker_.block() == 0,
                     links_[of].awaited - links_[of].earlier - 1};
    };
    const auto survey = [&] {
      for (int other = 0; other < layout_.links(); ++other) {
        const uint32_t round = links_[other].awaited;
        if (round != links_[other].earlier && !IsOf(round, Lane::Load(flag(other))))
          MarkMissing<Lane>(context(), awaited(other));
      }
    };
    uint64_t seen = 0;
    const auto ready = [&seen, round = links_[link].awaited](uint64_t value) {
      return IsOf(round, seen = value);
    };
    if (!WaitInLane<Lane>(context(), awaited(link), flag(link), ready, survey)) return false;
    const uint64_t signature = seen & ExchangeLayout::kPayloadMask;
    return signature == context().call.bits() ||
           Raise<Lane>(context(), FaultKind::kOtherCollective, links_[link].peer, signature);
  }

  // A block that is late is most likely waiting for another rank. So this wait names nobody, and
  // lasts twice the timeout, which leaves the error to that block.
  static MORI_DEVICE_COLD bool AwaitOwnBlocks(const ChannelContext& context, const uint64_t* word,
                                              uint64_t sends) {
    const Health& health = *context.health;
    uint64_t since = 0;
    while (!Spin<Lane>(context, word, [sends](uint64_t seen) { return seen >= sends; })) {
      if (Lane::Load(&health.stop) != 0)
        return GiveUp<Lane>(context, context.rank, {true, FaultKind::kNone});
      const uint64_t now = RunningTicks<Lane>(context);
      if (since == 0) since = now;
      if ((now - since) / 2 > Lane::Load(&health.timeout_ticks))
        return Raise<Lane>(context, FaultKind::kLate, context.rank);
    }
    return true;
  }

  W& worker_;
  const ExchangeCall& call_;
  const Layout& layout_;
  uint32_t* last_send_;  // for each ring, which of the call's sends last used it, counted from one
  Link* links_;
  int rings_;
  uint64_t earlier_sends_ = 0;
  uint64_t sends_ = 0;  // in this call
  uint64_t awaits_ = 0;
};

}  // namespace mori
