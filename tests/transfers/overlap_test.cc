// Batches that overwrite their own sources give what those held before.
#include <numeric>
#include <random>

#include "tests/transfers/agents.h"
#include "tests/transfers/lazy_gpu.h"

namespace mori::testing {
namespace {

constexpr int64_t kBytes = 3 << 20;

// The link, the direction, and whether the memory is a GPU's.
class OverlapTest : public ::testing::TestWithParam<std::tuple<LinkChoice, Direction, bool>> {
 protected:
  struct Move {
    int64_t from;
    int64_t to;
    int64_t bytes;
  };

  LocalRegion Register(const Agent& agent, int64_t offset, bool writable = true) {
    Device* const device = std::get<2>(GetParam()) ? &LazyGpu::Get() : nullptr;
    return agent.Register(&memory_[offset], kBytes - offset, {device, writable}).value();
  }

  // The regions reach to the end of the memory, and the moves count from its start. Each move is a
  // part of its own. The batch runs twice.
  void ExpectMoved(const LocalRegion& local, const RemoteRegion& remote,
                   const std::vector<Move>& moves) {
    const bool writes = direction() == Direction::kWrite;
    std::vector<std::array<int64_t, 3>> numbers;
    numbers.reserve(moves.size());
    std::vector<Pieces> parts;
    parts.reserve(moves.size());
    for (const auto& [from, to, bytes] : moves) {
      numbers.push_back({(writes ? from : to) - (kBytes - local.size()),
                         (writes ? to : from) - (kBytes - remote.size()), bytes});
      const std::span each(numbers.back());
      parts.push_back({&local, &remote, each.first(1), each.subspan(1, 1), each.last(1)});
    }
    ASSERT_OK_AND_ASSIGN(const Batch batch, agent_.Prepare(direction(), parts));
    for (int run = 0; run < 2; ++run) {
      std::string expected = memory_;
      for (const auto& [from, to, bytes] : moves) memory_.copy(&expected[to], bytes, from);
      ASSERT_OK(Done(batch.Post()));
      ASSERT_TRUE(memory_ == expected);
    }
  }
  static Direction direction() { return std::get<1>(GetParam()); }

  std::string memory_ = RandomBytes(kBytes);
  const Agent agent_ = Agent::Create("one", {.link = std::get<0>(GetParam())}).value();
  const LocalRegion region_ = Register(agent_, 0);
  const RemoteRegion itself_ = agent_.Attach(region_.Descriptor()).value();
};
INSTANTIATE_TEST_SUITE_P(, OverlapTest,
                         ::testing::Combine(::testing::Values(LinkChoice::kAuto, LinkChoice::kTcp),
                                            ::testing::Values(Direction::kWrite, Direction::kRead),
                                            ::testing::Bool()));

TEST_P(OverlapTest, OnePieceShiftsEitherWay) {
  for (const int64_t shift : {0, 1, 4096, 1 << 20}) {
    ExpectMoved(region_, itself_, {{0, shift, kBytes - shift}});
    ExpectMoved(region_, itself_, {{shift, 0, kBytes - shift}});
  }
}

TEST_P(OverlapTest, PiecesChangePlacesAndReadAcrossEachOther) {
  constexpr int64_t kPage = 30'000;
  std::mt19937 random(1);
  std::vector<int64_t> order(kBytes / kPage);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  std::vector<Move> permutation;
  std::vector<Move> scattered;
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    permutation.push_back({order[i] * kPage, i * kPage, kPage});
    scattered.push_back({std::uniform_int_distribution<int64_t>(0, kBytes - kPage)(random),
                         order[i] * kPage,
                         std::uniform_int_distribution<int64_t>(0, kPage)(random)});
  }
  ExpectMoved(region_, itself_, permutation);
  ExpectMoved(region_, itself_, scattered);
}

TEST_P(OverlapTest, TwoAgentsHaveTheSameMemory) {
  const Agent other = Agent::Create("other").value();
  const LocalRegion later = Register(other, 1000);
  ExpectMoved(region_, agent_.Attach(later.Descriptor()).value(), {{1000, 5000, kBytes - 5000}});
}

TEST_P(OverlapTest, ItsNotificationComesAfterBothStepsThoughTheRemoteRegionIsDropped) {
  const std::string expected = memory_.substr(0, 1) + memory_.substr(0, kBytes - 1);
  const Agent other = Agent::Create("other").value();
  const LocalRegion same = Register(other, 0);
  {
    const RemoteRegion remote = agent_.Attach(same.Descriptor()).value();
    const int64_t numbers[] = {0, 1, kBytes - 1};
    const std::span from(numbers, 1);
    const std::span to(numbers + 1, 1);
    const std::span size(numbers + 2, 1);
    ASSERT_OK(direction() == Direction::kWrite
                  ? agent_.Write({&region_, &remote, from, to, size}, {.notify = ""})
                  : agent_.Read({&region_, &remote, to, from, size}, {.notify = ""}));
  }
  ASSERT_EQ(other.Notifications(kLong).value().size(), 1);
  EXPECT_TRUE(memory_ == expected);
}

TEST_P(OverlapTest, AReadOnlySourceIsRefusedOnlyWhereAReadWouldOverwriteIt) {
  const LocalRegion constant = Register(agent_, 0, /*writable=*/false);
  if (direction() == Direction::kWrite) return ExpectMoved(constant, itself_, {{0, 1, 100'000}});
  const RemoteRegion remote = agent_.Attach(constant.Descriptor()).value();
  ExpectMoved(region_, remote, {{0, 100, 100}});
  const int64_t numbers[] = {99, 0, 100};
  EXPECT_TRUE(
      Refused(agent_.Read({&region_, &remote, {numbers, 1}, {numbers + 1, 1}, {numbers + 2, 1}}),
              "bytes that it also reads from"));
}

}  // namespace
}  // namespace mori::testing
