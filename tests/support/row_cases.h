// Random cases for the copy, sum and quantize primitives, with their answers.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/probes.h"

namespace mori::testing {

// Rows of any bit patterns, at any alignment, in one buffer with gaps between them.
class RowCase {
 public:
  // `number` goes through the operations and types in turn.
  RowCase(int number, int max_rows);

  // For a copy of `memory` at `base`. The rows keep their order, with null pointers between them.
  RowsKernel::Args ArgsAt(void* base) const;

  // Whether `after` is `memory` with the operation done, and nothing else changed. In a sum, any
  // NaN will do for another.
  ::testing::AssertionResult IsDone(std::vector<uint8_t> after) const;

  const std::vector<uint8_t>& memory() const { return memory_; }

 private:
  void ExpectSum(std::vector<uint8_t>& expected, std::vector<uint8_t>& after) const;
  void ExpectQuantized(std::vector<uint8_t>& expected) const;

  RowsKernel::Args args_{};  // without its pointers
  std::vector<uint8_t> memory_;
  int64_t one_ = 0;  // offsets in it
  std::vector<int64_t> many_;
  std::vector<int64_t> scales_;
  std::vector<float> weights_;
};

}  // namespace mori::testing
