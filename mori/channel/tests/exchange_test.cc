// The rounds of an exchange, with no collective around them.

#include <random>

#include "mori/channel/tests/prober.h"
#include "tests/support/lane_device.h"

namespace mori::testing {
namespace {

[[maybe_unused]] const bool kAdded = AddLaneKernels<ExchangeKernel>();

constexpr int kMaxRounds = 5;

struct Call {
  int blocks = 1;
  int rounds = 1;
  int left_out = -1;
  bool brief = false;
  int64_t count = 0;  // which is part of the signature
};

// One rank's side of a series of calls.
class Calls : public Prober<ExchangeKernel> {
 public:
  Calls(Rank& rank, int calls)
      : Prober(rank, kMaxBlocks * LayoutOf(rank).block_bytes(), calls * LogWords(rank)),
        rank_(rank),
        expected_(calls * LogWords(rank)) {}

  absl::Status Run(int number, const Call& call) {
    Expect(number, call);
    ExchangeCall exchange{rank_.context(), region(), LayoutOf(rank_), 0, call.brief};
    exchange.context.call = CallName(Operation::kAllGather, call.count, DType::kInt32);
    return Launch(call.blocks,
                  {exchange, number, call.rounds, call.left_out, log() + number * LogWords(rank_)});
  }

  const Words& expected() const { return expected_; }

 private:
  static ExchangeLayout LayoutOf(const Rank& rank) {
    return {rank.size(), ExchangeLayout::kSmallestSlot, /*has_packets=*/false};
  }
  static int64_t LogWords(const Rank& rank) {
    return int64_t{2} * kMaxBlocks * kMaxRounds * rank.size();
  }

  void Expect(int number, const Call& call) {
    auto word = expected_.begin() + number * LogWords(rank_);
    for (int block = 0; block < call.blocks; ++block) {
      for (int round = 0; round < call.rounds; ++round) {
        const int index = ExchangeKernel::IndexOf(block, round, rank_.rank());
        for (int from = 0; from < rank_.size(); ++from) {
          const bool absent = round > 0 && (from == call.left_out || rank_.rank() == call.left_out);
          const bool heard = from != rank_.rank() && !absent;
          *word++ = heard ? Stamp(number, from, index) : 0;
          *word++ = heard ? Stamp(number, from, index + 1) : 0;
        }
      }
    }
  }

  Rank& rank_;
  Words expected_;
};

class ExchangeTest : public RanksTest {};
MORI_TEST_ON(ExchangeTest, AllPlatforms());

// A flag has 8 bits of its round's number, which these calls repeat. Pairs of ranks, and blocks,
// come to have different counts of rounds.
TEST_P(ExchangeTest, EveryRoundBringsItsOwnWordsInAnySeriesOfCalls) {
  Run({4}, [](Rank& rank) {
    const int count = Slow() ? 12 : 400;
    Calls calls(rank, count);
    std::mt19937 random(1);
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    for (int number = 0; number < count; ++number) {
      ASSERT_OK(calls.SometimesDelay(number));
      ASSERT_OK(calls.Run(number, {1 + below(Calls::kMaxBlocks), 1 + below(kMaxRounds),
                                   below(rank.size() + 1) - 1, below(2) == 0}));
    }
    ASSERT_OK(rank.Finish());
    EXPECT_TRUE(calls.ReadLog() == calls.expected());
    rank.Meet();
  });
}

TEST_P(ExchangeTest, RanksInDifferentCallsAreToldBoth) {
  Run({2}, [](Rank& rank) {
    Calls calls(rank, 1);
    const std::string error =
        rank.Outcome(calls.Run(0, {.count = rank.rank() == 0 ? 123 : 456})).ToString();
    EXPECT_THAT(error, ::testing::ContainsRegex("different collective calls.*(123.*456|456.*123)"));
    rank.Meet();
  });
}

TEST_P(ExchangeTest, ARankThatStopsAfterARoundIsNamed) {
  Run({3}, [](Rank& rank) {
    Calls calls(rank, 1);
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(1)));
    const absl::Status status = rank.Outcome(calls.Run(0, {.rounds = rank.rank() == 2 ? 1 : 2}));
    if (rank.rank() != 2) {
      EXPECT_TRUE(Blames(status, absl::StatusCode::kDeadlineExceeded, 2));
    }
    rank.Meet();
  });
}

}  // namespace
}  // namespace mori::testing
