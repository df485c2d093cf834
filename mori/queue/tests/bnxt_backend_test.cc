// bnxt's set-up, against a made-up library that sizes its queues as Broadcom's does. It reaches
// fields by their offsets in that library's header, and so checks our structs.
#include "mori/queue/bnxt/backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <map>

#include "mori/queue/context.h"
#include "mori/queue/device.h"
#include "mori/queue/tests/pretend_gpu.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

using Code = absl::StatusCode;
constexpr ProviderType kBnxt = ProviderType::kBnxt;

template <class T = uint32_t>
T& Field(void* object, int offset) {
  return *reinterpret_cast<T*>(static_cast<char*>(object) + offset);
}

struct Chip {
  bool variable = true;
  uint32_t table_stride = 8;
  uint32_t kept_free = 1;
  bool rounds_up = false;
  uint32_t most_requests = 65535;
};

// The made-up library, on a FakeNic. It runs no request.
class FakeBnxt {
 public:
  struct Pages {
    char* data;
    size_t bytes;
  };
  struct Completions : ibv_cq {
    char* entries;
    uint32_t number;
  };
  struct Pair : ibv_qp {
    char* sends;
    char* table;
    char* receives;
  };

  explicit FakeBnxt(Chip given = {}) : chip_(given) {
    self = this;
    nic.devices[0].limits.vendor_id = 0x14e4;
    nic.library.find_in_provider = [](const ibv_context& /*context*/, const char* name) {
      return self->functions[name];
    };
    nic.library.modify_qp = nullptr;
    AddMemoryFunctions();
    AddCompletionFunctions();
    AddPairFunctions();
  }

  RdmaDeviceContext OpenNic() const {
    return nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value();
  }
  absl::StatusOr<std::unique_ptr<queue::Backend>> Open(int depth = 4) const {
    return queue::OpenBnxt(
        *Device::Open("cpu").value(), OpenNic(),
        {.send_depth = depth, .receive_depth = depth, .timeout = absl::Seconds(5)});
  }

  FakeNic nic;
  std::map<std::string, void*> functions;
  int calls_until_failure = -1;
  Pair* pair = nullptr;
  uint64_t doorbell = 0;
  std::vector<ibv_qp_attr> modifications;

 private:
  template <class Function>
  void Add(const std::string& name, Function function) {
    functions["bnxt_re_dv_" + name] = reinterpret_cast<void*>(+function);
  }
  static bool Breaks() {
    errno = ENOSPC;
    return self->calls_until_failure-- == 0;
  }
  template <class T>
  static T* Make(T object) {
    if (Breaks()) return nullptr;
    ++self->nic.objects;
    return new T(object);
  }
  template <class T>
  static int Destroy(T* object) {
    --self->nic.objects;
    delete object;
    return 0;
  }
  static char* Start(void* shape, int pages_at, size_t bytes) {
    const Pages& pages = *Field<Pages*>(shape, pages_at);
    EXPECT_EQ(Field<uint64_t>(shape, pages_at + 8), 0);
    EXPECT_GE(pages.bytes, bytes);
    return pages.data;
  }

  void AddMemoryFunctions() {
    Add("umem_reg", [](ibv_context*, void* what) {
      EXPECT_EQ(Field<uintptr_t>(what, 0) % getpagesize(), 0);
      EXPECT_EQ(Field(what, 16), IBV_ACCESS_LOCAL_WRITE);
      EXPECT_EQ(Field<uint64_t>(what, 32), 0);
      return Make(Pages{Field<char*>(what, 0), Field<size_t>(what, 8)});
    });
    Add("umem_dereg", [](Pages* pages) { return Destroy(pages); });
    Add("get_default_db_region", [](ibv_context*, void* region) {
      Field<uint64_t*>(region, 16) = &self->doorbell;
      return Breaks() ? ENOSPC : 0;
    });
  }

  void AddCompletionFunctions() {
    Add("cq_mem_alloc", [](ibv_context*, int entries, void* sizes) {
      Field(sizes, 0) = entries + 1;
      Field(sizes, 4) = 32;
      return Breaks() ? nullptr : self;
    });
    Add("create_cq", [](ibv_context*, void* shape) {
      EXPECT_EQ(Field<FakeBnxt*>(shape, 0), self);
      const uint32_t size = Field(shape, 24);
      return Make(Completions{{.cqe = static_cast<int>(size)},
                              Start(shape, 8, size_t{32} * size),
                              ++self->last_number_});
    });
    Add("destroy_cq", [](Completions* completions) {
      EXPECT_EQ(self->pair, nullptr);
      completions->entries[0] = 0;  // the queue's pages are still there
      return Destroy(completions);
    });
    Add("init_obj", [](void* question, uint64_t about) {
      EXPECT_EQ(about, 2);
      Field(Field<void*>(question, 24), 0) = Field<Completions*>(question, 16)->number;
      return 0;
    });
  }

