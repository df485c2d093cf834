// What MoE calls send between nodes, and the ways of a combine whose gateways cannot foresee it.
#include <set>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/comm/state.h"
#include "mori/ops/moe/dispatch/token_writer.h"
#include "mori/ops/moe/host/sizing.h"
#include "mori/ops/moe/tests/round.h"
#include "mori/proxy/proxy.h"
#include "tests/support/flags.h"
#include "tests/support/ranks.h"
#include "tests/support/sent.h"

namespace mori::testing {
namespace {

constexpr int kNodeRanks = 8;
constexpr int64_t kHidden = 7168;
constexpr int64_t kScaleBytes = kHidden / 32;
// The most that TCP's frames add to a put with its flag.
constexpr int64_t kFrameBytes = 128;

// A decoding step of a large model. Each rank has at least one expert.
MoeOptions Decoding(int ranks, MoeLayout layout, int blocks = 0) {
  return {.num_experts = Max(256, ranks),
          .top_k = 8,
          .max_tokens = 128,
          .hidden = kHidden,
          .dtype = DType::kFloat8E4M3,
          .scale_bytes = kScaleBytes,
          .blocks = blocks,
          .layout = layout};
}

Routing FullRouting(const MoeOptions& shape, int ranks, uint64_t seed = 1) {
  return RandomRouting(shape, std::vector(ranks, shape.max_tokens), Spread::kUniform, seed);
}

// Works out what a plan sends on nodes of eight ranks, with the plan's own sizing code.
class Forecast {
 public:
  Forecast(const MoeOptions& shape, int ranks, const DeviceInfo& device)
      : options_(moe::CompleteOptions(shape, ranks).value()), ranks_(ranks) {
    options_.blocks = moe::ChooseBlocks(options_, device, device.resident_blocks, false).value();
    const auto nodes = moe::NodeShape::Filled(ranks, kNodeRanks);
    const moe::SlotLayout layout = moe::LayOutSlot(options_, ranks, nodes);
    const moe::InternodePlan plan{options_, ranks, nodes, layout.boxes, device};
    const moe::Slot slot{.bins = moe::BinsOf(options_, ranks),
                         .top_k = options_.top_k,
                         .capacity = static_cast<int32_t>(options_.max_received)};
    const auto split = [&](int64_t row_bytes, int other_tasks) {
      return moe::SplitRows(
          {options_.max_tokens, row_bytes, options_.blocks, device.workers_per_block, other_tasks});
    };
    const moe::InternodeDispatchArgs dispatch =
        AcrossNodes(plan, moe::DispatchArgs{.slot = slot,
                                            .split = split(kHidden, moe::kOtherDispatchTasks),
                                            .row_bytes = kHidden,
                                            .scales = {kScaleBytes}});
    const moe::InternodeCombineArgs combine =
        AcrossNodes(plan, moe::CombineArgs{.slot = slot, .split = split(2 * kHidden, 0)}, {});
    rows_ = dispatch.internode.list;
    list_ = combine.internode.list;
    sums_ = combine.sums;
    EXPECT_LE(GridOf(plan, dispatch).scratch_bytes, kMaxScratchBytes);
    EXPECT_LE(GridOf(plan, combine).scratch_bytes, kMaxScratchBytes);
  }

  // How many of the tokens with `ids` go to `node`.
  int RecordsFor(const std::vector<int64_t>& ids, int node) const {
    const int64_t experts_of_node = int64_t{options_.num_experts} / ranks_ * kNodeRanks;
    std::set<size_t> tokens;
    for (size_t cell = 0; cell < ids.size(); ++cell) {
      if (ids[cell] >= 0 && ids[cell] / experts_of_node == node)
        tokens.insert(cell / options_.top_k);
    }
    return static_cast<int>(tokens.size());
  }

  // What a rank sends to a gateway in a dispatch.
  proxy::SentCounts Dispatch(int records) const { return Message(rows_, records); }
  // What that gateway sends back in the combine.
  proxy::SentCounts Combine(int records) const {
    proxy::SentCounts sent = Message(sums_, records);
    sent.Add(Message(list_, 0));
    return sent;
  }

