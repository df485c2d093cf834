// Mistakes and missing ranks give an error that names the cause, and never a hang or a stray write.
#include <csignal>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/channel/opaque_dtype.h"
#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using absl::StatusCode;

constexpr MoeOptions kShape{.num_experts = 6,
                            .top_k = 2,
                            .max_tokens = 8,
                            .hidden = 32,
                            .dtype = DType::kFloat32,
                            .combine_dtype = DType::kFloat32,
                            .scale_bytes = 4,
                            .blocks = 2};

Routing Full(int ranks, uint64_t seed = 1) {
  return RandomRouting(kShape, std::vector<int64_t>(ranks, 8), Spread::kUniform, seed);
}

void Sleep(absl::Duration time) { std::this_thread::sleep_for(absl::ToChronoNanoseconds(time)); }

class FailureTest : public RanksTest {
 protected:
  // Gives `body` a plan, and a round in which every rank has all of its tokens.
  void RunRound(const Job& job, const std::function<void(Rank&, MoePlan&, Round&)>& body) {
    Run(job, [&](Rank& rank) {
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
      Round round(rank, plan, kShape, Full(job.ranks), 1);
      rank.Meet();
      body(rank, plan, round);
    });
  }

  static void ExpectANewCommunicatorWorks(Rank& rank) {
    rank.Meet();
    ASSERT_OK(rank.Reconnect());
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
    Round round(rank, plan, kShape, Full(rank.size()), 5);
    ASSERT_OK(round.Run());
    round.Check();
  }
};

TEST_P(FailureTest, OneTokenOverTheLimitIsRefusedAndCanBeRetried) {
  RunRound({3}, [](Rank& rank, MoePlan& plan, Round& round) {
    if (rank.rank() == 1) {
      const Round large(rank, plan, kShape, RandomRouting(kShape, {0, 9, 0}, Spread::kUniform, 1),
                        1);
      EXPECT_TRUE(Refused(plan.Dispatch(large.input(), large.route(), large.call()),
                          "is 9, but must be from 0 to 8"));
    }
    ASSERT_OK(round.Run());
    round.Check();
  });
}

TEST_P(FailureTest, BadDispatchArgumentsAreRefusedBeforeAnythingIsSent) {
  RunRound({1}, [](Rank&, MoePlan& plan, Round& round) {
    const auto with = [&](const std::function<void(DispatchInput&)>& spoil) {
      DispatchInput input = round.input();
      spoil(input);
      return plan.Dispatch(input, round.route(), round.call());
    };
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.count = -1; }), "tokens is -1"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.data = nullptr; }), "tokens is null"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.hidden = 33; }),
                        "33 elements of float32, but must have from 1 to 32"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.hidden = INT64_MAX; }), "to fit the plan"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.dtype = {}; }), "unknown dtype"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.expert_ids = nullptr; }), "expert_ids is null"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.expert_ids = in.weights + 1; }), "aligned to 8"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.id_dtype = DType::kFloat32; }), "int32 or int64"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.scales = nullptr; }), "scales is null"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.scale_bytes = 5; }), "scale_bytes is 5"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.scale_bytes = 0; }), "scale_bytes is 0"));
    EXPECT_TRUE(
        Refused(plan.Dispatch(round.input(), {round.route().data, 8}), "route has 8 bytes"));
    EXPECT_TRUE(Refused(plan.Dispatch(round.input(), round.route(), {.slot = 1}), "slot is 1"));
    ASSERT_OK_AND_ASSIGN(const Received got, with([](auto&) {}));
    EXPECT_TRUE(Refused(with([&](auto& in) { in.tokens.data = got.tokens; }), "must not overlap"));
    EXPECT_TRUE(Refused(plan.Dispatch(round.input(), round.route(), round.call(), &got),
                        "must not overlap"));
    ASSERT_OK(round.Run());
    round.Check();
  });
}

