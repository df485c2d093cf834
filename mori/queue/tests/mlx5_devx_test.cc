// mlx5's set-up for rings in GPU memory, against a made-up firmware. It reads commands as 32-bit
// words, numbered as in the contexts of NVIDIA's manual, and so checks our fields.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "mori/queue/context.h"
#include "mori/queue/device.h"
#include "mori/queue/mlx5/devx_backend.h"
#include "mori/queue/tests/pretend_gpu.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/support/matchers.h"

struct mlx5dv_devx_obj {
  uint32_t number;
  std::vector<uint32_t> uses;  // the numbers of what it was made of
};

namespace mori::testing {
namespace {

using queue::GpuRings;
using Words = std::map<int, uint32_t>;  // those that are not zero, by their offsets in bytes

constexpr ProviderType kMlx5 = ProviderType::kMlx5;
constexpr int kCqContext = 0x10;
constexpr int kPairContext = 0x18;
constexpr int kPath = kPairContext + 0x18;
constexpr uint32_t kPage = 0x9abc;
constexpr uint32_t kDomain = 0x1234;
constexpr uint32_t kEventQueue = 7;

// The made-up libmlx5, on a FakeNic. It runs no request.
class FakeDevx {
 public:
  struct Ring {
    char* entries = nullptr;
    uint32_t* record = nullptr;
  };
  struct Made {
    Ring ring;
    Words command;
    uint32_t number;
  };

  explicit FakeDevx(FakeNic::Port port = {}) : nic({{"fake0", {std::move(port)}}}) {
    self = this;
    nic.library.is_mlx5 = [](ibv_device* /*device*/) { return true; };
    nic.library.find_in_provider = [](const ibv_context& /*context*/, const char* name) {
      return self->functions[name];
    };
    AddVerbs();
    AddMemoryFunctions();
    AddQueueFunctions();
  }

  RdmaDeviceContext OpenNic() const {
    return nic.Open()->FindRdmaDevice("fake0")->CreateRdmaDeviceContext().value();
  }
  absl::StatusOr<std::unique_ptr<queue::Backend>> Open(GpuRings::Way way = GpuRings::Way::kDmaBuf) {
    GpuRings rings(gpu, way);
    return queue::OpenMlx5OnGpu(gpu, OpenNic(),
                                {.send_depth = 7,
                                 .receive_depth = 1,
                                 .timeout = absl::Seconds(5),
                                 .traffic_class = 0x68,
                                 .service_level = 3},
                                rings);
  }

  FakeNic nic;
  PretendGpu gpu;
  std::map<std::string, void*> functions;
  int calls_until_failure = -1;
  bool is_old = false;  // it has neither default timestamps nor a register without write-combining
  std::vector<bool> by_dma_buf;
  std::vector<Made> made;
  std::vector<Words> modifications;
  uint64_t doorbell = 0;

 private:
  struct Pages : mlx5dv_devx_umem {
    char* data;
    size_t bytes;
  };

  template <class Function>
  void Add(const std::string& name, Function function) {
    functions["mlx5dv_devx_" + name] = reinterpret_cast<void*>(+function);
  }
  static bool Breaks() {
    errno = ENOSPC;
    return self->calls_until_failure-- == 0;
  }
  template <class T>
  static T* Make(T object) {
    if (Breaks()) return nullptr;
    ++self->nic.objects;
    return new T(std::move(object));
  }
  template <class T>
  static int Destroy(T* object) {
    --self->nic.objects;
    delete object;
    return 0;
  }
  static Words WordsOf(const void* command, size_t bytes) {
    Words words;
    for (size_t at = 0; at < bytes; at += 4) {
      uint32_t word = 0;
      std::memcpy(&word, static_cast<const char*>(command) + at, 4);
      if (word != 0) words[static_cast<int>(at)] = be32toh(word);
    }
    return words;
  }

