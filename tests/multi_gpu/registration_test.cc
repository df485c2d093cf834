// Users' GPU memory with communicators, agents and NICs.
#include "mori/io/agent.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/multi_gpu/machine_fixture.h"
#include "tests/multi_gpu/program.h"

namespace mori::testing {
namespace {

constexpr int64_t kBytes = 10'000;
constexpr int64_t kOffset = 5'000;
constexpr int64_t kSegmentsBytes = 3 * program::kSegmentBytes;
constexpr absl::Duration kTimeout = absl::Seconds(40);

std::string ContentsOf(int rank) {
  std::string contents(kBytes, '\0');
  for (int64_t i = 0; i < kBytes; ++i) contents[i] = static_cast<char>(rank + i % 251);
  return contents;
}

class RegistrationTest : public MachineTest {
 protected:
  static Memory Malloc(const GpuRank& rank, int64_t bytes) {
    program::ChooseGpu(GetParam().kind, rank.device.info().ordinal);
    return program::Malloc(GetParam().kind, bytes);
  }

  // Gives `use` three segments of the program's, which mori must leave as they are.
  static void WithSegments(const GpuRank& rank, const std::function<void(char*)>& use) {
    program::ChooseGpu(GetParam().kind, rank.device.info().ordinal);
    const Memory segments = program::MapSegments(GetParam().kind, rank.device.info().ordinal, 3);
    rank.Meet();
    const int calls = ReadJournal().hsa_virtual_memory_calls;
    use(segments.get());
    EXPECT_EQ(ReadJournal().hsa_virtual_memory_calls, calls);
    rank.Meet();
  }
};

TEST_P(RegistrationTest, EveryRankReadsEveryPeersSlice) {
  for (const bool hides_gpus : {false, true}) {
    Run({.hides_gpus = hides_gpus}, [](GpuRank& rank) {
      const Memory own = Malloc(rank, kOffset + kBytes);
      rank.Write(own.get() + kOffset, ContentsOf(rank.rank()));
      ASSERT_OK_AND_ASSIGN(SymmetricMemory memory,
                           rank.comm->Register(own.get() + kOffset, kBytes));
      for (int peer = 0; peer < rank.size(); ++peer) {
        EXPECT_TRUE(rank.Read(memory.PeerPointer(peer), kBytes) == ContentsOf(peer)) << peer;
        rank.AsKernel([&] { EXPECT_EQ(memory.view().parts[peer], memory.PeerPointer(peer)); });
      }
      EXPECT_OK(rank.comm->Free(memory));
    });
  }
}

TEST_P(RegistrationTest, OneByteTooManyIsRefused) {
  Run({.ranks = 2}, [](GpuRank& rank) {
    ASSERT_OK_AND_ASSIGN(const Agent agent, Agent::Create("agent"));
    const auto expect_refused = [&](char* data, int64_t bytes) {
      const std::string text = absl::StrCat("the allocation ends ", bytes, " bytes after data");
      EXPECT_TRUE(Refused(rank.comm->Register(data, bytes + 1), text));
      EXPECT_TRUE(Refused(agent.Register(data, bytes + 1, {&rank.device}), text));
    };
    expect_refused(Malloc(rank, kBytes).get(), kBytes);
    WithSegments(rank, [&](char* segments) { expect_refused(segments, kSegmentsBytes); });
  });
}

TEST_P(RegistrationTest, ACommunicatorRefusesSegmentsAndLeavesTheirHandles) {
  Run({.ranks = 2}, [](GpuRank& rank) {
    WithSegments(rank, [&](char* segments) {
      EXPECT_THAT(std::string(rank.comm->Register(segments, kSegmentsBytes).status().message()),
                  ::testing::HasSubstr("not from a pool, managed memory or expandable segments"));
    });
    EXPECT_OK(rank.comm->Allocate(1));
  });
}

TEST_P(RegistrationTest, SymmetricAndRegisteredMemoryReachANicAsDmaBufs) {
  Run({.ranks = 2}, [](GpuRank& rank) {
    const Memory own = Malloc(rank, kOffset + kBytes);
    ASSERT_OK_AND_ASSIGN(const SymmetricMemory allocated, rank.comm->Allocate(kBytes));
    ASSERT_OK_AND_ASSIGN(SymmetricMemory registered,
                         rank.comm->Register(own.get() + kOffset, kBytes));
    for (void* const data : {allocated.data(), registered.data()}) {
      rank.Write(data, ContentsOf(rank.rank()));
      ASSERT_OK_AND_ASSIGN(const DmaBuf buffer, rank.device.ExportDmaBuf(data, kBytes));
      std::string seen(kBytes, '\0');
      EXPECT_EQ(pread(buffer.fd.get(), seen.data(), kBytes, buffer.offset), kBytes);
      EXPECT_TRUE(seen == ContentsOf(rank.rank()));

      if (rank.rank() != 1) continue;  // a process has one made-up NIC at a time
      const FakeNic nic;
      ASSERT_OK_AND_ASSIGN(const RdmaDeviceContext context,
                           nic.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext());
      ASSERT_OK_AND_ASSIGN(
          const RdmaMemoryRegion region,
          context.RegisterRdmaMemoryRegion(data, kBytes, {.device = &rank.device}));
      EXPECT_EQ(region.kind(), RdmaMemoryKind::kDmaBuf);
    }
    EXPECT_OK(rank.comm->Free(registered));
  });
}

MORI_TEST_WITH_THREADS(RegistrationTest, 1, kGpus);

class AgentsTest : public RegistrationTest {
 protected:
  // Registers `data` with an agent, or lets the agent allocate if it is null. Expects the agent to
  // reach the other rank's region by `link`.
  static void ExpectLink(const GpuRank& rank, char* data, int64_t bytes, LinkKind link) {
    ASSERT_OK_AND_ASSIGN(const Agent agent, Agent::Create(absl::StrCat("agent", rank.rank())));
    ASSERT_OK_AND_ASSIGN(const LocalRegion local,
                         data == nullptr ? agent.Allocate(bytes, {&rank.device})
                                         : agent.Register(data, bytes, {&rank.device}));
    ASSERT_OK_AND_ASSIGN(const auto descriptors,
                         rank.bootstrap.AllGather(local.Descriptor(), kTimeout));
    ASSERT_OK_AND_ASSIGN(const RemoteRegion remote, agent.Attach(descriptors[1 - rank.rank()]));
    EXPECT_STREQ(LinkName(agent.LinkBetween(local, remote).value()), LinkName(link));
    // No kernel runs to move mapped bytes, but a host that touched them would crash.
    const Pieces pieces{&local, &remote, {&kOffset, 1}, {&kOffset, 1}, {&kBytes, 1}};
    for (const auto& transfer : {agent.Read(pieces), agent.Write(pieces)})
      EXPECT_EQ(transfer.value().Wait(kTimeout), absl::StatusOr<bool>(true));
    rank.Meet();
  }

