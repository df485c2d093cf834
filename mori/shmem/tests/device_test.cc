// SHMEM from kernels, at every scope and on every kind of memory.
#include <cstring>

#include "mori/shmem/tests/user.h"
#include "tests/support/floats.h"
#include "tests/support/ranks.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

class DeviceTest : public RanksTest {};
MORI_TEST_ON(DeviceTest, AllPlatforms());

template <class T>
std::vector<T> ReadAs(Rank& rank, const void* data, int64_t count) {
  std::vector<T> values(count);
  std::memcpy(values.data(), rank.Read(data, count * sizeof(T)).data(), count * sizeof(T));
  return values;
}

TEST_P(DeviceTest, PutsAndGetsMoveExactlyTheirBytes) {
  using enum TransferProbe::Way;
  Run({3}, [](Rank& rank) {
    constexpr int64_t kRoom = 5000;
    User user(rank);
    const int next = (rank.rank() + 1) % 3;
    const int previous = (rank.rank() + 2) % 3;
    char* const local = rank.Allocate(kRoom);
    char* const seen = rank.Allocate(kRoom);
    std::minstd_rand random(1);
    for (const MemoryKind kind : kMemoryKinds) {
      const SymmetricMemory memory = user.NewMemory(kind, kRoom, 1);
      for (const ScopeKind scope : kScopes) {
        for (const auto way :
             {kPut, kPutNbi, kPutTyped, kPutValues, kGet, kGetNbi, kGetTyped, kGetValues}) {
          const bool puts = way < kGet;
          const auto bytes = static_cast<int64_t>(
              random() % (way == kPutValues || way == kGetValues ? 9 : 1600) * 3);
          const auto remote_at = static_cast<int64_t>(random() % 3 * 16 + random() % 2 * 5);
          const auto local_at = static_cast<int64_t>(random() % 3 * 4 + random() % 2 * 5);
          const uint32_t seed = random() % 1000 * 8;
          const auto remote_of = [&](int owner) { return RandomBits(seed + owner, kRoom); };
          const auto local_of = [&](int owner) { return RandomBits(seed + 4 + owner, kRoom); };
          rank.Write(memory.data(), remote_of(rank.rank()));
          rank.Write(local, local_of(rank.rank()));
          rank.Meet();
          ASSERT_OK(rank.Outcome(
              user.Launch<TransferProbe>({user.context(), scope, way, memory.At(remote_at),
                                          local + local_at, bytes, next, seen})));

          const Bytes source = puts ? local_of(previous) : remote_of(next);
          const auto first = source.begin() + (puts ? local_at : remote_at);
          Bytes wanted = puts ? remote_of(rank.rank()) : local_of(rank.rank());
          std::copy_n(first, bytes, wanted.begin() + (puts ? remote_at : local_at));
          SCOPED_TRACE(absl::StrCat("memory ", kind, ", scope ", scope, ", way ", way));
          EXPECT_EQ(rank.Read(seen, bytes), Bytes(first, first + bytes));
          EXPECT_EQ(rank.Read(puts ? memory.data() : local, kRoom), wanted);
        }
      }
    }
  });
}

TEST_P(DeviceTest, WhoeverSeesTheSignalSeesTheBytes) {
  using enum MessageProbe::Way;
  Run({2}, [](Rank& rank) {
    constexpr int kCount = 333;
    const int round_trips = Slow() ? 3 : 1000;
    User user(rank);
    auto* const outbox = reinterpret_cast<uint32_t*>(rank.Allocate(kCount * sizeof(uint32_t)));
    for (const MemoryKind kind : {MemoryKind::kAllocated, MemoryKind::kRegistered}) {
      const SymmetricMemory memory = user.NewMemory(kind, 16 + kCount * sizeof(uint32_t));
      for (const ScopeKind scope : kScopes) {
        for (const auto way : {kSet, kAdd, kFenceAndValue, kQuietAndAtomic, kStoresAndTest}) {
          auto* const right = reinterpret_cast<int32_t*>(rank.Upload(Bytes(4)));
          rank.Write(memory.data(), Bytes(memory.bytes()));
          rank.Meet();
          const int used =
              kind == MemoryKind::kRegistered && !OnGpu() ? Min(round_trips, 50) : round_trips;
          ASSERT_OK(rank.Outcome(
              user.Launch<MessageProbe>({user.context(), scope, way, memory.At<uint64_t>(),
                                         memory.At<uint32_t>(16), outbox, kCount, used, right})));
          EXPECT_EQ(ReadAs<int32_t>(rank, right, 1)[0], used * kCount)
              << absl::StrCat("memory ", kind, ", scope ", scope, ", way ", way);
          rank.Meet();
        }
      }
    }
  });
}

