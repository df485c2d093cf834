// Copies what peers will read in a combine to where they can reach it.
#pragma once

#include <cstdint>

#include "mori/ops/moe/combine/combine_args.h"
#include "mori/ops/moe/run_copier.h"

namespace mori::moe {

// How many runs of rows are copied: two for each of this rank's bins, around its own tokens' rows.
MORI_HOST_DEVICE int StagedRuns(const Slot& slot) { return 2 * slot.bins.per_rank.value(); }

// All workers of a launch make the calls. It uses the scratch memory of a RunCopier.
template <Worker W>
class OutputStager {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE OutputStager(W& worker, const Slot& slot, const ExpertOutput& output,
                           const StagedRows& staged)
      : worker_(worker), slot_(slot), output_(output), staged_(staged) {}

  // Checks the route and fills the copier's runs. `held` is the dispatch that the views hold. A
  // whole combine reads this rank's own rows in place, so the runs leave them out.
  MORI_DEVICE bool FindRuns(const RouteHeader& header, uint32_t held) const {
    const RouteView& route = output_.route;
    return worker_.BlockAll(slot_.bins.per_rank.value(), [&](int local) {
      const RowRun all = route.own_bins[local];
      const RowRun own = staged_.lends_own
                             ? RowRun{all.first, 0}
                             : route.sent[slot_.context.rank * slot_.bins.per_rank.value() + local];
      if (!output_.Check<Lane>(slot_, header)) return false;
      if (staged_.views && held != header.dispatch)
        return !HasFailed<Lane>(slot_.context) && Raise<Lane>(slot_.context, FaultKind::kOtherRows);
      const int64_t own_end = int64_t{own.first} + own.rows;
      const int64_t end = int64_t{all.first} + all.rows;
      if (all.first < 0 || own.first < all.first || own.rows < 0 || end < own_end ||
          end > header.received) {
        return RefuseRoute<Lane>(slot_);
      }
      RowRun* pair = copier().runs() + local + local;
      pair[0] = {all.first, own.first - all.first};
      pair[1] = {static_cast<int32_t>(own_end), static_cast<int32_t>(end - own_end)};
      return true;
    });
  }

  MORI_DEVICE void CopyRows(int32_t received) const {
    Turns<W> turns(worker_);
    if (staged_.row_bytes > 0)
      copier().Copy(turns, slot_.Local(slot_.areas.expert_output), output_.rows, staged_.row_bytes);
    if (staged_.weight_gradients == nullptr) return;
    turns.Copy(slot_.Local(slot_.areas.weight_gradients), staged_.weight_gradients,
               int64_t{4} * received * slot_.labels.value());
  }

 private:
  MORI_DEVICE RunCopier<W> copier() const { return {worker_, StagedRuns(slot_)}; }

  W& worker_;
  const Slot& slot_;
  const ExpertOutput& output_;
  const StagedRows& staged_;
};

}  // namespace mori::moe
