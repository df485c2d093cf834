// A gateway's work in a combine: it sums its node's rows for each record of its rail peers' lists,
// and sends the sums back.
//
// If the combine is of the slot's last dispatch, the lists are in the ledgers. The gateway then
// guesses that its rail peers weight their rows as it does, and sums before it has heard from them,
// so the combine crosses the network once. Their messages arrive meanwhile, and it sums again for
// any that wants something else. A rank takes only sums whose flags have its own SumMode.
#pragma once

#include <cstdint>

#include "mori/ops/moe/internode/node_rows.h"

namespace mori::moe {

// All blocks make the calls. Guess() or Hear() says what the next Serve() does.
template <Worker W>
class Gateway {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Gateway(Messenger<W> messenger, const InternodeCombineArgs& args)
      : messenger_(messenger), args_(args), slot_(args.slot) {}

  MORI_DEVICE void Guess(uint32_t mode) const {
    worker().BlockForEach(peers(), [&](int i) {
      requests()[i] = kNone;
      if (PeerAt(i) >= 0) Request(i, RecordsInLedger(i), mode);
    });
  }

  // Waits for the rail peers' lists. If the block has `guessed`, it did so with `own_mode`.
  MORI_DEVICE bool Hear(uint32_t own_mode, bool guessed) const {
    const MessageFormat& list = args_.internode.list;
    return worker().BlockAll(peers(), [&](int i) {
      const int peer = PeerAt(i);
      requests()[i] = kNone;
      if (peer < 0) return true;
      const Inbox inbox{slot_.context.rank, 1 + i};
      // A rail peer's list may follow its first sums, which wait for its node.
      const bool sums = topology().Gateway(slot_.context.rank, topology().NodeOf(peer)) == peer;
      const Awaited from{peer, sums ? Step::kReturnSums : Step::kBegin, worker().block() == 0};
      if (!messenger_.AwaitListInLane(from, inbox)) return false;
      const int records = messenger_.ReadHeadInLane(peer, messenger_.Message(list, inbox));
      if (records < 0) return false;
      const uint32_t mode = ModeIn(Lane::Load(messenger_.Flag(list, inbox, 0)));
      if (mode != own_mode) Lane::ScratchOr(&messenger_.state().differs, 1);
      if (mode != own_mode || !guessed)
        Request(i, (mode & SumMode::kListed) != 0 ? records : RecordsInLedger(i), mode);
      return true;
    });
  }

  // Waits until all sums of a wrong guess have landed. Later ones could overtake them.
  MORI_DEVICE bool Retract() const {
    return messenger_.Meet(Meeting::kGuessed, worker().blocks()) &&
           worker().BlockAll(1, [&](int) { return NetChannel<Lane>::Quiet(slot_.context); });
  }

  // Sums and sends, a chunk for one rail peer after another. Each node starts at another rail peer,
  // or all would send to one NIC first. Block 0 calls begun() after its first batch.
  template <class Begun>
  MORI_DEVICE bool Serve(Begun begun) const {
    const int chunk = args_.sums.chunk.value();
    const int step = RowsAreSums() ? chunk : args_.split.tokens_per_block;
    const int longest = static_cast<int>(messenger_.state().longest);
    const int batches = Max(1, DivideUp(Min(chunk, longest), step));
    const int start = topology().node * topology().peers_per_node;
    int turn = worker().block();
    MORI_NO_UNROLL
    for (int first = 0;; first += chunk, turn -= peers() * batches) {
      MORI_NO_UNROLL
      for (; turn < peers() * batches; turn += worker().blocks()) {
        const int begin = first + turn % batches * step;
        Serve((start + turn / batches) % peers(), {begin, Min(begin + step, first + chunk)});
        if (first == 0 && turn == 0) begun();
        messenger_.KeepMoving();
      }
      if (worker().BlockAll(peers(), [&](int i) { return RecordsFor(i) <= first + chunk; })) break;
    }
    messenger_.Flush();
    return messenger_.state().spoiled == 0;
  }

 private:
  static constexpr int32_t kNone = -1;

  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE const Topology& topology() const { return messenger_.topology(); }
  MORI_DEVICE NodeRows<W> rows() const { return {messenger_, args_}; }
  MORI_DEVICE int peers() const { return topology().max_rail_peers(); }
  MORI_DEVICE int PeerAt(int i) const { return topology().RailPeer(slot_.context.rank, i); }