  void AddVerbs() {
    nic.library.create_ah = [](ibv_pd* /*pd*/, ibv_ah_attr* /*path*/) { return Make(ibv_ah{}); };
    nic.library.destroy_ah = Destroy<ibv_ah>;
    nic.library.expose_mlx5 = [](mlx5dv_obj* object, uint64_t type) {
      static mlx5_wqe_av vector{.rlid = htobe16(0xc123), .rmac = {1, 2, 3, 4, 5, 6}};
      if (type == MLX5DV_OBJ_PD) object->pd.out->pdn = kDomain;
      if (type == MLX5DV_OBJ_AH) object->ah.out->av = &vector;
      return Breaks() ? ENOSPC : 0;
    };
  }

  void AddMemoryFunctions() {
    Add("umem_reg_ex", [](ibv_context*, mlx5dv_devx_umem_in* what) {
      char* data = static_cast<char*>(what->addr);
      self->by_dma_buf.push_back(what->comp_mask == MLX5DV_UMEM_MASK_DMABUF);
      if (self->by_dma_buf.back()) {
        EXPECT_NE(fcntl(what->dmabuf_fd, F_GETFD), -1);
        data = self->gpu.latest_segment() + reinterpret_cast<uintptr_t>(what->addr);
      }
      EXPECT_TRUE(self->gpu.Holds(data));
      EXPECT_EQ((reinterpret_cast<uintptr_t>(data) | what->size) % getpagesize(), 0);
      Pages* const pages = Make(Pages{{++self->last_number_}, data, what->size});
      if (pages != nullptr) self->pages_[pages->umem_id] = pages;
      return pages;
    });
    Add("umem_dereg", [](Pages* pages) {
      EXPECT_TRUE(self->gpu.Holds(pages->data));
      EXPECT_EQ(self->users_[pages->umem_id], 0);
      return Destroy(pages);
    });
    Add("alloc_uar", [](ibv_context*, uint32_t kind) -> mlx5dv_devx_uar* {
      if (self->is_old != (kind == MLX5DV_UAR_ALLOC_TYPE_BF)) return nullptr;
      auto* const page = Make(mlx5dv_devx_uar{.reg_addr = &self->doorbell, .page_id = kPage});
      if (page != nullptr) ++self->page_holders_;
      return page;
    });
    Add("free_uar", [](mlx5dv_devx_uar* page) {
      EXPECT_TRUE(--self->page_holders_ > 0 || self->users_[kPage] == 0);
      Destroy(page);
    });
  }

  Ring RingIn(uint32_t id, uint32_t ring_bytes, uint32_t record_offset) const {
    const Pages& pages = *pages_.at(id);
    EXPECT_GE(record_offset, ring_bytes);
    EXPECT_LE(record_offset + 8, pages.bytes);
    return {pages.data, reinterpret_cast<uint32_t*>(pages.data + record_offset)};
  }

  static mlx5dv_devx_obj* Create(ibv_context* /*context*/, const void* in, size_t in_bytes,
                                 uint32_t* out, size_t out_bytes) {
    EXPECT_EQ(in_bytes, 0x110);
    EXPECT_EQ(out_bytes, 0x10);
    const Words command = WordsOf(in, in_bytes);
    Words words = command;
    mlx5dv_devx_obj object{++self->last_number_, {kPage}};
    Ring ring;
    if (words[0] >> 16 == 0x400) {
      ring = self->RingIn(words[0x58], 64 << (words[kCqContext + 0xc] >> 24),
                          words[kCqContext + 0x3c]);
      object.uses.push_back(words[0x58]);
    } else {
      const uint32_t sizes = words[kPairContext + 8];
      if (((sizes >> 6 & 3) == 0) != self->is_old) return nullptr;
      ring = self->RingIn(words[0x108], (16 << (sizes >> 19 & 15)) + (64 << (sizes >> 11 & 15)),
                          words[kPairContext + 0xa4]);
      object.uses = {kPage, words[0x108], words[kPairContext + 0x7c], words[kPairContext + 0x9c]};
    }
    mlx5dv_devx_obj* const created = Make(object);
    out[1] = created == nullptr ? htobe32(0xabcdef) : 0;
    out[2] = htobe32(object.number);
    if (created == nullptr) return nullptr;
    for (const uint32_t used : object.uses) ++self->users_[used];
    self->made.push_back({ring, command, object.number});
    return created;
  }

