// Devices and communicators through the C interface, with their failures and interrupts.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <latch>
#include <string>

#include "capi/tests/ranks.h"

namespace mori::testing {
namespace {

Ints Gather(mori_comm* comm, int32_t mine) {
  int32_t size = 0;
  OwnedCollectives collectives;
  EXPECT_MORI_OK(mori_comm_size(comm, &size));
  EXPECT_MORI_OK(mori_collectives_create(comm, nullptr, collectives.out()));
  Ints all(size);
  EXPECT_MORI_OK(mori_all_gather(collectives, {&mine, 4}, Out(all), MORI_INT32, nullptr));
  EXPECT_MORI_OK(mori_comm_host_barrier(comm));
  return all;
}

TEST(DevicesTest, ConstantsNameTheirTypes) {
  const std::pair<mori_dtype, const char*> types[] = {{MORI_FLOAT32, "float32"},
                                                      {MORI_FLOAT16, "float16"},
                                                      {MORI_BFLOAT16, "bfloat16"},
                                                      {MORI_FLOAT8_E4M3FN, "float8_e4m3fn"},
                                                      {MORI_FLOAT8_E4M3FNUZ, "float8_e4m3fnuz"},
                                                      {MORI_FLOAT8_E5M2, "float8_e5m2"},
                                                      {MORI_INT32, "int32"},
                                                      {MORI_INT64, "int64"},
                                                      {MORI_UINT8, "uint8"},
                                                      {MORI_FLOAT64, "float64"}};
  for (const auto& [dtype, name] : types) {
    const char* written = nullptr;
    mori_dtype read = 0;
    ASSERT_MORI_OK(mori_dtype_name(dtype, &written));
    ASSERT_MORI_OK(mori_dtype_parse(name, &read));
    EXPECT_STREQ(written, name);
    EXPECT_EQ(read, dtype);
  }
  EXPECT_STREQ(mori_version(), MORI_VERSION);
}

TEST(DevicesTest, AllocatesAndCopies) {
  mori_device_info info{.struct_size = sizeof(info)};
  ASSERT_MORI_OK(mori_device_get_info(Cpu(), &info));
  EXPECT_EQ(info.kind, MORI_DEVICE_CPU);
  EXPECT_STREQ(info.name, "cpu");
  const Ints sent = {1, 2, 3};
  Ints back(3);
  mori_buffer memory{nullptr, In(sent).bytes};
  void* stream = nullptr;
  ASSERT_MORI_OK(mori_stream_create(Cpu(), &stream));
  ASSERT_MORI_OK(mori_allocate(Cpu(), memory.bytes, &memory.data));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.data) % 256, 0U);
  EXPECT_MORI_OK(mori_copy(Cpu(), memory, In(sent), stream));
  EXPECT_MORI_OK(mori_copy(Cpu(), Out(back), In(memory), stream));
  EXPECT_MORI_OK(mori_copy(Cpu(), {}, {}, stream));
  EXPECT_MORI_OK(mori_synchronize(Cpu(), stream));
  EXPECT_EQ(back, sent);
  EXPECT_MORI_OK(mori_free(Cpu(), memory.data));
  EXPECT_MORI_OK(mori_stream_destroy(Cpu(), stream));
  EXPECT_MORI_OK(mori_allocate(Cpu(), 0, &memory.data));
  EXPECT_EQ(memory.data, nullptr);
  EXPECT_EQ(mori_allocate(Cpu(), 2 * info.memory_bytes, &memory.data),
            MORI_ERROR_RESOURCE_EXHAUSTED);
}

TEST(ErrorsTest, AMessageIsItsThreadsAndOutlastsSuccess) {
  ASSERT_NE(mori_comm_check(nullptr), MORI_OK);
  OnThreads(1, [](int) {
    EXPECT_STREQ(mori_error_message(), "");
    EXPECT_NE(mori_get_job_info(nullptr), MORI_OK);
  });
  Cpu();
  EXPECT_STREQ(mori_error_message(), "comm is null");
  EXPECT_EQ(mori_error_rank(), -1);
}

