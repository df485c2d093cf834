#include "tools/check/facts.h"

#include <sched.h>
#include <sys/resource.h>

#include <map>

#include "absl/strings/numbers.h"
#include "capi/mori.h"
#include "mori/base/settings.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/comm/communicator.h"
#include "mori/comm/state.h"
#include "mori/proxy/proxy.h"
#include "mori/verbs/context.h"
#include "tools/check/system_files.h"

namespace mori::check {
namespace {

// Keeps a rank's facts within what a bootstrap carries.
constexpr size_t kMaxFactBytes = 1024;

std::string AllowedCpus() {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof(set), &set) != 0) return "";
  std::string text;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &set)) continue;
    const int first = cpu;
    while (cpu + 1 < CPU_SETSIZE && CPU_ISSET(cpu + 1, &set)) ++cpu;
    absl::StrAppend(&text, text.empty() ? "" : ",", first, "-", cpu);
  }
  return text;
}

int64_t SoftLimit(decltype(RLIMIT_NOFILE) resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return Facts::kUnlimited;
  return static_cast<int64_t>(limit.rlim_cur);
}

void AddSettings(Facts& facts) {
  const absl::StatusOr<Settings> settings = ReadSettings();
  facts.settings_problem = settings.status().message();
  if (!settings.ok()) return;
  facts.transport = net::TransportName(settings->transport);
  facts.gpu_queues = settings->direct_queues ? "direct" : "proxy";
  facts.timeout = absl::FormatDuration(settings->timeout);
  facts.connections = settings->connections;
}

void AddDevice(const Device& device, Facts& facts) {
  const DeviceInfo& info = device.info();
  facts.kind = DeviceKindName(info.kind);
  facts.device = device.name();
  facts.model = info.model;
  if (info.kind == DeviceKind::kCpu) return;
  facts.uuid = info.uuid;
  facts.bus_id = info.bus_id;
  facts.driver = FirstWordOf(info.kind == DeviceKind::kCuda ? "/sys/module/nvidia/version"
                                                            : "/sys/module/amdgpu/version");
  facts.visible_gpus = Device::Count(info.kind).value_or(0);
}

absl::Status AddNic(const Device& device, Facts& facts) {
  MORI_ASSIGN_OR_RETURN(const RdmaContext rdma, RdmaContext::Create());
  MORI_ASSIGN_OR_RETURN(const auto ports, rdma.GetActivePortsNear(device.info()));
  facts.nic = absl::StrCat(ports.front().device.info().name, ":", ports.front().port.number);
  facts.nic_megabits = static_cast<int64_t>(1000 * ports.front().port.gigabits_per_second);
  return absl::OkStatus();
}

// Registers `memory` as the proxy does.
absl::Status TryToRegister(Communicator& communicator, const SymmetricMemory& memory) {
  const std::shared_ptr<proxy::Runtime> runtime = communicator.state()->proxy().runtime();
  net::Region region({}, {static_cast<char*>(memory.data()), static_cast<size_t>(memory.bytes())},
                     runtime->gpu(), RdmaAccess::kReadWrite);
  return region.RegisterWithNearest(runtime->nics());
}

void ParseFact(const std::string& text, std::string& field) { field = text; }
void ParseFact(const std::string& text, int64_t& field) {
  if (int64_t value = 0; absl::SimpleAtoi(text, &value)) field = value;
}

}  // namespace

Facts ReadFacts(const absl::StatusOr<Device*>& device) {
  Facts facts{.version = MORI_VERSION,
              .host = HostName(),
              .machine = KernelId(),
              .cpus = AllowedCpus(),
              .max_open_files = SoftLimit(RLIMIT_NOFILE),
              .max_locked_bytes = SoftLimit(RLIMIT_MEMLOCK)};
  AddSettings(facts);
  facts.device_problem = device.status().message();
  facts.rdma_devices = std::ssize(EntriesOf("/sys/class/infiniband"));
  if (!device.ok()) return facts;
  AddDevice(**device, facts);
  facts.nic_problem = AddNic(**device, facts).message();
  return facts;
}

absl::Status AddCommunicatorFacts(Communicator& communicator, Facts& facts) {
  const CommunicatorState& state = *communicator.state();
  facts.node = state.group().nodes().NodeOf(communicator.rank());
  facts.peer_access_problem = state.no_peer_access();
  if (state.all_mapped()) return absl::OkStatus();
  const Transport transport = state.proxy().transport();
  facts.network = facts.gpu_queues == "direct" ? "direct" : net::TransportName(transport);
  // All ranks allocate, also those without a NIC.
  MORI_ASSIGN_OR_RETURN(const SymmetricMemory memory, communicator.Allocate(1 << 20));
  if (transport == Transport::kLibfabric) {
    facts.nic = state.proxy().runtime()->nics()[0]->info().name;
    facts.nic_problem = "";
  }
  facts.registration_problem = TryToRegister(communicator, memory).message();
  return absl::OkStatus();
}

std::string EncodeFacts(const Facts& facts) {
  WireWriter writer;
  VisitFacts(facts, [&](const char* name, const auto& field) {
    writer.String(name).String(absl::StrCat(field).substr(0, kMaxFactBytes));
  });
  return writer.Take();
}

Facts DecodeFacts(absl::string_view bytes) {
  std::map<std::string, std::string> texts;
  WireReader reader(bytes);
  for (std::string name = reader.String(); !name.empty(); name = reader.String())
    texts[name] = reader.String();
  Facts facts;
  VisitFacts(facts, [&](const char* name, auto& field) { ParseFact(texts[name], field); });
  return facts;
}

}  // namespace mori::check
