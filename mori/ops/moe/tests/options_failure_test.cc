// Mistakes with layouts, caps, quantizing, placements, replays and split calls name their cause.
#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

using absl::StatusCode;

constexpr MoeOptions kShape{.num_experts = 6,
                            .top_k = 2,
                            .max_tokens = 8,
                            .hidden = 32,
                            .dtype = DType::kBFloat16,
                            .combine_dtype = DType::kBFloat16,
                            .scale_bytes = 4,
                            .blocks = 2,
                            .layout = MoeLayout::kExpert,
                            .split = true};

Routing Full(int ranks, uint64_t seed = 1) {
  return RandomRouting(kShape, std::vector<int64_t>(ranks, 8), Spread::kUniform, seed);
}

// The error of a call that was accepted, once every rank has heard of it.
absl::Status Outcome(Rank& rank, absl::Status call) {
  call = rank.Outcome(call);
  call.Update(rank.comm().HostBarrier());
  return call;
}

class OptionsFailureTest : public RanksTest {
 protected:
  // Runs each case on a new communicator and plan.
  void RunCases(int ranks, int cases, const std::function<void(Rank&, MoePlan&, int)>& body) {
    Run({ranks}, [&](Rank& rank) {
      for (int i = 0; i < cases; ++i) {
        SCOPED_TRACE(i);
        ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), kShape));
        body(rank, plan, i);
        rank.Meet();
        ASSERT_OK(rank.Reconnect());
      }
    });
  }
};

TEST_P(OptionsFailureTest, AnOverflowGivesTheRowsNeededAndThatManyAreEnough) {
  struct Case {
    MoeLayout layout;
    int64_t alignment;
    int64_t MoeOptions::* limit;
    int64_t needed;
    const char* complaint;
  };
  // Rank 1 gets 9 tokens in 18 rows, and rank 2 gets 13 tokens: 21 rows for one expert, 5 for the
  // other.
  Routing routing = {std::vector<int64_t>(16, 4),
                     std::vector<int64_t>(16, 2),
                     {2, 3, 4, 5, 4, 5, 4, 5, 4, 5, 4, 5}};
  Run({3}, [&](Rank& rank) {
    for (const Case& test : {Case{MoeLayout::kToken, 0, &MoeOptions::max_received, 13,
                                  "rank 2 needs 13 rows, but max_received is 8"},
                             Case{MoeLayout::kExpert, 0, &MoeOptions::max_received, 26,
                                  "rank 2 needs 26 rows, but max_received is 8"},
                             Case{MoeLayout::kExpert, 4, &MoeOptions::max_received, 32,
                                  "rank 2 needs 32 rows, but max_received is 8"},
                             Case{MoeLayout::kExpert, 0, &MoeOptions::expert_capacity, 21,
                                  "expert of rank 2 needs 21 rows, but expert_capacity is 8"}}) {
      for (const bool split : {false, true}) {
        MoeOptions shape = kShape;
        shape.layout = test.layout;
        shape.alignment = test.alignment;
        shape.*test.limit = 8;
        ASSERT_OK_AND_ASSIGN(MoePlan small, MoePlan::Create(rank.comm(), shape));
        const Round fitting(rank, small, shape, {{0, 2}, {4, 4}, {}}, 1);
        ASSERT_OK_AND_ASSIGN(const Received got,
                             small.Dispatch(fitting.input(), fitting.route(), fitting.call()));
        const Bytes before = rank.Read(got.tokens, small.capacity() * 64);
        Round over(rank, small, shape, routing, 2, {.copies_out = true, .split_dispatch = split});
        rank.Meet();
        const absl::Status status = Outcome(rank, over.Run());
        EXPECT_TRUE(Blames(status, StatusCode::kResourceExhausted, 2));
        EXPECT_TRUE(Fails(status, StatusCode::kResourceExhausted, test.complaint));
        // A send that has heard of the failure is not followed by its receive.
        if (!split) {
          EXPECT_EQ(rank.Read(got.count, 4), Bytes(4, 0));
          EXPECT_EQ(rank.Read(over.own_arrays().count, 4), Bytes(4, 0));
        }
        EXPECT_EQ(rank.Read(got.tokens, small.capacity() * 64), before);

        ASSERT_OK(rank.Reconnect());
        shape.*test.limit = test.needed;
        ASSERT_OK_AND_ASSIGN(MoePlan enough, MoePlan::Create(rank.comm(), shape));
        Round round(rank, enough, shape, routing, 2, {.split_dispatch = split});
        ASSERT_OK(round.Run());
        round.Check();
        ASSERT_OK(rank.comm().HostBarrier());
      }
    }
  });
}

