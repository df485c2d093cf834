#include "mori/net/tests/conformance.h"

#include <cstring>
#include <random>
#include <thread>

namespace mori::testing {

using net::OpCode;
using net::Verdict;
using ::testing::ElementsAre;

void Conformance::Connect(net::ConnectionOptions options, net::Receives* receives) {
  here_.reset();
  there_.reset();
  auto [own, peers] = has_nics() ? GetParam().open() : std::pair<net::Nics, net::Nics>();
  ASSERT_EQ(own.empty(), !has_nics());
  options.nics = std::move(own);
  options.patience_for_rails = absl::Seconds(30);
  here_ = std::make_unique<End>(options);
  options.nics = std::move(peers);
  options.receives = receives;
  there_ = std::make_unique<End>(options);
  Join(*here_, *there_, GetParam().wrap);
}

std::vector<TransportCase> WithAndWithoutGpu(std::vector<TransportCase> cases) {
  for (size_t i = 0, count = cases.size(); i < count && PlayedGpu() != nullptr; ++i)
    cases.emplace_back(cases[i]).on_gpu = true;
  return cases;
}

std::string CaseName(const ::testing::TestParamInfo<TransportCase>& info) {
  return info.param.name + (info.param.on_gpu ? "_gpu" : "");
}

namespace {

std::vector<Verdict> VerdictsOf(End& end) {
  std::vector<Verdict> verdicts;
  for (const net::Refusal& refusal : end.TakeRefusals()) verdicts.push_back(refusal.verdict);
  return verdicts;
}

bool Eventually(absl::FunctionRef<bool()> condition) {
  for (const Deadline deadline(absl::Seconds(60)); !condition(); std::this_thread::yield()) {
    if (deadline.passed()) return false;
  }
  return true;
}

TEST_P(Conformance, RandomOpsGiveTheModelsBytes) {
  constexpr int64_t kBytes = 1'500'000;
  TestMemory& remote = there_->NewMemory(kBytes, gpu());
  TestMemory* const locals[] = {&here_->NewMemory(kBytes, gpu()), &here_->NewMemory(kBytes)};
  std::string model = remote.Bytes(0, kBytes);
  std::mt19937_64 random(7);
  for (int round = 0; round < 6; ++round) {
    SCOPED_TRACE(round);
    // A round names each byte at most once, since puts and gets may overtake each other.
    std::vector<std::pair<const char*, std::string>> got;
    std::deque<uint64_t> fetched;
    for (int64_t at = 0, ops = 0; ops < 150; ++ops) {
      const int64_t most[] = {8, 48, 300, 9000, ops % 8 == 0 ? 600'000 : 20};
      const auto bytes = static_cast<int64_t>(1 + random() % most[random() % 5]);
      if (at + bytes + 200 > kBytes) continue;
      const TestMemory& local = *locals[random() % 2];
      net::Op op = local.Move(OpCode::kPut, at + round, remote.At(at), bytes);
      if (random() % 3 == 0) op.region = nullptr;
      const uint64_t kind = random() % 8;
      if (kind < 3) {
        at = (at + 7) / 8 * 8;
        op = AddOf(remote.At(at), random());
        op.bytes = random() % 2 == 0 ? 4 : 8;
        uint64_t value = 0;
        std::memcpy(&value, &model[at], op.bytes);
        op.code = kind == 0 ? OpCode::kStore : kind == 1 ? OpCode::kAtomic : OpCode::kFetch;
        op.local = reinterpret_cast<char*>(&fetched.emplace_back());
        if (kind == 2) got.emplace_back(op.local, model.substr(at, op.bytes));
        value = kind == 0 ? op.operand : value + op.operand;
        std::memcpy(&model[at], &value, op.bytes);
      } else if (kind < 5) {
        op.code = OpCode::kGet;
        got.emplace_back(op.local, model.substr(at, bytes));
      } else {
        if (bytes <= net::kMaxInlineBytes && op.gpu == nullptr) op.code = OpCode::kPutInline;
        model.replace(at, bytes, op.local, bytes);
      }
      here_->Post(op);
      at += op.bytes + static_cast<int64_t>(random() % 2 * (random() % 100));
    }
    ASSERT_OK(here_->Quiet());
    ASSERT_TRUE(remote.Bytes(0, kBytes) == model);
    for (const auto& [place, bytes] : got) ASSERT_TRUE(std::string(place, bytes.size()) == bytes);
  }
  EXPECT_THAT(VerdictsOf(*here_), ElementsAre());
  EXPECT_EQ(here_->traffic().nic_bytes > 0, has_nics());
}

TEST_P(Conformance, ASignalNeverShowsBeforeItsData) {
  constexpr int kRounds = 24;
  constexpr int64_t kStride = 700'000;
  const auto size_of = [](int round) { return round % 4 == 0 ? kStride : 1 + round * round * 9; };
  TestMemory& source = here_->NewMemory(kStride, gpu());
  TestMemory& data = there_->NewMemory(kRounds * kStride, gpu());
  TestMemory* const flags[] = {&there_->NewMemory(int64_t{8} * kRounds, gpu()),
                               &there_->NewMemory(int64_t{8} * kRounds)};
  for (TestMemory* memory : flags) std::ranges::fill(memory->words, 0);
  std::jthread watcher([&] {
    for (int round = 0; round < kRounds; ++round) {
      ASSERT_TRUE(Eventually([&] { return flags[round / 4 % 2]->Word(int64_t{8} * round) == 1; }));
      // The last byte is the likeliest to be late.
      const int64_t last = size_of(round) - 1;
      EXPECT_EQ(data.data()[round * kStride + last], source.data()[last]) << round;
      EXPECT_TRUE(data.Bytes(round * kStride, last) == source.Bytes(0, last)) << round;
    }
  });
  for (int round = 0; round < kRounds; ++round) {
    here_->Post(source.Move(OpCode::kPut, 0, data.At(round * kStride), size_of(round)));
    const net::RemoteAddress flag = flags[round / 4 % 2]->At(int64_t{8} * round);
    here_->Post(round % 3 == 0 ? AddOf(flag, 1) : StoreOf(flag, 1, round % 3 == 1));
  }
  ASSERT_OK(here_->Quiet());
}

TEST_P(Conformance, SignalsKeepTheirOrder) {
  TestMemory& word = there_->NewMemory(8, gpu());
  uint64_t model = word.Word(0);
  std::mt19937_64 random(3);
  for (int i = 0; i < 200; ++i) {
    const uint64_t value = random();
    const bool stores = random() % 3 != 0;
    here_->Post(stores ? StoreOf(word.At(0), value) : AddOf(word.At(0), value));
    model = stores ? value : model + value;
    if (i % 10 != 0) continue;
    uint64_t old = 0;
    here_->Post({.code = OpCode::kFetch,
                 .atomic = AtomicOp::kCompareSwap,
                 .remote = word.At(0),
                 .local = reinterpret_cast<char*>(&old),
                 .bytes = 8,
                 .operand = value,
                 .expected = model});
    ASSERT_OK(here_->Complete());
    ASSERT_EQ(old, std::exchange(model, value));
  }
}

TEST_P(Conformance, ARefusedOpChangesNothingAndTheNextOneWorks) {
  TestMemory& local = here_->NewMemory(2000, gpu());
  TestMemory& open = there_->NewMemory(1000, gpu());
  TestMemory& constant = there_->NewMemory(1000, gpu(), RdmaAccess::kReadOnly);
  TestMemory& closed = there_->NewMemory(1000, gpu(), RdmaAccess::kLocal);
  const auto all = [&] {
    return open.Bytes(0, 1000) + constant.Bytes(0, 1000) + closed.Bytes(0, 1000);
  };
  const std::string before = all();
  const net::RemoteAddress nowhere{open.At(0).key + 1, open.At(0).address};
  for (uint64_t tag = 1;
       auto [op, verdict] : std::initializer_list<std::pair<net::Op, Verdict>>{
           {local.Move(OpCode::kPut, 0, nowhere, 500), Verdict::kUnknownKey},
           {local.Move(OpCode::kPut, 0, open.At(501), 500), Verdict::kOutOfRange},
           {local.Move(OpCode::kPut, 0, open.At(-1), 2), Verdict::kOutOfRange},
           {local.Move(OpCode::kGet, 0, open.At(0), 1001), Verdict::kOutOfRange},
           {local.Move(OpCode::kPut, 0, constant.At(0), 500), Verdict::kForbidden},
           {local.Move(OpCode::kGet, 0, closed.At(0), 500), Verdict::kForbidden},
           {AddOf(constant.At(0), 1), Verdict::kForbidden},
           {StoreOf(open.At(4), 1), Verdict::kMisaligned}}) {
    op.tag = ++tag;
    here_->Post(op);
    ASSERT_OK(here_->Quiet());
    const std::vector<net::Refusal> refusals = here_->TakeRefusals();
    ASSERT_EQ(refusals.size(), 1) << tag;
    EXPECT_EQ(
        std::tuple(refusals[0].tag, refusals[0].remote, refusals[0].verdict, refusals[0].reads),
        std::tuple(tag, op.remote, verdict, op.code == OpCode::kGet));
  }
  EXPECT_EQ(all(), before);
  here_->Post(local.Move(OpCode::kGet, 0, constant.At(0), 1000));
  here_->Post(StoreOf(open.At(8), 5));
  ASSERT_OK(here_->Quiet());
  EXPECT_EQ(local.Bytes(0, 1000), constant.Bytes(0, 1000));
  EXPECT_EQ(open.Word(8), 5);
}

TEST_P(Conformance, AStrictConnectionSignalsNothingAfterARefusal) {
  Connect({.strictness = net::Strictness::kSignals});
  TestMemory& local = here_->NewMemory(1000, gpu());
  TestMemory& remote = there_->NewMemory(1000, gpu());
  const uint64_t before = remote.Word(0);
  here_->Post(local.Move(OpCode::kPut, 0, remote.At(8), 1000));
  here_->Post(StoreOf(remote.At(0), 1));
  here_->Post(AddOf(remote.At(0), 1));
  here_->Post(local.Move(OpCode::kPut, 0, remote.At(8), 992));
  ASSERT_OK(here_->Quiet());
  EXPECT_THAT(VerdictsOf(*here_),
              ElementsAre(Verdict::kOutOfRange, Verdict::kAfterRefusal, Verdict::kAfterRefusal));
  EXPECT_EQ(remote.Word(0), before);
  EXPECT_EQ(remote.Bytes(8, 992), local.Bytes(0, 992));
}

TEST_P(Conformance, AStrictSignalFollowsEarlierGets) {
  constexpr int64_t kBytes = 3 << 20;
  Connect({.strictness = net::Strictness::kSignals});
  TestMemory& local = here_->NewMemory(kBytes, gpu());
  TestMemory& remote = there_->NewMemory(kBytes, gpu());
  const std::string before = remote.Bytes(0, kBytes);
  here_->Post(local.Move(OpCode::kGet, 0, remote.At(0), kBytes));
  here_->Post(StoreOf(remote.At(kBytes - 8), 1));
  ASSERT_OK(here_->Quiet());
  EXPECT_TRUE(local.Bytes(0, kBytes) == before);
  EXPECT_EQ(remote.Word(kBytes - 8), 1);
}

TEST_P(Conformance, BothSidesCanFloodEachOther) {
  constexpr int64_t kBytes = 6 << 20;
  End* const ends[] = {here_.get(), there_.get()};
  TestMemory* memories[2];
  for (int side = 0; side < 2; ++side)
    memories[side] = &ends[side]->NewMemory(3 * kBytes + 8, gpu());
  const auto flood = [&](int side) {
    const TestMemory& own = *memories[side];
    const TestMemory& other = *memories[1 - side];
    ends[side]->Post(own.Move(OpCode::kGet, kBytes, other.At(0), kBytes));
    ends[side]->Post(AddOf(other.At(3 * kBytes), 1));
    ends[side]->Post(own.Move(OpCode::kPut, 0, other.At(2 * kBytes), kBytes));
    EXPECT_OK(ends[side]->Quiet());
  };
  {
    const std::jthread other(flood, 1);
    flood(0);
  }
  for (int side = 0; side < 2; ++side) {
    const std::string sent = memories[1 - side]->Bytes(0, kBytes);
    EXPECT_TRUE(memories[side]->Bytes(kBytes, kBytes) == sent);
    EXPECT_TRUE(memories[side]->Bytes(2 * kBytes, kBytes) == sent);
  }
}

TEST_P(Conformance, NothingLandsInARegionThatHasBeenWithdrawn) {
  constexpr int64_t kBytes = 1 << 20;
  TestMemory& local = here_->NewMemory(kBytes, gpu());
  TestMemory& doomed = there_->NewMemory(kBytes, gpu());
  TestMemory& other = there_->NewMemory(kBytes, gpu());
  for (int i = 0; i < 6; ++i) {
    here_->Post(local.Move(OpCode::kPut, 0, doomed.At(0), kBytes));
    if (i == 0) {
      ASSERT_OK(here_->Quiet());
    }
    if (i != 3) continue;
    there_->Withdraw(doomed);
    std::ranges::fill(doomed.words, 0);
  }
  here_->Post(local.Move(OpCode::kPut, 0, other.At(0), kBytes));
  ASSERT_OK(here_->Quiet());
  EXPECT_EQ(std::ranges::count(doomed.words, 0), std::ssize(doomed.words));
  EXPECT_TRUE(other.words == local.words);
  EXPECT_GE(here_->TakeRefusals().size(), 1);
  EXPECT_EQ(here_->traffic().replays, 0);  // no rail has failed for it
}

TEST_P(Conformance, ReleasedMemoryIsNotTouchedAgain) {
  constexpr int64_t kBytes = 1 << 20;
  TestMemory& local = here_->NewMemory(2 * kBytes, gpu());
  TestMemory& remote = there_->NewMemory(2 * kBytes, gpu());
  // The first time, nothing has started yet.
  for (uint64_t tag = 1; tag <= 3; ++tag) {
    std::ranges::generate(local.words, std::mt19937_64(tag));
    const std::string sent = local.Bytes(0, kBytes);
    {
      const std::scoped_lock lock(here_->loop());
      net::Connection& connection = here_->connection();
      for (int64_t at = 0; at < 2 * kBytes; at += net::kMaxOpBytes) {
        net::Op op = local.Move(at < kBytes ? OpCode::kPut : OpCode::kGet, at, remote.At(at),
                                net::kMaxOpBytes);
        op.tag = tag;
        if (tag == 3) op.region = nullptr;
        connection.Post(op);
      }
      if (tag > 1) here_->loop().Step();
      connection.Release(tag);
      ASSERT_TRUE(here_->loop()
                      .Await(Deadline(absl::Seconds(30)), [&] { return !connection.Uses(tag); })
                      .value_or(false));
    }
    std::ranges::fill(local.words, 0);
    ASSERT_OK(here_->Quiet());
    EXPECT_TRUE(remote.Bytes(0, kBytes) == sent) << tag;
    EXPECT_EQ(std::ranges::count(local.words, 0), std::ssize(local.words)) << tag;
  }
}

TEST_P(Conformance, WhatWasFlushedArrivesAfterItsSenderHasGone) {
  constexpr int64_t kBytes = 2 << 20;
  TestMemory& local = here_->NewMemory(kBytes, gpu());
  TestMemory& remote = there_->NewMemory(kBytes, gpu());
  const std::string sent = local.Bytes(0, kBytes - 8);
  here_->Post(local.Move(OpCode::kPut, 0, remote.At(8), kBytes - 8));
  here_->Post(StoreOf(remote.At(0), 1));
  here_->Post({.code = OpCode::kFlush});
  ASSERT_OK(here_->Complete());
  here_.reset();
  EXPECT_EQ(there_->AwaitFailure().code(), absl::StatusCode::kUnavailable);
  ASSERT_TRUE(Eventually([&] { return remote.Word(0) == 1; }));
  EXPECT_TRUE(remote.Bytes(8, kBytes - 8) == sent);
}

TEST_P(Conformance, MessagesWaitForTheirReceives) {
  struct Posted final : net::Receives {
    std::optional<net::Place> Match(int64_t bytes) override {
      if (lengths.size() == count) return std::nullopt;
      if (bytes > memory->region->size() / 3) return net::Place{Verdict::kTooLong};
      return net::Place{Verdict::kDone, memory->region.get(),
                        memory->data() + lengths.size() * 400'000};
    }
    void Complete(int64_t bytes) override { lengths.push_back(bytes); }

    TestMemory* memory = nullptr;
    size_t count = 0;
    std::vector<int64_t> lengths;
  } posted;
  Connect({.strictness = net::Strictness::kAll}, &posted);
  TestMemory& local = here_->NewMemory(500'000, gpu());
  posted.memory = &there_->NewMemory(1'200'000, gpu(), RdmaAccess::kLocal);
  for (const int64_t bytes : {300'000, 0, 5, 400'001}) {
    net::Op send = local.Move(OpCode::kSend, 0, {}, bytes);
    send.operand = bytes;
    here_->Post(send);
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  {
    const std::scoped_lock lock(there_->loop());
    EXPECT_THAT(posted.lengths, ElementsAre());
    posted.count = 4;
    there_->loop().Nudge();
  }
  ASSERT_OK(here_->Quiet());
  EXPECT_THAT(posted.lengths, ElementsAre(300'000, 0, 5));
  EXPECT_TRUE(posted.memory->Bytes(0, 300'000) == local.Bytes(0, 300'000));
  EXPECT_EQ(posted.memory->Bytes(800'000, 5), local.Bytes(0, 5));
  EXPECT_EQ(VerdictsOf(*here_).at(0), Verdict::kTooLong);
  there_.reset();
}

// Over a socket the same ops must wait, which shows that the loop has really stopped.
TEST_P(Conformance, NicsNeedNoHelpFromThePeersLoop) {
  constexpr int64_t kBytes = 600'000;
  TestMemory& local = here_->NewMemory(2 * kBytes, gpu());
  TestMemory& first = there_->NewMemory(8, gpu());
  TestMemory& remote = there_->NewMemory(2 * kBytes + 8, gpu());
  {
    const std::scoped_lock lock(there_->loop());
    there_->connection().Offer(*remote.region);
  }
  here_->Post(local.Move(OpCode::kGet, 0, first.At(0), 8));
  ASSERT_OK(here_->Complete());
  std::unique_lock stopped(there_->loop());
  here_->Post(local.Move(OpCode::kPut, 0, remote.At(0), kBytes));
  here_->Post(StoreOf(remote.At(2 * kBytes), 1));
  here_->Post(local.Move(OpCode::kGet, kBytes, remote.At(kBytes), kBytes));
  if (!has_nics() || GetParam().needs_both_loops) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_NE(remote.Word(2 * kBytes), 1);
    stopped.unlock();
  }
  ASSERT_OK(here_->Quiet());
  EXPECT_EQ(remote.Word(2 * kBytes), 1);
  EXPECT_TRUE(remote.Bytes(0, 2 * kBytes) == local.Bytes(0, 2 * kBytes));
}

}  // namespace
}  // namespace mori::testing
