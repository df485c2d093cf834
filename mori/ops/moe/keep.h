// The kernel that copies what a dispatch received into arrays that the caller keeps. Only the
// device knows how many rows those are.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch_args.h"

namespace mori::moe {

struct KeepArgs {
  struct Array {
    void* to = nullptr;
    int64_t offset = 0;  // in the slot
    int64_t row_bytes = 0;
  };
  static constexpr int kArrays = 5;

  Slot slot;
  Array arrays[kArrays];
  // Scales in column-major order are not among the arrays.
  char* column_scales = nullptr;
  ScaleOrder slot_order;
  ScaleOrder kept_order;
  int32_t* expert_ids = nullptr;
  int32_t* count = nullptr;
  int32_t* expert_counts = nullptr;
  int32_t* expert_offsets = nullptr;
  int64_t capacity = 0;
};

template <Worker W>
class Keeper {
 public:
  MORI_DEVICE Keeper(W& worker, const KeepArgs& args)
      : worker_(worker), args_(args), slot_(args.slot) {}

  MORI_DEVICE void Run() {
    const int32_t received = *slot_.Local<int32_t>(slot_.areas.count);
    const bool fits = received <= args_.capacity;
    if (worker_.team() == 0) KeepCounts(received, fits);
    if (args_.expert_ids != nullptr) KeepIds(fits ? received : 0);
    if (!fits) return;
    Turns<W> turns(worker_);
    // Packed bins leave no gap, so they are one run.
    const int runs = slot_.bins.fixed_rows > 0 ? slot_.bins.per_rank.value() : 1;
    MORI_NO_UNROLL
    for (int bin = 0; bin < runs; ++bin) {
      KeepRows(turns, slot_.bins.fixed_rows > 0
                          ? RowRun{offsets()[bin], slot_.bins.Padded(counts()[bin])}
                          : RowRun{0, received});
    }
  }

 private:
  MORI_DEVICE const int32_t* counts() const {
    return slot_.Local<int32_t>(slot_.areas.expert_counts);
  }
  MORI_DEVICE const int32_t* offsets() const {
    return slot_.Local<int32_t>(slot_.areas.expert_offsets);
  }

  MORI_DEVICE void KeepCounts(int32_t received, bool fits) {
    const int bins = slot_.bins.per_rank.value();
    worker_.TeamForEach(bins + 1, [&](int i) {
      if (args_.expert_offsets != nullptr) args_.expert_offsets[i] = fits ? offsets()[i] : 0;
      if (i < bins) {
        if (args_.expert_counts != nullptr) args_.expert_counts[i] = fits ? counts()[i] : 0;
        return;
      }
      if (!fits)
        Raise<typename W::Lane>(slot_.context, FaultKind::kTooFewRows, args_.capacity, received);
      if (args_.count != nullptr) *args_.count = fits ? received : 0;
    });
  }

  MORI_DEVICE void KeepIds(int64_t rows) {
    const int32_t* ids = slot_.Local<int32_t>(slot_.areas.received.expert_ids);
    const int64_t cells = args_.capacity * slot_.labels.value();
    const Range part = Part(cells, DivideUp<int64_t>(cells, worker_.teams()), worker_.team());
    worker_.TeamForEach(part.size(), [&](int64_t i) {
      const int64_t cell = part.begin + i;
      args_.expert_ids[cell] = cell < rows * slot_.labels.value() ? ids[cell] : -1;
    });
  }

  MORI_DEVICE void KeepRows(Turns<W>& turns, RowRun run) {
    const int64_t columns = args_.column_scales == nullptr ? 0 : args_.slot_order.row_bytes / 4;
    MORI_NO_UNROLL
    for (int64_t i = -KeepArgs::kArrays; i < columns; ++i) {
      KeepArgs::Array array = i < 0 ? args_.arrays[i + KeepArgs::kArrays] : Column(run.first, i);
      if (array.to == nullptr) continue;
      const int64_t skipped = i < 0 ? run.first * array.row_bytes : 0;
      turns.Copy(static_cast<char*>(array.to) + skipped, slot_.Local(array.offset + skipped),
                 run.rows * array.row_bytes);
    }
  }

  // A column of scales, from row `first` on.
  MORI_DEVICE KeepArgs::Array Column(int32_t first, int64_t column) const {
    const auto start = [&](const ScaleOrder& order) {
      return order.OffsetOf(first) + 4 * column * order.step();
    };
    return {args_.column_scales + start(args_.kept_order),
            slot_.areas.received.scales + start(args_.slot_order), 4};
  }

  W& worker_;
  const KeepArgs& args_;
  const Slot& slot_;
};

struct KeepKernel {
  using Args = KeepArgs;
  static constexpr char kName[] = "mori_moe_keep";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    Keeper<W>(worker, args).Run();
  }
};

}  // namespace mori::moe
