#include "tests/verbs/soft_roce.h"

#include <atomic>
#include <filesystem>
#include <fstream>

#include "mori/verbs/internal/library.h"

namespace mori::testing {
namespace {

LowerLimits lowered[4];
std::atomic<int> interrupts = 0;

const verbs::Library& Real() { return *verbs::Library::Get().value(); }
LowerLimits LimitsOf(const ibv_context* context) { return lowered[context->device->name[3] - '0']; }

const verbs::Library& Lowered() {
  static const verbs::Library kLibrary = [] {
    verbs::Library library = Real();
    library.query_device = [](ibv_context* context, ibv_device_attr* limits) {
      const int error = Real().query_device(context, limits);
      if (const uint64_t most = LimitsOf(context).region_bytes) limits->max_mr_size = most;
      return error;
    };
    library.query_port = [](ibv_context* context, uint8_t port, _compat_ibv_port_attr* attributes) {
      const int error = Real().query_port(context, port, attributes);
      if (const uint32_t most = LimitsOf(context).message_bytes)
        reinterpret_cast<ibv_port_attr*>(attributes)->max_msg_sz = most;
      return error;
    };
    library.reg_mr = [](ibv_pd* pd, void* data, size_t bytes, int access) {
      const uint64_t most = LimitsOf(pd->context).region_bytes;
      EXPECT_TRUE(most == 0 || bytes <= most) << bytes;
      return Real().reg_mr(pd, data, bytes, access);
    };
    library.ack_cq_events = [](ibv_cq* cq, unsigned count) {
      ++interrupts;
      Real().ack_cq_events(cq, count);
    };
    return library;
  }();
  return kLibrary;
}

}  // namespace

RdmaDeviceContext OpenSoftRoce(int number, LowerLimits limits) {
  lowered[number] = limits;
  const bool real = limits.region_bytes == 0 && limits.message_bytes == 0;
  const RdmaContext context = (real ? RdmaContext::Create(RdmaBackendType::kIbVerbs)
                                    : RdmaContext::CreateOn(Lowered(), "/sys"))
                                  .value();
  return context.FindRdmaDevice(absl::StrCat("rxe", number))
      .value()
      .CreateRdmaDeviceContext()
      .value();
}

int Interrupts() { return interrupts; }

void Shell(const std::string& command) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe, bugprone-command-processor): the tests' own commands
  EXPECT_EQ(std::system(command.c_str()), 0) << command;
}

int64_t PinnedKilobytes() {
  std::ifstream status("/proc/self/status");
  int64_t kilobytes = -1;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kilobytes;
  }
  return kilobytes;
}

int64_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

Side::Side(RdmaDeviceContext opened, int64_t bytes, const RdmaEndpointOptions& options)
    : context(std::move(opened)),
      memory(RandomBytes(bytes)),
      region(context.RegisterRdmaMemoryRegion(memory.data(), bytes).value()),
      end(context.CreateRdmaEndpoint(options).value()) {}

RdmaCompletion Side::Next() const {
  RdmaCompletion completion{.status = absl::NotFoundError("no completion has come")};
  EXPECT_OK(end.completion_queue().Wait({&completion, 1}, kPatience));
  return completion;
}

bool Side::Idle() const {
  RdmaCompletion completion;
  return end.completion_queue().Wait({&completion, 1}, absl::Milliseconds(30)).value() == 0;
}

RdmaRequest Side::Request(RdmaOp op, int64_t offset, int64_t peer_offset, int64_t bytes) const {
  RdmaRequest request{.op = op, .local = region.At(offset), .bytes = bytes};
  if (op != RdmaOp::kSend && op != RdmaOp::kReceive) request.remote = peer.At(peer_offset);
  return request;
}

void Connect(Side& one, Side& other) {
  for (const auto& [own, peer] : {std::pair(&one, &other), {&other, &one}}) {
    ASSERT_OK_AND_ASSIGN(const auto handle,
                         RdmaEndpointHandle::Parse(peer->end.handle().Serialize()));
    ASSERT_OK(own->context.ConnectEndpoint(own->end, handle));
    ASSERT_OK_AND_ASSIGN(own->peer, RdmaRemoteRegion::Parse(peer->region.Descriptor()));
  }
}

}  // namespace mori::testing
