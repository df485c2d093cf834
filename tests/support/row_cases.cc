#include "tests/support/row_cases.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/support/floats.h"

namespace mori::testing {

using Operation = RowsKernel::Operation;

RowCase::RowCase(int number, int max_rows) {
  std::mt19937 seeds(number);
  std::minstd_rand random(seeds());
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  constexpr Operation kOperations[] = {
      Operation::kCopy,        Operation::kSum,      Operation::kWeightedSum, Operation::kSum,
      Operation::kWeightedSum, Operation::kQuantize, Operation::kQuantize};
  args_.operation = kOperations[number % 7];
  const bool quantizes = args_.operation == Operation::kQuantize;
  args_.dtype = quantizes ? kFloatTypes[3 + number / 7 % 2] : kFloatTypes[number % 6];
  args_.power_of_two = below(2) == 0;
  args_.scale_step = static_cast<int32_t>(1 + below(3));
  const int64_t size = args_.operation == Operation::kCopy ? 1
                       : quantizes                         ? 2
                                                           : SizeOf(args_.dtype);
  const bool round = quantizes && below(4) != 0;
  const int64_t alignment = round ? 16 : std::max(size, int64_t{1} << (2 * below(4)));
  args_.bytes = RoundUp(below(below(2) == 0 ? 80 : quantizes ? 20000 : 9000), round ? 32 : size);

  int64_t end = 0;
  const auto place = [&](int64_t bytes, int64_t multiple) {
    const int64_t offset = RoundUp(end + 1 + below(64), multiple);
    end = offset + bytes;
    return offset;
  };
  one_ = place(args_.bytes, alignment);
  for (int64_t rows = below(below(8) == 0 ? max_rows + 1 : 11); rows > 0; --rows) {
    many_.push_back(place(args_.bytes, alignment));
    scales_.push_back(place(4 * (args_.bytes / 256 + 1) * args_.scale_step, 4));
    weights_.push_back(below(40) == 0 ? BitCast<float>(0x7fffffff)
                                      : static_cast<float>(below(4001) - 2000) / 999);
  }
  memory_.resize(end + 64);
  std::ranges::generate(memory_, [&] { return static_cast<uint8_t>(random() >> 8); });
  if (!quantizes) return;
  for (int64_t i = 0; const uint16_t code : RandomActivations(args_.bytes / 2, random)) {
    StoreCode(DType::kBFloat16, &memory_[one_], i++, code);
  }
}

RowsKernel::Args RowCase::ArgsAt(void* base) const {
  char* bytes = static_cast<char*>(base);
  RowsKernel::Args args = args_;
  args.one = bytes + one_;
  for (size_t r = 0; r < many_.size(); ++r) {
    args.rows[r * RowsKernel::kRows / many_.size()] = {
        bytes + many_[r], reinterpret_cast<float*>(bytes + scales_[r]), weights_[r]};
  }
  return args;
}

void RowCase::ExpectSum(std::vector<uint8_t>& expected, std::vector<uint8_t>& after) const {
  const DType dtype = args_.dtype;
  for (int64_t i = 0; i < args_.bytes / SizeOf(dtype); ++i) {
    float total = 0;
    for (size_t r = 0; r < many_.size(); ++r) {
      const float weight = args_.operation == Operation::kSum ? 1 : weights_[r];
      total += weight * ValueOf(dtype, LoadCode(dtype, &memory_[many_[r]], i));
    }
    StoreCode(dtype, &expected[one_], i, CodeOf(dtype, std::isnan(total) ? NAN : total));
    if (std::isnan(ValueOf(dtype, LoadCode(dtype, &after[one_], i))))
      StoreCode(dtype, &after[one_], i, CodeOf(dtype, NAN));
  }
}

void RowCase::ExpectQuantized(std::vector<uint8_t>& expected) const {
  std::vector<uint16_t> values(args_.bytes / 2);
  for (int64_t i = 0; uint16_t& value : values)
    value = LoadCode(DType::kBFloat16, &memory_[one_], i++);
  const Quantized row = Quantize(values, args_.dtype, args_.power_of_two);
  for (size_t r = 0; r < many_.size(); ++r) {
    std::ranges::copy(row.codes, &expected[many_[r]]);
    for (size_t g = 0; g < row.scales.size(); ++g) {
      std::memcpy(&expected[scales_[r] + 4 * g * args_.scale_step], &row.scales[g], 4);
    }
  }
}

::testing::AssertionResult RowCase::IsDone(std::vector<uint8_t> after) const {
  std::vector<uint8_t> expected = memory_;
  if (args_.operation == Operation::kCopy) {
    for (const int64_t row : many_) std::copy_n(&memory_[one_], args_.bytes, &expected[row]);
  } else if (args_.operation == Operation::kQuantize) {
    ExpectQuantized(expected);
  } else {
    ExpectSum(expected, after);
  }
  if (after == expected) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << "operation " << static_cast<int>(args_.operation) << " on " << many_.size()
         << " rows of " << args_.bytes << " bytes and type " << static_cast<int>(args_.dtype)
         << " differs at " << std::ranges::mismatch(after, expected).in1 - after.begin() - one_;
}

}  // namespace mori::testing
