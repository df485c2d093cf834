// The stages of a hierarchical collective within a node: from the ranks' inputs to the messages of
// each rail, and from messages to the ranks' outputs. Bytes pass through the Exchange's slots, in
// as many rounds as they need.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/internode/hierarchical_args.h"

namespace mori::collectives {

// The messages of one chunk for the streams of `count` nodes, from `first` on.
struct Messages {
  int64_t chunk;
  int first;
  int count = 1;
};

// All workers of a block make the calls, on all ranks of the node. Each ends with a barrier, and
// returns false if the communicator has failed.
template <Worker W>
class NodeStage {
 public:
  MORI_DEVICE NodeStage(Exchanges<W>& exchanges, const HierarchicalArgs& args)
      : exchanges_(exchanges), args_(args) {}

  // Makes the messages in consecutive outboxes, from `to` on. They are the reduction of the ranks'
  // inputs, or else a copy from the rank that has the bytes. There is a round even for no message.
  MORI_DEVICE_COLD bool Collect(Messages messages, char* to) {
    return ForBatches(messages, [&](const Batch& batch) {
      ForOtherRails(batch, [&](int rail, const Run& run) {
        if (args_.reduces || HolderOf(run) == args_.index)
          Copy(node().Outbox(rail) + run.in_slot, At(args_.input, run), run.bytes);
      });
      if (!exchanges_.MeetNode(AccessKind::kWrote)) return false;
      ForOwnRail(batch, [&](const Run& run) {
        Combine(to + (int64_t{run.message} * cut().outbox_bytes + run.in_message), run);
      });
      return true;
    });
  }

  // Hands the messages to the outputs that they belong in. The `i`th is at from[i].
  MORI_DEVICE_COLD bool Spread(Messages messages, const void* const* from) {
    return ForBatches(messages, [&](const Batch& batch) {
      ForOwnRail(batch, [&](const Run& run) {
        HandOut(static_cast<const char*>(from[run.message]) + run.in_message, run);
      });
      if (!exchanges_.MeetNode(AccessKind::kWrote)) return false;
      ForOtherRails(batch, [&](int rail, const Run& run) {
        if (Takes(args_.index, run))
          Copy(At(args_.output, run), node().Inbox(rail) + run.in_slot, run.bytes);
      });
      return true;
    });
  }

 private:
  // The pieces that one round carries, counted through the block's shares of all of the messages.
  struct Batch {
    Messages messages;
    int first;
    int count;
  };
  // The bytes of a piece that lie in one portion.
  struct Run {
    int message;  // which of the Messages
    int portion;
    int owner;  // which of its stream's portions
    int in_message;
    int in_slot;
    int bytes;
    int64_t in_portion;
  };

  MORI_DEVICE W& worker() const { return exchanges_.worker(); }
  MORI_DEVICE const Exchange<W, NodeRanks>& node() const { return exchanges_.node(); }
  MORI_DEVICE const HierarchicalCut& cut() const { return args_.cut; }
  MORI_DEVICE void** list() const {
    return args_.WorkersList(exchanges_.scratch(), worker().index());
  }
  static MORI_DEVICE char* At(const PortionsBuffer& buffer, const Run& run) {
    return buffer.data + (run.portion * buffer.step + run.in_portion);
  }

  // The index of the rank that has a run's bytes, in a call that does not reduce.
  MORI_DEVICE int HolderOf(const Run& run) const {
    return args_.broadcasts() ? args_.root_index : run.owner;
  }
  // Whether the output of the rank with `index` gets a run.
  MORI_DEVICE bool Takes(int index, const Run& run) const {
    if (cut().pattern == Pattern::kReduceScatter) return index == run.owner;
    return !args_.IsRoot(index);
  }

  template <class Body>
  MORI_DEVICE bool ForBatches(Messages messages, Body body) const {
    const int pieces = messages.count * cut().pieces.value();
    int first = 0;
    MORI_NO_UNROLL
    do {
      const int count = Min(cut().pieces_in_round, pieces - first);
      if (!body(Batch{messages, first, count})) return false;
      first += count;
    } while (first < pieces);
    worker().BlockSync();
    return true;
  }