TEST_P(OptionsFailureTest, AfterAFailureNoExpertHasRows) {
  RunCases(1, 2, [](Rank& rank, MoePlan& plan, int split) {
    Round round(rank, plan, kShape, Full(1), 1, {.split_dispatch = split == 1});
    ASSERT_OK_AND_ASSIGN(const Graph graph,
                         rank.device().Capture(rank.stream(), [&] { return round.Run(); }));
    ASSERT_OK(graph(rank.stream()));
    round.Check();
    rank.comm().Abort();
    EXPECT_TRUE(Blames(Outcome(rank, graph(rank.stream())), StatusCode::kAborted, 0));
    const Received seen = round.own_arrays();
    EXPECT_EQ(rank.Read(seen.count, 4), Bytes(4, 0));
    EXPECT_EQ(rank.Read(seen.expert_counts, 24), Bytes(24, 0));
    EXPECT_EQ(rank.Read(seen.expert_offsets, 28), Bytes(28, 0));
    EXPECT_EQ(rank.Read(seen.expert_ids, 64), Bytes(64, 0xff));
  });
}

TEST_P(OptionsFailureTest, BadArgumentsAreRefusedBeforeAnythingIsSent) {
  RunCases(1, 1, [](Rank& rank, MoePlan& plan, int) {
    Round round(rank, plan, kShape, Full(1), 1,
                {.recipe = {.quantize = {DType::kFloat8E4M3}, .placement = {{5, 4, 3, 2, 1, 0}}}});
    const auto with = [&](const std::function<void(DispatchInput&)>& spoil) {
      DispatchInput input = round.input();
      spoil(input);
      return plan.Dispatch(input, round.route(), round.call());
    };
    EXPECT_TRUE(Refused(with([](auto& in) { in.quantize.dtype = DType::kFloat8E5M2; }),
                        "cannot quantize to float8_e5m2"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.quantize = {.power_of_two = true}; }),
                        "power_of_two, but no dtype"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.tokens.dtype = DType::kFloat16; }),
                        "tokens of float16, only of bfloat16"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.scale_bytes = 4; }), "quantizing makes the scales"));
    EXPECT_TRUE(
        Refused(with([](auto& in) { in.tokens.hidden = 65; }), "from 1 to 64 to fit the plan"));
    EXPECT_TRUE(Refused(with([](auto& in) {
                          in.quantize = {};
                          in.scale_bytes = 3;
                          in.scale_layout = ScaleLayout::kColumnMajor;
                        }),
                        "column-major scales need a multiple of 4"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.placement.bytes = 8; }),
                        "placement has 8 bytes, but needs 60"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.placement.data = nullptr; }), "placement is null"));
    EXPECT_TRUE(Refused(with([](auto& in) { in.replay = true; }), "takes no expert_ids"));

    const Placement placement = round.input().placement;
    EXPECT_TRUE(
        Refused(plan.WritePlacement({{0}, {1}}, placement), "lists for 2 ranks, but there are 1"));
    EXPECT_TRUE(
        Refused(plan.WritePlacement({{0, 6}}, placement), "expert 6, but experts are from 0 to 5"));
    EXPECT_TRUE(Refused(plan.WritePlacement({{0, 1, 2, 3, 4, 5, 0}}, placement),
                        "7 experts, but local_experts is 6"));
    if (!OnGpu()) {
      const auto write = [&] { return plan.WritePlacement({{0}}, placement); };
      EXPECT_TRUE(Fails(rank.device().Capture(nullptr, write),
                        absl::StatusCode::kFailedPrecondition, "cannot be captured"));
    }

    EXPECT_TRUE(Refused(round.DispatchReceive(), "slot 0 has sent nothing"));
    ASSERT_OK(round.DispatchSend());
    EXPECT_TRUE(Refused(round.DispatchSend(), "must be the receive of its dispatch"));
    EXPECT_TRUE(Refused(round.CombineReceive(), "must be the receive of its dispatch"));
    ASSERT_OK(round.DispatchReceive());
    const auto combine = [&](const CombineOptions& options) {
      return plan.Combine(round.expert_output(), round.route(), round.out(), round.call(), options);
    };
    EXPECT_TRUE(
        Refused(combine({.unweighted = true, .weights = round.input().weights}), "cannot both"));
    EXPECT_TRUE(
        Refused(combine({.weight_gradients = WeightGradients{}}), "weight_gradients.rows is null"));
    ASSERT_OK(round.CombineSend());
    EXPECT_TRUE(Refused(round.Dispatch(), "must be the receive of its combine"));
    ASSERT_OK(round.CombineReceive());
    EXPECT_TRUE(Refused(round.Combine(), "expert_output must be in other memory"));
    round.Check();

    MoeOptions plain = kShape;
    plain.split = false;
    plain.scale_bytes = 0;
    plain.layout = MoeLayout::kToken;
    ASSERT_OK_AND_ASSIGN(MoePlan other, MoePlan::Create(rank.comm(), plain));
    EXPECT_TRUE(Refused(other.DispatchSend(round.input(), round.route()), "the option `split`"));
    EXPECT_TRUE(Refused(other.Dispatch(round.input(), round.route()),
                        "needs a plan with scale_bytes of 4, but it has 0"));
    EXPECT_TRUE(Refused(other.Combine(round.expert_output(), round.route(), round.out(), {},
                                      {.weights = round.input().weights}),
                        "the experts apply the weights"));
  });
}

