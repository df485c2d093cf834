// A combine across nodes, or either half of one.
//
//   send      Puts the expert output where this node can read it, and tells the node so.
//   receive   Waits for the node, serves as a gateway, and sums this rank's own tokens.
//
// A rank also sends each gateway a list, which has the call's signature and SumMode. It has records
// only if the gateway's ledger will not do: if the slot has since dispatched another route, or if
// the call has weights of its own. Only then do the sums have to wait for it.
#pragma once

#include <cstdint>

#include "mori/ops/moe/combine/output_stager.h"
#include "mori/ops/moe/internode/gateway.h"
#include "mori/ops/moe/internode/token_sums.h"

namespace mori::moe {

template <Worker W>
class InternodeCombiner {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE InternodeCombiner(W& worker, const InternodeCombineArgs& args)
      : messenger_(worker, args.slot, args.internode), args_(args), slot_(args.slot) {}

  MORI_DEVICE void Run() {
    const RouteHeader header = *args_.output.route.header;
    const uint32_t held = slot_.holding().dispatch;
    if (!messenger_.Begin([&] { return args_.signature + header.signature(); }) ||
        !worker().BlockAll(1, [&](int) { return args_.output.Check<Lane>(slot_, header); })) {
      return;
    }
    is_known_ = held == header.dispatch;
    mode_ = (args_.weights == nullptr ? SumMode::kUnweighted : 0) |
            (args_.has_own_weights || !is_known_ ? SumMode::kListed : 0);
    if (part() != CallPart::kReceive && !Send(header, held)) return;
    if (part() != CallPart::kSend && !Receive()) return;
    if (messenger_.End() && part() != CallPart::kSend && worker().block() == 0) Acknowledge();
  }

 private:
  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE const Topology& topology() const { return messenger_.topology(); }
  MORI_DEVICE NodeLists<W> lists() const { return NodeLists<W>(messenger_); }
  MORI_DEVICE const MessageFormat& list() const { return args_.internode.list; }
  MORI_DEVICE CallPart part() const { return args_.internode.part; }
  MORI_DEVICE bool has_tokens() const { return worker().block() < args_.internode.own_blocks; }
  MORI_DEVICE bool is_listed() const { return (mode_ & SumMode::kListed) != 0; }
  MORI_DEVICE bool guesses() const { return !is_listed() && messenger_.state().hesitates == 0; }
  // Nobody needs the lists of a whole call that guesses before its sums. Right after the first of
  // those, they share a packet with them.
  MORI_DEVICE bool sends_lists_late() const { return part() == CallPart::kWhole && guesses(); }
  MORI_DEVICE int node_size() const { return topology().SizeOf(topology().node); }
  MORI_DEVICE int RankAt(int index) const { return topology().RankAt(topology().node, index); }
  MORI_DEVICE bool Number() const {
    return lists().Number({slot_, topology(), args_.output.route});
  }

  MORI_DEVICE bool Send(const RouteHeader& header, uint32_t held) const {
    if (is_listed() && has_tokens()) {
      if (!Number()) return false;
      const TokenBatch batch{.weights = args_.weights, .hops = {args_.output.route.hops}};
      lists().Send(/*keeps_own=*/false, mode_, [&](Range tokens) {
        ShareTasks(worker(), static_cast<int>(tokens.size()), [&](int i) {
          lists().WriteLabels(batch, static_cast<int>(tokens.begin) + i, /*keeps_own=*/false);
        });
      });
    }
    if (!is_listed() && !sends_lists_late() && worker().block() == 0) SendEmptyLists();
    if (!sends_lists_late()) messenger_.Flush();
    return OpenToNode(header, held);
  }

  MORI_DEVICE void SendEmptyLists() const {
    worker().BlockForEach(topology().nodes - 1, [&](int i) {
      const int node = (topology().node + 1 + i) % topology().nodes;
      const Outgoing empty{Mailboxes::ForNode(topology(), topology().node, node), 0, mode_};
      messenger_.WriteHeadInLane(list(), empty);
      messenger_.CountInLane(list(), empty, {0, 0}, /*head=*/true);
    });
  }

