#include "mori/io/node/streamer.h"

#include <cstring>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace mori::io {
namespace {

TEST(StreamerTest, PiecesOfAnySizeAndAlignmentMoveExactlyTheirBytes) {
  std::mt19937 random(1);
  constexpr int64_t kShare = 40'000;
  std::vector<char> from(12 * kShare);
  for (char& byte : from) byte = static_cast<char>(random());
  Streamer streamer;
  for (int round = 0; round < 300; ++round) {
    std::vector<char> to(from.size());
    std::vector<char> wanted(from.size());
    for (int piece = 0; piece < round % 13; ++piece) {
      const auto bytes = static_cast<int64_t>(random() % (kShare >> random() % 10));
      const auto at = piece * kShare + static_cast<int64_t>(random() % (kShare - bytes));
      const char* const source = &from[random() % (from.size() - bytes)];
      streamer.Add(&to[at], source, bytes);
      std::memcpy(&wanted[at], source, bytes);
    }
    streamer.Finish();
    ASSERT_TRUE(to == wanted) << round;
  }
}

}  // namespace
}  // namespace mori::io
