#include "mori/verbs/internal/domain.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <poll.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <set>

#include "mori/base/deadline.h"
#include "mori/base/interrupt.h"
#include "mori/verbs/internal/path.h"

namespace mori::verbs {
namespace {

constexpr uint32_t kAmazonVendor = 0x1d0f;

// `active_width` and `active_speed` each have one bit set.
double GigabitsOf(const ibv_port_attr& port) {
  constexpr int kLanes[] = {1, 4, 8, 12, 2, 0, 0, 0, 0};
  constexpr double kPerLane[] = {2.5, 5, 10, 10, 14, 25, 50, 100, 0};
  return kLanes[std::countr_zero(port.active_width)] *
         kPerLane[std::countr_zero(port.active_speed)];
}

RdmaProtocol ProtocolOf(const ibv_gid_entry& entry) {
  if (entry.gid_type == IBV_GID_TYPE_ROCE_V2) return RdmaProtocol::kRoceV2;
  return entry.gid_type == IBV_GID_TYPE_ROCE_V1 ? RdmaProtocol::kRoceV1 : RdmaProtocol::kInfiniBand;
}

RdmaGid GidOf(const ibv_gid_entry& entry) {
  return {std::to_array(entry.gid.raw), ProtocolOf(entry), static_cast<int>(entry.gid_index)};
}

using GidBytes = decltype(RdmaGid::bytes);

// The addresses of this network namespace's interfaces, as RoCE writes them in GIDs.
std::set<GidBytes> NamespaceAddresses() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::set<GidBytes> addresses;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    GidBytes bytes{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
    if (family == AF_INET) {
      std::memcpy(&bytes[12], &reinterpret_cast<const sockaddr_in*>(entry->ifa_addr)->sin_addr, 4);
    } else if (family == AF_INET6) {
      std::memcpy(&bytes, &reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_addr, 16);
    } else {
      continue;
    }
    addresses.insert(bytes);
  }
  return addresses;
}

// Takes out the GIDs of other containers, which a shared RoCE port lists too. An entry's interface
// number is that in the interface's own namespace, so it is the address that tells. If no address
// is this namespace's, the container has borrowed the host's port, and all stay.
std::vector<ibv_gid_entry> TakeForeignGids(std::vector<ibv_gid_entry>& entries) {
  const std::set<GidBytes> addresses = NamespaceAddresses();
  const auto is_here = [&](const ibv_gid_entry& entry) {
    return entry.ndev_ifindex != 0 && addresses.contains(GidOf(entry).bytes);
  };
  std::set<uint32_t> interfaces;
  for (const ibv_gid_entry& entry : entries) {
    if (is_here(entry)) interfaces.insert(entry.ndev_ifindex);
  }
  if (interfaces.empty()) return {};
  // A port makes a link-local GID from its interface's MAC address, also where IPv6 is off.
  const auto rest = std::ranges::stable_partition(entries, [&](const ibv_gid_entry& entry) {
    return is_here(entry) || (!IsRoutable(GidOf(entry)) && interfaces.contains(entry.ndev_ifindex));
  });
  std::vector<ibv_gid_entry> foreign(rest.begin(), rest.end());
  entries.erase(rest.begin(), rest.end());
  return foreign;
}

std::vector<RdmaGid> SortedGidsOf(const std::vector<ibv_gid_entry>& entries) {
  std::vector<RdmaGid> gids(entries.size());
  std::ranges::transform(entries, gids.begin(), GidOf);
  SortGids(gids);
  return gids;
}

RdmaEvent Translate(const ibv_async_event& event) {
  using enum RdmaEventKind;
  switch (event.event_type) {
    case IBV_EVENT_PORT_ACTIVE:
      return {.kind = kPortUp, .port = event.element.port_num};
    case IBV_EVENT_PORT_ERR:
      return {.kind = kPortDown, .port = event.element.port_num};
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
      return {.kind = kAddressChanged, .port = event.element.port_num};
    case IBV_EVENT_PATH_MIG:
      return {.kind = kPathMigrated, .endpoint = event.element.qp->qp_num};
    case IBV_EVENT_PATH_MIG_ERR:
      return {.kind = kPathMigrationFailed, .endpoint = event.element.qp->qp_num};
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return {.kind = kEndpointFailed, .endpoint = event.element.qp->qp_num};
    case IBV_EVENT_DEVICE_FATAL:
      return {.kind = kDeviceFailed};
    default:
      return {};
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Domain>> Domain::Open(const Library& library,
                                                           ibv_device* device,
                                                           std::vector<int> near_cores) {
  Domain domain{library};
  MORI_ASSIGN_OR_RETURN(domain.context,
                        Own(library.open_device(device), library.close_device, "opening it"));
  ibv_context* const context = domain.context.get();
  MORI_RETURN_IF_ERROR(MakeNonBlocking(context->async_fd));
  if (const int error = library.query_device(context, &domain.limits); error != 0)
    return VerbsError("asking for its limits", error);
  MORI_ASSIGN_OR_RETURN(domain.pd, Own(library.alloc_pd(context), library.dealloc_pd,
                                       "making a protection domain", domain.context));
  const ibv_device_attr& limits = domain.limits;
  domain.info = {
      .name = device->name,
      .firmware = limits.fw_ver,
      .vendor = limits.vendor_id,
      .ports = limits.phys_port_cnt,
      .max_region_bytes = static_cast<int64_t>(std::min<uint64_t>(limits.max_mr_size, INT64_MAX)),
      .max_endpoints = limits.max_qp,
      .max_depth = limits.max_qp_wr,
      .max_pieces = limits.max_sge,
      .has_atomics = limits.atomic_cap != IBV_ATOMIC_NONE,
      .claims_path_migration = (limits.device_cap_flags & IBV_DEVICE_AUTO_PATH_MIG) != 0,
      .near_cores = std::move(near_cores)};
  return std::make_shared<const Domain>(std::move(domain));
}

absl::StatusOr<RdmaPortInfo> Domain::QueryPort(int number) const {
  MORI_RETURN_IF_ERROR(CheckRange(absl::StrCat("the port of ", info.name), number, 1, info.ports));
  // The GID table is read whole, for all ports, and has only the entries that are in use.
  ibv_port_attr attributes{};
  size_t room = 0;
  for (int port = 1; port <= info.ports; ++port) {
    ibv_port_attr queried{};
    const int error =
        library.query_port(context.get(), port, reinterpret_cast<_compat_ibv_port_attr*>(&queried));
    if (error != 0) return VerbsError(absl::StrCat("querying a port of ", info.name), error);
    room += queried.gid_tbl_len;
    if (port == number) attributes = queried;
  }
  std::vector<ibv_gid_entry> entries(std::max<size_t>(room, 1));
  const ssize_t count =
      library.query_gid_table(context.get(), entries.data(), entries.size(), 0, sizeof(entries[0]));
  if (count < 0)
    return VerbsError(absl::StrCat("reading the GIDs of ", info.name), static_cast<int>(-count));
  entries.resize(count);

  const bool ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
  RdmaPortInfo port{.number = number,
                    .active = attributes.state == IBV_PORT_ACTIVE,
                    .ethernet = ethernet,
                    .needs_gids = ethernet || (attributes.flags & IBV_QPF_GRH_REQUIRED) != 0,
                    .mtu = 128 << attributes.active_mtu,
                    .gigabits_per_second = GigabitsOf(attributes),
                    .max_message_bytes = attributes.max_msg_sz,
                    .lid = ethernet ? uint16_t{0} : attributes.lid};
  std::erase_if(entries, [&](const ibv_gid_entry& entry) {
    // InfiniBand fills unused entries with the subnet's prefix alone. A path takes an 8-bit index.
    const bool unused = entry.gid.global.interface_id == 0 && !ethernet;
    return std::cmp_not_equal(entry.port_num, number) || unused || entry.gid_index > UINT8_MAX;
  });
  if (ethernet && entries.size() > 1) port.foreign_gids = SortedGidsOf(TakeForeignGids(entries));
  port.gids = SortedGidsOf(entries);
  return port;
}

absl::StatusOr<RdmaPortInfo> Domain::ActivePort(int number) const {
  if (info.vendor == kAmazonVendor) {
    return absl::UnimplementedError(
        absl::StrCat(info.name,
                     " is an EFA device, which has no reliable connections; ranks and agents reach "
                     "it through libfabric (MORI_TRANSPORT=libfabric)"));
  }
  if (context->device->transport_type != IBV_TRANSPORT_IB) {
    return absl::UnimplementedError(absl::StrCat(
        info.name,
        " is neither InfiniBand nor RoCE, which are all that mori drives through verbs; "
        "libfabric may have a provider for it"));
  }
  for (int tried = number == 0 ? 1 : number;; ++tried) {
    MORI_ASSIGN_OR_RETURN(RdmaPortInfo port, QueryPort(tried));
    if (port.active) return port;
    if (number == 0 && tried < info.ports) continue;
    return absl::FailedPreconditionError(
        absl::StrCat(number == 0 ? "every port" : absl::StrCat("port ", number), " of ", info.name,
                     " is down; check its cable, and ",
                     port.ethernet ? "that its network interface is up" : "the subnet manager"));
  }
}

absl::StatusOr<std::optional<RdmaEvent>> Domain::NextEvent(absl::Duration timeout) const {
  MORI_RETURN_IF_ERROR(CheckWait(timeout));
  const Deadline deadline(timeout);
  ibv_async_event raw{};
  while (library.get_async_event(context.get(), &raw) != 0) {
    if (errno != EAGAIN && errno != EINTR) return VerbsError("reading an event", errno);
    if (deadline.passed()) return std::nullopt;
    if (Interrupt::Asked()) return absl::CancelledError("the wait was interrupted");
    pollfd entry{context->async_fd, POLLIN, 0};
    poll(&entry, 1, std::min<int>(deadline.PollMilliseconds(), Interrupt::kInterval.count()));
  }
  RdmaEvent event = Translate(raw);
  event.text = absl::StrCat(info.name, ": ", library.event_type_str(raw.event_type));
  // Until the event is acknowledged, destroying the object that it is about would block.
  library.ack_async_event(&raw);
  return event;
}

}  // namespace mori::verbs
