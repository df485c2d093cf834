#include "mori/base/divisor.h"

#include <random>

#include "gtest/gtest.h"

namespace mori {
namespace {

TEST(DivisorTest, IsExactOnEitherSideOfEveryKindOfMultiple) {
  std::mt19937 random(1);
  for (int i = 0; i < 200'000; ++i) {
    const int32_t value =
        i < 100 ? i + 1 : Max(1, static_cast<int32_t>(random() >> (1 + random() % 31)));
    const auto any = static_cast<int32_t>(random() >> 1);
    const int32_t top = INT32_MAX / value * value;
    for (const int32_t n :
         {0, value - 1, value, any, any / value * value, top - 1, top, INT32_MAX}) {
      ASSERT_EQ(n / Divisor(value), n / value) << n << " / " << value;
      ASSERT_EQ(n % Divisor(value), n % value);
    }
  }
}

}  // namespace
}  // namespace mori