  int Measure(const ibv_qp_cap& wanted, void* sizes) const {
    const auto rounded = [&](uint32_t count) {
      return chip_.rounds_up ? std::bit_ceil(count) : count;
    };
    const uint32_t sends =
        rounded(std::min(wanted.max_send_wr, chip_.most_requests) + chip_.kept_free);
    const uint32_t receives = rounded(std::min(wanted.max_recv_wr, chip_.most_requests) + 1);
    const uint32_t stride = chip_.variable ? 48 : 128;
    const uint32_t slots = chip_.variable ? RoundUp(3 * sends, 256U) : 8 * sends;
    uint32_t entries = chip_.variable ? slots : sends;
    if (chip_.table_stride == 8) entries = std::bit_ceil(entries);
    Field<std::array<uint32_t, 5>>(sizes, 16) = {
        RoundUp(16 * slots + entries * chip_.table_stride, 4096U), slots, stride,
        chip_.table_stride, entries};
    Field<std::array<uint32_t, 3>>(sizes, 48) = {RoundUp(receives * stride, 4096U),
                                                 receives * stride / 16, stride};
    return 0;
  }

  static Pair* Create(ibv_pd* /*pd*/, void* shape) {
    EXPECT_EQ(Field(shape, 0), IBV_QPT_RC);
    EXPECT_EQ(Field<FakeBnxt*>(shape, 48), self);
    alignas(8) std::array<uint32_t, 18> sizes{};
    self->Measure(Field<ibv_qp_cap>(shape, 4), sizes.data());
    for (const auto& [given, measured] : {std::pair(80, 16),
                                          {84, 20},
                                          {104, 24},
                                          {108, 28},
                                          {112, 32},
                                          {116, 48},
                                          {120, 52},
                                          {124, 56}})
      EXPECT_EQ(Field(shape, given), Field(sizes.data(), measured)) << "at " << given;
    char* const sends = Start(shape, 64, Field(shape, 80));
    return self->pair = Make(Pair{{.send_cq = Field<ibv_cq*>(shape, 24),
                                   .recv_cq = Field<ibv_cq*>(shape, 32),
                                   .qp_num = 0x777},
                                  sends,
                                  sends + size_t{16} * Field(shape, 84),
                                  Start(shape, 88, Field(shape, 116))});
  }

  void AddPairFunctions() {
    Add("qp_get_mem_info", [](ibv_pd*, ibv_qp_init_attr* wanted, void* sizes) {
      return self->Measure(wanted->cap, sizes);
    });
    Add("qp_mem_alloc", [](ibv_pd*, ibv_qp_init_attr* wanted, void* sizes) {
      Field<FakeBnxt*>(sizes, 0) = self;
      return Breaks() ? -ENOSPC : self->Measure(wanted->cap, sizes);
    });
    Add("create_qp", Create);
    Add("modify_qp", [](Pair*, ibv_qp_attr* to, int, uint32_t extra, uint32_t value) {
      EXPECT_EQ(extra | value, 0);
      self->modifications.push_back(*to);
      return Breaks() ? ENOSPC : 0;
    });
    Add("destroy_qp", [](Pair* ended) {
      // The pair's pages are still there, and the library cleans its completions.
      EXPECT_EQ(msync(ended->sends, 1, MS_ASYNC) | msync(ended->receives, 1, MS_ASYNC), 0);
      for (ibv_cq* const cq : {ended->send_cq, ended->recv_cq})
        static_cast<Completions*>(cq)->entries[0] = 0;
      self->pair = nullptr;
      return Destroy(ended);
    });
  }

  static inline FakeBnxt* self = nullptr;
  Chip chip_;
  uint32_t last_number_ = 0;
};

std::string PeerWithMtu(const queue::EndpointConnection& like, int mtu) {
  RdmaEndpointHandle handle = RdmaEndpointHandle::Parse(like.Handle()).value();
  handle.mtu = mtu;
  return handle.Serialize();
}

