// A send waits for nobody, a receive only for the sends, and no order of them disturbs a round.
#include <random>
#include <thread>

#include "mori/ops/moe/tests/round.h"
#include "tests/support/ranks.h"

namespace mori::testing {
namespace {

constexpr int kRanks = 3;

MoeOptions Shape(MoeLayout layout) {
  return {.num_experts = 9,
          .top_k = 3,
          .max_tokens = 12,
          .hidden = 48,
          .dtype = DType::kBFloat16,
          .combine_dtype = DType::kBFloat16,
          .scale_bytes = 4,
          .slots = 2,
          .blocks = 2,
          .layout = layout,
          .split = true};
}

Routing Draw(const MoeOptions& shape, const std::vector<int64_t>& tokens, uint64_t seed) {
  return RandomRouting(shape, tokens, seed % 2 == 0 ? Spread::kUniform : Spread::kSkewed, seed);
}

class OverlapTest : public RanksTest {
 protected:
  void InBothLayouts(const std::function<void(Rank&, MoePlan&, const MoeOptions&)>& body) {
    Run({kRanks}, [&](Rank& rank) {
      for (const MoeLayout layout : {MoeLayout::kToken, MoeLayout::kExpert}) {
        ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), Shape(layout)));
        body(rank, plan, Shape(layout));
        ASSERT_OK(rank.Finish());
        ASSERT_OK(rank.comm().HostBarrier());
      }
    });
  }
};

// Each time, the late rank goes on only after the others' streams have run dry. So a call that
// waited for it, or left a block behind to wait, would end at the deadline.
TEST_P(OverlapTest, NoHalfWaitsForARankThatIsLateToIt) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    for (int step = 0; step < (Slow() ? 2 : 3); ++step) {
      Round round(rank, plan, shape, Draw(shape, {12, 5, 9}, step), step, {.ordinary = step == 1});
      for (const auto half : {&Round::DispatchSend, &Round::DispatchReceive, &Round::CombineSend,
                              &Round::CombineReceive}) {
        // Gateways sum in their receives.
        const bool may_wait = rank.spans_nodes() && half == &Round::CombineReceive;
        const bool late = rank.rank() == step && !may_wait;
        if (late) rank.Meet();
        if (late && step == 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
        ASSERT_OK(std::invoke(half, round));
        ASSERT_OK(rank.Finish());
        if (!late) rank.Meet();
      }
      round.Check();
    }
  });
}

TEST_P(OverlapTest, TwoMicroBatchesOnTwoStreamsWithOneEmpty) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    for (int step = 0; step < (Slow() ? 2 : 20); ++step) {
      Round full(rank, plan, shape, Draw(shape, {12, 1, 7}, step), step, {.slot = step % 2});
      Round empty(rank, plan, shape, Routing(kRanks), step, {.slot = 1 - step % 2});
      // The ranks need not interleave the two rounds alike, unless a call that blocks needs a
      // gateway.
      const bool swaps = rank.rank() == 1 && (OnGpu() || !rank.spans_nodes());
      Round& first = swaps ? full : empty;
      Round& second = swaps ? empty : full;
      for (const auto half : {&Round::DispatchSend, &Round::DispatchReceive, &Round::CombineSend,
                              &Round::CombineReceive}) {
        ASSERT_OK(std::invoke(half, first));
        ASSERT_OK(std::invoke(half, second));
      }
      full.Check();
      empty.Check();
    }
  });
}

TEST_P(OverlapTest, WhatASendReadsCanBeOverwrittenBeforeTheReceive) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    Round round(rank, plan, shape, Draw(shape, {12, 12, 12}, 2), 1, {.ordinary = true});
    const auto receive_without = [&](const std::vector<std::pair<const void*, int64_t>>& inputs,
                                     auto receive) {
      std::vector<Bytes> saved;
      for (const auto& [data, bytes] : inputs) {
        saved.push_back(rank.Read(data, bytes));
        rank.Write(const_cast<void*>(data), Bytes(bytes, 0x7f));
      }
      rank.Meet();
      EXPECT_OK(std::invoke(receive, round));
      for (size_t i = 0; i < inputs.size(); ++i)
        rank.Write(const_cast<void*>(inputs[i].first), saved[i]);
    };
    const DispatchInput in = round.input();
    ASSERT_OK(round.DispatchSend());
    receive_without({{in.tokens.data, 12 * 96},
                     {in.scales, 12 * 4},
                     {in.expert_ids, 36 * 8},
                     {in.weights, 36 * 4}},
                    &Round::DispatchReceive);
    ASSERT_OK(round.CombineSend());
    receive_without({{round.expert_output().data, round.expert_output().count * 96}},
                    &Round::CombineReceive);
    round.Check();
  });
}

