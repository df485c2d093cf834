// Two paths, joined by a link that takes and gives any number of bytes at a time.
#include "mori/proxy/path.h"

#include <cstring>
#include <random>

#include "mori/channel/network.h"
#include "mori/kernels/reduction.h"
#include "tests/support/matchers.h"

namespace mori::proxy {
namespace {

using Op = queue::ProxyOp;
using Pipe = std::deque<char>;

constexpr uint64_t kKey = 1 << 20;
constexpr size_t kBytes = 5000;
constexpr size_t kLongBytes = 3'000'001;  // several batches of the stage

class FragmentingConduit final : public Conduit {
 public:
  FragmentingConduit(Pipe& out, Pipe& in) : out_(out), in_(in) {}

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    return Move(parts, random_() % 700, [&](char& byte) { out_.push_back(byte); });
  }
  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) override {
    return Move(parts, std::min<size_t>(in_.size(), random_() % 700), [&](char& byte) {
      byte = in_.front();
      in_.pop_front();
    });
  }
  pollfd PollEntry(bool /*sending*/, bool /*sleeps*/) override { return {.fd = -1}; }

 private:
  template <class Each>
  static size_t Move(std::span<const iovec> parts, size_t most, Each each) {
    size_t moved = 0;
    for (const iovec& part : parts) {
      for (size_t i = 0; i < part.iov_len && moved < most; ++i, ++moved)
        each(static_cast<char*>(part.iov_base)[i]);
    }
    return moved;
  }

  Pipe& out_;
  Pipe& in_;
  std::minstd_rand random_{1};
};

struct Side {
  Side(int rank, bool staged, Pipe& out, Pipe& in)
      : staging(Staging::Create(*Device::Open("cpu").value(), pinned.data(), staged).value()),
        path(rank, 1 - rank, staging) {
    staging.Expose(kKey, memory);
    path.conduit() = std::make_unique<FragmentingConduit>(out, in);
  }

  std::vector<char> pinned = std::vector<char>(Staging::kPinnedBytes);
  std::vector<char> memory = std::vector<char>(kBytes);
  Staging staging;
  Path path;
};