 private:
  // `wire_bytes` is a bound.
  static proxy::SentCounts Message(const moe::MessageFormat& format, int records) {
    proxy::SentCounts sent;
    for (int chunk = 0; chunk == 0 || format.Chunk(records, chunk).size() > 0; ++chunk) {
      const int64_t bytes = format.BytesOf(format.Chunk(records, chunk)).size();
      sent.Add({.puts = 1, .put_bytes = bytes, .flag_words = 1, .wire_bytes = bytes + kFrameBytes});
    }
    return sent;
  }

  MoeOptions options_;
  int ranks_;
  moe::MessageFormat rows_, list_, sums_;
};

// A rank's side of calls whose rows do not matter, which is far cheaper than a Round.
class Blanks {
 public:
  Blanks(Rank& rank, MoePlan& plan, const std::vector<int64_t>& ids)
      : plan_(plan),
        call_{rank.stream()},
        tokens_(std::ssize(ids) / plan.options().top_k),
        rows_(rank.Upload(Bytes(tokens_ * kHidden * 2))),
        ids_(rank.Upload({reinterpret_cast<const uint8_t*>(ids.data()),
                          reinterpret_cast<const uint8_t*>(ids.data() + ids.size())})),
        route_{rank.Allocate(plan.RouteBytes(tokens_)), plan.RouteBytes(tokens_)} {}

  void Dispatch(bool replay = false) const {
    EXPECT_OK(plan_.Dispatch({.tokens = {rows_, tokens_, kHidden, DType::kFloat8E4M3},
                              .expert_ids = replay ? nullptr : ids_,
                              .id_dtype = DType::kInt64,
                              .scales = rows_,
                              .scale_bytes = kScaleBytes,
                              .replay = replay},
                             route_, call_));
  }
  void Combine() const {
    EXPECT_OK(plan_.Combine({plan_.CombineBuffer(), plan_.capacity(), kHidden, DType::kBFloat16},
                            route_, {rows_, tokens_, kHidden, DType::kBFloat16}, call_));
  }