template <class T>
void CheckAtomics(const std::vector<T>& words, int tickets) {
  using Probe = AtomicsProbe;
  T sum = 0;
  T bits = 0;
  T parity = 0;
  for (int ticket = 0; ticket < tickets; ++ticket) {
    sum += Probe::Mixed(ticket);
    parity ^= Probe::Mixed(ticket);
    bits |= T{1} << (ticket * size_t{5} % (8 * sizeof(T)));
  }
  EXPECT_EQ(words[Probe::kTickets], tickets);
  EXPECT_EQ(words[Probe::kSum], sum);
  EXPECT_EQ(words[Probe::kOr], bits);
  EXPECT_EQ(words[Probe::kAnd], static_cast<T>(~bits));
  EXPECT_EQ(words[Probe::kXor], parity);
  EXPECT_EQ(static_cast<T>(words[Probe::kSwapped] + words[Probe::kSwappedOut]), sum);
  EXPECT_EQ(words[Probe::kCounted], tickets);
}

TEST_P(DeviceTest, AtomicsLoseNothingAmongAllRanks) {
  Run({3}, [](Rank& rank) {
    constexpr int64_t kWords = AtomicsProbe::kWords;
    User user(rank);
    const int rounds = Simulated() && rank.spans_nodes() ? 1 : Slow() ? 2 : OnGpu() ? 7 : 100;
    for (const MemoryKind kind : {MemoryKind::kAllocated, MemoryKind::kRegistered}) {
      const SymmetricMemory memory = user.NewMemory(kind, 8 * kWords);
      for (const ScopeKind scope : kScopes) {
        for (const int64_t size : {4, 8}) {
          Bytes start(8 * kWords);
          std::fill_n(start.begin() + AtomicsProbe::kAnd * size, size, 0xff);
          rank.Write(memory.data(), start);
          rank.Meet();
          ASSERT_OK(
              user.Launch<AtomicsProbe>({user.context(), scope, memory.At(), size == 8, rounds}));
          ASSERT_OK(rank.Outcome(user.shmem().Barrier(rank.stream())));
          if (rank.rank() != 0) continue;
          SCOPED_TRACE(absl::StrCat("memory ", kind, ", scope ", scope, ", size ", size));
          const int tickets = 3 * user.CountOf(scope) * rounds;
          size == 8 ? CheckAtomics(ReadAs<uint64_t>(rank, memory.data(), kWords), tickets)
                    : CheckAtomics(ReadAs<uint32_t>(rank, memory.data(), kWords), tickets);
        }
      }
    }
  });
}

class OneProcessTest : public RanksTest {};
MORI_TEST_ON(OneProcessTest, ThreadPlatforms());

TEST_P(OneProcessTest, ABadCallTouchesNothingAndFailsEveryRank) {
  using enum FaultProbe::Call;
  struct Bad {
    FaultProbe::Call call;
    int64_t offset;
    int64_t bytes;
    int peer;
    const char* message;
    bool foreign = false;
    bool has_atomics = true;
  };
  const Bad cases[] = {
      {kPut, 0, 8, 2, "names peer 2, but the last rank is 1"},
      {kAtomic, 0, 8, -1, "names peer -1"},
      {kWait, 0, 8, 5, "names peer 5"},
      {kPut, 60, 5, 1, "accesses 5 bytes at offset 60 of symmetric memory that has 64"},
      {kGet, -1, 1, 1, "at offset -1"},
      {kPut, 8, INT64_MAX, 1, "at offset 8"},
      {kGet, 8, -8, 1, "accesses -8 bytes"},
      {kSignal, 64, 8, 1, "at offset 64"},
      {kSignal, 12, 8, 1, "a word of 8 bytes at offset 12, which is not aligned in rank 1's"},
      {kAtomic, 4, 8, 1, "not aligned"},
      {kWait, 64, 8, 1, "at offset 64"},
      {kPut, 0, 8, 1, "not this communicator's", true},
      {kAtomic, 0, 8, 1, "atomic operations", false, false}};
  Run({2}, [&](Rank& rank) {
    ASSERT_OK_AND_ASSIGN(Communicator other,
                         Communicator::Create(rank.bootstrap(), {&rank.device()}));
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory foreign, other.Allocate(64));
    for (const Bad& bad : cases) {
      ASSERT_OK(rank.Reconnect());
      User user(rank);
      const SymmetricMemory memory = user.NewMemory(MemoryKind::kAllocated, 64);
      char* const local = rank.Upload(Bytes(64, 7));
      auto* const went_on = reinterpret_cast<uint8_t*>(rank.Upload({9}));
      ShmemContext context = user.context();
      context.has_atomics = bad.has_atomics;
      rank.Meet();
      EXPECT_TRUE(Refused(rank.Outcome(user.Launch<FaultProbe>(
                              {context, rank.rank() == 0 ? bad.call : kBarrier,
                               (bad.foreign ? foreign : memory).At(bad.offset), bad.bytes, bad.peer,
                               memory.At<uint64_t>(), local, went_on})),
                          bad.message));
      rank.Meet();
      EXPECT_EQ(rank.Read(went_on, 1), Bytes{0}) << bad.message;
      EXPECT_EQ(rank.Read(memory.data(), 64), Bytes(64));
      EXPECT_EQ(rank.Read(local, 64), Bytes(64, 7));
    }
  });
}