  // This rank's list for its own node counts a record for each block that has rows to stage.
  MORI_DEVICE bool OpenToNode(const RouteHeader& header, uint32_t held) const {
    const int block = worker().block();
    const Outgoing own{0, args_.staged.copies() ? worker().blocks() : 1};
    if (block >= own.records) return true;
    if (args_.staged.copies()) {
      const OutputStager<W> stager(worker(), slot_, args_.output, args_.staged);
      if (!AwaitReaders(messenger_.progress().last_combine) || !stager.FindRuns(header, held))
        return false;
      messenger_.Enter(Phase::kMove);
      stager.CopyRows(header.received);
    }
    int32_t* const first_rows = NodeRows<W>(messenger_, args_).FirstRowsOf(slot_.context.rank);
    worker().BlockForEach(block == 0 ? slot_.bins.count : 0, [&](int i) {
      first_rows[i] = args_.output.route.sent[i].first;
      if (i == 0) messenger_.WriteHeadInLane(list(), own);
    });
    messenger_.Publish();
    worker().BlockForEach(1, [&](int) {
      messenger_.CountInLane(list(), own, {block, block + 1}, /*head=*/block == 0);
    });
    return true;
  }

  MORI_DEVICE bool Receive() const {
    const Gateway<W> gateway(messenger_, args_);
    if (guesses()) gateway.Guess(mode_);
    if (!AwaitNode()) return false;
    // The loop lets both rounds of serving share their code.
    MORI_NO_UNROLL
    for (bool has_heard = !guesses();; has_heard = true) {
      if (has_heard) {
        if (!Hear(gateway)) return false;
        if (guesses() && messenger_.state().differs == 0) break;
        if (guesses() && !gateway.Retract()) return false;
      }
      messenger_.Enter(Phase::kMove);
      const auto begun = [&] {
        if (!has_heard && sends_lists_late()) SendEmptyLists();
      };
      if (!gateway.Serve(begun)) return false;
      if (has_heard) break;
    }
    messenger_.Enter(Phase::kAwaitSums);
    return !has_tokens() || TokenSums<W>(messenger_, args_).Run(mode_);
  }

  // Waits for the rail peers, after the work that needs no other rank and so hides in that wait.
  MORI_DEVICE bool Hear(const Gateway<W>& gateway) const {
    CountCall(worker(), slot_, args_.split.row_bytes,
              [&](int bin) { return args_.output.route.sent[bin].rows; });
    const bool is_numbered = is_listed() && part() == CallPart::kWhole;
    if (has_tokens() && !is_numbered && !Number()) return false;
    messenger_.Enter(Phase::kAwaitSums);
    return gateway.Hear(mode_, guesses());
  }

  MORI_DEVICE bool AwaitNode() const {
    messenger_.Enter(Phase::kAwaitBegin);
    const auto survey = [&] {
      for (int i = 0; i < node_size(); ++i) messenger_.MarkIfMissing(RankAt(i));
    };
    return worker().BlockAll(node_size(), [&](int i) {
      const int from = RankAt(i);
      const Awaited awaited{from, Step::kBegin, worker().block() == 0};
      return messenger_.AwaitListInLane(awaited, {from, 0}, survey) &&
             messenger_.ReadHeadInLane(from, messenger_.Message(list(), {from, 0})) >= 0;
    });
  }

  // Waits until the node has read this rank's rows in call `call`.
  MORI_DEVICE bool AwaitReaders(uint64_t call) const {
    const auto* const acks = slot_.Local<uint64_t>(args_.internode.boxes.acks);
    return worker().BlockAll(node_size(), [&](int i) {
      const Awaited from{RankAt(i), Step::kReceive, worker().block() == 0};
      return messenger_.AwaitAtLeastInLane(from, acks + i, call);
    });
  }

  // Tells the node that this rank has read its rows. A whole call then waits to be told the same,
  // since its stream may go on to overwrite them.
  MORI_DEVICE void Acknowledge() const {
    const BlockState& state = messenger_.state();
    const PeerAccess<W> access(worker(), slot_.context, slot_.region);
    const int64_t ack =
        args_.internode.boxes.acks + int64_t{8} * topology().IndexOf(slot_.context.rank);
    access.BlockSignalEach(node_size(), [&](int i) {
      access.GrantInLane({RankAt(i), ack}, state.call);
      access.WakeInLane(RankAt(i));
      if (i != 0) return;
      Progress& progress = messenger_.progress();
      progress.last_combine = state.call;
      if (is_known_) progress.hesitates = is_listed() || state.differs != 0 ? 1 : 0;
    });
    if (part() == CallPart::kWhole) AwaitReaders(state.call);
  }

  Messenger<W> messenger_;
  const InternodeCombineArgs& args_;
  const Slot& slot_;
  bool is_known_ = false;  // whether the ledgers are of this call's route
  uint32_t mode_ = 0;
};

}  // namespace mori::moe