  static bool InOneProcess() { return GetParam().threads > 1; }
  static LinkKind MappedIf(bool mapped) {
    return mapped ? LinkKind::kMapped : LinkKind::kLocalSocket;
  }
};

TEST_P(AgentsTest, OnlyAmdsSegmentsAreStaged) {
  Run({.ranks = 2}, [](GpuRank& rank) {
    ExpectLink(rank, nullptr, kSegmentsBytes, LinkKind::kMapped);
    ExpectLink(rank, Malloc(rank, kSegmentsBytes).get(), kSegmentsBytes, LinkKind::kMapped);
    WithSegments(rank, [&](char* segments) {
      ExpectLink(rank, segments, kSegmentsBytes, MappedIf(!OnAmd()));
    });
  });
}

TEST_P(AgentsTest, WithoutPeerAccessAllIsStaged) {
  Run({.machine = {NoLinks}, .ranks = 2}, [](GpuRank& rank) {
    ExpectLink(rank, nullptr, kSegmentsBytes, LinkKind::kLocalSocket);
    ExpectLink(rank, Malloc(rank, kSegmentsBytes).get(), kSegmentsBytes, LinkKind::kLocalSocket);
  });
}

TEST_P(AgentsTest, BrokenIpcGivesStaging) {
  for (const Ipc ipc : {Ipc::kExportFails, Ipc::kImportFails}) {
    Run({.machine = {.ipc = ipc}, .ranks = 2}, [ipc](GpuRank& rank) {
      ExpectLink(rank, nullptr, kSegmentsBytes, MappedIf(!OnAmd() || InOneProcess()));
      ExpectLink(rank, Malloc(rank, kSegmentsBytes).get(), kSegmentsBytes,
                 MappedIf(InOneProcess() && ipc == Ipc::kImportFails));
    });
  }
}

MORI_TEST_WITH_THREADS(AgentsTest, 1, kGpus);

using BrokenIpcTest = RegistrationTest;

// AMD's ranks have become nodes, which need no IPC. NVIDIA's map each other's segments all the
// same.
TEST_P(BrokenIpcTest, ACommunicatorRegistersAcrossNodesOrSaysWhatFailed) {
  for (const Ipc ipc : {Ipc::kExportFails, Ipc::kImportFails}) {
    Run({.machine = {.ipc = ipc}, .ranks = 2}, [ipc](GpuRank& rank) {
      const Memory own = Malloc(rank, kBytes);
      EXPECT_TRUE(Refused(rank.comm->Register(own.get(), kBytes + 1), "the allocation ends"));
      const absl::StatusOr<SymmetricMemory> memory = rank.comm->Register(own.get(), kBytes);
      if (OnAmd()) {
        EXPECT_OK(memory);
      } else {
        EXPECT_TRUE(Fails(memory, absl::StatusCode::kInternal,
                          ipc == Ipc::kExportFails ? "sharing memory with other processes"
                                                   : "opening a peer's memory"));
      }
      EXPECT_OK(rank.comm->HostBarrier());
    });
  }
}

MORI_TEST_WITH_THREADS(BrokenIpcTest, 1);

}  // namespace
}  // namespace mori::testing
