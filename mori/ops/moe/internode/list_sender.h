// The first half of a dispatch across nodes: it routes this rank's tokens, and sends each node a
// list of those that it needs. A row is read and quantized once, for all lists.
#pragma once

#include <cstdint>

#include "mori/ops/moe/internode/args.h"
#include "mori/ops/moe/internode/node_lists.h"
#include "mori/ops/moe/routing/route_builder.h"

namespace mori::moe {

// Only the blocks that have tokens run it, on a scratch memory that RecvOffsets has cleared.
template <Worker W>
class ListSender {
 public:
  MORI_DEVICE ListSender(Messenger<W> messenger, const InternodeDispatchArgs& args)
      : messenger_(messenger), args_(args), slot_(args.slot) {}

  MORI_DEVICE bool Run() const {
    const Features features = args_.features;
    const RowSplit& own = args_.internode.own;
    if (!RouteBuilder<W>(worker(), args_, own, features).Run([](uint32_t) { return true; }) ||
        !lists().Number({slot_, messenger_.topology(), args_.route,
                         features.replay ? nullptr : &args_.expert_map, features})) {
      return false;
    }
    if (worker().block() == 0) WriteCounts();
    messenger_.Enter(Phase::kMove);
    lists().Send(/*keeps_own=*/true, /*mode=*/0, [&](Range tokens) {
      ShareTasks(worker(), static_cast<int>(tokens.size()) * own.tasks.value(), [&](int task) {
        Write(static_cast<int>(tokens.begin) + task / own.tasks, task % own.tasks);
      });
    });
    messenger_.Flush();
    CountCall(worker(), slot_, args_.row_bytes + args_.scales.row_bytes,
              [&](int bin) { return sent()[bin]; });
    return true;
  }

 private:
  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE NodeLists<W> lists() const { return NodeLists<W>(messenger_); }
  MORI_DEVICE const int32_t* sent() const { return ScratchAt(worker(), args_.scratch.sent); }

  // Writes this rank's rows for each bin to the route, and after the heads of the lists.
  MORI_DEVICE void WriteCounts() const {
    const int bins = slot_.bins.count;
    const int32_t* const rows = sent();
    RowRun* const routed = args_.route.sent;
    worker().BlockForEach(args_.features.replay ? 0 : bins,
                          [=](int bin) { routed[bin].rows = rows[bin]; });
    const Topology& topology = messenger_.topology();
    ShareTasks(worker(), topology.nodes, [&](int node) {
      auto* const counts = reinterpret_cast<int32_t*>(lists().ListFor(node) + sizeof(MessageHead));
      if (args_.may_overflow) return worker().ForEach(bins, [=](int i) { counts[i] = rows[i]; });
      const Divisor per_rank = slot_.bins.per_rank;
      const Topology nodes = topology;  // a copy, which the stores below cannot change
      worker().ForEach(topology.SizeOf(node) * per_rank.value(), [=](int i) {
        counts[i] = rows[nodes.RankAt(node, i / per_rank) * per_rank.value() + i % per_rank];
      });
    });
  }

  // Does task `task` for `token`: a piece of its row, its scales, or its labels.
  MORI_DEVICE void Write(int token, int task) const {
    const RowSplit& own = args_.internode.own;
    const TokenBatch& batch = args_.batch;
    if (task > own.pieces) return lists().WriteLabels(batch, token, /*keeps_own=*/true);
    const bool scales = task == own.pieces;
    const int64_t width = scales ? args_.scales.row_bytes : own.row_bytes;
    const Range piece = scales ? Range{0, width} : own.Piece(task);
    if (piece.size() == 0 || (scales && args_.features.quantizes)) return;
    const char* const from = (scales ? batch.scales : batch.tokens) + token * width + piece.begin;
    if (args_.features.quantizes) return Quantize(token, from, piece);
    const int64_t offset = scales ? args_.internode.list.scales : piece.begin;
    auto* const list = ListOf<void*>(worker(), slot_);
    const int count = worker().Select(slot_.top_k, list, [&](int k) -> void* {
      char* const record = RecordOf(token, k);
      return record == nullptr ? nullptr : record + offset;
    });
    worker().CopyToMany(list, count, from, piece.size());
  }

  MORI_DEVICE void Quantize(int token, const char* from, Range piece) const {
    const int64_t first = piece.begin / 2;
    auto* const list = ListOf<QuantizedRow>(worker(), slot_);
    const int count = worker().Select(slot_.top_k, list, [&](int k) {
      char* const record = RecordOf(token, k);
      if (record == nullptr) return QuantizedRow{};
      auto* const scales = reinterpret_cast<float*>(record + args_.internode.list.scales);
      return QuantizedRow{record + first, scales + first / kScaleGroup};
    });
    worker().QuantizeToMany(args_.quantizer, list, count, from, static_cast<int>(piece.size() / 2));
  }

  // The record to which slot `k` of `token` brings its row, or null.
  MORI_DEVICE char* RecordOf(int token, int k) const {
    return lists().RecordOf(token * slot_.top_k + k,
                            /*keeps_own=*/!args_.LeavesOwnRows(messenger_.topology()));
  }

  Messenger<W> messenger_;
  const InternodeDispatchArgs& args_;
  const Slot& slot_;
};

}  // namespace mori::moe