TEST_P(OneProcessTest, AWaitEndsAtTheDeadlineOrWhenItsRankCloses) {
  using enum absl::StatusCode;
  using enum FaultProbe::Call;
  Run({2}, [](Rank& rank) {
    for (const auto& [call, from, code] :
         {std::tuple(kWait, 1, kDeadlineExceeded), std::tuple(kWait, kAnyRank, kDeadlineExceeded),
          std::tuple(kBarrier, 1, kDeadlineExceeded), std::tuple(kWait, 1, kUnavailable)}) {
      ASSERT_OK(rank.Reconnect());
      User user(rank);
      const SymmetricMemory memory = user.NewMemory(MemoryKind::kAllocated, 32);
      auto* const went_on = reinterpret_cast<uint8_t*>(rank.Upload({9}));
      rank.Meet();
      if (rank.rank() == 0) {
        ASSERT_OK(rank.comm().SetTimeout(absl::Milliseconds(code == kUnavailable ? 30'000 : 100)));
        EXPECT_TRUE(
            Blames(rank.Outcome(user.Launch<FaultProbe>({user.context(), call, memory.At(), 8, from,
                                                         memory.At<uint64_t>(), nullptr, went_on})),
                   code, Max(from, 0)));
        EXPECT_EQ(rank.Read(went_on, 1), Bytes{0});
      } else if (code == kUnavailable) {
        rank.Close();
      }
      rank.Meet();
    }
  });
}

TEST_P(OneProcessTest, ScopesReduceAndConvert) {
  Run({1}, [](Rank& rank) {
    using Results = PrimitivesProbe::Results;
    constexpr int64_t kCount = 1003;
    User user(rank);
    std::minstd_rand random(2);
    Bytes floats(4 * kCount + 4);
    for (int64_t i = 0; i <= kCount; ++i) {
      const float value = static_cast<float>(random() % 2'000'000) / 2000 - 500;
      StoreCode(DType::kFloat32, floats.data(), i, CodeOf(DType::kFloat32, value));
    }
    const char* const uploaded = rank.Upload(floats);
    for (const ScopeKind scope : kScopes) {
      for (const ReduceOp op : kReduceOps) {
        std::vector<int32_t> values(user.lanes());
        for (int32_t& value : values) {
          const auto any = static_cast<int32_t>(random() % 2001) - 1000;
          value = op != ReduceOp::kProd ? any : any % 16 == 0 ? 2 : any < 0 ? -1 : 1;
        }
        const auto* first = reinterpret_cast<const uint8_t*>(values.data());
        const int64_t skipped = op == ReduceOp::kSum ? 1 : 0;  // misaligns the vectors
        const PrimitivesProbe::Args args{
            scope,
            op,
            reinterpret_cast<int32_t*>(rank.Upload({first, first + 4 * values.size()})),
            reinterpret_cast<Results*>(rank.Allocate(user.lanes() * int64_t{sizeof(Results)})),
            uploaded + 4 * skipped,
            rank.Allocate(2 * kCount),
            rank.Allocate(kCount),
            kCount};
        ASSERT_OK(rank.Outcome(user.Launch<PrimitivesProbe>(args)));

        const std::vector<Results> results = ReadAs<Results>(rank, args.results, user.lanes());
        EXPECT_EQ(results.back().scope, user.CountOf(scope) - 1);
        for (const Results& result : results) {
          std::vector<Bytes> wide;
          std::vector<Bytes> narrow;
          for (size_t i = 0; i < values.size(); ++i) {
            if (results[i].scope != result.scope) continue;
            wide.push_back(BytesOfValue(int64_t{values[i]} * 0x100000001));
            narrow.push_back(BytesOfValue(static_cast<float>(values[i])));
          }
          ASSERT_EQ(BytesOfValue(result.wide), Reduced(wide, DType::kInt64, op));
          ASSERT_EQ(BytesOfValue(result.narrow), Reduced(narrow, DType::kFloat32, op));
        }
        const auto halves = ReadAs<uint16_t>(rank, args.halves, kCount);
        const Bytes bytes = rank.Read(args.bytes, kCount);
        for (int64_t i = 0; i < kCount; ++i) {
          const float value =
              ValueOf(DType::kFloat32, LoadCode(DType::kFloat32, floats.data(), i + skipped));
          ASSERT_EQ(halves[i], CodeOf(DType::kBFloat16, value));
          ASSERT_EQ(bytes[i], CodeOf(DType::kFloat8E4M3, ValueOf(DType::kBFloat16, halves[i])));
        }
      }
    }
  });
}

}  // namespace
}  // namespace mori::testing