TEST_P(OptionsFailureTest, WhatOnlyTheDeviceSeesInAPlacementIsAnError) {
  const std::vector<std::string> complaints = {
      "names expert 5, which the placement gives to no rank", "not written by a plan of this shape",
      "which the placement gives to no rank", "made different calls", "made different calls"};
  RunCases(2, 5, [&](Rank& rank, MoePlan& plan, int mistake) {
    const Round round(rank, plan, kShape, {{0, 1}, {5, 5}}, 1,
                      {.recipe = {.placement = {{0, 1, 2}, {3, 4, 5}}}});
    DispatchInput input = round.input();
    char* table = static_cast<char*>(input.placement.data);
    if (mistake == 0) {
      ASSERT_OK(plan.WritePlacement({{0, 1, 2}, {3, 4}}, input.placement, rank.stream()));
    }
    if (rank.rank() == 1) {
      if (mistake == 1) rank.Write(table, Bytes(8, 0));
      if (mistake == 2) rank.Write(table + 36, Bytes(24, 0x7f));
      if (mistake == 3) {
        ASSERT_OK(plan.WritePlacement({{0, 1, 2}, {3, 5, 4}}, input.placement, rank.stream()));
      }
      if (mistake == 4) input.placement = {};
    }
    rank.Meet();
    EXPECT_TRUE(Refused(Outcome(rank, plan.Dispatch(input, round.route(), round.call()).status()),
                        complaints[mistake]));
  });
}

TEST_P(OptionsFailureTest, AReplayOfTheWrongRouteIsAnError) {
  const std::vector<std::string> complaints = {
      "made different calls", "call has 7 tokens, but the route is for 8",
      "not filled by a dispatch", "not filled by a dispatch", "not filled by a dispatch"};
  RunCases(2, 5, [&](Rank& rank, MoePlan& plan, int mistake) {
    Round first(rank, plan, kShape, Full(2), 1);
    Round second(rank, plan, kShape, Full(2), 2);
    ASSERT_OK(first.Dispatch());
    ASSERT_OK(Outcome(rank, second.Dispatch()));
    const Round replay(rank, plan, kShape, Full(2), 3,
                       {.replay_of = mistake == 0 && rank.rank() == 1 ? &second : &first});
    DispatchInput input = replay.input();
    char* route = static_cast<char*>(replay.route().data);
    if (rank.rank() == 1) {
      if (mistake == 1) --input.tokens.count;
      // These mistakes spoil the route's header, its counts, and its first hop.
      if (mistake == 2) rank.Write(route, Bytes(8, 0));
      if (mistake == 3) rank.Write(route + 24, Bytes(8, 0x7f));
      if (mistake == 4) rank.Write(route + plan.RouteBytes(0) + 4, Bytes(4, 0x7f));
    }
    rank.Meet();
    EXPECT_TRUE(Refused(Outcome(rank, plan.Dispatch(input, replay.route(), replay.call()).status()),
                        complaints[mistake]));
  });
}

