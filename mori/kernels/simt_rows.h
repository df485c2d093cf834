// Copying and summing rows with the lanes of one warp or wavefront, 16 bytes to an access.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"
#include "mori/kernels/float_format.h"

namespace mori {

struct alignas(16) Vector {
  uint32_t words[4];
};

template <class Lane, class Row>
MORI_DEVICE bool AllAligned(uintptr_t alignment, const void* one, const Row* many, int count) {
  auto bits = reinterpret_cast<uintptr_t>(one);
  MORI_NO_UNROLL
  for (int i = Lane::Id(); i < count; i += Lane::kWidth)
    bits |= reinterpret_cast<uintptr_t>(DataOf(many[i]));
  return Lane::Ballot(bits % alignment != 0) == 0;
}

template <class Lane>
class SimtRows {
 public:
  // Copies the bytes [begin, end) of `from` to each of to[0..count). `begin` is a multiple of 16.
  static MORI_DEVICE void CopyToMany(void* const* to, int count, const void* from, int64_t begin,
                                     int64_t end) {
    const bool aligned = AllAligned<Lane>(sizeof(Vector), from, to, count);
    const int64_t done = aligned ? CopyUnits<Vector, 8>(to, count, from, begin, end) : begin;
    if (done < end) CopyUnaligned(to, count, from, done, end);
  }

  template <DType kType, class Row>
  static MORI_DEVICE void SumFromMany(void* to, const Row* from, int count, int64_t bytes) {
    const int64_t elements = bytes / SizeOf(kType);
    constexpr int kPerVector = sizeof(Vector) / SizeOf(kType);
    const int64_t vectors =
        AllAligned<Lane>(sizeof(Vector), to, from, count) ? elements / kPerVector : 0;
    if (!SumFewRows<kType>(to, from, count, vectors)) SumAnyRows<kType>(to, from, count, vectors);
    MORI_NO_UNROLL
    for (int64_t i = vectors * kPerVector + Lane::Id(); i < elements; i += Lane::kWidth) {
      SumElement<kType>(to, from, count, i);
    }
  }

 private:
  static MORI_DEVICE_COLD void CopyUnaligned(void* const* to, int count, const void* from,
                                             int64_t begin, int64_t end) {
    if (AllAligned<Lane>(sizeof(uint32_t), from, to, count)) {
      begin = CopyUnits<uint32_t, 4>(to, count, from, begin, end);
    }
    CopyUnits<uint8_t, 4>(to, count, from, begin, end);
  }

  // Copies the whole Units in [begin, end), kBatch to a lane at a time. Returns where it stopped.
  template <class Unit, int kBatch>
  static MORI_DEVICE int64_t CopyUnits(void* const* to, int count, const void* from, int64_t begin,
                                       int64_t end) {
    constexpr int64_t kSize = sizeof(Unit);
    const int64_t units = end / kSize;
    MORI_NO_UNROLL
    for (int64_t at = begin / kSize + Lane::Id(); at < units; at += kBatch * Lane::kWidth) {
      const int left = static_cast<int>(Min<int64_t>(units - at, kBatch * Lane::kWidth));
      const Unit* source = static_cast<const Unit*>(from) + at;
      Unit batch[kBatch] = {};
      MORI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (i * Lane::kWidth < left) batch[i] = Lane::ReadOnce(source + i * Lane::kWidth);
      }
      MORI_NO_UNROLL
      for (int target = 0; target < count; ++target) {
        Unit* destination = static_cast<Unit*>(to[target]) + at;
        MORI_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (i * Lane::kWidth < left) Lane::Write(destination + i * Lane::kWidth, batch[i]);
        }
      }
    }
    return units * kSize;
  }

  // Sums up to kRows rows, or returns false. Each small number of rows has its own loop, with no
  // test and no pointer to load in it. The 8-bit types, whose conversions are long, have no such
  // loops.
  template <DType kType, int kRows = 8, class Row>
  static MORI_DEVICE bool SumFewRows(void* to, const Row* from, int count, int64_t vectors) {
    if constexpr (kRows == 0 || SizeOf(kType) == 1) {
      return false;
    } else {
      if (count != kRows) return SumFewRows<kType, kRows - 1>(to, from, count, vectors);
      SumRows<kType, kRows, Min(4, 8 / kRows)>(to, from, vectors);
      return true;
    }
  }

  // Each lane loads kColumns vectors from every row before it adds any, to hide their latency.
  template <DType kType, int kRows, int kColumns, class Row>
  static MORI_DEVICE void SumRows(void* to, const Row* from, int64_t vectors) {
    using Word = typename Lane::template Word<kType>;
    const Vector* rows[kRows];
    MORI_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = static_cast<const Vector*>(DataOf(from[r]));
    MORI_NO_UNROLL
    for (int64_t at = Lane::Id(); at < vectors; at += int64_t{kColumns} * Lane::kWidth) {
      Vector loaded[kColumns][kRows] = {};
      MORI_UNROLL
      for (int64_t column = 0; column < kColumns; ++column) {
        if (column > 0 && at + column * Lane::kWidth >= vectors) break;
        MORI_UNROLL
        for (int r = 0; r < kRows; ++r)
          loaded[column][r] = Lane::ReadOnce(rows[r] + at + column * Lane::kWidth);
      }
      MORI_UNROLL
      for (int64_t column = 0; column < kColumns; ++column) {
        if (column > 0 && at + column * Lane::kWidth >= vectors) break;
        float sums[4 * Word::kCount] = {};
        MORI_UNROLL
        for (int r = 0; r < kRows; ++r) Add<Word>(loaded[column][r], WeightOf(from[r]), sums);
        Lane::Write(static_cast<Vector*>(to) + at + column * Lane::kWidth, Pack<Word>(sums));
      }
    }
  }

  template <DType kType, class Row>
  static MORI_DEVICE void SumAnyRows(void* to, const Row* from, int count, int64_t vectors) {
    using Word = typename Lane::template Word<kType>;
    constexpr int kBatch = SizeOf(kType) == 1 ? 2 : 6;
    MORI_NO_UNROLL
    for (int64_t at = Lane::Id(); at < vectors; at += Lane::kWidth) {
      float sums[4 * Word::kCount] = {};
      MORI_NO_UNROLL
      for (int first = 0; first < count; first += kBatch) {
        Vector loaded[kBatch] = {};
        MORI_UNROLL
        for (int r = 0; r < kBatch; ++r) {
          if (first + r < count)
            loaded[r] = Lane::ReadOnce(static_cast<const Vector*>(DataOf(from[first + r])) + at);
        }
        MORI_UNROLL
        for (int r = 0; r < kBatch; ++r) {
          if (first + r < count) Add<Word>(loaded[r], WeightOf(from[first + r]), sums);
        }
      }
      Lane::Write(static_cast<Vector*>(to) + at, Pack<Word>(sums));
    }
  }

  template <class Word, class Weight>
  static MORI_DEVICE void Add(const Vector& vector, Weight weight, float* sums) {
    MORI_UNROLL
    for (int w = 0; w < 4; ++w) {
      float values[Word::kCount];
      Word::Unpack(vector.words[w], values);
      MORI_UNROLL
      for (int i = 0; i < Word::kCount; ++i) sums[w * Word::kCount + i] += values[i] * weight;
    }
  }

  template <class Word>
  static MORI_DEVICE Vector Pack(const float* values) {
    Vector vector;
    MORI_UNROLL
    for (int w = 0; w < 4; ++w) vector.words[w] = Word::Pack(values + w * Word::kCount);
    return vector;
  }
};

}  // namespace mori
