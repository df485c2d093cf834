#include "tools/cli/rdma_info.h"

#include <sys/resource.h>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "mori/device/device.h"
#include "mori/net/fabric/nic.h"
#include "mori/verbs/context.h"
#include "mori/verbs/internal/path.h"

namespace mori::cli {
namespace {

using Lines = std::vector<std::pair<std::string, std::string>>;

std::string Size(int64_t bytes) {
  if (bytes >= int64_t{1} << 50) return "any size";
  int unit = 0;
  for (; bytes >= 1024 && bytes % 1024 == 0; bytes /= 1024) ++unit;
  return absl::StrCat(bytes, std::array{" bytes", " KiB", " MiB", " GiB", " TiB"}[unit]);
}

void AddDevice(const RdmaDevice& device, Lines& lines) {
  const RdmaDeviceInfo& info = device.info();
  lines.emplace_back(
      "rdma", absl::StrFormat(
                  "%s: firmware %s, %d endpoints of depth %d, %d pieces, regions of %s, %satomics",
                  info.name, info.firmware, info.max_endpoints, info.max_depth, info.max_pieces,
                  Size(info.max_region_bytes), info.has_atomics ? "" : "no "));
  for (int number = 1; number <= info.ports; ++number) {
    const absl::StatusOr<RdmaPortInfo> port = device.QueryPort(number);
    if (!port.ok()) {
      lines.emplace_back("problem", port.status().message());
      continue;
    }
    lines.emplace_back(
        "", absl::StrFormat(
                "port %d: %s, %s, %g Gb/s, MTU %d, messages of %s", number,
                port->active ? "active" : "down",
                port->ethernet ? "Ethernet" : absl::StrCat("InfiniBand with LID ", port->lid),
                port->gigabits_per_second, port->mtu, Size(port->max_message_bytes)));
    for (const RdmaGid& gid : port->gids) {
      lines.emplace_back("", absl::StrCat("  GID ", gid.index, ": ", gid.ToString(), ", ",
                                          verbs::NameOf(gid.protocol)));
    }
  }
}

std::vector<Device*> Gpus() {
  std::vector<Device*> gpus;
  for (const DeviceKind kind : {DeviceKind::kCuda, DeviceKind::kHip}) {
    for (int ordinal = 0; ordinal < Device::Count(kind).value_or(0); ++ordinal) {
      const auto gpu = Device::Open(absl::StrCat(DeviceKindName(kind), ":", ordinal));
      if (gpu.ok()) gpus.push_back(*gpu);
    }
  }
  return gpus;
}

void AddChoices(const RdmaContext& context, Lines& lines) {
  for (const Device* const gpu : Gpus()) {
    const auto ports = context.GetActivePortsNear(gpu->info());
    if (!ports.ok()) continue;
    lines.emplace_back(
        "", absl::StrCat(gpu->name(), " is nearest to ", ports->front().device.info().name, ":",
                         ports->front().port.number));
  }
}

}  // namespace

Lines DescribeRdma() {
  const absl::StatusOr<RdmaContext> context = RdmaContext::Create();
  if (!context.ok())
    return {{"rdma", std::string(absl::StripPrefix(context.status().message(), "RDMA is "))}};
  Lines lines;
  for (const RdmaDevice& device : context->GetRdmaDeviceList()) AddDevice(device, lines);
  AddChoices(*context, lines);
  if (const absl::Status status = context->GetActivePorts().status(); !status.ok())
    lines.emplace_back("problem", status.message());
  if (rlimit limit{}; getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    lines.emplace_back(
        "problem",
        absl::StrCat("the memlock limit is ", Size(static_cast<int64_t>(limit.rlim_cur)),
                     ", for all registered memory; raise it with `ulimit -l unlimited`"));
  }
  return lines;
}

Lines DescribeLibfabric() {
  const absl::StatusOr<Settings> settings = ReadSettings();
  if (!settings.ok()) return {};
  Settings asked = *settings;
  if (asked.transport != Transport::kLibfabric) asked.transport = Transport::kAuto;
  const absl::StatusOr<net::Nics> nics = net::OpenFabricNics(asked, {});
  if (!nics.ok())
    return {{"libfabric", std::string(absl::StripPrefix(nics.status().message(), "libfabric "))}};
  Lines lines;
  for (const auto& nic : *nics)
    lines.emplace_back("libfabric", absl::StrCat(nic->info().name, ": ", nic->info().details));
  for (Device* const gpu : Gpus()) {
    const net::NicSet nearest = net::Nearest(*nics, gpu);
    std::string line = absl::StrCat(gpu->name(), " is nearest to");
    for (size_t i = 0; i < nics->size(); ++i) {
      if (nearest[i]) absl::StrAppend(&line, " ", (*nics)[i]->info().name);
    }
    lines.emplace_back("", line);
  }
  return lines;
}

}  // namespace mori::cli
