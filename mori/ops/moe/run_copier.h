// Has all workers of a launch copy many runs of rows, however short, without going through them in
// turn.
#pragma once

#include <cstdint>

#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

template <Worker W>
class RunCopier {
 public:
  // Uses the first RunCopierBytes(count) of scratch memory. The block fills runs() before it
  // copies.
  MORI_DEVICE RunCopier(W& worker, int count) : worker_(worker), count_(count) {}

  MORI_DEVICE RowRun* runs() const { return reinterpret_cast<RowRun*>(worker_.scratch()); }

  // Copies the runs' rows. Each row has the same index in `to` as in `from`.
  MORI_DEVICE void Copy(Turns<W>& turns, char* to, const char* from, int64_t row_bytes) {
    worker_.BlockSync();
    if (worker_.index() == 0) {
      worker_.Scan(
          count_ + 1,
          [&](int i) {
            return i == count_
                       ? 0
                       : static_cast<int32_t>(DivideUp(runs()[i].rows * row_bytes, W::kCopyBytes));
          },
          [&](int i, int32_t before) { first_pieces()[i] = before; });
    }
    worker_.BlockSync();
    turns.Share(first_pieces()[count_], [&](int64_t piece) {
      const int run = RunOf(piece);
      const Range part =
          Part(runs()[run].rows * row_bytes, W::kCopyBytes, piece - first_pieces()[run]);
      const int64_t offset = runs()[run].first * row_bytes + part.begin;
      mori::Copy(worker_, to + offset, from + offset, part.size());
    });
  }

 private:
  MORI_DEVICE int32_t* first_pieces() const { return reinterpret_cast<int32_t*>(runs() + count_); }

  // The last run that starts at or before `piece`.
  MORI_DEVICE int RunOf(int64_t piece) const {
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_pieces()[middle] <= piece ? low : high) = middle;
    }
    return low;
  }

  W& worker_;
  int count_;
};

// The scratch memory that a RunCopier needs: a multiple of 8.
MORI_HOST_DEVICE int RunCopierBytes(int runs) { return RoundUp(12 * runs + 4, 8); }

}  // namespace mori::moe
