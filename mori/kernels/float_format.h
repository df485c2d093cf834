// Conversions between float32 and the narrower types, in plain integer code for any device.
//
// Narrowing rounds to nearest, ties to even. A value too large becomes infinity in the 16-bit
// types. The 8-bit types saturate: it becomes the largest finite value, and so does infinity.
// NaN stays NaN.
#pragma once

#include <cstdint>

#include "mori/base/dtype.h"
#include "mori/base/portable.h"
#include "mori/kernels/row_lists.h"

namespace mori {

template <DType kType>
struct FloatFormat;

template <>
struct FloatFormat<DType::kFloat32> {
  using Bits = uint32_t;
  static MORI_HOST_DEVICE float Decode(Bits bits) { return BitCast<float>(bits); }
  static MORI_HOST_DEVICE Bits Encode(float value) { return BitCast<Bits>(value); }
};

template <>
struct FloatFormat<DType::kBFloat16> {
  using Bits = uint16_t;
  static MORI_HOST_DEVICE float Decode(Bits bits) { return BitCast<float>(uint32_t{bits} << 16); }
  static MORI_HOST_DEVICE Bits Encode(float value) {
    const auto bits = BitCast<uint32_t>(value);
    if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
    return static_cast<Bits>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
};

// A type with fewer exponent bits than float32. kLargest is the code that a value too large gets,
// and kInfinity is zero if there is none. Where kNan is the sign bit, there is no negative zero.
template <class BitsType, int kMantissa, int kBias, uint32_t kLargest, uint32_t kInfinity,
          uint32_t kNan>
struct SmallFloatFormat {
  using Bits = BitsType;
  static constexpr uint32_t kLargestCode = kLargest;
  static constexpr uint32_t kInfinityCode = kInfinity;
  static constexpr uint32_t kNanCode = kNan;
  static constexpr uint32_t kSign = 1U << (8 * sizeof(Bits) - 1);
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  // The float32 whose last place is worth the smallest subnormal. Adding it does the rounding.
  static constexpr uint32_t kSubnormalAnchor = kRebias + (uint32_t{1 + kDropped} << 23);

  static MORI_HOST_DEVICE float Decode(Bits bits) {
    const uint32_t code = bits & (kSign - 1);
    uint32_t wide = (code << kDropped) + kRebias;
    if (code < 1U << kMantissa) {
      wide = BitCast<uint32_t>(BitCast<float>(kSubnormalAnchor + code) -
                               BitCast<float>(kSubnormalAnchor));
    }
    if (kInfinity != 0 && code == kInfinity) wide = 0x7f800000;
    if (kNan == kSign ? bits == kNan : code > Max(kLargest, kInfinity)) wide = 0x7fc00000;
    return BitCast<float>((bits & kSign) != 0 ? wide | 0x80000000 : wide);
  }

  static MORI_HOST_DEVICE Bits Encode(float value) {
    const uint32_t wide = BitCast<uint32_t>(value) & 0x7fffffff;
    if (wide > 0x7f800000) return kNan;
    uint32_t code = 0;
    if (wide < kRebias + (1U << 23)) {
      code = BitCast<uint32_t>(BitCast<float>(wide) + BitCast<float>(kSubnormalAnchor)) -
             kSubnormalAnchor;
    } else {
      const uint32_t almost_half = (1U << (kDropped - 1)) - 1;
      code = Min(kLargest, (wide - kRebias + almost_half + (wide >> kDropped & 1)) >> kDropped);
    }
    const bool negative = BitCast<int32_t>(value) < 0 && (kNan != kSign || code != 0);
    return static_cast<Bits>(negative ? code | kSign : code);
  }
};

template <>
struct FloatFormat<DType::kFloat16> : SmallFloatFormat<uint16_t, 10, 15, 0x7c00, 0x7c00, 0x7fff> {};
template <>
struct FloatFormat<DType::kFloat8E4M3> : SmallFloatFormat<uint8_t, 3, 7, 0x7e, 0, 0x7f> {};
template <>
struct FloatFormat<DType::kFloat8E4M3Fnuz> : SmallFloatFormat<uint8_t, 3, 8, 0x7f, 0, 0x80> {};
template <>
struct FloatFormat<DType::kFloat8E5M2> : SmallFloatFormat<uint8_t, 2, 15, 0x7b, 0x7c, 0x7f> {};

// Unpacks and packs the elements of a 32-bit word, lowest first. A GPU's lane replaces this where
// it has an instruction for the conversion.
template <DType kType>
struct WordFormat {
  using Format = FloatFormat<kType>;
  using Bits = typename Format::Bits;
  static constexpr int kCount = 4 / sizeof(Bits);

  static MORI_HOST_DEVICE void Unpack(uint32_t word, float* values) {
    MORI_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = Format::Decode(static_cast<Bits>(word >> (32 / kCount * i)));
    }
  }
  static MORI_HOST_DEVICE uint32_t Pack(const float* values) {
    uint32_t word = 0;
    MORI_UNROLL
    for (int i = 0; i < kCount; ++i)
      word |= uint32_t{Format::Encode(values[i])} << (32 / kCount * i);
    return word;
  }
};

template <DType kType>
struct DTypeTag {
  static constexpr DType kValue = kType;
};

// Calls `body(DTypeTag<dtype>{})` if FitsFloat32(dtype).
template <class Body>
MORI_DEVICE void WithFloatType(DType dtype, Body body) {
  switch (dtype) {
    case DType::kBFloat16:
      return body(DTypeTag<DType::kBFloat16>{});
    case DType::kFloat16:
      return body(DTypeTag<DType::kFloat16>{});
    case DType::kFloat32:
      return body(DTypeTag<DType::kFloat32>{});
    case DType::kFloat8E4M3:
      return body(DTypeTag<DType::kFloat8E4M3>{});
    case DType::kFloat8E4M3Fnuz:
      return body(DTypeTag<DType::kFloat8E4M3Fnuz>{});
    case DType::kFloat8E5M2:
      return body(DTypeTag<DType::kFloat8E5M2>{});
    default:
      return;
  }
}

// Calls `body(DTypeTag<to>{}, DTypeTag<from>{})`. One is float32, and the other has 16 bits.
template <class Body>
MORI_DEVICE void WithHalfConversion(DType to, DType from, Body body) {
  constexpr DTypeTag<DType::kFloat32> kWide;
  if (from == DType::kBFloat16) return body(kWide, DTypeTag<DType::kBFloat16>{});
  if (from == DType::kFloat16) return body(kWide, DTypeTag<DType::kFloat16>{});
  if (to == DType::kBFloat16) return body(DTypeTag<DType::kBFloat16>{}, kWide);
  body(DTypeTag<DType::kFloat16>{}, kWide);
}

// Writes element `index` of the sum of `count` rows. It is the scalar path, for one element.
template <DType kType, class Row>
MORI_DEVICE void SumElement(void* to, const Row* rows, int count, int64_t index) {
  using Format = FloatFormat<kType>;
  using Bits = typename Format::Bits;
  float sum = 0;
  MORI_NO_UNROLL
  for (int r = 0; r < count; ++r) {
    sum += Format::Decode(static_cast<const Bits*>(DataOf(rows[r]))[index]) * WeightOf(rows[r]);
  }
  static_cast<Bits*>(to)[index] = Format::Encode(sum);
}

}  // namespace mori
