// The option structs, of any length and with any values. Their pointers are null, so that nothing
// listens beyond loopback.
#include <cstddef>
#include <cstring>

#include "capi/mori.h"
#include "mori/verbs/tests/fake_nic.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

using Seeds = std::vector<std::string>;

bool Accepted(mori_status status) {
  return testing::Accepted(status == MORI_OK ? absl::OkStatus()
                                             : absl::UnknownError(mori_error_message()));
}

// Copies `input` into exactly as much memory as its first word says, where that could be a struct's
// size. The words at the offsets `pointers` become null.
std::vector<uint64_t> StructOf(absl::string_view input, const std::vector<size_t>& pointers = {}) {
  uint64_t size = 0;
  std::memcpy(&size, input.data(), std::min(input.size(), sizeof(size)));
  std::vector<uint64_t> words(size > 0 && size <= 4096 ? (size + 7) / 8 : 1);
  std::memcpy(words.data(), input.data(), std::min(input.size(), 8 * words.size()));
  for (const size_t offset : pointers) {
    if (offset / 8 < words.size()) words[offset / 8] = 0;
  }
  return words;
}

template <class Options>
Seeds Defaults() {
  return {BytesOf(Options{.struct_size = sizeof(Options)})};
}

int32_t GatherAlone(void* /*user*/, const void* mine, void* all, int64_t bytes) {
  std::memcpy(all, mine, bytes);
  return 0;
}

mori_comm* OneRank() {
  static mori_comm* const kComm = [] {
    mori_comm* comm = nullptr;
    Require(Accepted(mori_comm_from_callback(GatherAlone, nullptr, 0, 1, nullptr, &comm)),
            "one rank");
    return comm;
  }();
  return kComm;
}

// The input has the number of ranks, and then the options. A plan that is small is also made.
bool ReadMoeOptions(const std::string& input) {
  int32_t ranks = 0;
  if (input.size() < sizeof(ranks)) return false;
  std::memcpy(&ranks, input.data(), sizeof(ranks));
  const std::vector<uint64_t> words = StructOf(absl::string_view(input).substr(sizeof(ranks)));
  const auto* const options = reinterpret_cast<const mori_moe_options*>(words.data());
  int64_t bytes = 0;
  if (!Accepted(mori_moe_slot_bytes(options, ranks, &bytes))) return false;
  Require(bytes > 0, "a slot has a size");
  mori_moe* moe = nullptr;
  if (ranks == 1 && bytes < 1 << 20 && Accepted(mori_moe_create(OneRank(), options, &moe)))
    mori_moe_destroy(moe);
  return true;
}

Seeds MoeOptions() {
  mori_moe_options options{sizeof(options), 8, 2, 16, 128, MORI_BFLOAT16};
  const std::string by_token = BytesOf(options);
  options.layout = MORI_MOE_LAYOUT_EXPERT;
  options.alignment = 4;
  options.expert_capacity = 8;
  options.flags = MORI_MOE_SPLIT;
  return {BytesOf(1) + by_token, BytesOf(4) + BytesOf(options)};
}

bool ReadCollectivesOptions(const std::string& input) {
  const std::vector<uint64_t> words = StructOf(input);
  mori_collectives* collectives = nullptr;
  const bool accepted = Accepted(mori_collectives_create(
      OneRank(), reinterpret_cast<const mori_collectives_options*>(words.data()), &collectives));
  if (accepted) mori_collectives_destroy(collectives);
  return accepted;
}

Seeds CollectivesOptions() {
  return {BytesOf(mori_collectives_options{sizeof(mori_collectives_options), 1, 1 << 20})};
}

bool ReadCommOptions(const std::string& input) {
  const std::vector<uint64_t> words = StructOf(input, {offsetof(mori_comm_options, device)});
  const auto* const options = reinterpret_cast<const mori_comm_options*>(words.data());
  mori_comm* comm = nullptr;
  if (!Accepted(mori_comm_from_callback(GatherAlone, nullptr, 0, 1, options, &comm))) return false;
  mori_comm_destroy(comm);
  return true;
}

bool ReadAgentOptions(const std::string& input) {
  using Options = mori_agent_options;
  const std::vector<uint64_t> words = StructOf(
      input,
      {offsetof(Options, listen), offsetof(Options, token), offsetof(Options, rdma_devices)});
  const auto* const options = reinterpret_cast<const Options*>(words.data());
  mori_agent* agent = nullptr;
  if (!Accepted(mori_agent_create({"a", 1}, options, &agent))) return false;
  mori_agent_destroy(agent);
  return true;
}

