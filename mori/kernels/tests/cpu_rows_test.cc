#include "mori/kernels/cpu_rows.h"

#include <cmath>

#include "mori/kernels/cpu_worker.h"
#include "tests/support/floats.h"
#include "tests/support/row_cases.h"

namespace mori::testing {
namespace {

TEST(CpuRowsTest, EveryInstructionSetCopiesSumsAndQuantizesAnyBits) {
  for (int i = 0; i < 504; ++i) {
    const RowCase test(1000 + i, 40);
    for (const CpuRows& rows : SupportedCpuRows()) {
      std::vector<uint8_t> memory = test.memory();
      alignas(16) char scratch[16 * RowsKernel::kRows];
      CpuWorker worker(0, 1, scratch, /*streaming=*/i % 5 < 2, rows);
      RowsKernel::Run(worker, test.ArgsAt(memory.data()));
      ASSERT_TRUE(test.IsDone(memory)) << rows.instruction_set;
    }
  }
}

// The values that docs/moe.md promises, written out as constants.
TEST(CpuRowsTest, QuantizesZerosInfinitiesAndNanAsDocumented) {
  struct Case {
    DType dtype;
    bool power_of_two;
    std::vector<float> values;
    std::vector<uint8_t> codes;
    float scale;
  };
  constexpr DType kOcp = DType::kFloat8E4M3;
  constexpr DType kFnuz = DType::kFloat8E4M3Fnuz;
  for (const Case& test :
       std::vector<Case>{{kOcp, false, {896, -2, -0.0F}, {0x7e, 0xb8, 0x80}, 2},
                         {kFnuz, false, {480, -2, -0.0F}, {0x7f, 0xc0, 0x00}, 2},
                         {kOcp, true, {896, -2, 0}, {0x7e, 0xb8, 0x00}, 2},
                         {kOcp, true, {1024, -4, 0}, {0x78, 0xb8, 0x00}, 4},
                         {kOcp, false, {0, 0, 0}, {0, 0, 0}, 0x1p-100F / 448},
                         {kOcp, false, {1, -INFINITY, 0}, {0x7f, 0x7f, 0x7f}, NAN},
                         {kFnuz, true, {1, NAN, 0}, {0x80, 0x80, 0x80}, NAN}}) {
    uint16_t row[3];
    for (int i = 0; i < 3; ++i) row[i] = CodeOf(DType::kBFloat16, test.values[i]);
    std::vector<uint8_t> codes(3);
    float scale = 0;
    const QuantizedRow to{codes.data(), &scale};
    SupportedCpuRows()[0].quantize_to_many({test.dtype, test.power_of_two}, &to, 1, row, 3, false);
    EXPECT_EQ(codes, test.codes);
    EXPECT_EQ(BitCast<uint32_t>(scale), BitCast<uint32_t>(test.scale));
  }
}

}  // namespace
}  // namespace mori::testing