TEST_P(OptionsFailureTest, GraphsReplayedOutOfTheirPairsAreAnError) {
  // Two dispatches and two combines, each a send and a receive.
  const std::vector<std::vector<int>> orders = {{0, 2},       {0, 1, 1}, {0, 3}, {0, 1, 2, 3, 4, 7},
                                                {0, 1, 4, 4}, {0, 1, 5}};
  RunCases(2, 6, [&](Rank& rank, MoePlan& plan, int mistake) {
    Round first(rank, plan, kShape, Full(2, 1), 1, {.ordinary = true});
    Round second(rank, plan, kShape, Full(2, 2), 2, {.ordinary = true});
    std::vector<Graph> graphs;
    for (const auto& halves : {std::array{&Round::DispatchSend, &Round::DispatchReceive},
                               std::array{&Round::CombineSend, &Round::CombineReceive}}) {
      for (int i = 0; i < 4; ++i) {
        ASSERT_OK_AND_ASSIGN(graphs.emplace_back(), rank.device().Capture(rank.stream(), [&] {
          return std::invoke(halves[i % 2], i < 2 ? first : second);
        }));
      }
    }
    rank.Meet();
    for (const int graph : orders[mistake]) ASSERT_OK(graphs[graph](rank.stream()));
    EXPECT_TRUE(Refused(Outcome(rank, {}), "followed by its own receive"));
  });
}

TEST_P(OptionsFailureTest, AReceiveNamesTheRankThatNeverSent) {
  RunCases(3, 1, [](Rank& rank, MoePlan& plan, int) {
    Round round(rank, plan, kShape, Full(3), 1, {.split_dispatch = true});
    rank.Meet();
    if (rank.rank() == 1) return;
    ASSERT_OK(rank.comm().SetTimeout(absl::Milliseconds(500)));
    EXPECT_TRUE(Blames(Outcome(rank, round.Dispatch()), StatusCode::kDeadlineExceeded, 1));
  });
}

MORI_TEST_ON(OptionsFailureTest, AllPlatforms());

TEST(MoeOptionsTest, ACapAboveTheWorstCaseIsKept) {
  MoeOptions options = kShape;
  const int64_t worst = MoePlan::SlotBytes(options, 2).value();
  options.max_received = 2 * 8 * 2 + 64;
  EXPECT_GE(MoePlan::SlotBytes(options, 2).value(), worst + int64_t{64} * 128);
}

TEST(MoeOptionsTest, OptionsThatDoNotGoTogetherAreRefused) {
  const auto with = [](const std::function<void(MoeOptions&)>& spoil) {
    MoeOptions options = kShape;
    spoil(options);
    return MoePlan::SlotBytes(options, 2);
  };
  EXPECT_TRUE(Refused(with([](auto& o) { o.layout = MoeLayout::kToken, o.alignment = 8; }),
                      "alignment is for the expert layout"));
  EXPECT_TRUE(Refused(with([](auto& o) { o.local_experts = 2; }),
                      "local_experts is 2, but must be from 3"));
  EXPECT_TRUE(Refused(with([](auto& o) { o.num_experts = 1537; }), "takes 1536 experts in all"));
  EXPECT_TRUE(Refused(with([](auto& o) { o.alignment = 8, o.expert_capacity = 12; }),
                      "a multiple of the alignment, 8"));
  EXPECT_TRUE(Refused(with([](auto& o) { o.expert_capacity = 4, o.max_received = 9; }),
                      "expert_capacity makes it 12"));
  EXPECT_TRUE(Refused(with([](auto& o) { o.max_received = -1; }), "max_received is -1"));
}

}  // namespace
}  // namespace mori::testing