TEST(BnxtBackendTest, KernelsReachTheRingsThatTheLibraryWasGiven) {
  FakeBnxt bnxt;
  ASSERT_OK_AND_ASSIGN(auto backend, bnxt.Open());
  ASSERT_OK(backend->connection().Connect(backend->connection().Handle()));
  ASSERT_EQ(bnxt.modifications.back().qp_state, IBV_QPS_RTS);
  const uint64_t first = bnxt.modifications.back().sq_psn;
  const QueueView& view = backend->view();
  const FakeBnxt::Pair& pair = *bnxt.pair;

  PostWrite<kBnxt>(view, {0x1000, 1}, {0x2000, 2}, 4097);
  const SendTicket send = PostSend<kBnxt>(view, {0x3000, 3}, 24);
  ASSERT_TRUE(RingDoorbell<kBnxt>(view));
  EXPECT_EQ(bnxt.doorbell, 0x04000777'00000006);
  EXPECT_EQ(Field(pair.sends, 48 + 32), 0x3000);
  EXPECT_EQ(Field<uint64_t>(pair.table, 8),
            uint64_t{3} << 48 | ((first + 3) & 0xffffff) << 24 | ((first + 2) & 0xffffff));

  const ReceiveTicket receive = PostRecv<kBnxt>(view, {0x4000, 4}, 32);
  EXPECT_EQ(bnxt.doorbell, 0x14000777'00000001);
  EXPECT_EQ(Field(pair.receives, 32), 0x4000);

  const auto& sent = *static_cast<FakeBnxt::Completions*>(pair.send_cq);
  const auto& received = *static_cast<FakeBnxt::Completions*>(pair.recv_cq);
  Field(sent.entries, 8) = 2;
  Field(sent.entries, 24) = 1;
  EXPECT_EQ(PollCq<kBnxt>(view, send), QueueStatus::kOk);
  ASSERT_TRUE(UpdateCqDbrRecord<kBnxt>(view));
  EXPECT_EQ(bnxt.doorbell, uint64_t{0x44000000 | sent.number} << 32 | 1);
  Field(received.entries, 0) = 24;
  Field(received.entries, 24) = 3;
  EXPECT_EQ(PollCq<kBnxt>(view, receive).bytes, 24);
  ASSERT_TRUE(UpdateCqDbrRecord<kBnxt>(view));
  EXPECT_EQ(bnxt.doorbell, uint64_t{0x44000000 | received.number} << 32 | 1);

  backend->connection().Abort();
  EXPECT_EQ(bnxt.modifications.back().qp_state, IBV_QPS_ERR);
  backend.reset();
  EXPECT_EQ(bnxt.nic.objects, 0);
}

TEST(BnxtBackendTest, CompletionsJoinTheRingsOnAGpuOnlyIfTheHostReachesThem) {
  for (const bool host_reaches : {true, false}) {
    FakeBnxt bnxt;
    PretendGpu gpu(host_reaches);
    queue::GpuRings rings(gpu, queue::GpuRings::Way::kPeerMemory);
    ASSERT_OK_AND_ASSIGN(
        auto backend, queue::OpenBnxt(gpu, bnxt.OpenNic(), {.timeout = absl::Seconds(5)}, &rings));
    const QueueView& view = backend->view();
    EXPECT_EQ(view.sends.rings.work.entries, bnxt.pair->sends);
    EXPECT_EQ(view.receives.rings.work.entries, bnxt.pair->receives);
    for (const queue::Rings& side : {view.sends.rings, view.receives.rings}) {
      EXPECT_TRUE(gpu.Holds(side.work.entries));
      EXPECT_EQ(gpu.Holds(side.completions.entries), host_reaches);
    }
    EXPECT_EQ(gpu.host_mappings, host_reaches ? 1 : 3);  // one is the doorbell
    backend.reset();
    EXPECT_EQ(bnxt.nic.objects, 0);
    EXPECT_EQ(gpu.CountSegments(), 0);
  }
}

TEST(BnxtBackendTest, EveryChipGetsRingsThatWrapWhereKernelsDo) {
  std::vector<Chip> chips;
  for (const uint32_t table_stride : {8, 16}) {
    for (const uint32_t kept_free : {1, 129}) {
      for (const bool rounds_up : {false, true})
        chips.push_back({true, table_stride, kept_free, rounds_up});
    }
  }
  for (const Chip& chip : chips) {
    for (const uint32_t depth : {1, 127, 128, 255, 256, 1024, 16255, 16384}) {
      SCOPED_TRACE(absl::StrCat("chip ", &chip - chips.data(), ", depth ", depth));
      FakeBnxt bnxt(chip);
      ASSERT_OK_AND_ASSIGN(const auto backend, bnxt.Open(static_cast<int>(depth)));
      const queue::WorkQueue& sends = backend->view().sends;
      const queue::WorkQueue& receives = backend->view().receives;
      EXPECT_GE(sends.depth, std::min(depth, 16255U));
      EXPECT_LE(sends.depth + chip.kept_free, sends.rings.work.size);
      EXPECT_EQ(receives.depth, std::min(depth, 16383U));
      EXPECT_LT(receives.depth, receives.rings.work.size);
      EXPECT_EQ(sends.rings.work.size * sends.rings.work.stride,
                bnxt.pair->table - bnxt.pair->sends);
      EXPECT_EQ(sends.rings.table.by_message, chip.table_stride == 8);
      for (const auto& [side, cq] :
           {std::pair(&sends, bnxt.pair->send_cq), {&receives, bnxt.pair->recv_cq}}) {
        EXPECT_TRUE(std::has_single_bit(side->rings.work.size));
        EXPECT_EQ(side->rings.completions.size, cq->cqe);
        EXPECT_GT(cq->cqe, side->depth);
      }
    }
  }
}

TEST(BnxtBackendTest, ASmallDeviceGivesASmallerRing) {
  const FakeBnxt bnxt({.most_requests = 3000});
  ASSERT_OK_AND_ASSIGN(const auto backend, bnxt.Open(8192));
  EXPECT_EQ(backend->view().sends.depth, 2047);
  EXPECT_EQ(backend->view().receives.depth, 2047);
}

TEST(BnxtBackendTest, TheStaticModeIsRefused) {
  for (const uint32_t table_stride : {8, 16})
    EXPECT_TRUE(
        Fails(FakeBnxt({false, table_stride}).Open(), Code::kUnimplemented, "variable mode"));
}

TEST(BnxtBackendTest, AMissingFunctionIsNamed) {
  FakeBnxt bnxt;
  for (auto& [name, function] : bnxt.functions) {
    void* const kept = std::exchange(function, nullptr);
    EXPECT_TRUE(Fails(bnxt.Open(), Code::kUnimplemented, "its provider has no " + name));
    function = kept;
  }
}

TEST(BnxtBackendTest, AFailureAtAnyStepIsReportedAndLeavesNothing) {
  FakeBnxt bnxt;
  int step = 0;
  for (;; ++step) {
    bnxt.calls_until_failure = step;
    const absl::Status status = bnxt.Open().status();
    EXPECT_EQ(bnxt.nic.objects, 0);
    if (status.ok()) break;
    EXPECT_THAT(std::string(status.message()), ::testing::HasSubstr("No space left"));
  }
  EXPECT_EQ(step, 12);
}

TEST(BnxtBackendTest, APeerWithASmallerMtuIsRefused) {
  const FakeBnxt bnxt;
  ASSERT_OK_AND_ASSIGN(const auto backend, bnxt.Open());
  queue::EndpointConnection& connection = backend->connection();
  EXPECT_TRUE(Fails(connection.Connect(PeerWithMtu(connection, 2048)), Code::kFailedPrecondition,
                    "MTU is at least 4096"));
  EXPECT_OK(connection.Connect(PeerWithMtu(connection, 4096)));
}

TEST(BnxtBackendTest, ANicThatDoesNotAnswerFailsTheSelfTest) {
  FakeBnxt bnxt;
  const auto endpoint = QueueContext::On(bnxt.OpenNic())
                            .CreateEndpoint({.timeout = absl::Milliseconds(50), .direct = true});
  EXPECT_TRUE(Fails(endpoint, Code::kDeadlineExceeded, "self-test of cpu on fake0"));
  EXPECT_NE(bnxt.doorbell, 0);
}

TEST(BnxtBackendTest, FunctionsComeFromTheFileThatRunsTheContext) {
  ibv_context context{};
  const auto in_libc = reinterpret_cast<void (*)()>(&getppid);
  context.ops.post_send = reinterpret_cast<decltype(context.ops.post_send)>(in_libc);
  EXPECT_EQ(verbs::FindInProvider(context, "getpgrp"), reinterpret_cast<void*>(&getpgrp));
  EXPECT_EQ(verbs::FindInProvider(context, "bnxt_re_dv_umem_reg"), nullptr);
}

}  // namespace
}  // namespace mori::testing
