// Division by a number that the host knows, as one multiplication. A GPU has no instruction for
// integer division, and the twenty instructions that replace it show in a kernel that lasts
// microseconds.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// Exact for divisors from 1 to 2^31 - 1, and dividends from 0 to 2^31 - 1.
class Divisor {
 public:
  constexpr Divisor() = default;
  explicit constexpr Divisor(int32_t value) : value_(value) {
    while (int64_t{1} << (shift_ - 31) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value);
  }

  MORI_HOST_DEVICE int32_t value() const { return value_; }

  friend MORI_HOST_DEVICE int32_t operator/(int32_t dividend, const Divisor& divisor) {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(dividend)} * divisor.multiplier_ >>
                                divisor.shift_);
  }
  friend MORI_HOST_DEVICE int32_t operator%(int32_t dividend, const Divisor& divisor) {
    return dividend - dividend / divisor * divisor.value_;
  }

 private:
  int32_t value_ = 1;
  uint32_t multiplier_ = 1U << 31;
  uint32_t shift_ = 31;
};

}  // namespace mori
