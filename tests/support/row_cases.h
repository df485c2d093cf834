// Random cases for the copy and sum primitives, with their answers.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "mori/base/dtype.h"

namespace mori::testing {

// Rows of any bit patterns, at any alignment, in one buffer with gaps between them.
class RowCase {
 public:
  // Without a `sum` type, the one row is copied to the many.
  RowCase(std::mt19937& random, DType sum, int max_rows);

  // Whether `after` is `memory` with the operation done, and nothing else changed. Any NaN will do
  // for another.
  ::testing::AssertionResult IsDone(std::vector<uint8_t> after) const;

  DType sum;
  int64_t bytes;
  std::vector<uint8_t> memory;
  int64_t one;  // offsets in it
  std::vector<int64_t> many;
};

}  // namespace mori::testing