// The parameter is whether memory is staged, as a GPU's is.
class PathTest : public ::testing::TestWithParam<bool> {
 protected:
  queue::ProxyCommand& Post(queue::ProxyHeader header, uint64_t address, uint64_t first,
                            uint64_t second = 0, uint64_t signal = 0) {
    const Ticket ticket = ring_.Take();
    ring_[ticket.number] = {0, address, {first, second, 0, 0, kKey + 2000, signal}};
    here_.path.Post(header, ticket);
    return ring_[ticket.number];
  }
  absl::Status Step() {
    for (Path* path : {&here_.path, &there_.path}) {
      if (!path->outbox().empty()) MORI_RETURN_IF_ERROR(path->Send().status());
      MORI_RETURN_IF_ERROR(path->Receive().status());
    }
    return absl::OkStatus();
  }
  absl::Status Settle() {
    here_.path.PostQuiet({});
    for (int steps = 0; !here_.path.settled(); ++steps) {
      if (steps == 100'000) return absl::DeadlineExceededError("it never settles");
      MORI_RETURN_IF_ERROR(Step());
    }
    return absl::OkStatus();
  }

  Pipe out_, back_;
  Side here_{0, GetParam(), out_, back_};
  Side there_{1, GetParam(), back_, out_};
  std::unique_ptr<queue::ProxySlots> slots_ = std::make_unique<queue::ProxySlots>();
  RingReader ring_{*slots_};
};

TEST_P(PathTest, RandomCommandsTakeEffectInOrder) {
  std::mt19937_64 random(7);
  for (char& byte : here_.memory) byte = static_cast<char>(random());
  std::vector<char> model(kBytes);
  for (int i = 0, next = 0; i < 900; ++i) {
    const size_t bytes = 1 + random() % (random() % 2 == 0 ? 8 : 600);
    const size_t at =
        random() % 2 == 0 && next + bytes <= kBytes ? next : random() % (kBytes - bytes);
    const uint64_t value = random();
    char* const word = &model[std::min(at, kBytes - 8) / 8 * 8];
    const uint64_t address = kKey + (word - model.data());
    const auto before = LoadAnywhere<uint64_t>(word, 0);
    const uint64_t kind = random() % 8;
    if (kind == 0) {
      const queue::ProxyCommand& fetch =
          Post({.op = Op::kFetch, .bytes = 8, .atomic = AtomicOp::kAdd}, address, value);
      ASSERT_OK(Settle());
      ASSERT_EQ(fetch.words[0], before);
      StoreAnywhere(word, 0, before + value);
    } else if (kind == 1) {
      Post({Op::kStore, 8}, address, value);
      StoreAnywhere(word, 0, value);
    } else if (kind == 2) {
      std::vector<char> got(bytes);
      Post({.op = Op::kGet, .on_host = value % 2 == 0}, kKey + at,
           reinterpret_cast<uint64_t>(got.data()), bytes);
      ASSERT_OK(Settle());
      ASSERT_EQ(std::memcmp(got.data(), &model[at], bytes), 0);
    } else if (bytes <= 8) {
      Post({Op::kPutInline, static_cast<uint8_t>(bytes)}, kKey + at, value);
      std::memcpy(&model[at], &value, bytes);
    } else {
      const char* const from = &here_.memory[value % (kBytes - bytes)];
      Post({.op = Op::kPut, .on_host = kind == 3}, kKey + at, reinterpret_cast<uint64_t>(from),
           bytes);
      std::memcpy(&model[at], from, bytes);
    }
    next = static_cast<int>(at + bytes);
    if (random() % 3 == 0) {
      ASSERT_OK(Step());
    }
  }
  ASSERT_OK(Settle());
  EXPECT_EQ(there_.memory, model);
}

TEST_P(PathTest, APutsSignalFollowsIt) {
  here_.memory[999] = 'x';
  Post({Op::kStore, 8}, kKey + 2000, 100);
  Post({.op = Op::kPutInline, .bytes = 1, .atomic = AtomicOp::kSwap}, kKey + 1000, 'y', 0, 7);
  Post({.op = Op::kPut, .atomic = AtomicOp::kAdd}, kKey,
       reinterpret_cast<uint64_t>(here_.memory.data()), 1000, 2);
  for (int steps = 0; LoadAnywhere<uint64_t>(there_.memory.data(), 2000) != 9; ++steps) {
    ASSERT_LT(steps, 1000);
    ASSERT_OK(Step());
  }
  EXPECT_EQ(std::string(&there_.memory[999], 2), "xy");
}

TEST_P(PathTest, LongPutsArriveWholeWhileAnotherPathSpoilsTheStage) {
  std::mt19937_64 random(3);
  std::vector<char> source(kLongBytes), target(kLongBytes);
  for (char& byte : source) byte = static_cast<char>(random());
  there_.staging.Expose(2 * kKey, target);
  Pipe other_pipe;
  Path other(0, 2, here_.staging);
  other.conduit() = std::make_unique<FragmentingConduit>(other_pipe, other_pipe);
  const Ticket ticket = ring_.Take();
  ring_[ticket.number] = {0, kKey, {reinterpret_cast<uint64_t>(source.data() + 1), kLongBytes - 1}};
  other.Post({Op::kPut}, ticket);
  for (size_t at = 0, bytes = 0; at < kLongBytes; at += bytes) {
    bytes = std::min<size_t>(kLongBytes - at, 1 + random() % 1'000'000);
    Post({Op::kPut}, 2 * kKey + at, reinterpret_cast<uint64_t>(&source[at]), bytes);
  }
  while (!here_.path.outbox().empty()) {
    if (random() % 500 == 0) {
      ASSERT_OK(other.Send());
    }
    ASSERT_OK(Step());
  }
  ASSERT_OK(Settle());
  EXPECT_TRUE(target == source);
  EXPECT_GT(here_.path.traffic().retries, 0);  // the link sometimes takes nothing
}

TEST_P(PathTest, AdjacentPutsShareAFrame) {
  for (uint64_t i = 0; i < 100; ++i) Post({Op::kPutInline, 8}, kKey + 8 * i, i);
  Post({Op::kPut}, kKey + 800, reinterpret_cast<uint64_t>(here_.memory.data()), 1000);
  ASSERT_OK(Settle());
  EXPECT_EQ(here_.path.traffic().sent_bytes, 1800 + 2 * sizeof(Frame));  // one is the quiet's
  EXPECT_EQ(LoadAnywhere<uint64_t>(there_.memory.data(), 792), 99);
}

TEST_P(PathTest, APutThatIsNotWhollyInsideChangesNothing) {
  for (const uint64_t address : {kKey - 1, kKey + kBytes - 7, uint64_t{0}, UINT64_MAX / 2})
    Post({Op::kPutInline, 8}, address, UINT64_MAX);
  ASSERT_OK(Settle());
  EXPECT_EQ(there_.memory, std::vector<char>(kBytes));
}

TEST_P(PathTest, MalformedFramesAreThePeersMistake) {
  using enum Frame::Kind;
  for (const Frame& frame : std::initializer_list<Frame>{
           {},
           {.kind = kGet, .address = kKey + 1, .value = kBytes},
           {.kind = kGet, .address = kKey + 8, .value = UINT64_MAX},
           {.kind = kPut, .address = Network::kRegistered | 8, .value = 1},
           {.kind = kStore, .word_bytes = 3, .address = kKey},
           {.kind = kStore, .word_bytes = 8, .address = kKey + 4},
           {.kind = kFetch, .atomic = AtomicOp{99}, .word_bytes = 8, .address = kKey},
           {.kind = kValue},
           {.kind = kData, .value = 8}}) {
    const auto* const bytes = reinterpret_cast<const char*>(&frame);
    Pipe in(bytes, bytes + sizeof(frame)), out;
    Side side(1, GetParam(), out, in);
    absl::Status status;
    while (!in.empty()) status.Update(side.path.Receive().status());
    EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
    EXPECT_EQ(BlamedRank(status), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(, PathTest, ::testing::Bool());

}  // namespace
}  // namespace mori::proxy
