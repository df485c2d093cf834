// The stage of a hierarchical collective between nodes: the ranks of a rail, one on each node, send
// each other messages and fold them.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/internode/hierarchical_args.h"
#include "mori/ops/collectives/wide_steps.h"

namespace mori::collectives {

// What a round takes to the rail's rank on `node`. A negative node is none.
struct NodeMessage {
  int node;
  const char* from;
  int64_t bytes;
};

// All workers of a block make the calls. Those that write end with a barrier. On a rank that is on
// no rail in this call, they do nothing.
template <Worker W>
class RailStage {
 public:
  MORI_DEVICE RailStage(Exchanges<W>& exchanges, const HierarchicalArgs& args)
      : exchanges_(exchanges), args_(args) {}

  MORI_DEVICE char* Outbox(int index) const {
    return args_.call.region.Own(args_.call.context.rank,
                                 args_.outboxes + int64_t{index} * args_.cut.outbox_bytes);
  }
  // What the last round with `node` has brought.
  MORI_DEVICE const char* Inbox(int node) const {
    return exchanges_.rails().Inbox(exchanges_.LinkTo(node));
  }
  // The size of this rail's message of a chunk of the stream of `node`.
  MORI_DEVICE int64_t BytesOf(int node, int64_t chunk) const {
    const int portions = args_.cut.by_rank() ? exchanges_.topology().SizeOf(node) : 1;
    return args_.cut.Message(portions, args_.index, chunk).size();
  }
  // The size of such a message as a partial result.
  MORI_DEVICE int64_t Widened(int64_t bytes) const {
    return args_.cut.widens ? steps().Wide({0, bytes}).size() : bytes;
  }

  template <class MessageOf>
  MORI_DEVICE void Send(int count, MessageOf message_of) const {
    if (!args_.on_rail()) return;
    exchanges_.rails().Send(count, [&](int i) {
      const NodeMessage message = message_of(i);
      return RailMessage{LinkTo(message.node), message.from, message.bytes};
    });
  }
  template <class NodeOf>
  MORI_DEVICE bool Await(int count, NodeOf node_of) const {
    return !args_.on_rail() ||
           exchanges_.AwaitRails(count, [&](int i) { return LinkTo(node_of(i)); });
  }

  // Fills the block's list with row_of(i), for every `i` below `count`.
  template <class RowOf>
  MORI_DEVICE const void* const* List(int count, RowOf row_of) const {
    const void** const list = HierarchicalArgs::BlocksList(exchanges_.scratch());
    if (args_.on_rail()) worker().BlockForEach(count, [&](int i) { list[i] = row_of(i); });
    return list;
  }

  // Folds `count` partial results of a message of `bytes` in their order, or copies the only one.
  // The `last` fold of an average divides.
  MORI_DEVICE_COLD void Fold(void* to, const void* const* from, int count, int64_t bytes,
                             bool last) const {
    const Reduction& whole = args_.reduction;
    const bool wide = args_.cut.widens;
    const Reduction reduction{wide ? steps().wide_type() : whole.dtype, whole.op,
                              last ? whole.divisor : 1};
    ForPieces(bytes, [&](Range piece) {
      ReduceOrCopy(worker(), reduction, {&to, 1, from, count}, wide ? steps().Wide(piece) : piece);
    });
  }
  MORI_DEVICE void Widen(char* wide, const char* from, int64_t bytes) const {
    ForPieces(bytes, [&](Range piece) { steps().Widen(wide, from, piece); });
  }
  MORI_DEVICE void Narrow(char* to, const char* wide, int64_t bytes) const {
    ForPieces(bytes, [&](Range piece) { steps().Narrow(to, wide, piece); });
  }
  MORI_DEVICE void CopyNarrow(char* to, const char* from, int64_t bytes) const {
    ForPieces(bytes, [&](Range piece) { steps().CopyNarrow(to, from, piece); });
  }

 private:
  MORI_DEVICE W& worker() const { return exchanges_.worker(); }
  MORI_DEVICE WideSteps<W> steps() const { return {worker(), args_.reduction}; }
  MORI_DEVICE int LinkTo(int node) const { return node < 0 ? -1 : exchanges_.LinkTo(node); }

  // Shares out this block's part of a message of `bytes`.
  template <class Task>
  MORI_DEVICE void ForPieces(int64_t bytes, Task task) const {
    if (!args_.on_rail()) return;
    const Range share = Part(bytes, args_.cut.block_bytes, worker().block());
    ShareTasks(worker(), args_.cut.pieces.value(), [&](int i) {
      const Range piece = PartOf(share, args_.cut.piece_bytes, i);
      if (piece.size() > 0) task(piece);
    });
    worker().BlockSync();
  }

  Exchanges<W>& exchanges_;
  const HierarchicalArgs& args_;
};

}  // namespace mori::collectives