  void AddQueueFunctions() {
    Add("query_eqn", [](ibv_context*, uint32_t, uint32_t* number) {
      *number = kEventQueue;
      return Breaks() ? ENOSPC : 0;
    });
    Add("obj_create", Create);
    Add("obj_modify", [](mlx5dv_devx_obj* pair, const void* in, size_t in_bytes, void*, size_t) {
      Words& words = self->modifications.emplace_back(WordsOf(in, in_bytes));
      EXPECT_EQ(words.extract(8).mapped(), pair->number);
      return Breaks() ? ENOSPC : 0;
    });
    Add("obj_destroy", [](mlx5dv_devx_obj* object) {
      EXPECT_EQ(self->users_[object->number], 0);
      for (const uint32_t used : object->uses) --self->users_[used];
      return Destroy(object);
    });
  }

  static inline FakeDevx* self = nullptr;
  uint32_t last_number_ = 0x500;
  int page_holders_ = 0;
  std::map<uint32_t, Pages*> pages_;
  std::map<uint32_t, int> users_;
};

// A peer like `own`, with numbers that the test knows.
std::string PeerOf(const RdmaEndpointHandle& own) {
  RdmaEndpointHandle peer = own;
  peer.number = 0xabcde;
  peer.first_packet = 0x654321;
  peer.mtu = 1024;
  peer.reads_at_once = 4;
  return peer.Serialize();
}

TEST(Mlx5DevxTest, KernelsReachTheGpuMemoryThatTheFirmwareWasGiven) {
  for (const auto way : {GpuRings::Way::kDmaBuf, GpuRings::Way::kPeerMemory}) {
    FakeDevx devx;
    ASSERT_OK_AND_ASSIGN(auto backend, devx.Open(way));
    EXPECT_EQ(devx.by_dma_buf, std::vector(3, way == GpuRings::Way::kDmaBuf));
    EXPECT_EQ(devx.gpu.host_mappings, 1);  // the doorbell
    const QueueView& view = backend->view();
    const auto& [sent, received, pair] = std::tie(devx.made[0], devx.made[1], devx.made[2]);

    PostWrite<kMlx5>(view, {0x1000, 1}, {0x2000, 2}, 16);
    const SendTicket send = PostSend<kMlx5>(view, {0x3000, 3}, 24);
    ASSERT_TRUE(RingDoorbell<kMlx5>(view));
    const auto* const second = reinterpret_cast<mlx5_wqe_ctrl_seg*>(pair.ring.entries + 64 + 64);
    EXPECT_EQ(be32toh(second->opmod_idx_opcode), 1 << 8 | MLX5_OPCODE_SEND);
    EXPECT_EQ(be32toh(second->qpn_ds) >> 8, pair.number);
    EXPECT_EQ(be32toh(pair.ring.record[MLX5_SND_DBR]), 2);
    EXPECT_EQ(std::memcmp(&devx.doorbell, second, 8), 0);

    const ReceiveTicket receive = PostRecv<kMlx5>(view, {0x4000, 4}, 32);
    EXPECT_EQ(be32toh(pair.ring.record[MLX5_RCV_DBR]), 1);
    EXPECT_EQ(be64toh(reinterpret_cast<mlx5_wqe_data_seg*>(pair.ring.entries)->addr), 0x4000);

    auto* const sent_entries = reinterpret_cast<mlx5_cqe64*>(sent.ring.entries);
    auto* const received_entries = reinterpret_cast<mlx5_cqe64*>(received.ring.entries);
    EXPECT_EQ(mlx5dv_get_cqe_opcode(&sent_entries[15]), MLX5_CQE_INVALID);
    sent_entries->wqe_counter = htobe16(1);
    sent_entries->op_own = MLX5_CQE_REQ << 4;
    received_entries->wqe_counter = 0;
    received_entries->byte_cnt = htobe32(24);
    received_entries->op_own = MLX5_CQE_RESP_SEND << 4;
    EXPECT_EQ(PollCq<kMlx5>(view, send), QueueStatus::kOk);
    EXPECT_EQ(PollCq<kMlx5>(view, receive).bytes, 24);
    ASSERT_TRUE(UpdateCqDbrRecord<kMlx5>(view));
    EXPECT_EQ(be32toh(*sent.ring.record), 1);
    EXPECT_EQ(be32toh(*received.ring.record), 1);

    backend.reset();
    EXPECT_EQ(devx.nic.objects, 0);
    EXPECT_EQ(devx.gpu.CountSegments(), 0);
  }
}

TEST(Mlx5DevxTest, QueuesAreMadeWithTheseWords) {
  FakeDevx devx;
  ASSERT_OK(devx.Open());
  // Each queue's memory has the number before its own.
  const auto& [sent, received, pair] = std::tie(devx.made[0], devx.made[1], devx.made[2]);
  EXPECT_EQ(sent.command, (Words{{0, 0x400 << 16},
                                 {kCqContext, 1 << 25},
                                 {kCqContext + 0x4, sent.number - 1},
                                 {kCqContext + 0xc, 4 << 24 | kPage},
                                 {kCqContext + 0x14, kEventQueue},
                                 {kCqContext + 0x3c, 16 * 64},
                                 {0x58, sent.number - 1},
                                 {0x5c, 1U << 31}}));
  EXPECT_EQ(pair.command, (Words{{0, 0x500 << 16},
                                 {kPairContext, 3 << 11},
                                 {kPairContext + 0x4, kDomain},
                                 {kPairContext + 0x8, 2 << 19 | 3 << 11 | 1 << 6},
                                 {kPairContext + 0xc, kPage},
                                 {kPairContext + 0x7c, sent.number},
                                 {kPairContext + 0x9c, received.number},
                                 {kPairContext + 0xa4, 4 * 16 + 8 * 64},
                                 {kPairContext + 0xd0, 1 << 28},
                                 {kPairContext + 0xe4, pair.number - 1},
                                 {0x108, pair.number - 1},
                                 {0x10c, 1U << 31}}));
}

TEST(Mlx5DevxTest, APairOnEthernetIsConnectedWithTheseWords) {
  FakeDevx devx({.gids = {FakeNic::Gid(5, "192.0.2.1")}});
  ASSERT_OK_AND_ASSIGN(const auto backend, devx.Open());
  ASSERT_OK_AND_ASSIGN(const auto own, RdmaEndpointHandle::Parse(backend->connection().Handle()));
  EXPECT_EQ(own.number, devx.made[2].number);
  ASSERT_OK(backend->connection().Connect(PeerOf(own)));
  backend->connection().Abort();

  ASSERT_EQ(devx.modifications.size(), 4);
  EXPECT_EQ(devx.modifications[0], (Words{{0, 0x502 << 16},
                                          {kPairContext, 3 << 11},
                                          {kPath + 0x24, 1 << 16},
                                          {kPairContext + 0x90, 1 << 16 | 7 << 13}}));
  EXPECT_EQ(devx.modifications[1], (Words{{0, 0x503 << 16},
                                          {kPairContext + 0x8, 3 << 29 | 30 << 24},
                                          {kPairContext + 0x14, 0xabcde},
                                          {kPath + 0x8, 5 << 16 | 255},
                                          {kPath + 0xc, 0x68 << 20},
                                          {kPath + 0x18, 0xffff},
                                          {kPath + 0x1c, 0xc0000201},
                                          {kPath + 0x20, 0x1a << 16 | 0xc123},
                                          {kPath + 0x24, 3 << 28 | 1 << 16 | 0x0102},
                                          {kPath + 0x28, 0x03040506},
                                          {kPairContext + 0x90, 4 << 21},
                                          {kPairContext + 0x94, 8 << 24 | 0x654321}}));
  Words& ready = devx.modifications[2];
  EXPECT_EQ(ready[0], 0x504 << 16);
  EXPECT_NE(ready[kPath + 0x8] >> 27, 0);  // the timeout
  EXPECT_EQ(ready[kPairContext + 0x70] & ~(7 << 16), 8U << 28 | 2 << 21 | 7 << 13);
  EXPECT_NE(ready[kPairContext + 0x70] & 7 << 16, 0);  // the retries
  EXPECT_EQ(ready[kPairContext + 0x78], own.first_packet);
  EXPECT_EQ(devx.modifications[3], (Words{{0, 0x507 << 16}}));
}

TEST(Mlx5DevxTest, APathOnInfiniBandHasALidAndNoMacAddress) {
  FakeNic::Port port;
  port.attributes.link_layer = IBV_LINK_LAYER_INFINIBAND;
  port.attributes.lid = 0x77;
  port.gids = {FakeNic::Gid(0, "fe80::1", IBV_GID_TYPE_IB)};
  FakeDevx devx(port);
  devx.nic.library.create_ah = nullptr;
  ASSERT_OK_AND_ASSIGN(const auto backend, devx.Open());
  ASSERT_OK(backend->connection().Connect(backend->connection().Handle()));
  Words& path = devx.modifications.at(1);
  EXPECT_EQ(path[kPath + 0x4], 0x77);
  EXPECT_EQ(path[kPath + 0x20], 0);
  EXPECT_EQ(path[kPath + 0x24], 3 << 24 | 1 << 16);
}

TEST(Mlx5DevxTest, AnOldNicGetsWhatItTakes) {
  FakeDevx devx;
  devx.is_old = true;
  EXPECT_OK(devx.Open());
}

TEST(Mlx5DevxTest, AMissingFunctionIsNamed) {
  FakeDevx devx;
  for (auto& [name, function] : devx.functions) {
    void* const kept = std::exchange(function, nullptr);
    EXPECT_TRUE(Fails(devx.Open(), absl::StatusCode::kUnimplemented, "libmlx5 has no " + name));
    function = kept;
  }
}

TEST(Mlx5DevxTest, AFailureAtAnyStepIsReportedAndLeavesNothing) {
  FakeDevx devx;
  const auto connect = [&]() -> absl::Status {
    MORI_ASSIGN_OR_RETURN(const auto backend, devx.Open());
    return backend->connection().Connect(backend->connection().Handle());
  };
  std::string messages;
  int step = 0;
  for (;; ++step) {
    devx.calls_until_failure = step;
    const absl::Status status = connect();
    EXPECT_EQ(devx.nic.objects, 0);
    EXPECT_EQ(devx.gpu.CountSegments(), 0);
    if (status.ok()) break;
    EXPECT_THAT(std::string(status.message()), ::testing::HasSubstr("No space left"));
    absl::StrAppend(&messages, status.message());
  }
  EXPECT_EQ(step, 15);
  EXPECT_THAT(messages, ::testing::HasSubstr("syndrome 0xabcdef"));
}

TEST(Mlx5DevxTest, AContextTriesGpuMemoryBothWaysAndThenTheHosts) {
  FakeDevx devx;
  devx.nic.library.create_mlx5_qp = [](ibv_context*, ibv_qp_init_attr_ex*,
                                       mlx5dv_qp_init_attr*) -> ibv_qp* {
    errno = ENOSPC;
    return nullptr;
  };
  const auto endpoint =
      QueueContext::On(devx.OpenNic())
          .CreateEndpoint({.on_gpu = &devx.gpu, .timeout = absl::Milliseconds(50), .direct = true});
  EXPECT_THAT(std::string(endpoint.status().message()), ::testing::HasSubstr("No space left"));
  std::vector<bool> expected(6, true);
  expected.resize(12, false);
  EXPECT_EQ(devx.by_dma_buf, expected);
  EXPECT_NE(devx.doorbell, 0);
}

}  // namespace
}  // namespace mori::testing
