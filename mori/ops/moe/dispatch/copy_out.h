// The kernel that copies what a dispatch received into arrays that the caller keeps. Only the
// device knows how many rows those are.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/run_copier.h"

namespace mori::moe {

struct CopyOutArgs {
  struct Array {
    void* to = nullptr;
    int64_t offset = 0;  // where the array starts in the slot
    int64_t row_bytes = 0;
  };

  Slot slot;
  Array labels[3];
  Array rows[2];
  // Where scales in column-major order go. They are not among `rows`.
  char* column_scales = nullptr;
  ScaleOrder slot_order;
  ScaleOrder out_order;
  int32_t* expert_ids = nullptr;
  int32_t* count = nullptr;
  int32_t* expert_counts = nullptr;
  int32_t* expert_offsets = nullptr;
  int64_t capacity = 0;

  // How many runs of rows are copied. Packed bins leave no gap, so they are one run.
  MORI_HOST_DEVICE int runs() const {
    return slot.bins.fixed_rows > 0 ? slot.bins.per_rank.value() : 1;
  }
};

inline int64_t ScratchBytes(const CopyOutArgs& args) { return RunCopierBytes(args.runs()); }

template <Worker W>
class CopyOut {
 public:
  MORI_DEVICE CopyOut(W& worker, const CopyOutArgs& args)
      : worker_(worker), args_(args), slot_(args.slot) {}

  MORI_DEVICE void Run() {
    const int32_t received = slot_.holding().count;
    const bool fits = received <= args_.capacity;
    if (worker_.block() == 0) CopyCounts(received, fits);
    if (args_.expert_ids != nullptr) CopyIds(fits ? received : 0);
    if (!fits) return;
    Turns<W> turns(worker_);
    RunCopier<W> copier(worker_, args_.runs());
    worker_.BlockForEach(args_.runs(), [&](int bin) {
      copier.runs()[bin] = slot_.bins.fixed_rows > 0
                               ? RowRun{offsets()[bin], slot_.bins.Padded(counts()[bin])}
                               : RowRun{0, received};
    });
    MORI_NO_UNROLL
    for (const CopyOutArgs::Array& array : args_.rows) {
      if (array.to != nullptr)
        copier.Copy(turns, static_cast<char*>(array.to), slot_.Local(array.offset),
                    array.row_bytes);
    }
    MORI_NO_UNROLL
    for (const CopyOutArgs::Array& array : args_.labels) {
      if (array.to != nullptr)
        turns.Copy(array.to, slot_.Local(array.offset), received * array.row_bytes);
    }
    if (args_.column_scales != nullptr) CopyColumns(turns, copier.runs());
  }

 private:
  MORI_DEVICE const int32_t* counts() const {
    return slot_.Local<int32_t>(slot_.areas.expert_counts);
  }
  MORI_DEVICE const int32_t* offsets() const {
    return slot_.Local<int32_t>(slot_.areas.expert_offsets);
  }

  MORI_DEVICE void CopyCounts(int32_t received, bool fits) {
    const int bins = slot_.bins.per_rank.value();
    worker_.BlockForEach(bins + 1, [&](int i) {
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

  MORI_DEVICE void CopyIds(int64_t rows) {
    const int32_t* ids = slot_.Local<int32_t>(slot_.areas.received.expert_ids);
    const int64_t cells = args_.capacity * slot_.labels.value();
    const Range part = Part(cells, DivideUp<int64_t>(cells, worker_.blocks()), worker_.block());
    worker_.BlockForEach(part.size(), [&](int64_t i) {
      const int64_t cell = part.begin + i;
      args_.expert_ids[cell] = cell < rows * slot_.labels.value() ? ids[cell] : -1;
    });
  }

  MORI_DEVICE void CopyColumns(Turns<W>& turns, const RowRun* runs) {
    const int64_t columns = args_.slot_order.row_bytes / 4;
    turns.Share(args_.runs() * columns, [&](int64_t task) {
      const RowRun run = runs[task / columns];
      const auto start = [&](const ScaleOrder& order) {
        return order.OffsetOf(run.first) + 4 * (task % columns) * order.step();
      };
      Copy(worker_, args_.column_scales + start(args_.out_order),
           slot_.Local(slot_.areas.received.scales + start(args_.slot_order)),
           int64_t{4} * run.rows);
    });
  }

  W& worker_;
  const CopyOutArgs& args_;
  const Slot& slot_;
};

struct CopyOutKernel {
  using Args = CopyOutArgs;
  static constexpr char kName[] = "mori_moe_copy_out";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    CopyOut<W>(worker, args).Run();
  }
};

}  // namespace mori::moe
