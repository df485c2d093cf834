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

std::vector<uint16_t> RandomActivations(int64_t count, std::minstd_rand& random) {
  std::vector<uint16_t> values(count);
  for (int64_t first = 0; first < count; first += 128) {
    const int64_t size = std::min<int64_t>(128, count - first);
    const auto kind = static_cast<int>(random() % 16);
    const auto top = static_cast<int>(kind < 8 ? 120 + random() % 16 : random() % 255);
    for (int64_t i = first; i < first + size; ++i) {
      const int exponent = std::max(0, top - static_cast<int>(random() % 24));
      values[i] = (random() >> 8 & (kind == 0 ? 0x8000 : 0x807f)) | (kind == 0 ? 0 : exponent << 7);
    }
    if (kind == 1) values[first + random() % size] = random() % 2 == 0 ? 0xff80 : 0x7f81;
  }
  return values;
}

Quantized Quantize(const std::vector<uint16_t>& values, DType dtype, bool power_of_two) {
  const float largest = ValueOf(dtype, CodeOf(dtype, 1e9F));
  Quantized result;
  for (size_t first = 0; first < values.size(); first += 128) {
    std::vector<float> group(std::min<size_t>(128, values.size() - first));
    for (size_t i = 0; i < group.size(); ++i)
      group[i] = ValueOf(DType::kBFloat16, values[first + i]);
    float scale = 0x1p-100F;
    for (const float value : group) scale = std::max(scale, std::abs(value));
    scale /= largest;
    if (power_of_two) scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
    if (!std::ranges::all_of(group, [](float value) { return std::isfinite(value); })) scale = NAN;
    result.scales.push_back(scale);
    for (const float value : group) result.codes.push_back(CodeOf(dtype, value * (1 / scale)));
  }
  return result;
}

}  // namespace mori::testing
