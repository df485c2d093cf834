#include "tests/support/row_cases.h"

#include <algorithm>
#include <cmath>

#include "tests/support/floats.h"

namespace mori::testing {

RowCase::RowCase(std::mt19937& random, DType sum, int max_rows) : sum(sum) {
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const int64_t size = std::max(SizeOf(sum), 1);
  const int64_t alignment = std::max(size, int64_t{1} << (2 * below(4)));
  bytes = size * below((below(2) == 0 ? 80 : 9000) / size);
  int64_t end = 0;
  const auto place = [&] {
    const int64_t offset = RoundUp(end + 1 + below(64), alignment);
    end = offset + bytes;
    return offset;
  };
  one = place();
  many.resize(below(below(8) == 0 ? max_rows + 1 : 11));
  std::ranges::generate(many, place);
  memory.resize(end + 64);
  std::ranges::generate(memory, [&] { return static_cast<uint8_t>(random()); });
}

::testing::AssertionResult RowCase::IsDone(std::vector<uint8_t> after) const {
  std::vector<uint8_t> expected = memory;
  if (sum == DType{}) {
    for (const int64_t row : many) std::copy_n(&memory[one], bytes, &expected[row]);
  }
  for (int64_t i = 0; sum != DType{} && i < bytes / SizeOf(sum); ++i) {
    float total = 0;
    for (const int64_t row : many) total += ValueOf(sum, LoadCode(sum, &memory[row], i));
    StoreCode(sum, &expected[one], i, CodeOf(sum, total));
    if (std::isnan(ValueOf(sum, LoadCode(sum, &after[one], i))))
      StoreCode(sum, &after[one], i, CodeOf(sum, NAN));
  }
  if (after == expected) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << many.size() << " rows of " << bytes << " bytes and type " << static_cast<int>(sum)
         << " differ at " << std::ranges::mismatch(after, expected).in1 - after.begin() - one;
}

}  // namespace mori::testing
