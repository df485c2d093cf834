#include "mori/net/fabric/ports.h"

#include <netdb.h>

#include <filesystem>

#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "mori/base/interfaces.h"

namespace mori::net::fabric {
namespace {

// Gives null if the provider cannot do what rails need. libfabric itself heeds FI_PROVIDER.
std::shared_ptr<fi_info> Ask(const Library& library, Provider provider, bool with_gpus) {
  std::string name = provider == Provider::kEfa ? "efa" : "cxi";
  fi_tx_attr sending{};
  sending.op_flags = FI_DELIVERY_COMPLETE;
  fi_rx_attr receiving{};
  fi_ep_attr endpoint{};
  endpoint.type = FI_EP_RDM;
  fi_domain_attr domain{};
  domain.threading = FI_THREAD_SAFE;
  domain.control_progress = domain.data_progress = FI_PROGRESS_MANUAL;
  domain.resource_mgmt = FI_RM_ENABLED;
  // A key that cxi chooses comes from a cache, and still opens memory after its region has gone.
  domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_HMEM |
                   (provider == Provider::kCxi ? FI_MR_ENDPOINT : FI_MR_PROV_KEY);
  fi_fabric_attr fabric{};
  if (provider != Provider::kOther) fabric.prov_name = name.data();
  fi_info hints{};
  hints.caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  if (with_gpus) hints.caps |= FI_HMEM;
  hints.mode = FI_CONTEXT | FI_CONTEXT2;
  hints.tx_attr = &sending;
  hints.rx_attr = &receiving;
  hints.ep_attr = &endpoint;
  hints.domain_attr = &domain;
  hints.fabric_attr = &fabric;
  fi_info* list = nullptr;
  if (library.getinfo(kApiVersion, nullptr, nullptr, 0, &hints, &list) != 0) return nullptr;
  return {list, library.freeinfo};
}

// The entry's IP address, or nothing if its addresses are of another kind.
std::string HostOf(const fi_info& info) {
  char host[NI_MAXHOST] = "";
  if (info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
      info.addr_format == FI_SOCKADDR_IN6) {
    getnameinfo(static_cast<const sockaddr*>(info.src_addr), info.src_addrlen, host, sizeof(host),
                nullptr, 0, NI_NUMERICHOST);
  }
  return host;
}

verbs::NicPort PlaceOf(const fi_info& info) {
  verbs::NicPort place{std::string(absl::StripSuffix(info.domain_attr->name, "-rdm"))};
  if (info.nic == nullptr) return place;
  if (const fi_link_attr* const link = info.nic->link_attr)
    place.gigabits_per_second = static_cast<double>(link->speed) / 1e9;
  if (const fi_bus_attr* const bus = info.nic->bus_attr; bus && bus->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = bus->attr.pci;
    place.bus_id = absl::StrFormat("%04x:%02x:%02x.%x", pci.domain_id, pci.bus_id, pci.device_id,
                                   pci.function_id);
  }
  return place;
}

bool ReachesOtherMachines(const fi_info& info) {
  const fi_link_attr* const link = info.nic == nullptr ? nullptr : info.nic->link_attr;
  return (info.domain_attr->caps & FI_REMOTE_COMM) != 0 && (!link || link->state != FI_LINK_DOWN);
}

// libfabric lists a port once for each of its protocols, with the best first.
absl::StatusOr<std::vector<Port>> PortsOf(const Library& library, Provider provider,
                                          const Settings& settings) {
  // The other providers would reach a GPU's memory by calls to its driver, on a progress thread.
  std::shared_ptr<fi_info> list =
      provider == Provider::kOther ? nullptr : Ask(library, provider, /*with_gpus=*/true);
  if (list == nullptr) list = Ask(library, provider, /*with_gpus=*/false);
  std::vector<Port> ports;
  std::vector<verbs::NicPort> places;
  std::string wanted_host;
  for (fi_info* info = list.get(); info != nullptr; info = info->next) {
    if (!ReachesOtherMachines(*info)) continue;
    const std::string host = HostOf(*info);
    if (!host.empty() && wanted_host.empty()) {
      MORI_ASSIGN_OR_RETURN(wanted_host, HostForMachines(settings.socket_interfaces));
    }
    if (!host.empty() && host != wanted_host) continue;
    Port port{&library, {list, info}, provider, info->fabric_attr->prov_name, PlaceOf(*info)};
    if (provider == Provider::kEfa) port.network = info->fabric_attr->name;  // or "efa-direct"
    if (!host.empty() && ports.empty()) return std::vector{std::move(port)};
    if ((!ports.empty() && port.network != ports[0].network) ||
        std::ranges::count(places, port.place.device, &verbs::NicPort::device) > 0) {
      continue;
    }
    places.push_back(port.place);
    ports.push_back(std::move(port));
  }
  if (ports.empty()) return ports;
  MORI_ASSIGN_OR_RETURN(places, verbs::AllowedNics(places, settings.rdma_devices));
  std::erase_if(ports, [&](const Port& port) { return !std::ranges::count(places, port.place); });
  if (ports.empty())
    return absl::FailedPreconditionError("MORI_RDMA_DEVICES leaves out all of libfabric's ports");
  return ports;
}

}  // namespace

std::vector<Provider> ProvidersToTry(Transport transport, const std::string& sysfs) {
  namespace fs = std::filesystem;
  if (transport != Transport::kAuto) return {Provider::kEfa, Provider::kCxi, Provider::kOther};
  std::vector<Provider> providers;
  std::error_code error;
  for (fs::directory_iterator entry(sysfs + "/class/infiniband", error), end;
       entry != end && providers.empty(); entry.increment(error)) {
    if (fs::read_symlink(entry->path() / "device/driver", error).filename() == "efa")
      providers.push_back(Provider::kEfa);
  }
  if (fs::directory_iterator(sysfs + "/class/cxi", error) != fs::directory_iterator())
    providers.push_back(Provider::kCxi);
  return providers;
}

absl::StatusOr<std::vector<Port>> FindPorts(const Library& library,
                                            std::span<const Provider> providers,
                                            const Settings& settings) {
  for (const Provider provider : providers) {
    absl::StatusOr<std::vector<Port>> ports = PortsOf(library, provider, settings);
    if (!ports.ok() || !ports->empty()) return ports;
  }
  return absl::FailedPreconditionError(
      "libfabric has no provider with a usable port; check FI_PROVIDER, or see why with "
      "FI_LOG_LEVEL=info");
}

}  // namespace mori::net::fabric
