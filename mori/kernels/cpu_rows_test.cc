#include "mori/kernels/cpu_rows.h"

#include "tests/support/floats.h"
#include "tests/support/row_cases.h"

namespace mori::testing {
namespace {

TEST(CpuRowsTest, EveryInstructionSetCopiesAndSumsAnyBits) {
  std::mt19937 random(1);
  for (int i = 0; i < 420; ++i) {
    const RowCase test(random, i % 7 == 6 ? DType{} : kFloatTypes[i % 7], 40);
    for (const CpuRows& rows : SupportedCpuRows()) {
      std::vector<uint8_t> memory = test.memory;
      std::vector<void*> many(test.many.size());
      for (size_t r = 0; r < many.size(); ++r) many[r] = &memory[test.many[r]];
      const int count = static_cast<int>(many.size());
      const bool streaming = i % 2 == 0;
      if (test.sum == DType{}) {
        rows.copy_to_many(many.data(), count, &memory[test.one], test.bytes, streaming);
      } else {
        rows.sum_from_many(test.sum, &memory[test.one], many.data(), count, test.bytes, streaming);
      }
      ASSERT_TRUE(test.IsDone(memory)) << rows.instruction_set;
    }
  }
}

}  // namespace
}  // namespace mori::testing
