// The second half of a dispatch across nodes: a rank goes through its node's lists, a chunk of each
// at a time, and copies its own rows from them. As a gateway it also keeps its ledgers.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/recv_epilogue.h"
#include "mori/ops/moe/internode/args.h"
#include "mori/ops/moe/internode/messenger.h"

namespace mori::moe {

// All blocks run it, on a scratch memory that RecvOffsets has cleared.
template <Worker W>
class ListReceiver {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE ListReceiver(Messenger<W> messenger, const InternodeDispatchArgs& args)
      : messenger_(messenger), args_(args), slot_(args.slot), features_(args.features) {
    features_.quantizes = false;  // the sender has quantized
  }

  MORI_DEVICE bool Run() const {
    RecvEpilogue<W> epilogue(worker(), args_, features_);
    epilogue.Prepare();
    messenger_.Enter(Phase::kAwaitBegin);
    if (!AwaitHeads()) return false;
    messenger_.Enter(Phase::kMove);
    if ((args_.may_overflow && !AllHaveRoom()) || !LayOutRows()) return false;
    epilogue.ProbeOldIds();
    if (!FetchAll()) return false;
    epilogue.ZeroPadding();
    worker().block() == 0 ? epilogue.Finish(messenger_.state().call, nullptr)
                          : epilogue.ClearLeftGap();
    return true;
  }

 private:
  // Labels are copied in these, whatever their types.
  struct __attribute__((may_alias)) Word {
    uint64_t bits;
  };

  // A word of scratch memory has a rank in its low bits, and another number above them.
  static constexpr int kRankBits = 10;
  static_assert(kMaxRanks <= 1 << kRankBits);
  static MORI_DEVICE int32_t Pack(int rank, int number) { return number << kRankBits | rank; }
  static MORI_DEVICE int RankIn(int32_t word) { return word & ((1 << kRankBits) - 1); }

  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE const MessageFormat& format() const { return args_.internode.list; }
  MORI_DEVICE int ranks() const { return slot_.context.size; }
  MORI_DEVICE int own_bins() const { return slot_.bins.per_rank.value(); }
  MORI_DEVICE RecvOffsets<W> offsets() const { return {worker(), args_, features_}; }
  MORI_DEVICE int32_t* sizes() const { return ScratchAt(worker(), args_.scratch.tokens); }
  MORI_DEVICE int32_t& FirstRow(int from, int local) const {
    return offsets().first_rows()[from * own_bins() + local];
  }

  MORI_DEVICE Inbox InboxOf(int from) const {
    const int32_t word = ScratchAt(worker(), args_.inboxes)[from];
    return {RankIn(word), word >> kRankBits};
  }
  MORI_DEVICE bool IsRailPeer(Inbox inbox) const {
    return inbox.holder == slot_.context.rank && inbox.box > 0;
  }
  MORI_DEVICE char* LedgerOf(Inbox inbox) const {
    return slot_.Local(args_.internode.boxes.Ledger(inbox.box));
  }
  MORI_DEVICE const int32_t* CountsOf(int from) const {
    return reinterpret_cast<const int32_t*>(messenger_.Message(format(), InboxOf(from)) +
                                            sizeof(MessageHead));
  }
  MORI_DEVICE char* RecordOf(int from, int record) const {
    return messenger_.Message(format(), InboxOf(from)) + format().RecordAt(record);
  }
  MORI_DEVICE Labels& LabelsIn(char* record) const {
    return *reinterpret_cast<Labels*>(record + format().labels);
  }