// A write of one byte between two agents.
struct OneWrite {
  OneWrite() {
    const auto require = [](mori_status status) { Require(Accepted(status), "a batch"); };
    require(mori_agent_create({"a", 1}, nullptr, &initiator));
    require(mori_agent_create({"b", 1}, nullptr, &target));
    const int64_t zero = 0;
    const int64_t one = 1;
    part = {.local_offsets = {&zero, 8}, .remote_offsets = {&zero, 8}, .sizes = {&one, 8}};
    mori_const_buffer descriptor{};
    require(mori_region_allocate(initiator, nullptr, 1, 0, &part.local));
    require(mori_region_allocate(target, nullptr, 1, 0, &written));
    require(mori_region_descriptor(written, &descriptor));
    require(mori_agent_attach(initiator, descriptor, &part.remote));
    require(mori_batch_prepare(initiator, MORI_DIRECTION_WRITE, &part, 1, sizeof(part), &batch));
  }

  mori_agent* initiator = nullptr;
  mori_agent* target = nullptr;
  mori_region* written = nullptr;
  mori_pieces part{};
  mori_batch* batch = nullptr;
};

bool ReadPostOptions(const std::string& input) {
  using Options = mori_post_options;
  static const auto* const kWrite = new OneWrite;
  const std::vector<uint64_t> words =
      StructOf(input, {offsetof(Options, notification), offsetof(Options, stream),
                       offsetof(Options, event), offsetof(Options, device)});
  const auto* const options = reinterpret_cast<const Options*>(words.data());
  mori_transfer* transfer = nullptr;
  if (!Accepted(mori_batch_post(kWrite->batch, options, &transfer))) return false;
  int32_t done = 0;
  Require(Accepted(mori_transfer_wait(transfer, 60'000, &done)) && done == 1, "a post ends well");
  mori_transfer_destroy(transfer);
  mori_notices* notices = nullptr;
  int64_t count = 0;
  Require(Accepted(mori_agent_notifications(kWrite->target, 0, &notices, &count)), "notifications");
  mori_notices_destroy(notices);
  return true;
}

bool ReadQueueOptions(const std::string& input) {
  using Options = mori_queue_endpoint_options;
  static mori_queue_context* const kContext = [] {
    mori_device* cpu = nullptr;
    mori_queue_context* context = nullptr;
    Require(Accepted(mori_device_open("cpu", &cpu)) &&
                Accepted(mori_queue_context_open(cpu, MORI_QUEUE_CONTEXT_WITHOUT_NIC, &context)),
            "a context");
    return context;
  }();
  const std::vector<uint64_t> words = StructOf(input, {offsetof(Options, listen)});
  const auto* const options = reinterpret_cast<const Options*>(words.data());
  mori_queue_endpoint* endpoint = nullptr;
  if (!Accepted(mori_queue_endpoint_create(kContext, options, &endpoint))) return false;
  mori_queue_endpoint_destroy(endpoint);
  return true;
}

// This target uses the C++ interface, since C cannot name a made-up provider.
bool ReadRdmaOptions(const std::string& input) {
  mori_rdma_endpoint_options given{};
  std::memcpy(&given, input.data(), std::min(input.size(), sizeof(given)));
  RdmaEndpointOptions options{.port = given.port,
                              .send_depth = given.send_depth,
                              .receive_depth = given.receive_depth,
                              .inline_bytes = given.inline_bytes,
                              .timeout = absl::Milliseconds(given.timeout_ms),
                              .traffic_class = given.traffic_class,
                              .service_level = given.service_level};
  if (given.flags != 0) options.gid_index = given.gid_index;
  FakeNic nic;
  const RdmaDeviceContext context =
      nic.Open()->GetRdmaDeviceList()[0].CreateRdmaDeviceContext().value();
  return testing::Accepted(context.CreateRdmaEndpoint(options));
}

Seeds RdmaOptions() {
  return {BytesOf(
      mori_rdma_endpoint_options{.timeout_ms = 1000, .send_depth = 16, .receive_depth = 16})};
}

const bool kAdded =
    AddFuzzTargets({{"moe_options", {ReadMoeOptions, MoeOptions}},
                    {"collectives_options", {ReadCollectivesOptions, CollectivesOptions}},
                    {"comm_options", {ReadCommOptions, Defaults<mori_comm_options>}},
                    {"agent_options", {ReadAgentOptions, Defaults<mori_agent_options>}},
                    {"post_options", {ReadPostOptions, Defaults<mori_post_options>}},
                    {"queue_options", {ReadQueueOptions, Defaults<mori_queue_endpoint_options>}},
                    {"rdma_options", {ReadRdmaOptions, RdmaOptions}}});

}  // namespace
}  // namespace mori::testing
