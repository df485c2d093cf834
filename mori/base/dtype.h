// The types of the elements that mori moves and reduces, and their sizes.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// Zero is no type, so that a field left unset is refused.
enum class DType : uint8_t {
  kFloat32 = 1,
  kFloat16 = 2,
  kBFloat16 = 3,
  kFloat8E4M3 = 4,      // OCP: NVIDIA and gfx950
  kFloat8E4M3Fnuz = 5,  // gfx942
  kFloat8E5M2 = 6,
  kInt32 = 7,
  kInt64 = 8,
  kUInt8 = 9,  // also opaque bytes, such as packed FP4
  kFloat64 = 10,
};

// Bytes per element, or zero if `dtype` is no DType.
MORI_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
    case DType::kFloat8E4M3Fnuz:
    case DType::kFloat8E5M2:
    case DType::kUInt8:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat64:
    case DType::kInt64:
      return 8;
  }
  return 0;
}

// Whether `dtype` is a floating-point type of at most 32 bits.
MORI_HOST_DEVICE constexpr bool FitsFloat32(DType dtype) {
  return dtype >= DType::kFloat32 && dtype <= DType::kFloat8E5M2;
}

}  // namespace mori
