// Dispatch and combine with offsets that need more than 32 bits.
#include <cstring>

#include "mori/ops/moe/moe.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

constexpr int64_t kTokens = 151'000;
constexpr int64_t kHidden = 7168;
constexpr int64_t kRowBytes = 2 * kHidden;
constexpr int64_t kChunk = 1000;
static_assert(2 * kTokens * kHidden > int64_t{1} << 31);

// Rows of both ranks, numbered together. Every word differs, and reads as positive bfloat16 values.
Bytes Chunk(int64_t first_row) {
  Bytes bytes(kChunk * kRowBytes);
  for (uint64_t at = 0; at < bytes.size(); at += 8) {
    const uint64_t word =
        (first_row * kRowBytes + at + 1) * 0x9e3779b97f4a7c15 >> 1 & 0x3fff3fff3fff3fff;
    std::memcpy(&bytes[at], &word, 8);
  }
  return bytes;
}

void ExpectRows(Rank& rank, const void* data, int64_t first_row, int64_t rows) {
  for (int64_t row = 0; row < rows; row += kChunk) {
    const Bytes actual =
        rank.Read(static_cast<const char*>(data) + row * kRowBytes, kChunk * kRowBytes);
    ASSERT_TRUE(actual == Chunk(first_row + row)) << "near row " << row;
  }
}

class LargeTest : public RanksTest {};

TEST_P(LargeTest, OneRankReceivesMoreThanTwoToThe31Elements) {
  Run({.ranks = 2, .arena_bytes = 2 * kTokens * kRowBytes + (16 << 20)}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), {.num_experts = 2,
                                                                     .top_k = 1,
                                                                     .max_tokens = kTokens,
                                                                     .hidden = kHidden,
                                                                     .dtype = DType::kBFloat16}));
    char* tokens = rank.Allocate(kTokens * kRowBytes);
    char* out = rank.Allocate(kTokens * kRowBytes);
    const int64_t first_row = rank.rank() * kTokens;
    for (int64_t row = 0; row < kTokens; row += kChunk)
      rank.Write(tokens + row * kRowBytes, Chunk(first_row + row));
    const char* ids = rank.Upload(Bytes(kTokens * 4, 0));
    const Route route{rank.Allocate(plan.RouteBytes(kTokens)), plan.RouteBytes(kTokens)};
    rank.Meet();

    ASSERT_OK_AND_ASSIGN(
        const Received got,
        plan.Dispatch({{tokens, kTokens, kHidden, DType::kBFloat16}, ids, DType::kInt32}, route,
                      {rank.stream()}));
    // The experts return their input, so each token comes back as it went.
    ASSERT_OK(plan.Combine({got.tokens, got.capacity, kHidden, DType::kBFloat16}, route,
                           {out, kTokens, kHidden, DType::kBFloat16}, {rank.stream()}));
    ASSERT_OK(rank.Finish());
    int32_t count = 0;
    std::memcpy(&count, rank.Read(got.count, 4).data(), 4);
    ASSERT_EQ(count, rank.rank() == 0 ? 2 * kTokens : 0);
    ExpectRows(rank, got.tokens, 0, count);
    ExpectRows(rank, out, first_row, kTokens);
  });
}

MORI_TEST_ON(LargeTest, GpuPlatforms());

}  // namespace
}  // namespace mori::testing