TEST(CommunicatorsTest, MeetThroughACallback) {
  struct Member {
    std::barrier<>& barrier;
    std::vector<const void*>& parts;
    int rank;
  };
  const auto all_gather = [](void* user, const void* mine, void* all, int64_t bytes) {
    const Member& self = *static_cast<Member*>(user);
    self.parts[self.rank] = mine;
    self.barrier.arrive_and_wait();
    for (int64_t i = 0; i < std::ssize(self.parts); ++i)
      std::copy_n(static_cast<const char*>(self.parts[i]), bytes,
                  static_cast<char*>(all) + i * bytes);
    self.barrier.arrive_and_wait();
    return 0;
  };
  std::barrier barrier(2);
  std::vector<const void*> parts(2);
  OnThreads(2, [&](int rank) {
    Member self{barrier, parts, rank};
    OwnedComm comm;
    mori_device* device = nullptr;
    ASSERT_MORI_OK(mori_comm_from_callback(all_gather, &self, rank, 2, nullptr, comm.out()));
    EXPECT_MORI_OK(mori_comm_device(comm, &device));
    EXPECT_EQ(device, Cpu());
    EXPECT_EQ(Gather(comm, 5 + rank), (Ints{5, 6}));
  });
  const auto broken = [](void*, const void*, void*, int64_t) { return 77; };
  EXPECT_NE(mori_comm_from_callback(broken, nullptr, 0, 2, nullptr, OwnedComm().out()), MORI_OK);
  EXPECT_NE(std::strstr(mori_error_message(), "77"), nullptr) << mori_error_message();
}

TEST(CommunicatorsTest, SplitByColorAndKey) {
  OnRanks(4, [](mori_comm* comm, int rank) {
    OwnedComm part;
    ASSERT_MORI_OK(mori_comm_split(comm, rank == 3 ? -1 : rank % 2, -rank, part.out()));
    ASSERT_EQ(part == nullptr, rank == 3);
    if (rank == 3) return;
    int32_t place = -1;
    EXPECT_MORI_OK(mori_comm_rank(part, &place));
    EXPECT_EQ(place, rank == 0 ? 1 : 0);
    EXPECT_EQ(Gather(part, rank), rank == 1 ? Ints{1} : (Ints{2, 0}));
  });
}

TEST(CommunicatorsTest, ShrinkLeavesOutARankThatHasGone) {
  OnRanks(3, [](mori_comm* world, int rank) {
    OwnedComm comm;
    OwnedComm smaller;
    ASSERT_MORI_OK(mori_comm_split(world, 0, 0, comm.out()));
    ASSERT_MORI_OK(mori_comm_host_barrier(world));
    if (rank == 1) return;
    EXPECT_EQ(mori_comm_host_barrier(comm), MORI_ERROR_PEER_LOST);
    EXPECT_EQ(mori_error_rank(), 1);
    Ints old_ranks(3, -1);
    ASSERT_MORI_OK(mori_comm_shrink(comm, old_ranks.data(), 3, smaller.out()));
    EXPECT_EQ(old_ranks, (Ints{0, 2, -1}));
    comm.Reset();
    EXPECT_EQ(Gather(smaller, rank), (Ints{0, 2}));
  });
}

TEST(CommunicatorsTest, ATimeoutBlamesTheLateRank) {
  OnRanks(2, [](mori_comm* comm, int rank) {
    if (rank == 1) return;
    ASSERT_MORI_OK(mori_comm_set_timeout(comm, 50));
    EXPECT_EQ(mori_comm_host_barrier(comm), MORI_ERROR_TIMEOUT);
    EXPECT_EQ(mori_error_rank(), 1);
    EXPECT_EQ(mori_comm_synchronize(comm, nullptr), MORI_ERROR_TIMEOUT);
  });
}

TEST(CommunicatorsTest, HandlesOutliveTheirCommunicator) {
  OwnedComm comm;
  OwnedCollectives collectives;
  OwnedSymmetric memory;
  OwnedSymmetric clone;
  mori_buffer part;
  ASSERT_MORI_OK(mori_comm_from_env(nullptr, comm.out()));
  ASSERT_MORI_OK(mori_collectives_create(comm, nullptr, collectives.out()));
  ASSERT_MORI_OK(mori_symmetric_allocate(comm, 8, memory.out()));
  ASSERT_MORI_OK(mori_symmetric_clone(memory, clone.out()));
  comm.Reset();
  memory.Reset();
  EXPECT_EQ(mori_barrier(collectives, nullptr), MORI_ERROR_FAILED_PRECONDITION);
  ASSERT_MORI_OK(mori_symmetric_local(clone, &part));
  EXPECT_EQ(First<int32_t>(2, part), Ints(2));
}

