// SHMEM from the host, blocking and on streams.
#include "mori/shmem/shmem.h"

#include <thread>

#include "mori/shmem/tests/user.h"
#include "tests/support/ranks.h"
#include "tests/support/reductions.h"

namespace mori::testing {
namespace {

class ShmemTest : public RanksTest {};
MORI_TEST_ON(ShmemTest, AllPlatforms());

template <class T>
T ValueOr(const absl::StatusOr<T>& result) {
  EXPECT_OK(result);
  return result.value_or(T{});
}

TEST_P(ShmemTest, TransfersBlockOrFollowTheirStream) {
  Run({2}, [](Rank& rank) {
    constexpr int64_t kBytes = 300'001;  // more than the CPU's proxy takes at once
    User user(rank);
    Shmem& shmem = user.shmem();
    const int peer = 1 - rank.rank();
    for (uint32_t seed = 0; const MemoryKind kind : kMemoryKinds) {
      const SymmetricMemory memory = user.NewMemory(kind, kBytes + 15);
      const SymmetricPtr<uint64_t> signal = memory.At<uint64_t>();
      const SymmetricPtr<uint8_t> data = memory.At<uint8_t>(9);
      for (uint64_t iteration = 1; const OnStream stream : {OnStream(), OnStream(rank.stream())}) {
        seed += 2;
        const Bytes mine = RandomBits(seed + rank.rank(), kBytes);
        const auto* const from =
            stream ? reinterpret_cast<uint8_t*>(rank.Upload(mine)) : mine.data();
        ASSERT_OK(shmem.Put(data, from, 100, peer, stream));
        ASSERT_OK(shmem.Fence(stream));
        ASSERT_OK(shmem.PutSignal(data + 100, from + 100, kBytes - 100, signal, 1,
                                  stream ? SignalOp::kAdd : SignalOp::kSet, peer, stream));
        ASSERT_OK(shmem.WaitUntil(signal, Compare::kEq, iteration++, peer, stream));
        EXPECT_EQ(rank.Read(data.local(), kBytes), RandomBits(seed + peer, kBytes));

        Bytes back(kBytes);
        auto* const to = stream ? reinterpret_cast<uint8_t*>(rank.Allocate(kBytes)) : back.data();
        ASSERT_OK(shmem.Get(to, data, kBytes, peer, stream));
        ASSERT_OK(shmem.Quiet(stream));
        ASSERT_OK(shmem.Barrier(stream));
        EXPECT_EQ(stream ? rank.Read(to, kBytes) : back, mine);
      }
    }
  });
}

template <class T>
void CheckAtomics(Shmem& shmem, const SymmetricPtr<T>& word, int peer) {
  const auto top = static_cast<T>(uint64_t{1} << (8 * sizeof(T) - 1));
  ASSERT_OK(shmem.PutValue(word, 12, peer));
  EXPECT_EQ(ValueOr(shmem.Atomic(AtomicOp::kAdd, word, -13, peer)), T{12});
  EXPECT_EQ(ValueOr(shmem.Atomic(AtomicOp::kAnd, word, top | 6, peer)), static_cast<T>(-1));
  EXPECT_EQ(ValueOr(shmem.Atomic(AtomicOp::kOr, word, 3, peer)), top | 6);
  EXPECT_EQ(ValueOr(shmem.Atomic(AtomicOp::kXor, word, top | 9, peer)), top | 7);
  EXPECT_EQ(ValueOr(shmem.Atomic(AtomicOp::kSwap, word, 5, peer)), T{14});
  EXPECT_EQ(ValueOr(shmem.CompareSwap(word, top | 5, 8, peer)), T{5});
  EXPECT_EQ(ValueOr(shmem.CompareSwap(word, 5, top, peer)), T{5});
  EXPECT_EQ(ValueOr(shmem.GetValue(word, peer)), top);
  ASSERT_OK(shmem.Barrier());
  EXPECT_EQ(ValueOr(shmem.Test(word, Compare::kLt, 0)), std::is_signed_v<T>);
  for (const auto& [compare, holds] :
       {std::pair(Compare::kEq, true), std::pair(Compare::kNe, false),
        std::pair(Compare::kGt, false), std::pair(Compare::kGe, true),
        std::pair(Compare::kLt, false), std::pair(Compare::kLe, true)}) {
    EXPECT_EQ(ValueOr(shmem.Test(word, compare, top)), holds);
  }
}

TEST_P(ShmemTest, WordsAndValuesOfEveryWidth) {
  Run({2}, [](Rank& rank) {
    User user(rank);
    Shmem& shmem = user.shmem();
    const int peer = 1 - rank.rank();
    for (const MemoryKind kind : {MemoryKind::kAllocated, MemoryKind::kRegistered}) {
      const SymmetricMemory memory = user.NewMemory(kind, 40);
      CheckAtomics(shmem, memory.At<int32_t>(0), peer);
      CheckAtomics(shmem, memory.At<uint32_t>(4), peer);
      CheckAtomics(shmem, memory.At<int64_t>(8), peer);
      CheckAtomics(shmem, memory.At<uint64_t>(16), peer);
      ASSERT_OK(shmem.PutValue(memory.At<double>(24), -2.5, peer));
      ASSERT_OK(shmem.PutValue(memory.At<uint16_t>(34), 0x0102, peer, rank.stream()));
      auto* const fetched = reinterpret_cast<int32_t*>(rank.Upload(Bytes(8, 1)));
      ASSERT_OK(
          shmem.AtomicOnStream(AtomicOp::kAdd, memory.At<int32_t>(36), 7, peer, rank.stream()));
      ASSERT_OK(
          shmem.CompareSwapOnStream(memory.At<int32_t>(36), 7, 9, peer, rank.stream(), fetched));
      ASSERT_OK(rank.Outcome(shmem.Barrier(rank.stream())));
      EXPECT_EQ(rank.Read(fetched, 8), (Bytes{7, 0, 0, 0, 1, 1, 1, 1}));
      EXPECT_EQ(rank.Read(memory.At(32).local(), 8), (Bytes{0, 0, 2, 1, 9, 0, 0, 0}));
      EXPECT_EQ(ValueOr(shmem.GetValue(memory.At<double>(24), peer)), -2.5);
      EXPECT_EQ(ValueOr(shmem.GetValue(memory.At<uint16_t>(34), peer)), 0x0102);
      ASSERT_OK(shmem.Barrier());
    }
  });
}

TEST_P(ShmemTest, CallsOnAStreamReplayFromAGraph) {
  Run({3}, [](Rank& rank) {
    User user(rank);
    Shmem& shmem = user.shmem();
    const SymmetricMemory memory = user.NewMemory(MemoryKind::kAllocated, 16);
    char* const source = rank.Allocate(4);
    ASSERT_OK_AND_ASSIGN(const Graph graph, rank.device().Capture(rank.stream(), [&] {
      MORI_RETURN_IF_ERROR(shmem.Barrier(rank.stream()));
      // A call that blocks is no part of the graph.
      const SymmetricPtr<int32_t> own = memory.At<int32_t>(12);
      MORI_RETURN_IF_ERROR(shmem.PutValue(own, 5, rank.rank()));
      EXPECT_EQ(ValueOr(shmem.GetValue(own, rank.rank())), 5);
      MORI_RETURN_IF_ERROR(shmem.PutMemSignal(memory.At(8), source, 4, memory.At<uint64_t>(), 2,
                                              SignalOp::kAdd, (rank.rank() + 1) % 3,
                                              rank.stream()));
      return shmem.Barrier(rank.stream());
    }));
    for (uint8_t iteration = 1; iteration <= 3; ++iteration) {
      rank.Write(source, Bytes(4, iteration * 16 + rank.rank()));
      ASSERT_OK(rank.Outcome(graph(rank.stream())));
      EXPECT_EQ(rank.Read(memory.data(), 8), BytesOfValue(int64_t{2} * iteration));
      EXPECT_EQ(rank.Read(memory.At(8).local(), 4),
                Bytes(4, iteration * 16 + (rank.rank() + 2) % 3));
    }
  });
}

TEST_P(ShmemTest, AThreadThatWaitsHoldsUpNoOther) {
  Run({2}, [](Rank& rank) {
    User user(rank);
    Shmem& shmem = user.shmem();
    const SymmetricMemory memory = user.NewMemory(MemoryKind::kAllocated, 4);
    const SymmetricPtr<int32_t> word = memory.At<int32_t>();
    std::thread waiter([&] { EXPECT_OK(shmem.WaitUntil(word, Compare::kLt, 0)); });
    absl::SleepFor(absl::Milliseconds(20));
    EXPECT_OK(shmem.PutValue(word, -1, 1 - rank.rank()));
    waiter.join();
    rank.Meet();
  });
}

TEST_P(ShmemTest, PeerPointersReachWhatIsMapped) {
  Run({2}, [](Rank& rank) {
    User user(rank);
    Shmem& shmem = user.shmem();
    for (const MemoryKind kind : kMemoryKinds) {
      const SymmetricMemory memory = user.NewMemory(kind, 16);
      const SymmetricPtr<uint8_t> at = memory.At<uint8_t>(3) + 2;
      rank.Write(at.local(), {static_cast<uint8_t>(rank.rank() + 1)});
      ASSERT_OK(shmem.Barrier());
      EXPECT_EQ(shmem.PeerPointer(at, rank.rank()), at.local());
      EXPECT_EQ(shmem.PeerPointer(at, 2), nullptr);
      const uint8_t* theirs = shmem.PeerPointer(at, 1 - rank.rank());
      ASSERT_EQ(theirs == nullptr, rank.spans_nodes() || (kind == MemoryKind::kRegistered &&
                                                          GetParam().processes && !OnGpu()));
      if (theirs != nullptr) {
        EXPECT_EQ(rank.Read(theirs, 1)[0], 2 - rank.rank());
      }
      ASSERT_OK(shmem.Barrier());
    }
  });
}

TEST_P(ShmemTest, BadArgumentsAreRefusedAndChangeNothing) {
  Run({2}, [](Rank& rank) {
    User user(rank);
    Shmem& shmem = user.shmem();
    const SymmetricMemory memory = user.NewMemory(MemoryKind::kAllocated, 32);
    SymmetricMemory freed = user.NewMemory(MemoryKind::kAllocated, 32);
    const SymmetricPtr<int32_t> stale = freed.At<int32_t>();
    ASSERT_OK(rank.comm().Free(freed));
    const SymmetricPtr<uint64_t> word = memory.At<uint64_t>();
    const uint64_t local[4] = {1, 2, 3, 4};
    EXPECT_TRUE(Refused(shmem.Put(word, local, 1, 2), "peer is 2"));
    EXPECT_TRUE(Refused(shmem.Put(word + 1, local, 4, 1), "32 bytes at offset 8"));
    EXPECT_TRUE(Refused(shmem.Put(word + -1, local, 1, 1), "offset -8"));
    EXPECT_TRUE(Refused(shmem.Put(word, local, INT64_MAX / 2, 1), "too large"));
    EXPECT_TRUE(Refused(shmem.GetMem(nullptr, word, 8, 1), "null"));
    EXPECT_TRUE(Refused(shmem.PutValue(stale, 1, 1), "has been freed"));
    EXPECT_TRUE(Refused(shmem.GetValue(SymmetricPtr<int32_t>(), 1), "not this communicator's"));
    EXPECT_TRUE(Refused(shmem.PutValue(memory.At<int32_t>(2), 1, 1), "not aligned"));
    EXPECT_TRUE(Refused(shmem.Atomic(AtomicOp{}, word, 1, 1), "op is 0"));
    EXPECT_TRUE(Refused(shmem.Atomic(AtomicOp::kCompareSwap, word, 1, 1), "call CompareSwap()"));
    EXPECT_TRUE(Refused(shmem.Test(word, Compare{7}, 1), "compare is 7"));
    EXPECT_TRUE(Refused(shmem.WaitUntil(word, Compare::kEq, 1, 2), "from is 2"));
    EXPECT_TRUE(
        Refused(shmem.PutSignal(word, local, 1, word + 4, 1, SignalOp::kSet, 1), "offset 32"));
    EXPECT_TRUE(Refused(shmem.PutSignal(word, local, 1, word + 1, 1, SignalOp{}, 1), "op is 0"));
    EXPECT_OK(shmem.PutMem(word + 4, nullptr, 0, 1));
    ASSERT_OK(shmem.Barrier());
    EXPECT_EQ(rank.Read(memory.data(), 32), Bytes(32));
  });
}

TEST_P(ShmemTest, ACopyWhoseSidesOverlapIsRefused) {
  Run({1}, [](Rank& rank) {
    User user(rank);
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory memory, rank.comm().Allocate(8));
    const SymmetricPtr<uint8_t> data = memory.At<uint8_t>();
    rank.Write(data.local(), {1, 2, 3, 4, 5, 6, 7, 8});
    EXPECT_TRUE(Refused(user.shmem().Put(data + 3, data.local(), 4, 0), "overlaps the 4 bytes"));
    EXPECT_TRUE(Refused(user.shmem().Get(data.local() + 1, data, 2, 0), "overlaps the 2 bytes"));
    EXPECT_OK(user.shmem().Put(data, data.local(), 8, 0));
    EXPECT_OK(user.shmem().Put(data + 4, data.local(), 4, 0));
    EXPECT_EQ(rank.Read(data.local(), 8), (Bytes{1, 2, 3, 4, 1, 2, 3, 4}));
  });
}

TEST_P(ShmemTest, AMisalignedWordIsFoundInWhicheverRankItIs) {
  Run({2}, [](Rank& rank) {
    User user(rank);
    const SymmetricMemory memory = user.NewMemory(MemoryKind::kRegistered, 16, /*alignment=*/4);
    rank.Meet();
    if (rank.rank() == 1) {
      EXPECT_TRUE(Refused(user.shmem().Atomic(AtomicOp::kAdd, memory.At<int64_t>(), 1, 0),
                          "not aligned in rank 0's memory"));
    }
    rank.Meet();
    EXPECT_EQ(rank.Read(memory.data(), 16), Bytes(16));
  });
}

}  // namespace
}  // namespace mori::testing
