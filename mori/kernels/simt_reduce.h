// Reducing rows with the lanes of one warp or wavefront, 16 bytes to an access.
#pragma once

#include <cstdint>

#include "mori/kernels/reduction.h"
#include "mori/kernels/simt_rows.h"
#include "mori/kernels/worker.h"

namespace mori {

template <class Lane, DType kType>
class SimtReducer {
 public:
  // Reduces the range `bytes` of the rows, which begins at a multiple of 16.
  static MORI_DEVICE void Reduce(Reduction reduction, RowLists rows, Range bytes) {
    const bool aligned = AllAligned<Lane>(kVector, nullptr, rows.from, rows.from_count) &&
                         AllAligned<Lane>(kVector, nullptr, rows.to, rows.to_count);
    const Range vectors{bytes.begin, aligned ? bytes.end & -kVector : bytes.begin};
    // Only sums get loops of their own, which keeps the code small.
    if (reduction.op != ReduceOp::kSum && reduction.op != ReduceOp::kAvg) {
      ReduceVectors<4, 1>(reduction, rows, vectors);
    } else if (rows.from_count <= 2) {
      ReduceVectors<2, 2>({kType, ReduceOp::kSum, reduction.divisor}, rows, vectors);
    } else {
      ReduceVectors<8, 1>({kType, ReduceOp::kSum, reduction.divisor}, rows, vectors);
    }
    MORI_NO_UNROLL
    for (int64_t at = vectors.end + Lane::Id() * kSize; at < bytes.end; at += Lane::kWidth * kSize)
      ReduceElement<kType>(reduction, rows, at);
  }

 private:
  static constexpr int64_t kSize = SizeOf(kType);
  static constexpr int64_t kVector = sizeof(Vector);
  static constexpr int64_t kColumn = Lane::kWidth * kVector;

  // Each lane loads kColumns vectors from kRows rows before it uses any, to hide their latency.
  template <int kRows, int kColumns>
  static MORI_DEVICE void ReduceVectors(Reduction reduction, RowLists rows, Range bytes) {
    MORI_NO_UNROLL
    for (int64_t at = bytes.begin + Lane::Id() * kVector; at < bytes.end;
         at += kColumns * kColumn) {
      const auto inside = [&](int column) {
        return column == 0 || at + column * kColumn < bytes.end;
      };
      Partials<Lane, kType, 4> partials[kColumns];
      MORI_NO_UNROLL
      for (int first = 0; first < rows.from_count; first += kRows) {
        Vector loaded[kRows][kColumns] = {};
        MORI_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (first + r >= rows.from_count) break;
          const char* row = static_cast<const char*>(rows.from[first + r]) + at;
          MORI_UNROLL
          for (int c = 0; c < kColumns; ++c) {
            if (inside(c))
              loaded[r][c] = Lane::ReadOnce(reinterpret_cast<const Vector*>(row + c * kColumn));
          }
        }
        MORI_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (first + r >= rows.from_count) break;
          MORI_UNROLL
          for (int c = 0; c < kColumns; ++c) {
            r == 0 && first == 0 ? partials[c].Start(loaded[r][c].words)
                                 : partials[c].Fold(reduction.op, loaded[r][c].words);
          }
        }
      }
      MORI_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        if (!inside(c)) break;
        Vector result;
        partials[c].Finish(reduction.divisor, result.words);
        MORI_NO_UNROLL
        for (int r = 0; r < rows.to_count; ++r) {
          Lane::Write(reinterpret_cast<Vector*>(static_cast<char*>(rows.to[r]) + at + c * kColumn),
                      result);
        }
      }
    }
  }
};

}  // namespace mori