TEST_P(FailureTest, BadCombineArgumentsAreRefusedBeforeAnythingIsSent) {
  RunRound({1}, [](Rank&, MoePlan& plan, Round& round) {
    ASSERT_OK(round.Dispatch());
    const auto with = [&](const std::function<void(Rows&, MutableRows&)>& spoil) {
      Rows rows = round.expert_output();
      MutableRows out = round.out();
      spoil(rows, out);
      return plan.Combine(rows, round.route(), out, round.call());
    };
    auto* buffer = static_cast<float*>(plan.CombineBuffer());
    EXPECT_TRUE(
        Refused(with([](auto& rows, auto&) { rows.data = nullptr; }), "expert_output is null"));
    EXPECT_TRUE(Refused(with([](auto&, auto& out) { out.data = nullptr; }), "out is null"));
    EXPECT_TRUE(
        Refused(with([](auto& rows, auto&) { rows.hidden = 16; }), "16 elements of float32, but"));
    EXPECT_TRUE(Refused(with([](auto& rows, auto& out) { rows.dtype = out.dtype = DType::kInt32; }),
                        "cannot sum int32"));
    EXPECT_TRUE(
        Refused(with([](auto& rows, auto& out) { rows.data = out.data; }), "must not overlap"));
    EXPECT_TRUE(Refused(with([&](auto&, auto& out) { out.data = buffer; }), "must not overlap"));
    EXPECT_TRUE(
        Refused(with([&](auto& rows, auto&) { rows.data = buffer + 32; }), "not at its start"));
    ASSERT_OK(round.Combine());
    round.Check();
  });
}

TEST_P(FailureTest, RanksThatDisagreeAboutAPlanAreToldTheField) {
  Run({3}, [](Rank& rank) {
    MoeOptions shape = kShape;
    shape.top_k = 33;
    EXPECT_TRUE(
        Refused(MoePlan::Create(rank.comm(), shape), "top_k is 33, but must be from 1 to 32"));
    shape = kShape;
    if (rank.rank() == 2) shape.hidden = 64;
    EXPECT_TRUE(Refused(MoePlan::Create(rank.comm(), shape),
                        "about hidden: rank 0 has 32, and rank 2 has 64"));
    EXPECT_OK(MoePlan::Create(rank.comm(), kShape));
  });
}

TEST_P(FailureTest, AnIdPastTheLastExpertFailsEveryRankAndLeavesNoRows) {
  for (const int64_t bad : {int64_t{6}, (int64_t{1} << 32) + 1}) {
    RunRound({3}, [bad](Rank& rank, MoePlan& plan, Round& good) {
      ASSERT_OK_AND_ASSIGN(const Received got,
                           plan.Dispatch(good.input(), good.route(), good.call()));
      Routing routing = Full(3);
      routing[1].back() = bad;
      Round round(rank, plan, kShape, routing, 2);
      rank.Meet();
      const absl::Status status = rank.Outcome(round.Run());
      EXPECT_TRUE(Blames(status, StatusCode::kInvalidArgument, 1));
      EXPECT_TRUE(Refused(status, absl::StrCat("id is ", bad, ", but the last expert is 5")));
      EXPECT_EQ(rank.Read(got.count, 4), Bytes(4, 0));
      EXPECT_EQ(rank.Read(got.expert_ids, plan.capacity() * 8), Bytes(plan.capacity() * 8, 0xff));
      EXPECT_EQ(good.Dispatch(), status);
      ExpectANewCommunicatorWorks(rank);
    });
  }
}

TEST_P(FailureTest, DifferentCallsAreNoticed) {
  enum Difference : uint8_t { kOperation, kWidth, kRoute };
  for (const Difference difference : {kOperation, kWidth, kRoute}) {
    RunRound({2}, [difference](Rank& rank, MoePlan& plan, Round& first) {
      MoeOptions narrow = kShape;
      narrow.hidden = 16;
      Round second(rank, plan, kShape, Full(2, 2), 2);
      Round other(rank, plan, narrow, Full(2), 3);
      ASSERT_OK(first.Dispatch());
      ASSERT_OK(rank.Outcome(second.Dispatch()));
      rank.Meet();
      const absl::Status call = rank.rank() == 0
                                    ? (difference == kWidth ? other.Dispatch() : first.Combine())
                                    : (difference == kRoute ? second.Combine() : second.Dispatch());
      EXPECT_TRUE(Refused(rank.Outcome(call), "ranks 0 and 1 made different calls"));
    });
  }
}

