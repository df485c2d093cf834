// Quantizing a row with the lanes of one warp or wavefront: 32 bytes in and 16 out for each lane.
#pragma once

#include <cstdint>

#include "mori/kernels/quantize.h"
#include "mori/kernels/simt_rows.h"

namespace mori {

template <class Lane, DType kType>
class SimtQuantizer {
 public:
  static MORI_DEVICE void ToMany(Quantizer quantizer, const QuantizedRow* to, int count,
                                 const void* from, int values) {
    if (values % kPerLane != 0 || !AllAligned<Lane>(sizeof(Vector), from, to, count)) {
      return Unaligned(quantizer, to, count, from, values);
    }
    MORI_NO_UNROLL
    for (int first = 0; first < values / kPerLane; first += kBatch * Lane::kWidth) {
      Step(quantizer, to, count, static_cast<const Vector*>(from), first, values / kPerLane);
    }
  }

 private:
  static constexpr int kPerLane = sizeof(Vector);
  static constexpr int kGroupLanes = kScaleGroup / kPerLane;
  static constexpr int kBatch = 4;

  // Makes kBatch vectors in each lane, starting from `first` of the row's `vectors`.
  static MORI_DEVICE void Step(Quantizer quantizer, const QuantizedRow* to, int count,
                               const Vector* from, int first, int vectors) {
    const int at = first + Lane::Id();
    Vector loaded[kBatch][2] = {};
    MORI_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * Lane::kWidth >= vectors) break;
      const Vector* pair = from + int64_t{2} * (at + i * Lane::kWidth);
      loaded[i][0] = Lane::ReadOnce(pair);
      loaded[i][1] = Lane::ReadOnce(pair + 1);
    }
    // Lane i of a group keeps the scale of the group's vectors i, so one store writes them all.
    const int kept = Lane::Id() % kGroupLanes;
    float kept_scale = 0;
    Vector codes[kBatch] = {};
    MORI_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * Lane::kWidth >= vectors) break;
      const float scale = ScaleOf<kType>(GroupMagnitude(loaded[i]), quantizer.power_of_two);
      codes[i] = Encode(loaded[i], 1 / scale);
      if (kept == i) kept_scale = scale;
    }
    const int group = (at + kept * Lane::kWidth) / kGroupLanes;
    const bool has_scale = kept < kBatch && group * kGroupLanes < vectors;
    MORI_NO_UNROLL
    for (int target = 0; target < count; ++target) {
      const QuantizedRow row = to[target];
      MORI_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (at + i * Lane::kWidth < vectors)
          Lane::Write(static_cast<Vector*>(row.data) + at + i * Lane::kWidth, codes[i]);
      }
      if (has_scale) Lane::Write(row.scales + int64_t{group} * quantizer.scale_step, kept_scale);
    }
  }

  // The largest magnitude in this lane's group, as bfloat16 bits. Without their signs, floats order
  // as their bits do, with infinity and NaN on top.
  static MORI_DEVICE uint32_t GroupMagnitude(const Vector* pair) {
    uint32_t most = 0;
    MORI_UNROLL
    for (int w = 0; w < 8; ++w) {
      const uint32_t word = pair[w / 4].words[w % 4];
      most = Max(most, Max(word << 1, word << 17));
    }
    MORI_UNROLL
    for (int apart = 1; apart < kGroupLanes; apart *= 2) most = Max(most, Lane::Swap(most, apart));
    return most >> 17;
  }

  static MORI_DEVICE Vector Encode(const Vector* pair, float reciprocal) {
    using Wide = typename Lane::template Word<DType::kBFloat16>;
    Vector codes;
    MORI_UNROLL
    for (int64_t w = 0; w < 4; ++w) {
      float values[4];
      Wide::Unpack(pair[w / 2].words[w % 2 * 2], values);
      Wide::Unpack(pair[w / 2].words[w % 2 * 2 + 1], values + 2);
      MORI_UNROLL
      for (float& value : values) value *= reciprocal;
      codes.words[w] = Lane::template Word<kType>::Pack(values);
    }
    return codes;
  }

  static MORI_DEVICE_COLD void Unaligned(Quantizer quantizer, const QuantizedRow* to, int count,
                                         const void* from, int values) {
    MORI_NO_UNROLL
    for (int group = Lane::Id(); group * kScaleGroup < values; group += Lane::kWidth) {
      QuantizeGroup<kType>(quantizer, to, count, from, values, group);
    }
  }
};

}  // namespace mori
