#include "tests/support/floats.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace mori::testing {
namespace {

struct Definition {
  int bits;
  int mantissa;
  int bias;
  double largest;
  bool has_infinity;
  uint32_t nan;

  uint32_t sign() const { return 1U << (bits - 1); }
  uint32_t infinity() const { return sign() - (1U << mantissa); }
};

Definition Define(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return {16, 10, 15, 65504, true, 0x7e00};
    case DType::kBFloat16:
      return {16, 7, 127, 0x1.fep127, true, 0x7fc0};
    case DType::kFloat8E4M3:
      return {8, 3, 7, 448, false, 0x7f};
    case DType::kFloat8E4M3Fnuz:
      return {8, 3, 8, 240, false, 0x80};
    case DType::kFloat8E5M2:
      return {8, 2, 15, 57344, true, 0x7e};
    default:
      return {32, 23, 127, 0x1.fffffep127, true, 0x7fc00000};
  }
}

}  // namespace

float ValueOf(DType dtype, uint32_t code) {
  const Definition type = Define(dtype);
  const uint32_t magnitude = code % type.sign();
  const int exponent = static_cast<int>(magnitude >> type.mantissa);
  const uint32_t fraction = magnitude % (1U << type.mantissa);
  double value = std::ldexp(exponent == 0 ? fraction : fraction + (1U << type.mantissa),
                            std::max(exponent, 1) - type.bias - type.mantissa);
  if (value > type.largest) value = type.has_infinity && fraction == 0 ? INFINITY : NAN;
  if (code == type.nan) value = NAN;
  return static_cast<float>(code >= type.sign() ? -value : value);
}

uint32_t CodeOf(DType dtype, float value) {
  const Definition type = Define(dtype);
  if (std::isnan(value)) return type.nan;
  const uint32_t sign = std::signbit(value) ? type.sign() : 0;
  const double size = std::min<double>(std::fabs(value), type.largest * (type.bits == 8 ? 1 : 2));
  const int exponent = size == 0 ? 1 - type.bias : std::max(std::ilogb(size), 1 - type.bias);
  const double steps = std::nearbyint(std::ldexp(size, type.mantissa - exponent));
  if (std::ldexp(steps, exponent - type.mantissa) > type.largest) return sign | type.infinity();
  const uint32_t magnitude = (static_cast<uint32_t>(exponent + type.bias - 1) << type.mantissa) +
                             static_cast<uint32_t>(steps);
  return (sign | magnitude) == type.nan ? 0 : sign | magnitude;
}

uint32_t LoadCode(DType dtype, const void* elements, int64_t index) {
  uint32_t code = 0;
  std::memcpy(&code, static_cast<const char*>(elements) + index * SizeOf(dtype), SizeOf(dtype));
  return code;
}

void StoreCode(DType dtype, void* elements, int64_t index, uint32_t code) {
  std::memcpy(static_cast<char*>(elements) + index * SizeOf(dtype), &code, SizeOf(dtype));
}

}  // namespace mori::testing
