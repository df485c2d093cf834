#include "mori/verbs/context.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "mori/base/log.h"
#include "mori/base/nccl_list.h"
#include "mori/device/device.h"
#include "mori/verbs/internal/domain.h"
#include "mori/verbs/internal/path.h"
#include "mori/verbs/internal/topology.h"

namespace mori {
namespace {

absl::Status Unavailable(absl::string_view why) {
  return absl::FailedPreconditionError(absl::StrCat("RDMA is unavailable: ", why));
}

// rdma-core leaves out the devices that it cannot use, and does not say why.
std::string WhyNoDevice(const std::string& sysfs) {
  const auto has_entries = [&](const char* directory) {
    std::error_code error;
    return !std::filesystem::is_empty(sysfs + directory, error) && !error;
  };
  if (!has_entries("/class/infiniband"))
    return "the kernel has no RDMA device; load the NIC's driver, or add Soft-RoCE with `rdma link "
           "add`";
  if (!has_entries("/class/infiniband_verbs"))
    return "the kernel's devices are closed to programs; run `modprobe ib_uverbs`";
  return "rdma-core can use none of the kernel's devices; install its providers (on Debian, "
         "ibverbs-providers), and give a container /dev/infiniband";
}

bool HasAddress(const RdmaActivePort& active) {
  return std::ranges::any_of(active.port.gids, verbs::IsRoutable);
}

verbs::NicPort NicOf(const RdmaActivePort& active) {
  const bool unusable = active.port.needs_gids && active.port.gids.empty();
  return {active.device.info().name, active.port.number,
          unusable ? 0 : active.port.gigabits_per_second, HasAddress(active)};
}

std::vector<verbs::NicPort> NicsOf(const std::vector<RdmaActivePort>& ports) {
  std::vector<verbs::NicPort> nics(ports.size());
  std::ranges::transform(ports, nics.begin(), NicOf);
  return nics;
}

std::vector<RdmaActivePort> Pick(const std::vector<RdmaActivePort>& ports,
                                 const std::vector<verbs::NicPort>& nics) {
  std::vector<RdmaActivePort> picked;
  picked.reserve(nics.size());
  for (const verbs::NicPort& nic : nics) picked.push_back(*std::ranges::find(ports, nic, NicOf));
  return picked;
}

absl::Status KeepAllowedByNccl(absl::string_view list, std::vector<RdmaActivePort>& ports) {
  const auto left_out = [&](const RdmaActivePort& active) {
    return !NcclListAllows(list, active.device.info().name, active.port.number);
  };
  if (std::ranges::all_of(ports, left_out))
    return RefuseVariable("NCCL_IB_HCA", "that allows no port that is up here");
  std::erase_if(ports, left_out);
  return absl::OkStatus();
}

}  // namespace

const RdmaDeviceInfo& RdmaDevice::info() const { return domain_->info; }

absl::StatusOr<RdmaPortInfo> RdmaDevice::QueryPort(int number) const {
  return domain_->QueryPort(number);
}

absl::StatusOr<RdmaDeviceContext> RdmaDevice::CreateRdmaDeviceContext() const {
  auto domain = verbs::Domain::Open(domain_->library, domain_->context->device, info().near_cores);
  if (!domain.ok()) return Annotate(domain.status(), info().name);
  return RdmaDeviceContext(*std::move(domain));
}

absl::StatusOr<RdmaContext> RdmaContext::Create(RdmaBackendType type) {
  if (type != RdmaBackendType::kIbVerbs)
    return InvalidArgument("the backend is ", static_cast<int>(type), ", which is none");
  MORI_ASSIGN_OR_RETURN(const verbs::Library* library, verbs::Library::Get());
  return CreateOn(*library, "/sys");
}

absl::StatusOr<RdmaContext> RdmaContext::CreateOn(const verbs::Library& library,
                                                  std::string sysfs) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  verbs::PrepareForFork(library);
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(library.get_device_list(&count),
                                                                  library.free_device_list);
  if (list == nullptr || count == 0) return Unavailable(WhyNoDevice(sysfs));
  RdmaContext context;
  std::vector<std::string> problems;
  for (ibv_device* device : std::span(list.get(), count)) {
    auto domain = verbs::Domain::Open(library, device, verbs::CoresNear(device->name, sysfs));
    if (domain.ok()) {
      context.devices_.emplace_back(*std::move(domain));
    } else {
      problems.push_back(absl::StrCat(device->name, ": ", domain.status().message()));
    }
  }
  if (context.devices_.empty()) {
    return Unavailable(absl::StrCat(absl::StrJoin(problems, "; "),
                                    ". This user needs to read and write /dev/infiniband"));
  }
  for (const std::string& problem : problems) Log(LogLevel::kInfo, problem);
  // Shorter names sort first, so that mlx5_2 comes before mlx5_10.
  std::ranges::sort(context.devices_, {}, [](const RdmaDevice& device) {
    return std::pair(device.info().name.size(), device.info().name);
  });
  context.allowed_ = settings.rdma_devices;
  context.allowed_by_nccl_ = settings.nccl_rdma_devices;
  context.sysfs_ = std::move(sysfs);
  return context;
}

absl::StatusOr<RdmaDevice> RdmaContext::FindRdmaDevice(absl::string_view name) const {
  std::vector<absl::string_view> names;
  for (const RdmaDevice& device : devices_) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(name), device.info().name)) return device;
    names.emplace_back(device.info().name);
  }
  return InvalidArgument("there is no RDMA device ", Quoted(name),
                         ", but there are: ", absl::StrJoin(names, ", "));
}

absl::StatusOr<std::vector<RdmaActivePort>> RdmaContext::GetActivePorts() const {
  std::vector<RdmaActivePort> all;
  for (const RdmaDevice& device : devices_) {
    for (int number = 1; number <= device.info().ports; ++number) {
      // A port that cannot be queried must not hide the others.
      all.push_back({device, device.QueryPort(number).value_or(RdmaPortInfo{.number = number})});
    }
  }
  MORI_ASSIGN_OR_RETURN(const auto allowed, verbs::AllowedNics(NicsOf(all), allowed_));
  if (allowed.empty()) return Unavailable("MORI_RDMA_DEVICES leaves out every port");
  std::vector<RdmaActivePort> active;
  std::vector<std::string> problems;
  for (const RdmaActivePort& candidate : Pick(all, allowed)) {
    auto port = candidate.device.domain_->ActivePort(candidate.port.number);
    if (port.ok()) {
      active.push_back({candidate.device, *std::move(port)});
    } else {
      problems.emplace_back(port.status().message());
    }
  }
  if (active.empty()) return Unavailable(absl::StrJoin(problems, ". "));
  if (allowed_.empty()) MORI_RETURN_IF_ERROR(KeepAllowedByNccl(allowed_by_nccl_, active));
  // A port that nobody has given an address is most likely not meant to be used.
  std::ranges::stable_partition(active, HasAddress);
  return active;
}

absl::StatusOr<std::vector<RdmaActivePort>> RdmaContext::GetActivePortsNear(
    const DeviceInfo& gpu) const {
  MORI_ASSIGN_OR_RETURN(const std::vector<RdmaActivePort> ports, GetActivePorts());
  std::vector<RdmaActivePort> sorted;
  sorted.reserve(ports.size());
  for (const auto& [index, distance] : verbs::RankNics(NicsOf(ports), gpu.bus_id, sysfs_))
    sorted.emplace_back(ports[index]).distance = distance;
  return sorted;
}

}  // namespace mori