// While `wait` runs, the interrupt check calls `meanwhile`, and asks for an interrupt the second
// time.
void ExpectInterrupted(
    const std::function<mori_status()>& wait, const std::function<void()>& meanwhile = [] {}) {
  int checks = 0;
  std::function<int32_t()> check = [&] {
    meanwhile();
    return ++checks == 2;
  };
  mori_set_interrupt_check([](void* user) { return (*static_cast<decltype(check)*>(user))(); },
                           &check);
  EXPECT_EQ(wait(), MORI_ERROR_INTERRUPTED) << mori_error_message();
  EXPECT_EQ(checks, 2);
  mori_set_interrupt_check(nullptr, nullptr);
}

struct Handles {
  mori_comm* comm;
  OwnedCollectives collectives;
  OwnedShmem shmem;
  OwnedSymmetric memory;
  OwnedMoe moe;
};

// Rank 0 is interrupted while it waits for rank 1, which makes no such call. Both then learn of the
// abort.
void InterruptWait(const std::function<mori_status(Handles&)>& wait) {
  std::latch ready(2);
  std::latch interrupted(1);
  OnRanks(2, [&](mori_comm* comm, int rank) {
    const mori_moe_options plan{sizeof(plan), 2, 1, 1, 1, MORI_FLOAT32};
    Handles own{comm};
    EXPECT_MORI_OK(mori_collectives_create(comm, nullptr, own.collectives.out()));
    EXPECT_MORI_OK(mori_shmem_create(comm, own.shmem.out()));
    EXPECT_MORI_OK(mori_symmetric_allocate(comm, 8, own.memory.out()));
    EXPECT_MORI_OK(mori_moe_create(comm, &plan, own.moe.out()));
    ready.arrive_and_wait();
    if (rank == 0) {
      ExpectInterrupted([&] { return wait(own); });
      interrupted.count_down();
    }
    interrupted.wait();
    EXPECT_EQ(mori_shmem_barrier(own.shmem, MORI_BLOCKING), MORI_ERROR_ABORTED);
    EXPECT_EQ(mori_error_rank(), 0);
  });
}

TEST(InterruptsTest, EndAWaitOfTheHosts) {
  InterruptWait([](Handles& own) { return mori_comm_host_barrier(own.comm); });
}

TEST(InterruptsTest, EndACollective) {
  InterruptWait([](Handles& own) { return mori_barrier(own.collectives, nullptr); });
}

TEST(InterruptsTest, EndAWaitForAWord) {
  InterruptWait([](Handles& own) {
    return mori_shmem_wait_until(own.shmem, {{own.memory, 0}, MORI_WORD_INT64}, MORI_COMPARE_EQ, 1,
                                 1, MORI_BLOCKING);
  });
}

TEST(InterruptsTest, EndADispatch) {
  InterruptWait([](Handles& own) {
    std::vector<int64_t> route(16);
    const mori_dispatch_args args{.struct_size = sizeof(args), .route = Out(route)};
    return mori_moe_dispatch(own.moe, 0, &args, nullptr, nullptr);
  });
}

TEST(InterruptsTest, EndAGraph) {
  InterruptWait([](Handles& own) {
    OwnedGraph graph;
    EXPECT_MORI_OK(Capture([&] { return mori_barrier(own.collectives, nullptr); }, graph.out()));
    return mori_graph_launch(graph, nullptr);
  });
}

TEST(InterruptsTest, EndAMeeting) {
  char id[MORI_UNIQUE_ID_BYTES];
  ASSERT_MORI_OK(mori_unique_id(id, sizeof(id)));
  ExpectInterrupted([&] { return mori_comm_from_id(id, 0, 2, nullptr, OwnedComm().out()); });
}

TEST(InterruptsTest, ABusyHandleRefusesASecondCall) {
  OnRanks(2, [](mori_comm* comm, int rank) {
    if (rank == 1) return;
    ExpectInterrupted(
        [&] { return mori_comm_host_barrier(comm); },
        [&] { EXPECT_EQ(mori_comm_host_barrier(comm), MORI_ERROR_FAILED_PRECONDITION); });
  });
}

}  // namespace
}  // namespace mori::testing