TEST_P(FailureTest, DTypesOfOneSizeAreToldApart) {
  enum Of : uint8_t { kTokens, kReplay, kScales, kCombine };
  struct Case {
    Of of;
    DType usual, odd;
  };
  using enum DType;
  for (const Case c :
       {Case{kTokens, kFloat16, kBFloat16}, Case{kTokens, kUInt8, OpaqueDType("int8")},
        Case{kReplay, kFloat8E4M3, kFloat8E4M3Fnuz}, Case{kScales, DType{}, kInt32},
        Case{kCombine, kFloat16, kBFloat16}}) {
    RunRound({3}, [c](Rank& rank, MoePlan& plan, Round& round) {
      ASSERT_OK(rank.Outcome(round.Dispatch()));
      rank.Meet();
      const DType dtype = rank.rank() == 2 ? c.odd : c.usual;
      DispatchInput input = round.input();
      if (c.of == kReplay) input = {.tokens = input.tokens, .replay = true};
      (c.of == kScales ? input.scale_dtype : input.tokens.dtype) = dtype;
      Rows rows = round.expert_output();
      MutableRows out = round.out();
      rows.dtype = out.dtype = dtype;
      const absl::Status call = c.of == kCombine
                                    ? plan.Combine(rows, round.route(), out, round.call())
                                    : plan.Dispatch(input, round.route(), round.call()).status();
      EXPECT_TRUE(Refused(rank.Outcome(call), "made different calls")) << int{c.of};
    });
  }
}

TEST_P(FailureTest, WhatOnlyTheDeviceSeesInACombineIsAnError) {
  const std::vector<std::string> complaints = {
      "was not filled by a dispatch", "call has 7 tokens, but the route is for 8",
      "a buffer has 1 rows", "was not filled by a dispatch", "was not filled by a dispatch"};
  for (size_t mistake = 0; mistake < complaints.size(); ++mistake) {
    RunRound({2}, [&](Rank& rank, MoePlan& plan, Round& round) {
      ASSERT_OK(rank.Outcome(round.Dispatch()));
      rank.Meet();
      Rows rows = round.expert_output();
      MutableRows out = round.out();
      const Route route = round.route();
      if (rank.rank() == 1) {
        if (mistake == 0) rank.Write(route.data, Bytes(route.bytes, 0));
        if (mistake == 1) --out.count;
        if (mistake == 2) rows.count = 1;
        if (mistake == 3)
          rank.Write(static_cast<char*>(route.data) + route.bytes - 16, Bytes(16, 0x7f));
        if (mistake == 4) {  // the last hop goes to the first rank, but to a row far past its last
          Bytes hop(8, 0);
          hop[6] = 0x7f;
          rank.Write(static_cast<char*>(route.data) + route.bytes - 8, hop);
        }
      }
      rank.Outcome(plan.Combine(rows, route, out, round.call())).IgnoreError();
      EXPECT_TRUE(Refused(rank.comm().HostBarrier(), complaints[mistake]));
    });
  }
}

TEST_P(FailureTest, TooSmallAnOutIsAnErrorWithTheRowsNeeded) {
  RunRound({1}, [](Rank& rank, MoePlan& plan, Round& round) {
    Received out = round.own_arrays();
    out.capacity = 7;
    EXPECT_TRUE(Refused(
        rank.Outcome(plan.Dispatch(round.input(), round.route(), round.call(), &out).status()),
        "has 7 rows, but 8 were received"));
    EXPECT_EQ(rank.Read(out.count, 4), Bytes(4, 0));
  });
}

TEST_P(FailureTest, ARankTwoSecondsLateMeetsAFiveSecondDeadline) {
  RunRound({3}, [](Rank& rank, MoePlan&, Round& round) {
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(5)));
    if (rank.rank() == 2) Sleep(absl::Seconds(2));
    ASSERT_OK(round.Run());
    round.Check();
  });
}

