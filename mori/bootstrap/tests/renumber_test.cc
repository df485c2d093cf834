#include "mori/bootstrap/renumber.h"

#include <random>

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr int kOld[] = {1, 3, 10, 11};

TEST(RenumberTest, OnlyTheNumbersOfRanksChange) {
  const RankError error = Renumber(
      {absl::StatusCode::kDeadlineExceeded, 1,
       "rank 1 did not take part within 2s. Rank 0 wants 3 bytes, and ranks 1, 2 and 3 had not, 2"},
      kOld);
  EXPECT_EQ(error.rank, 3);
  EXPECT_EQ(error.message,
            "rank 3 did not take part within 2s. Rank 1 wants 3 bytes, and ranks 3, 10 and 11 had "
            "not, 2");
  EXPECT_EQ(Renumber({{}, 4, "rank 4, rank -1, ranks 0 and 2 more"}, kOld).message,
            "rank 4, rank -1, ranks 1 and 2 more");
}

TEST(RenumberTest, TheSameNumbersChangeNoText) {
  const std::string words[] = {"rank ", "ranks ", ", ",          " and ", "1 ",
                               "2,",    "-",      "99999999999", "x"};
  constexpr int kSame[] = {0, 1, 2};
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    std::string text;
    while (random() % 12 != 0) text += words[random() % std::size(words)];
    ASSERT_EQ(Renumber({{}, -1, text}, kSame).message, text);
  }
}

}  // namespace
}  // namespace mori::testing