TEST_P(OverlapTest, ThousandsOfMixedRoundsWithALateRankAndNoBarrier) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    std::mt19937 random(1);
    for (int batch = 0; batch < (Slow() ? 1 : 60) && !HasFailure(); ++batch) {
      std::vector<Round> rounds;
      for (int i = 0; i < 20; ++i) {
        std::vector<int64_t> tokens(kRanks);
        for (int64_t& count : tokens) count = static_cast<int64_t>(random() % 3 * random() % 13);
        const uint32_t bits = random();
        rounds.emplace_back(rank, plan, shape, Draw(shape, tokens, random()), bits,
                            RoundStyle{.copies_out = (bits >> rank.rank() & 1) != 0,
                                       .ordinary = (bits >> rank.rank() & 16) != 0});
      }
      // Any rank may be late to any half.
      const auto run = [&](Round& round, auto whole, auto send, auto receive) {
        const bool split = random() % 4 != 0;
        for (const auto call : split ? std::vector{send, receive} : std::vector{whole}) {
          const absl::Duration delay = absl::Microseconds(random() % 200);
          if (static_cast<int>(random() % 6) == rank.rank()) {
            ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, delay));
          }
          ASSERT_OK(std::invoke(call, round));
        }
      };
      for (Round& round : rounds) {
        run(round, &Round::Dispatch, &Round::DispatchSend, &Round::DispatchReceive);
        run(round, &Round::Combine, &Round::CombineSend, &Round::CombineReceive);
      }
      for (Round& round : rounds) round.Check();
      rank.FreeAll();
    }
  });
}

// Rank 0 is slow between its halves, so only the acks keep the others from overwriting what it
// has yet to fetch.
TEST_P(OverlapTest, DispatchesInARowThenCombinesInARowWithASlowReceiver) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    std::vector<Round> rounds;
    rounds.reserve(4);
    for (int i = 0; i < 4; ++i)
      rounds.emplace_back(rank, plan, shape, Draw(shape, {12, 12, 12}, 2), i,
                          RoundStyle{.ordinary = true});
    const absl::Duration delay = absl::Milliseconds(rank.rank() == 0 ? 20 : 0);
    for (Round& round : rounds) {
      ASSERT_OK(round.DispatchSend());
      ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, delay));
      ASSERT_OK(round.DispatchReceive());
    }
    for (const int i : {3, 2, 1}) {
      ASSERT_OK(rounds[i].CombineSend());
      ASSERT_OK(rank.SlowCopy(nullptr, nullptr, 0, delay));
      ASSERT_OK(rounds[i].CombineReceive());
    }
    ASSERT_OK(rounds[0].Combine());
    for (Round& round : rounds) round.Check();
  });
}

TEST_P(OverlapTest, OnePlanServesGraphsOfSeveralSizes) {
  InBothLayouts([](Rank& rank, MoePlan& plan, const MoeOptions& shape) {
    constexpr int64_t kSizes[] = {0, 1, 5, 12};
    const RoundStyle style{
        .copies_out = true, .fixed_layout = true, .split_dispatch = true, .split_combine = true};
    std::vector<Round> frames;
    std::vector<Graph> graphs;
    for (const int64_t tokens : kSizes) {
      Round& frame = frames.emplace_back(rank, plan, shape,
                                         Draw(shape, std::vector(kRanks, tokens), 0), 0, style);
      ASSERT_OK_AND_ASSIGN(graphs.emplace_back(),
                           rank.device().Capture(rank.stream(), [&] { return frame.Run(); }));
    }
    ASSERT_OK(rank.comm().HostBarrier());
    std::mt19937 random(2);
    std::vector<Round> rounds;
    std::vector<size_t> sizes;
    for (int i = 0; i < (Slow() ? 8 : 200); ++i) {
      std::vector<int64_t> tokens(kRanks);
      for (int r = 0; r < kRanks; ++r) {
        const size_t size = random() % 4;
        tokens[r] = kSizes[size];
        if (r == rank.rank()) sizes.push_back(size);
      }
      rounds.emplace_back(rank, plan, shape, Draw(shape, tokens, i), i, style);
    }
    rank.Meet();
    for (size_t i = 0; i < rounds.size(); ++i) {
      ASSERT_OK(rounds[i].RunAs(frames[sizes[i]], graphs[sizes[i]]));
      // A full queue would hold up the host, and perhaps the driver with it.
      if (i % 20 == 19) {
        ASSERT_OK(rank.Finish());
      }
    }
    for (Round& round : rounds) round.Check();
  });
}

MORI_TEST_ON(OverlapTest, AllPlatforms());

}  // namespace
}  // namespace mori::testing
