#include "mori/kernels/float_format.h"

#include <cmath>
#include <random>

#include "gtest/gtest.h"
#include "tests/support/floats.h"

namespace mori::testing {
namespace {

template <DType kType>
void ExpectEncodes(float value) {
  const uint32_t code = FloatFormat<kType>::Encode(value);
  if (std::isnan(value)) {
    ASSERT_TRUE(std::isnan(ValueOf(kType, code)));
  } else {
    ASSERT_EQ(code, CodeOf(kType, value)) << value << " as type " << static_cast<int>(kType);
  }
}

template <DType kType>
void CheckEveryCode() {
  for (uint32_t code = 0; code < 1U << (8 * SizeOf(kType)); ++code) {
    const float value = ValueOf(kType, code);
    const float decoded = FloatFormat<kType>::Decode(code);
    ASSERT_TRUE(std::isnan(value) ? std::isnan(decoded)
                                  : BitCast<uint32_t>(value) == BitCast<uint32_t>(decoded))
        << code;
    // The tie with the next code, and the floats on either side of it.
    const float tie = value / 2 + ValueOf(kType, code ^ 1) / 2;
    const float other_tie = value / 2 + ValueOf(kType, Max(code, 1U) - 1) / 2;
    for (const float center : {value, tie, other_tie}) {
      for (const float x :
           {center, std::nextafter(center, 0.0F), std::nextafter(center, 2 * center)})
        ExpectEncodes<kType>(x);
    }
  }
  std::mt19937 random(1);
  for (int i = 0; i < 100'000; ++i)
    ExpectEncodes<kType>(BitCast<float>(static_cast<uint32_t>(random())));
  ExpectEncodes<kType>(INFINITY);
}

TEST(FloatFormatTest, Float16) { CheckEveryCode<DType::kFloat16>(); }
TEST(FloatFormatTest, BFloat16) { CheckEveryCode<DType::kBFloat16>(); }
TEST(FloatFormatTest, E4M3) { CheckEveryCode<DType::kFloat8E4M3>(); }
TEST(FloatFormatTest, E4M3Fnuz) { CheckEveryCode<DType::kFloat8E4M3Fnuz>(); }
TEST(FloatFormatTest, E5M2) { CheckEveryCode<DType::kFloat8E5M2>(); }

TEST(FloatFormatTest, KnownValues) {
  EXPECT_EQ(FloatFormat<DType::kFloat16>::Encode(65519.0F), 0x7bff);
  EXPECT_EQ(FloatFormat<DType::kFloat16>::Encode(65520.0F), 0x7c00);
  EXPECT_EQ(FloatFormat<DType::kFloat8E4M3>::Encode(1), 0x38);
  EXPECT_EQ(FloatFormat<DType::kFloat8E4M3>::Encode(-1000), 0xfe);
  EXPECT_EQ(FloatFormat<DType::kFloat8E4M3Fnuz>::Encode(1), 0x40);
  EXPECT_EQ(FloatFormat<DType::kFloat8E4M3Fnuz>::Encode(-0.0F), 0);
}

}  // namespace
}  // namespace mori::testing
