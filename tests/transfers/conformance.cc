// What every link must do. A link joins with a line in a LinkCases().
#include <algorithm>
#include <numeric>
#include <thread>

#include "tests/support/random_bytes.h"
#include "tests/transfers/two_ends.h"

namespace mori::testing {
namespace {

using io::Op;
using io::Piece;
using enum absl::StatusCode;

class LinkTest : public TwoEnds {
 protected:
  // More than any queue or window holds. Soft-RoCE is slow.
  static int64_t Much() { return GetParam().kind == LinkKind::kVerbs ? 9 << 20 : 20 << 20; }
};
INSTANTIATE_TEST_SUITE_P(, LinkTest, ::testing::ValuesIn(LinkCases()),
                         [](const auto& info) { return info.param.name; });

TEST_P(LinkTest, ScatteredPiecesAtAnyOffsetMoveExactlyTheirBytes) {
  constexpr int64_t kSize = 1'500'001;
  TestBuffer local = Local(kSize);
  TestBuffer remote = Remote(kSize);
  ASSERT_EQ(initiator_->KindFor(*local.buffer, *remote.remote).value(), GetParam().kind);
  std::mt19937 random(1);
  for (const int64_t count : {1, 2, 7, 100, 2500}) {
    for (const Op op : {Op::kWrite, Op::kRead}) {
      const int64_t share = kSize / count;
      std::vector<int64_t> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::shuffle(order, random);
      std::vector<Piece> pieces(count);
      for (int64_t i = 0; i < count; ++i) {
        const int64_t bytes = i % 5 == 0 ? share : static_cast<int64_t>(random()) % share;
        pieces[i] = {i * share + share - bytes, order[i] * share, bytes};
      }
      ASSERT_OK(Finish(Move(op, local, remote, pieces)));
      ASSERT_TRUE(local.Intact() && remote.Intact()) << count;
      local.Write(RandomBytes(kSize));
    }
  }
  ASSERT_OK(Finish(Move(Op::kWrite, local, remote, {{kSize, kSize, 0}})));
}

// There are more plans than a Copier keeps lists, and the first plan needs two lists.
TEST_P(LinkTest, PlansRunAgainInAnyOrderWhileOthersComeAndGo) {
  constexpr int64_t kPlans = 24;
  constexpr int64_t kShare = 32 << 10;
  TestBuffer local = Local(kPlans * kShare);
  TestBuffer remote = Remote(kPlans * kShare);
  std::mt19937 random(1);
  std::vector<std::shared_ptr<const io::Plan>> plans(kPlans);
  for (int round = 0; round < 12; ++round) {
    local.Write(RandomBytes(kPlans * kShare));
    for (int i = 0; i < 4; ++i) plans[1 + random() % (kPlans - 1)] = nullptr;
    std::vector<std::shared_ptr<Outcome>> outcomes;
    for (int run = 0; run < 20; ++run) {
      const int64_t index =
          run == 0 && round < 3 ? 0 : 1 + static_cast<int64_t>(random() % (kPlans - 1));
      if (plans[index] == nullptr) {
        io::Plan plan{Op::kWrite, {{local.buffer, remote.remote}}};
        plan.bytes = index == 0 && GetParam().kind != LinkKind::kVerbs ? 12'000 : 1 + index;
        for (int64_t i = 0; i < plan.bytes; ++i)
          plan.parts[0].Add({static_cast<int64_t>(random() % kShare), index * kShare + 2 * i, 1});
        plans[index] = std::make_shared<io::Plan>(std::move(plan));
      }
      for (const Piece& piece : plans[index]->parts[0].pieces)
        remote.model[piece.remote] = local.model[piece.local];
      outcomes.push_back(Start(plans[index]));
    }
    for (const auto& outcome : outcomes) ASSERT_OK(Finish(outcome));
    ASSERT_TRUE(remote.Intact()) << round;
  }
}

TEST_P(LinkTest, LongAndShortWorksRunTogetherInBothDirections) {
  const int64_t half = Much() / 2;
  TestBuffer local = Local(Much() + 300);
  TestBuffer remote = Remote(Much() + 300);
  std::vector outcomes = {Move(Op::kWrite, local, remote, {{0, 0, half}}),
                          Move(Op::kRead, local, remote, {{half, half, half}})};
  for (int64_t at = Much(); at < Much() + 300; ++at)
    outcomes.push_back(Move(at % 2 == 0 ? Op::kRead : Op::kWrite, local, remote, {{at, at, 1}}));
  for (const auto& outcome : outcomes) ASSERT_OK(Finish(outcome));
  EXPECT_TRUE(local.Intact() && remote.Intact());
}

TEST_P(LinkTest, AtomicsKeepTheirOrderAndGiveWhatTheWordWas) {
  const TestBuffer remote = Remote(64);
  Atomic(remote, 56, AtomicOp::kSwap, 40);
  const std::pair<std::shared_ptr<Outcome>, uint64_t> steps[] = {
      {Atomic(remote, 56, AtomicOp::kAdd, 2), 40},
      {Atomic(remote, 56, AtomicOp::kCompareSwap, 7, 41), 42},
      {Atomic(remote, 56, AtomicOp::kCompareSwap, uint64_t{7} << 60, 42), 42},
      {Atomic(remote, 56, AtomicOp::kSwap, 0), uint64_t{7} << 60}};
  for (const auto& [outcome, was] : steps) {
    ASSERT_OK(Finish(outcome));
    EXPECT_EQ(outcome->fetched, was);
  }
  EXPECT_TRUE(Refused(Finish(Atomic(remote, 4, AtomicOp::kAdd, 1)), "not aligned"));
  EXPECT_EQ(remote.Read(), remote.model.substr(0, 56) + std::string(8, 0));
}

// One more session, for another thread.
class Contender : public TwoEnds {
 public:
  explicit Contender(const TestBuffer& word) {
    Contender::SetUp();
    word_ = Share(word);
    Unlock();
  }
  ~Contender() override {
    Lock();
    Contender::TearDown();
  }

