// The rule by which bfloat16 becomes FP8 with scales, which every device follows to the bit.
#pragma once

#include <cstdint>

#include "mori/kernels/float_format.h"
#include "mori/kernels/row_lists.h"

namespace mori {

// How many values share a scale. A row's last group may be shorter.
inline constexpr int kScaleGroup = 128;

struct Quantizer {
  DType dtype{};  // kFloat8E4M3 or kFloat8E4M3Fnuz
  bool power_of_two = false;
  int32_t scale_step = 1;  // from one of a row's scales to the next, in floats
};

// The scale of a group whose largest value has the bfloat16 bits `magnitude`, without the sign.
// Each value is multiplied by the scale's reciprocal, and rounded.
template <DType kType>
MORI_HOST_DEVICE float ScaleOf(uint32_t magnitude, bool power_of_two) {
  constexpr float kLargest = kType == DType::kFloat8E4M3 ? 448 : 240;
  constexpr uint32_t kInfinity = 0x7f80;
  constexpr uint32_t kFloor = (127 - 100) << 7;  // 2^-100: scale and reciprocal stay normal
  if (magnitude >= kInfinity) return BitCast<float>(0x7fc00000U);
  const float scale = BitCast<float>(Max(magnitude, kFloor) << 16) / kLargest;
  return power_of_two ? BitCast<float>((BitCast<uint32_t>(scale) + 0x7fffff) & 0x7f800000) : scale;
}

// Quantizes group `group` of a row of `values` values, one value at a time.
template <DType kType>
MORI_DEVICE void QuantizeGroup(Quantizer quantizer, const QuantizedRow* to, int count,
                               const void* from, int values, int group) {
  const auto* bits = static_cast<const uint16_t*>(from);
  const int begin = group * kScaleGroup;
  const int end = Min(values, begin + kScaleGroup);
  uint32_t magnitude = 0;
  MORI_NO_UNROLL
  for (int i = begin; i < end; ++i) magnitude = Max(magnitude, bits[i] & 0x7fffU);
  const float scale = ScaleOf<kType>(magnitude, quantizer.power_of_two);
  const float reciprocal = 1 / scale;
  MORI_NO_UNROLL
  for (int r = 0; r < count; ++r) {
    to[r].scales[int64_t{group} * quantizer.scale_step] = scale;
    MORI_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      static_cast<uint8_t*>(to[r].data)[i] =
          FloatFormat<kType>::Encode(FloatFormat<DType::kBFloat16>::Decode(bits[i]) * reciprocal);
    }
  }
}

// Calls `body(DTypeTag<dtype>{})` for a type that can be quantized to.
template <class Body>
MORI_DEVICE void WithQuantizedType(DType dtype, Body body) {
  if (dtype == DType::kFloat8E4M3) return body(DTypeTag<DType::kFloat8E4M3>{});
  body(DTypeTag<DType::kFloat8E4M3Fnuz>{});
}

}  // namespace mori