  MORI_DEVICE bool AwaitHeads() const {
    const bool leads = worker().block() == 0;
    const auto survey = [&] {
      for (int from = 0; from < ranks(); ++from) messenger_.MarkIfMissing(from);
    };
    return worker().BlockAll(ranks(), [&](int from) {
      const Inbox inbox = messenger_.ListOf(from);
      ScratchAt(worker(), args_.inboxes)[from] = Pack(inbox.holder, inbox.box);
      if (!messenger_.AwaitListInLane({from, Step::kBegin, leads}, inbox, survey)) return false;
      const int records = messenger_.ReadHeadInLane(from, messenger_.Message(format(), inbox));
      if (records < 0) return false;
      sizes()[from] = records;
      Lane::ScratchOr(&messenger_.state().longest, records);
      if (leads && IsRailPeer(inbox))
        reinterpret_cast<MessageHead*>(LedgerOf(inbox))->records = records;
      return true;
    });
  }

  // Sums all ranks' rows for the bins of the ranks `to`.
  MORI_DEVICE void AddTotals(Range to) const {
    const int first = static_cast<int>(to.begin) * own_bins();
    const int bins = static_cast<int>(to.size()) * own_bins();
    worker().BlockForEach(bins, [&](int i) { offsets().totals()[first + i] = 0; });
    worker().BlockForEach(ranks() * bins, [&](int i) {
      const int bin = first + i % bins;
      Lane::ScratchAdd(&offsets().totals()[bin], CountsOf(i / bins)[bin]);
    });
  }

  // Fails the communicator, before any row is written, if any rank has too little room. The blocks
  // share out the ranks.
  MORI_DEVICE bool AllHaveRoom() const {
    const Range share = Part(ranks(), DivideUp(ranks(), worker().blocks()), worker().block());
    AddTotals(share);
    if (offsets().LayOut(share)) return messenger_.Meet(Meeting::kChecked, worker().blocks());
    AddTotals({0, ranks()});
    return offsets().RefuseOverflow();
  }

  // Works out where each rank's rows start in each of this rank's bins.
  MORI_DEVICE bool LayOutRows() const {
    const int rank = slot_.context.rank;
    const int column =
        (args_.may_overflow ? rank : messenger_.topology().IndexOf(rank)) * own_bins();
    const Divisor per_rank = slot_.bins.per_rank;
    int32_t* const first_rows = offsets().first_rows();
    int32_t* const totals = offsets().totals() + rank * own_bins();
    worker().BlockForEach(slot_.bins.count, [&](int i) {
      first_rows[i] = CountsOf(i / per_rank)[column + i % per_rank];
    });
    ShareTasks(worker(), own_bins(), [&](int local) {
      const int32_t rows = worker().Scan(
          ranks(), [&](int from) { return first_rows[from * per_rank.value() + local]; },
          [&](int from, int32_t before) { first_rows[from * per_rank.value() + local] = before; });
      worker().ForEach(1, [&](int) { totals[local] = rows; });
    });
    worker().BlockSync();
    // Only the counts of a spoiled route can be too many here.
    if (!offsets().LayOut({rank, rank + 1})) return offsets().RefuseOverflow();
    // LayOut() has moved this rank's own rows to their bins.
    worker().BlockForEach(features_.by_expert ? slot_.bins.count : 0, [&](int i) {
      if (i / per_rank != rank) first_rows[i] += offsets().OwnBin(i % per_rank).first;
    });
    return true;
  }

  MORI_DEVICE bool FetchAll() const {
    const int step = format().chunk.value();
    MORI_NO_UNROLL
    for (int chunk = 0;;) {
      Fetch(chunk * step);
      const int next = ++chunk * step;
      if (worker().BlockAll(ranks(), [&](int from) { return sizes()[from] <= next; })) return true;
      if (!worker().BlockAll(ranks(), [&](int from) {
            return sizes()[from] <= next ||
                   messenger_.AwaitChunkInLane({from, Step::kFinish, worker().block() == 0},
                                               messenger_.Flag(format(), InboxOf(from), chunk), 0);
          })) {
        return false;
      }
    }
  }

