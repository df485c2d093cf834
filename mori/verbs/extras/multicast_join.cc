#include "mori/verbs/extras/multicast_join.h"

#include <netdb.h>
#include <poll.h>

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "mori/base/address.h"
#include "mori/base/deadline.h"
#include "mori/verbs/internal/path.h"

namespace mori::verbs {
namespace {

using SocketAddress = std::shared_ptr<addrinfo>;

absl::StatusOr<SocketAddress> Numeric(const char* what, const std::string& text) {
  const absl::StatusOr<Address> address = Address::Parse(text);
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (!address.ok() || address->port != 0 ||
      getaddrinfo(address->host.c_str(), nullptr, &hints, &found) != 0)
    return InvalidArgument(what, " is ", Quoted(text), ", but must be an IP address with no port");
  return SocketAddress(found, freeaddrinfo);
}

bool IsMulticast(const addrinfo& address) {
  if (address.ai_family == AF_INET)
    return IN_MULTICAST(ntohl(reinterpret_cast<sockaddr_in*>(address.ai_addr)->sin_addr.s_addr));
  return IN6_IS_ADDR_MULTICAST(&reinterpret_cast<sockaddr_in6*>(address.ai_addr)->sin6_addr);
}

absl::StatusOr<std::string> OwnAddress(const Domain& domain, int family) {
  MORI_ASSIGN_OR_RETURN(const RdmaPortInfo port, domain.ActivePort(0));
  for (const RdmaGid& gid : port.gids) {
    if (port.ethernet && IsRoutable(gid) && IsIpv4(gid) == (family == AF_INET))
      return gid.ToString();
  }
  return InvalidArgument(domain.info.name,
                         " shows no IP address of the group's family; set local_address");
}

absl::Status AwaitJoin(const CmLibrary& cm, absl::Duration timeout, Membership& membership) {
  rdma_event_channel* const channel = membership.id->channel;
  for (const Deadline deadline(timeout); !deadline.passed();) {
    rdma_cm_event* event = nullptr;
    if (cm.get_cm_event(channel, &event) != 0) {
      if (errno != EAGAIN && errno != EINTR) return SystemError("waiting for rdma_cm");
      pollfd entry{channel->fd, POLLIN, 0};
      poll(&entry, 1, deadline.PollMilliseconds());
      continue;
    }
    const absl::Cleanup acknowledge = [&] { cm.ack_cm_event(event); };
    if (event->event == RDMA_CM_EVENT_MULTICAST_ERROR)
      return VerbsError("the network has refused", std::abs(event->status));
    if (event->event != RDMA_CM_EVENT_MULTICAST_JOIN) continue;
    membership.path = event->param.ud.ah_attr;
    membership.destination = event->param.ud.qp_num;
    membership.key = event->param.ud.qkey;
    return absl::OkStatus();
  }
  return absl::DeadlineExceededError(
      absl::StrCat("the subnet manager has not answered for ", absl::FormatDuration(timeout)));
}

}  // namespace

absl::StatusOr<Membership> JoinGroup(const Domain& domain, const RdmaMulticastOptions& options) {
  MORI_ASSIGN_OR_RETURN(const SocketAddress group, Numeric("group", options.group));
  if (!IsMulticast(*group))
    return InvalidArgument("group is ", Quoted(options.group),
                           ", but must be in 224.0.0.0/4 or ff00::/8");
  std::string own = options.local_address;
  if (own.empty()) {
    MORI_ASSIGN_OR_RETURN(own, OwnAddress(domain, group->ai_family));
  }
  MORI_ASSIGN_OR_RETURN(const SocketAddress local, Numeric("local_address", own));

  MORI_ASSIGN_OR_RETURN(const CmLibrary* cm, CmLibrary::Get());
  MORI_ASSIGN_OR_RETURN(const auto channel,
                        Own(cm->create_event_channel(), cm->destroy_event_channel,
                            "opening rdma_cm, which needs the module rdma_ucm"));
  MORI_RETURN_IF_ERROR(MakeNonBlocking(channel->fd));
  rdma_cm_id* id = nullptr;
  cm->create_id(channel.get(), &id, nullptr, RDMA_PS_UDP);
  Membership membership;
  MORI_ASSIGN_OR_RETURN(membership.id, Own(id, cm->destroy_id, "opening rdma_cm", channel));
  if (cm->bind_addr(id, local->ai_addr) != 0 || id->verbs == nullptr ||
      id->verbs->device->name != domain.info.name)
    return InvalidArgument("local_address is ", Quoted(own), ", which is not ", domain.info.name,
                           "'s");
  membership.port = id->port_num;
  membership.partition_index =
      std::max(domain.library.get_pkey_index(domain.context.get(), id->port_num,
                                             id->route.addr.addr.ibaddr.pkey),
               0);
  const std::string doing = absl::StrCat("joining ", Quoted(options.group));
  if (cm->join_multicast(id, group->ai_addr, nullptr) != 0) {
    constexpr int kKernelsNotSupported = 524;
    if (errno != kKernelsNotSupported) return VerbsError(doing, errno);
    return absl::UnimplementedError(
        absl::StrCat(doing, ": with RoCE v2, the group must be of IPv4"));
  }
  MORI_RETURN_IF_ERROR(Annotate(AwaitJoin(*cm, options.timeout, membership), doing));
  return membership;
}

}  // namespace mori::verbs
