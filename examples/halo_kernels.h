// Heat that spreads over a plate. Each rank has a band of kRows rows, and above and below it a
// halo: a copy of its neighbour's nearest row.
#pragma once

#include <cstdint>

#include "mori/shmem/device.h"

namespace example {

inline constexpr int64_t kRows = 48;
inline constexpr int64_t kColumns = 256;
inline constexpr int64_t kBandCells = (kRows + 2) * kColumns;

// The next temperature of a cell that has a row above it and one below. The plate's sides do not
// change.
MORI_HOST_DEVICE float Spread(const float* cells, int64_t at) {
  if (at % kColumns == 0 || at % kColumns == kColumns - 1) return cells[at];
  return ((cells[at - 1] + cells[at + 1]) + (cells[at - kColumns] + cells[at + kColumns])) / 4;
}

// One step: it computes `next` from `last`, and swaps the new edge rows with the neighbours.
//
// The two bands take turns, so no acknowledgement is needed: a neighbour overwrites a halo two
// steps later, and by then has received the row that this rank sent after reading that halo.
struct StepKernel {
  struct Args {
    mori::ShmemContext shmem;
    mori::SymmetricPtr<float> last;
    mori::SymmetricPtr<float> next;
    mori::SymmetricPtr<uint64_t> signals;  // the last step that came from above, and from below
    uint64_t step;
  };
  static constexpr char kName[] = "example_step";

  template <mori::Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    using Block = mori::BlockScope;
    const mori::ShmemContext& shmem = args.shmem;
    const int above = mori::ShmemRank(shmem) - 1;
    const int below = mori::ShmemRank(shmem) + 1;
    float* const next = args.next.local();
    const auto compute = [&](int64_t first_row, int64_t end_row) {
      for (int64_t at = first_row * kColumns + Block::Id(); at < end_row * kColumns;
           at += Block::Size())
        next[at] = Spread(args.last.local(), at);
    };

    // The edges go first, and travel while the rest is computed.
    compute(1, 2);
    compute(kRows, kRows + 1);
    if (above >= 0) {
      mori::ShmemPutSignalNbi<Block>(shmem, args.next + (kRows + 1) * kColumns, next + kColumns,
                                     kColumns, args.signals + 1, args.step, mori::SignalOp::kSet,
                                     above);
    }
    if (below < mori::ShmemSize(shmem)) {
      mori::ShmemPutSignalNbi<Block>(shmem, args.next, next + kRows * kColumns, kColumns,
                                     args.signals, args.step, mori::SignalOp::kSet, below);
    }
    compute(2, kRows);
    mori::ShmemQuiet<Block>(shmem);

    for (int side = 0; side < 2; ++side) {
      const int from = side == 0 ? above : below;
      if (from < 0 || from == mori::ShmemSize(shmem)) continue;
      if (!mori::ShmemWaitUntil<Block>(shmem, args.signals + side, mori::Compare::kGe, args.step,
                                       from))
        return;
    }
  }
};

}  // namespace example