 private:
  MoePlan& plan_;
  MoeCall call_;
  int64_t tokens_;
  char* rows_;
  char* ids_;
  Route route_;
};

class InternodeMoeTest : public RanksTest {
 protected:
  void RunOn(const std::string& layout, int ranks, const std::function<void(Rank&)>& body) {
    const std::string before = std::exchange(TheFlags().nodes, layout);
    Run({ranks}, body);
    TheFlags().nodes = before;
  }
};

class MoeCountsTest : public InternodeMoeTest {};
MORI_TEST_ON(MoeCountsTest, std::vector<Platform>{{"cpu"}});

void ExpectAsForecast(const proxy::SentCounts& sent, const proxy::SentCounts& forecast) {
  EXPECT_EQ(sent.puts, forecast.puts);
  EXPECT_EQ(sent.put_bytes, forecast.put_bytes);
  EXPECT_EQ(sent.flag_words, forecast.flag_words);
  EXPECT_EQ(sent.gets + sent.quiets, 0);
  EXPECT_LE(sent.wire_bytes, forecast.wire_bytes);
}

void ExpectARoundAsForecast(Rank& rank, const MoeOptions& shape, const Routing& routing) {
  ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
  const Blanks calls(rank, plan, routing[rank.rank()]);
  const proxy::Sent out = SentBy(rank, [&] { calls.Dispatch(); });
  const proxy::Sent back = SentBy(rank, [&] { calls.Combine(); });
  const Forecast forecast(shape, rank.size(), rank.device().info());
  const int node = rank.rank() / kNodeRanks;
  for (int peer = 0; peer < rank.size(); ++peer) {
    SCOPED_TRACE(absl::StrCat("to rank ", peer));
    const bool on_rail = peer != rank.rank() && peer % kNodeRanks == rank.rank() % kNodeRanks;
    const proxy::SentCounts nothing;
    ExpectAsForecast(out.to[peer], on_rail ? forecast.Dispatch(forecast.RecordsFor(
                                                 routing[rank.rank()], peer / kNodeRanks))
                                           : nothing);
    ExpectAsForecast(back.to[peer], on_rail
                                        ? forecast.Combine(forecast.RecordsFor(routing[peer], node))
                                        : nothing);
  }
}

// A node gets a record for each token that it needs and none for any other, and a rank reads only
// what its node has got.
TEST_P(MoeCountsTest, RunsSendWhatTheSizingSaysWithAnyNumberOfBlocks) {
  // The larger jobs have fewer tokens, so that all of their ranks fit on one machine.
  for (const auto& [ranks, tokens, layout, blocks] : {std::tuple(16, 64, MoeLayout::kExpert, 1),
                                                      {16, 128, MoeLayout::kToken, 32},
                                                      {64, 16, MoeLayout::kToken, 1},
                                                      {256, 1, MoeLayout::kToken, 1}}) {
    if (ranks > 64 && TheFlags().brief) continue;
    MoeOptions shape = Decoding(ranks, layout, blocks);
    shape.max_tokens = tokens;
    const Routing routing = FullRouting(shape, ranks);
    RunOn("eights", ranks, [&](Rank& rank) { ExpectARoundAsForecast(rank, shape, routing); });
  }
}

TEST(MoeForecastTest, AGpusDefaultsSendFewFlagsAndLittleButRows) {
  const DeviceInfo h100{.kind = DeviceKind::kCuda, .resident_blocks = 132, .workers_per_block = 32};
  for (const int ranks : {16, 64, 256, 1024}) {
    for (const MoeLayout layout : {MoeLayout::kToken, MoeLayout::kExpert}) {
      SCOPED_TRACE(absl::StrCat(ranks, " ranks, layout ", static_cast<int>(layout)));
      const MoeOptions shape = Decoding(ranks, layout);
      const Forecast forecast(shape, ranks, h100);
      EXPECT_LE(forecast.Dispatch(128).flag_words, 4);
      EXPECT_LE(forecast.Combine(128).flag_words, 4);
      const std::vector<int64_t> ids = FullRouting(shape, 1)[0];
      proxy::SentCounts out, back;
      int64_t crossings = 0;
      for (int node = 1; node < ranks / kNodeRanks; ++node) {
        const int records = forecast.RecordsFor(ids, node);
        out.Add(forecast.Dispatch(records));
        back.Add(forecast.Combine(records));
        crossings += records;
      }
      EXPECT_LE(out.wire_bytes, crossings * (kHidden + kScaleBytes) * 103 / 100);
      EXPECT_LE(back.wire_bytes, crossings * 2 * kHidden * 103 / 100);
    }
  }
}

// Node 1 starts only when node 0 has sent all that it sends in the call. So nothing that crosses
// waits for another crossing.
TEST_P(MoeCountsTest, ADispatchAndACombineEachCrossOnce) {
  RunOn("halves", 4, [](Rank& rank) {
    const MoeOptions shape = Decoding(4, MoeLayout::kExpert, 2);
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
    const Blanks calls(rank, plan, FullRouting(shape, 4)[rank.rank()]);
    const proxy::Proxy& proxy = rank.comm().state()->proxy();
    const auto expect_one_crossing = [&](const std::function<void()>& call) {
      const int64_t flags = SentBy(rank, call).total().flag_words;
      const int64_t all = proxy.CountSent().total().flag_words + flags;
      if (rank.rank() >= 2) {
        rank.Meet();
        return call();
      }
      std::jthread caller(call);
      const Deadline deadline(absl::Seconds(10));
      while (proxy.CountSent().total().flag_words < all && !deadline.passed())
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      EXPECT_EQ(proxy.CountSent().total().flag_words, all);
      rank.Meet();
      caller.join();
      EXPECT_EQ(proxy.CountSent().total().flag_words, all);
    };
    expect_one_crossing([&] { calls.Dispatch(); });
    expect_one_crossing([&] { calls.Combine(); });
    expect_one_crossing([&] { calls.Dispatch(/*replay=*/true); });
    expect_one_crossing([&] { calls.Combine(); });
  });
}

TEST_P(MoeCountsTest, ACombineSendsItsRoutingOnlyIfTheSlotHasDispatchedAnother) {
  RunOn("halves", 4, [](Rank& rank) {
    const MoeOptions shape = Decoding(4, MoeLayout::kExpert);
    ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
    const Blanks first(rank, plan, FullRouting(shape, 4, 1)[rank.rank()]);
    const Blanks second(rank, plan, FullRouting(shape, 4, 2)[rank.rank()]);
    const auto bytes_of_combine = [&] {
      return SentBy(rank, [&] { first.Combine(); }).total().put_bytes;
    };
    first.Dispatch();
    const int64_t usual = bytes_of_combine();
    EXPECT_LT(usual % (2 * kHidden), 64);
    second.Dispatch();
    EXPECT_GT(bytes_of_combine(), usual + 1000);
    first.Dispatch(/*replay=*/true);
    EXPECT_EQ(bytes_of_combine(), usual);
  });
}

TEST_P(MoeCountsTest, SlotBytesCountsAllOfASlot) {
  for (const auto& [layout, ranks, ranks_per_node] :
       {std::tuple("halves", 6, 3), {"last", 4, 3}, {"apart", 3, 1}}) {
    RunOn(layout, ranks, [per_node = ranks_per_node](Rank& rank) {
      MoeOptions shape = Decoding(rank.size(), MoeLayout::kToken);
      shape.slots = 2;
      ASSERT_OK_AND_ASSIGN(const MoePlan plan, MoePlan::Create(rank.comm(), shape));
      const int64_t bytes =
          static_cast<char*>(plan.CombineBuffer(1)) - static_cast<char*>(plan.CombineBuffer(0));
      EXPECT_EQ(MoePlan::SlotBytes(shape, rank.size(), per_node).value(), bytes);
      EXPECT_LT(MoePlan::SlotBytes(shape, rank.size()).value(), bytes);
      EXPECT_TRUE(Refused(MoePlan::SlotBytes(shape, rank.size(), -1), "ranks_per_node is -1"));
    });
  }
}

MORI_TEST_ON(InternodeMoeTest, ThreadPlatforms());

// Rank 3 has no tokens, and so no weights either.
TEST_P(InternodeMoeTest, EachRankCanWeightItsRowsInItsOwnWay) {
  using enum Weighting;
  constexpr Weighting kOwn{};
  const std::vector<std::vector<Weighting>> steps = {
      {kOwn, kOwn, kNone, kNone},       {kNone, kOwn, kOwn, kOwn}, {kOwn, kOwn, kOwn, kOwn},
      {kOther, kOther, kOther, kOther}, {kOwn, kOwn, kOwn, kOwn},  {kOwn, kOther, kNone, kOwn}};
  for (const char* layout : {"halves", "last"}) {
    RunOn(layout, 4, [&](Rank& rank) {
      const MoeOptions shape{.num_experts = 8,
                             .top_k = 3,
                             .max_tokens = 11,
                             .hidden = 40,
                             .dtype = DType::kBFloat16,
                             .combine_dtype = DType::kBFloat16,
                             .blocks = 2,
                             .layout = MoeLayout::kExpert,
                             .split = true};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      for (size_t i = 0; i < 2 * steps.size(); ++i) {
        Round round(rank, plan, shape, RandomRouting(shape, {11, 5, 9, 0}, Spread::kUniform, i), i,
                    {.split_combine = i >= steps.size(),
                     .recipe = {.weighting = steps[i % steps.size()][rank.rank()]}});
        ASSERT_OK(round.Run());
        round.Check();
      }
    });
  }
}

// The rows are so long that chunks have the fewest records.
TEST_P(InternodeMoeTest, ListsAndSumsOfSeveralChunks) {
  for (const auto& [layout, rows] :
       {std::pair("last", MoeLayout::kExpert), {"apart", MoeLayout::kToken}}) {
    RunOn(layout, 3, [by = rows](Rank& rank) {
      const MoeOptions shape{.num_experts = 3,
                             .top_k = 2,
                             .max_tokens = 100,
                             .hidden = 8200,
                             .dtype = DType::kFloat32,
                             .combine_dtype = DType::kFloat32,
                             .scale_bytes = 6,
                             .blocks = 1 + rank.rank(),
                             .layout = by,
                             .max_received = 290};
      ASSERT_OK_AND_ASSIGN(MoePlan plan, MoePlan::Create(rank.comm(), shape));
      const bool guesses_wrong = by == MoeLayout::kExpert && rank.rank() == 0;
      Round round(rank, plan, shape, RandomRouting(shape, {100, 3, 70}, Spread::kUniform, 1), 1,
                  {.ordinary = rank.rank() == 1,
                   .recipe = {.weighting = guesses_wrong ? Weighting::kNone : Weighting{}}});
      ASSERT_OK(round.Run());
      round.Check();
    });
  }
}

}  // namespace
}  // namespace mori::testing