TEST_P(FailureTest, ARankTwoSecondsLateIsNamedByAOneSecondDeadlineSetAfterCapture) {
  RunRound({3}, [](Rank& rank, MoePlan&, Round& round) {
    ASSERT_OK_AND_ASSIGN(const Graph graph,
                         rank.device().Capture(rank.stream(), [&] { return round.Run(); }));
    ASSERT_OK(rank.comm().SetTimeout(absl::Seconds(1)));
    rank.Meet();
    if (rank.rank() == 2) Sleep(absl::Seconds(2));
    EXPECT_TRUE(Blames(rank.Outcome(graph(rank.stream())), StatusCode::kDeadlineExceeded, 2));
    EXPECT_EQ(rank.Read(round.own_arrays().count, 4), Bytes(4, 0));
    ExpectANewCommunicatorWorks(rank);
  });
}

TEST_P(FailureTest, AbortFromAnotherThreadEndsAWait) {
  RunRound({3}, [](Rank& rank, MoePlan&, Round& round) {
    if (rank.rank() == 2) return;
    const std::jthread aborter([&rank] {
      Sleep(absl::Milliseconds(100));
      if (rank.rank() == 1) rank.comm().Abort();
    });
    EXPECT_TRUE(Blames(rank.Outcome(round.Run()), StatusCode::kAborted, 1));
  });
}

TEST_P(FailureTest, AfterAbortAGraphsDispatchHasNoRows) {
  RunRound({1}, [](Rank& rank, MoePlan&, Round& round) {
    ASSERT_OK_AND_ASSIGN(const Graph graph,
                         rank.device().Capture(rank.stream(), [&] { return round.Run(); }));
    ASSERT_OK(graph(rank.stream()));
    round.Check();
    rank.comm().Abort();
    EXPECT_TRUE(Blames(rank.Outcome(graph(rank.stream())), StatusCode::kAborted, 0));
    EXPECT_EQ(rank.Read(round.own_arrays().count, 4), Bytes(4, 0));
  });
}

TEST_P(FailureTest, ARankThatClosedIsNamedButItsLastRoundStands) {
  RunRound({3}, [](Rank& rank, MoePlan&, Round& round) {
    ASSERT_OK(round.Run());
    round.Check();
    if (rank.rank() == 1) {
      rank.Close();  // closes while the plan still exists
      EXPECT_TRUE(Fails(round.Dispatch(), StatusCode::kFailedPrecondition, "closed"));
    }
    rank.Meet();
    if (rank.rank() != 1) {
      EXPECT_TRUE(Blames(rank.Outcome(round.Run()), StatusCode::kUnavailable, 1));
    }
  });
}

MORI_TEST_ON(FailureTest, AllPlatforms());

class QueuedWorkTest : public RanksTest {};

TEST_P(QueuedWorkTest, APlanCanGoWhileItsKernelWaitsForAPeer) {
  Run({2}, [](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(std::optional<MoePlan> plan, MoePlan::Create(rank.comm(), kShape));
    ASSERT_OK_AND_ASSIGN(std::optional<MoePlan> unused, MoePlan::Create(rank.comm(), kShape));
    Round round(rank, *plan, kShape, Full(2), 1, {.copies_out = true, .ordinary = true});
    if (rank.rank() == 1) unused.reset();
    rank.Meet();
    // Rank 1 starts only after rank 0's destructors have returned.
    if (rank.rank() == 1) rank.Meet();
    ASSERT_OK(round.Run());
    plan.reset();
    unused.reset();
    if (rank.rank() == 0) rank.Meet();
    round.Check();
  });
}

MORI_TEST_ON(QueuedWorkTest, GpuPlatforms());
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(QueuedWorkTest);

class KillTest : public FailureTest {};

TEST_P(KillTest, AKilledRankIsNamedWithinTwoSeconds) {
  for (const int victim : {0, 2}) {
    RunRound({.ranks = 3, .killed = victim}, [victim](Rank& rank, MoePlan&, Round& round) {
      ASSERT_OK(round.Run());
      round.Check();
      ASSERT_OK(rank.comm().HostBarrier());
      if (rank.rank() == victim) {
        Sleep(absl::Milliseconds(100));
        raise(SIGKILL);
      }
      const Deadline in_time(absl::Milliseconds(2100));
      EXPECT_TRUE(Blames(rank.Outcome(round.Run()), StatusCode::kUnavailable, victim));
      EXPECT_FALSE(in_time.passed());
    });
  }
}

MORI_TEST_ON(KillTest, ProcessPlatforms());

}  // namespace
}  // namespace mori::testing