  // For each rail index, its records and its SumMode, or kNone.
  MORI_DEVICE int32_t* requests() const { return ScratchAt(worker(), args_.requests); }
  MORI_DEVICE int RecordsFor(int i) const { return requests()[i] >> SumMode::kBits; }
  static MORI_DEVICE uint32_t ModeIn(uint64_t word) { return word % (1 << SumMode::kBits); }
  MORI_DEVICE void Request(int i, int records, uint32_t mode) const {
    requests()[i] = records << SumMode::kBits | static_cast<int32_t>(mode);
    Lane::ScratchOr(&messenger_.state().longest, records);
  }

  MORI_DEVICE char* LedgerOf(int i) const {
    return slot_.Local(args_.internode.boxes.Ledger(1 + i));
  }
  MORI_DEVICE int RecordsInLedger(int i) const {
    return reinterpret_cast<const MessageHead*>(LedgerOf(i))->records;
  }

  // Whether the expert output can be sent as it is. In the token layout, a rank that is alone on
  // its node has one row for each record, in their order. A NIC reaches only the combine buffer.
  MORI_DEVICE bool RowsAreSums() const {
    return !slot_.bins.by_expert && args_.sums.labels == 0 &&
           topology().SizeOf(topology().node) == 1 &&
           (!slot_.context.network->reorders_puts ||
            args_.output.rows == slot_.Local(slot_.areas.expert_output));
  }

  // Does those of the records `batch` that rail index `i` has.
  MORI_DEVICE void Serve(int i, Range batch) const {
    if (requests()[i] == kNone || (batch.begin > 0 && batch.begin >= RecordsFor(i))) return;
    batch.end = Min<int64_t>(batch.end, RecordsFor(i));
    Outgoing sums{1 + i, RecordsFor(i), ModeIn(requests()[i])};
    const bool as_they_are = RowsAreSums();
    const RowSplit& split = args_.split;
    const int tasks = as_they_are ? 0 : static_cast<int>(batch.size()) * split.tasks.value();
    ShareTasks(worker(), tasks, [&](int task) {
      Sum(sums, static_cast<int>(batch.begin) + task / split.tasks, task % split.tasks);
    });
    messenger_.Publish();
    worker().BlockForEach(1, [&](int) {
      if (as_they_are) {
        const int64_t row = rows().RowOf(PeerAt(i), {slot_.context.rank, 0}, sums.records);
        sums.rows = args_.output.rows + Max<int64_t>(row, 0) * split.row_bytes;
      }
      if (messenger_.state().spoiled != 0) return;
      if (batch.begin == 0) messenger_.WriteHeadInLane(args_.sums, sums);
      messenger_.CountInLane(args_.sums, sums, batch, /*head=*/batch.begin == 0);
    });
  }

  // Does task `task` for a record: a piece of its sum, or its weight gradients.
  MORI_DEVICE void Sum(Outgoing sums, int record, int task) const {
    const int from = PeerAt(sums.box - 1);
    const bool listed = (sums.mode & SumMode::kListed) != 0;
    const MessageFormat& format = listed ? args_.internode.list : args_.internode.ledger;
    char* const list = listed ? messenger_.Message(format, {slot_.context.rank, sums.box})
                              : LedgerOf(sums.box - 1);
    Labels& labels = *reinterpret_cast<Labels*>(list + format.RecordAt(record));
    char* const to = messenger_.Draft(args_.sums, sums.box) + args_.sums.RecordAt(record);
    if (task == args_.split.pieces) {
      return worker().ForEach(slot_.top_k, [&](int k) {
        const Hop hop = labels.hops()[k];
        if (rows().IsHere(hop))
          reinterpret_cast<float*>(to + args_.sums.labels)[k] = rows().Gradient(from, hop, k);
      });
    }
    const bool weighted = (sums.mode & SumMode::kUnweighted) == 0;
    const Range piece = args_.split.Piece(task);
    SumSlots(worker(), args_, to + piece.begin, piece.size(), [&](int k) {
      const Hop hop = labels.hops()[k];
      const float* const weight = weighted ? labels.weights(slot_.top_k) + k : nullptr;
      return rows().IsHere(hop) ? rows().Term(from, hop, weight, piece.begin) : WeightedRow{};
    });
  }

  Messenger<W> messenger_;
  const InternodeCombineArgs& args_;
  const Slot& slot_;
};

}  // namespace mori::moe
