// Turns all ranks' counts into the row at which each rank's tokens start in each bin. Every block
// of every rank works out the same layout.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/dispatch_args.h"

namespace mori::moe {

template <Worker W>
class RecvOffsets {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE RecvOffsets(W& worker, const DispatchArgs& args, Features features)
      : worker_(worker), scratch_(args.scratch), slot_(args.slot), features_(features) {}

  // Zeroes the totals and offsets, and also the counts that this rank sends.
  MORI_DEVICE void Clear() {
    worker_.BlockForEach(scratch_.cleared_rows - scratch_.sent,
                         [&](int i) { ScratchAt(worker_, scratch_.sent)[i] = 0; });
  }

  // Counts the `rows` that rank `from` sends to `bin`. Single lanes call it. Lower ranks' rows come
  // first in a bin.
  MORI_DEVICE void Add(int from, int bin, int32_t rows) const {
    if (rows == 0) return;
    if (from < slot_.context.rank) Lane::ScratchAdd(&first_rows()[bin], rows);
    Lane::ScratchAdd(&totals()[bin], rows);
  }

  // Gives each bin its room. Fails the communicator if any rank has too little.
  MORI_DEVICE bool Settle() {
    if (!features_.capped || LayOut({0, slot_.context.size})) return true;
    return worker_.block() == 0 && RefuseOverflow();
  }
  // Gives the bins of `ranks` their room, and returns whether those ranks have enough.
  MORI_DEVICE bool LayOut(Range ranks) {
    ShareTasks(worker_, static_cast<int>(ranks.size()),
               [&](int i) { LayOutRank(static_cast<int>(ranks.begin) + i); });
    worker_.BlockSync();
    return *overflow() == 0;
  }
  // Fails the communicator because of the totals, and returns false.
  MORI_DEVICE bool RefuseOverflow() {
    worker_.BlockForEach(1, [&](int) { ReportOverflow(slot_, totals()); });
    return false;
  }

  // For each bin, the rows that all ranks send to it.
  MORI_DEVICE int32_t* totals() const { return ScratchAt(worker_, scratch_.totals); }
  // For each bin, where this rank's rows start. It is known after Settle().
  MORI_DEVICE int32_t* first_rows() const { return ScratchAt(worker_, scratch_.first_rows); }

  // The rows in this rank's bin `local`. They are known after Settle().
  MORI_DEVICE RowRun OwnBin(int local) const {
    return {features_.by_expert ? bin_starts()[local] : 0,
            totals()[features_.first_own_bin(slot_) + local]};
  }
  // Where the rows that this rank receives end. It is known after Settle().
  MORI_DEVICE int32_t received() const {
    return features_.by_expert ? bin_starts()[features_.own_bins(slot_)] : OwnBin(0).rows;
  }

 private:
  MORI_DEVICE int32_t* bin_starts() const { return ScratchAt(worker_, scratch_.bin_starts); }

  MORI_DEVICE uint32_t* overflow() const { return ScratchAt<uint32_t>(worker_, scratch_.overflow); }

  MORI_DEVICE void LayOutRank(int rank) const {
    const Bins& bins = slot_.bins;
    const int count = features_.own_bins(slot_);
    const bool own = rank == slot_.context.rank;
    const auto room = [&](int local) {
      const int32_t padded = bins.Padded(totals()[rank * count + local]);
      if (bins.fixed_rows > 0 && padded > bins.fixed_rows) Lane::ScratchOr(overflow(), 1);
      return bins.fixed_rows > 0 ? bins.fixed_rows : padded;
    };
    const int32_t end = worker_.Scan(count, room, [&](int local, int32_t start) {
      int32_t& first = first_rows()[rank * count + local];
      first = AddSizes(first, start);
      if (own) bin_starts()[local] = start;
    });
    worker_.ForEach(1, [&](int) {
      if (end > slot_.capacity) Lane::ScratchOr(overflow(), 1);
      if (own) bin_starts()[count] = end;
    });
  }

  // Names the rank that needs the most, so that a plan with that much room takes the same call.
  static MORI_DEVICE_COLD void ReportOverflow(const Slot& slot, const int32_t* totals) {
    const Bins& bins = slot.bins;
    const bool fixed = bins.fixed_rows > 0;
    int64_t needed = 0;
    int64_t most = 0;
    int neediest = 0;
    MORI_NO_UNROLL
    for (int bin = 0; bin < bins.count; ++bin) {
      if (fixed || bin % bins.per_rank == 0) needed = 0;
      needed += bins.Padded(totals[bin]);
      if (needed > most) most = needed, neediest = bin / bins.per_rank;
    }
    Raise<Lane>(slot.context, fixed ? FaultKind::kExpertOverflow : FaultKind::kRankOverflow,
                neediest, most, fixed ? bins.fixed_rows : slot.capacity);
  }

  W& worker_;
  const DispatchScratch& scratch_;
  const Slot& slot_;
  Features features_;
};

}  // namespace mori::moe