  template <class Body>
  MORI_DEVICE void ForOwnRail(const Batch& batch, Body body) const {
    if (!args_.on_rail()) return;
    ShareTasks(worker(), batch.count, [&](int i) { ForRuns(batch, i, args_.index, body); });
  }

  // Neighbouring workers take different rails, since a GPU may have a link for each peer.
  template <class Body>
  MORI_DEVICE void ForOtherRails(const Batch& batch, Body body) const {
    const int others = cut().rails - (args_.on_rail() ? 1 : 0);
    ShareTasks(worker(), batch.count * others, [&](int i) {
      const int rail = (args_.index + 1 + Staggered(worker(), i, others)) % cut().rails;
      ForRuns(batch, i / others, rail, [&](const Run& run) { body(rail, run); });
    });
  }

  // Calls body(run) for the batch's piece `i` on `rail`, leaving out the padding.
  template <class Body>
  MORI_DEVICE void ForRuns(const Batch& batch, int i, int rail, Body body) const {
    const Topology& topology = exchanges_.topology();
    const int message = (batch.first + i) / cut().pieces;
    const int of_node = batch.messages.first + message;
    const bool by_rank = cut().by_rank();
    const Range whole =
        cut().Message(by_rank ? topology.SizeOf(of_node) : 1, rail, batch.messages.chunk);
    const Range piece = PartOf(PartOf(whole, cut().block_bytes, worker().block()),
                               cut().piece_bytes, (batch.first + i) % cut().pieces);
    if (piece.size() == 0) return;
    const int64_t padded = cut().padded_bytes();
    MORI_NO_UNROLL
    for (int owner = by_rank ? static_cast<int>(piece.begin / padded) : 0;
         owner * padded < piece.end; ++owner) {
      const int portion = by_rank ? topology.RankAt(of_node, owner) : of_node;
      const int64_t start = owner * padded;
      const int64_t begin = Max(piece.begin, start);
      const int64_t end =
          Min(piece.end, start + Part(cut().total_bytes, cut().portion_bytes, portion).size());
      if (end <= begin) continue;
      body(Run{message, portion, owner, static_cast<int>(begin - whole.begin),
               i * cut().piece_bytes + static_cast<int>(begin - piece.begin),
               static_cast<int>(end - begin), begin - start});
    }
  }

  // Makes a run of this rank's message from what the last round has brought.
  MORI_DEVICE void Combine(char* to, const Run& run) const {
    void** const list = this->list();
    const int count = args_.reduces ? args_.node_size : 1;
    worker().ForEach(count, [&](int i) {
      const int from = args_.reduces ? i : HolderOf(run);
      list[1 + i] = from == args_.index ? At(args_.input, run)
                                        : const_cast<char*>(node().Inbox(from)) + run.in_slot;
      if (i == 0) list[0] = to;
    });
    ReduceOrCopy(worker(), {args_.reduction.dtype, args_.reduction.op}, {list, 1, list + 1, count},
                 {0, run.bytes});
  }

  // Writes a run to this rank's output, and to the slots of the other ranks that take it.
  MORI_DEVICE void HandOut(const void* from, const Run& run) const {
    const int count = worker().Select(args_.node_size, list(), [&](int i) -> void* {
      const int to = Staggered(worker(), worker().index() + i, args_.node_size);
      if (!Takes(to, run)) return nullptr;
      return to == args_.index ? At(args_.output, run) : node().Outbox(to) + run.in_slot;
    });
    worker().CopyToMany(list(), count, from, int64_t{run.bytes});
  }

  MORI_DEVICE void Copy(char* to, const char* from, int64_t bytes) const {
    mori::Copy(worker(), to, from, bytes);
  }

  Exchanges<W>& exchanges_;
  const HierarchicalArgs& args_;
};

}  // namespace mori::collectives