  uint64_t Add(uint64_t operand) {
    Lock();
    const auto outcome = Atomic(word_, 0, AtomicOp::kAdd, operand);
    EXPECT_OK(Finish(outcome));
    Unlock();
    return outcome->fetched;
  }

 private:
  void TestBody() override {}

  TestBuffer word_;
};

// Peers count in the word's high bits. On the host, its owner counts in the low ones all the while.
TEST_P(LinkTest, AtomicsOfSeveralSessionsAndOfTheOwnerLoseNothing) {
  constexpr int kSessions = 3;
  constexpr int kAdds = 100;
  TestBuffer word = Remote(8);
  word.Write(std::string(8, 0));
  std::deque<Contender> contenders;
  for (int i = 0; i < kSessions; ++i) contenders.emplace_back(word);
  std::vector<uint64_t> turns(size_t{kSessions} * kAdds);
  std::atomic<int> running = kSessions;
  uint64_t own = 0;
  {
    std::jthread threads[kSessions];
    for (int i = 0; i < kSessions; ++i) {
      threads[i] = std::jthread([&, i] {
        for (int add = 0; add < kAdds; ++add)
          turns[i * kAdds + add] = contenders[i].Add(uint64_t{1} << 40) >> 40;
        --running;
      });
    }
    for (; running > 0 && word.buffer->gpu() == nullptr; ++own)
      ++std::atomic_ref(*reinterpret_cast<uint64_t*>(word.buffer->data()));
  }
  std::ranges::sort(turns);
  for (uint64_t i = 0; i < turns.size(); ++i) ASSERT_EQ(turns[i], i);
  EXPECT_EQ(contenders[0].Add(0), (turns.size() << 40) + own);
}

TEST_P(LinkTest, WhoeverSeesASignalSeesTheWritesBeforeIt) {
  TestBuffer local = Local(5 << 20);
  TestBuffer remote = Remote(5 << 20);
  TestBuffer flag = Remote(8);
  flag.Write(std::string(8, 0));
  Move(Op::kWrite, local, remote, {{0, 0, 4 << 20}});
  Move(Op::kWrite, local, remote, {{4 << 20, 4 << 20, 1 << 20}});
  const auto signal = Start({.op = Op::kAtomic,
                             .parts = {{nullptr, flag.remote, {{0, 0, 8}}}},
                             .operand = 1,
                             .signals = true});
  ASSERT_TRUE(RunUntil([&] { return !flag.Intact(); }));
  EXPECT_TRUE(remote.Intact());
  EXPECT_OK(Finish(signal));
}

TEST_P(LinkTest, NoSignalFollowsAWriteThatWasStopped) {
  TestBuffer local = Local(Much());
  TestBuffer remote = Remote(Much());
  const TestBuffer flag = Remote(8);
  const auto write = Move(Op::kWrite, local, remote, {{0, 0, Much()}});
  const auto signal = Atomic(flag, 0, AtomicOp::kAdd, 1);
  StepInitiator(net::kShortSlice);
  initiator_->Stop(write->work, absl::CancelledError("enough"));
  EXPECT_TRUE(Fails(Finish(signal), kFailedPrecondition, "a write before"));
  EXPECT_TRUE(flag.Intact());
}

TEST_P(LinkTest, MemoryCanBeReusedOnceASignalHasFollowedItsRead) {
  TestBuffer local = Local(Much());
  TestBuffer remote = Remote(Much());
  const TestBuffer flag = Remote(8);
  const auto read = Move(Op::kRead, local, remote, {{0, 0, Much()}});
  Atomic(flag, 0, AtomicOp::kAdd, 1);
  ASSERT_TRUE(RunUntil([&] { return !flag.Intact(); }));
  remote.Write(std::string(Much(), 0));
  EXPECT_OK(Finish(read));
  EXPECT_TRUE(local.Intact());
}

TEST_P(LinkTest, StoppedWorkLetsGoOfLocalMemoryWithoutThePeer) {
  for (const Op op : {Op::kWrite, Op::kRead}) {
    TestBuffer local = Local(Much());
    TestBuffer remote = Remote(Much());
    const std::string before = remote.model;
    const auto outcome = Move(op, local, remote, {{0, 0, Much()}});
    StepInitiator();
    StepTarget();
    initiator_->Stop(outcome->work, absl::CancelledError("enough"));
    ASSERT_TRUE(Fails(Finish(outcome, /*with_target=*/false), kCancelled, "enough"));
    local.Write(RandomBytes(Much()));

    // The link goes on, and has used neither the old memory nor its new bytes.
    TestBuffer other = Local(1);
    ASSERT_OK(Finish(Move(Op::kRead, other, remote, {{0, 0, 0}})));
    ASSERT_OK(Finish(Start({Op::kRead, {{other.buffer, remote.remote, {{0, 0, 1}}}}, 1})));
    EXPECT_TRUE(local.Intact());
    const std::string now = remote.Read();
    for (size_t at = 0; at < now.size(); at += 4096) {
      const auto is = [&](const std::string& bytes) {
        return now.compare(at, 4096, bytes, at, 4096) == 0;
      };
      ASSERT_TRUE(is(before) || is(remote.model)) << at;
    }
  }
}

TEST_P(LinkTest, NothingLandsInAWithdrawnBufferAndOthersGoOn) {
  TestBuffer local = Local(Much());
  TestBuffer remote = Remote(Much());
  TestBuffer other = Remote(1000);
  const auto doomed = Move(Op::kWrite, local, remote, {{0, 0, Much()}});
  const auto doomed_too = Move(Op::kWrite, local, remote, {{0, 0, Much()}});
  const auto spared = Move(Op::kWrite, local, other, {{5, 0, 1000}});
  StepInitiator(net::kShortSlice);
  StepTarget();
  target_->Withdraw(*remote.buffer);
  ASSERT_TRUE(RunUntil([&] { return !target_->Uses(*remote.buffer); }));
  remote.Write(RandomBytes(Much()));
  EXPECT_TRUE(Fails(Finish(doomed_too), kPermissionDenied, "deregistered"));
  EXPECT_OK(Finish(spared));
  EXPECT_TRUE(remote.Intact() && other.Intact() && doomed->status);
}

TEST_P(LinkTest, NothingLandsOnceTheTargetHasClosedAndNotificationsStillArrive) {
  TestBuffer local = Local(Much());
  TestBuffer remote = Remote(Much());
  Move(Op::kWrite, local, remote, {{0, 0, Much()}});
  const auto outcome = Move(Op::kWrite, local, remote, {{0, 0, Much()}});
  StepInitiator(net::kShortSlice);
  ASSERT_EQ(target_->Notify(std::string("a\0b", 3), [](const absl::Status& /*answer*/) {}), 1);
  target_->Close(absl::CancelledError(""), absl::PermissionDeniedError("go away"));
  ASSERT_TRUE(RunUntil([&] { return target_->Settled(); }));
  remote.Write(RandomBytes(Much()));
  EXPECT_TRUE(Fails(Finish(outcome), kPermissionDenied, "go away"));
  EXPECT_TRUE(remote.Intact());
  EXPECT_THAT(notifications_, ::testing::ElementsAre(std::string("a\0b", 3)));
}

}  // namespace
}  // namespace mori::testing
