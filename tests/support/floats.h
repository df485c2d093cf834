// Floating-point formats from their definitions, in double arithmetic. It shares nothing with the
// library's conversions, which are checked against it.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "mori/base/dtype.h"

namespace mori::testing {

inline constexpr DType kFloatTypes[] = {DType::kFloat32,        DType::kFloat16,
                                        DType::kBFloat16,       DType::kFloat8E4M3,
                                        DType::kFloat8E4M3Fnuz, DType::kFloat8E5M2};

float ValueOf(DType dtype, uint32_t code);

// The nearest code, ties to even. The 8-bit types saturate.
uint32_t CodeOf(DType dtype, float value);

uint32_t LoadCode(DType dtype, const void* elements, int64_t index);
void StoreCode(DType dtype, void* elements, int64_t index, uint32_t code);

// bfloat16 values to quantize. Groups of 128 are of any size, and some are all zeros or hold an
// infinity or a NaN.
std::vector<uint16_t> RandomActivations(int64_t count, std::minstd_rand& random);

struct Quantized {
  std::vector<uint8_t> codes;
  std::vector<float> scales;
};
// By the rule in docs/moe.md.
Quantized Quantize(const std::vector<uint16_t>& values, DType dtype, bool power_of_two);

}  // namespace mori::testing