  // Takes this block's share of the chunks that start at record `first`. Lanes first find the
  // records that this rank wants, so that no worker spends a trip to a peer on any other.
  MORI_DEVICE void Fetch(int first) const {
    BlockState& state = messenger_.state();
    const int span = Min(format().chunk.value(), static_cast<int>(state.longest) - first);
    const int candidates = ranks() * DivideUp(span, worker().blocks());
    int32_t* const marks = ScratchAt(worker(), args_.window);
    int32_t* const picks = marks + kWindowRecords;
    // A gateway has one more task for a record: to copy its labels to the ledger.
    const int tasks = args_.split.tasks.value() + 1;
    MORI_NO_UNROLL
    for (int begin = 0; begin < candidates; begin += kWindowRecords) {
      const int count = Min(kWindowRecords, candidates - begin);
      worker().BlockForEach(count, [&](int i) { marks[i] = Consider(begin + i, first, span); });
      if (worker().index() == 0) {
        const int picked = worker().Select(count, picks, [&](int i) { return marks[i]; });
        worker().ForEach(1, [&](int) { state.picked = picked; });
      }
      worker().BlockSync();
      ShareTasks(worker(), state.picked * tasks, [&](int task) {
        const int32_t pick = picks[task / tasks];
        Deliver(RankIn(pick), first + (pick >> kRankBits) - 1, task % tasks);
      });
    }
  }

  // The block's `i`th candidate, as its source and 1 + its place in the chunk, or zero if this rank
  // has no use for it. Neighbours are in different lists, so that all of the node's links are busy,
  // and each list is dealt out to all blocks.
  MORI_DEVICE int32_t Consider(int i, int first, int span) const {
    const int blocks = worker().blocks();
    const int from = (i + worker().block() + slot_.context.rank) % ranks();
    const int place = i / ranks() * blocks + (worker().block() + from) % blocks;
    if (place >= span || first + place >= sizes()[from]) return 0;
    const uint32_t own_bit = BitOf(messenger_.topology(), slot_.context.rank);
    const bool wanted =
        IsRailPeer(InboxOf(from)) || (LabelsIn(RecordOf(from, first + place)).ranks & own_bit) != 0;
    return wanted ? Pack(from, place + 1) : 0;
  }

  MORI_DEVICE void Deliver(int from, int index, int task) const {
    char* const record = RecordOf(from, index);
    Labels& labels = LabelsIn(record);
    if (task == args_.split.tasks.value()) {
      if (const Inbox inbox = InboxOf(from); IsRailPeer(inbox)) {
        const MessageFormat& ledger = args_.internode.ledger;
        auto* const to = reinterpret_cast<Word*>(LedgerOf(inbox) + ledger.RecordAt(index));
        const auto* const words = reinterpret_cast<const Word*>(&labels);
        worker().ForEach(static_cast<int>(ledger.record_bytes / sizeof(Word)),
                         [&](int i) { to[i] = words[i]; });
      }
      return;
    }
    const auto address_of = [&](Hop hop) {
      const int local = hop.bin - features_.first_own_bin(slot_);
      if (local < 0 || local >= own_bins() || hop.index >= slot_.capacity - FirstRow(from, local))
        return RowAddress{};
      return RowAddress{slot_.context.rank, FirstRow(from, local) + hop.index};
    };
    TokenBatch batch{.rank = from,
                     .tokens = record,
                     .scales = record + format().scales,
                     .ids = {labels.ids(slot_.top_k)},
                     .weights = labels.weights(slot_.top_k),
                     .hops = {labels.hops()}};
    if (from == slot_.context.rank && args_.LeavesOwnRows(messenger_.topology())) {
      batch.tokens = args_.batch.tokens + labels.token * args_.row_bytes;
      batch.scales = args_.batch.scales + labels.token * args_.scales.row_bytes;
    }
    TokenWriter<W>({worker(), slot_.context, slot_.region}, args_, features_)
        .Deliver(batch, 0, labels.token, task, address_of);
  }

  Messenger<W> messenger_;
  const InternodeDispatchArgs& args_;
  const Slot& slot_;
  Features features_;
};

}  // namespace mori::moe
