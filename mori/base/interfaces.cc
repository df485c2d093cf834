#include "mori/base/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <fstream>
#include <memory>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "mori/base/nccl_list.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {
namespace {

std::string Numeric(const sockaddr* address) {
  char host[NI_MAXHOST] = "";
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host, sizeof(host), nullptr, 0, NI_NUMERICHOST);
  return host;
}

struct Interface {
  std::string name;
  std::string host;
  bool running;
};

// The flags of an interface that has a link. IFF_LOWER_UP, which <net/if.h> lacks, shows the
// carrier at once, and IFF_RUNNING up to a second later, when a new container's ranks may have
// started.
constexpr unsigned kLinkUp = IFF_RUNNING | 1U << 16;

std::vector<Interface> Interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if (family == AF_INET || family == AF_INET6)
      interfaces.push_back(
          {entry->ifa_name, Numeric(entry->ifa_addr), (entry->ifa_flags & kLinkUp) != 0});
  }
  return interfaces;
}

std::string DefaultRoutesInterface() {
  std::ifstream routes("/proc/net/route");
  for (std::string line; std::getline(routes, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") return name;
  }
  return "";
}

// The interfaces that can reach the peers of a socket that is bound to `wildcard`, the best first.
std::vector<Interface> UsableInterfaces(const std::string& wildcard) {
  std::vector<Interface> usable = Interfaces();
  const auto is_ipv6 = [](const std::string& host) { return absl::StrContains(host, ':'); };
  std::erase_if(usable, [&](const Interface& interface) {
    return !interface.running || absl::StartsWith(interface.host, "fe80:") ||
           (is_ipv6(interface.host) && !is_ipv6(wildcard));
  });
  const std::string routed = DefaultRoutesInterface();
  std::ranges::stable_sort(usable, {}, [&](const Interface& interface) {
    // Containers' bridges have the same address on every machine.
    const bool bridge =
        absl::StartsWith(interface.name, "docker") || absl::StartsWith(interface.name, "virbr");
    return std::tuple(IsLoopback(interface.host), bridge, interface.name != routed,
                      is_ipv6(interface.host) != is_ipv6(wildcard));
  });
  return usable;
}

// The best address that NCCL_SOCKET_IFNAME allows, in the first of `wildcards` that has one. A
// loopback interface does not count: it serves a job's NCCL on one machine, while mori may connect
// that job to another machine.
std::optional<std::string> HostForNccl(std::initializer_list<const char*> wildcards) {
  const std::string list = ReadSettings().value_or(Settings{}).nccl_socket_interfaces;
  if (list.empty()) return std::nullopt;
  bool names_loopback = false;
  for (const char* wildcard : wildcards) {
    for (const Interface& interface : UsableInterfaces(wildcard)) {
      if (!NcclListAllows(list, interface.name)) continue;
      if (!IsLoopback(interface.host)) return interface.host;
      names_loopback = true;
    }
  }
  if (!names_loopback) {
    RefuseVariable("NCCL_SOCKET_IFNAME", "no such interface is up with an address that can be used")
        .IgnoreError();
  }
  return std::nullopt;
}

absl::StatusOr<std::string> ChooseHost(const std::string& wildcard, const std::string& wanted) {
  const std::vector<Interface> usable = UsableInterfaces(wildcard);
  const std::vector<std::string> prefixes =
      absl::StrSplit(wanted, absl::ByAnyChar(", "), absl::SkipEmpty());
  if (prefixes.empty()) return usable.empty() ? "127.0.0.1" : usable[0].host;
  for (const std::string& prefix : prefixes) {
    // eth1 is not eth10, if there is an eth1.
    const bool exact = std::ranges::count(usable, prefix, &Interface::name) > 0;
    for (const Interface& interface : usable) {
      if (exact ? interface.name == prefix : absl::StartsWith(interface.name, prefix))
        return interface.host;
    }
  }
  return InvalidArgument(
      "MORI_SOCKET_IFNAME is ", Quoted(wanted), ", but the interfaces that are up are: ",
      absl::StrJoin(usable, ", ", [](std::string* text, const Interface& interface) {
        absl::StrAppend(text, interface.name, " (", interface.host, ")");
      }));
}

}  // namespace

absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &list))
    return InvalidArgument("cannot resolve ", Quoted(host), ": ", gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  std::vector<std::string> hosts;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next)
    hosts.push_back(Numeric(entry->ai_addr));
  return hosts;
}

absl::StatusOr<Address> BoundAddress(const Fd& socket) {
  sockaddr_in6 address{};  // the port is in the same place for IPv4
  socklen_t size = sizeof(address);
  auto* const any = reinterpret_cast<sockaddr*>(&address);
  if (getsockname(socket.get(), any, &size) != 0) return SystemError("getsockname");
  return Address{Numeric(any), ntohs(address.sin6_port)};
}

bool IsWildcard(const std::string& host) { return host == "0.0.0.0" || host == "::"; }
bool IsLoopback(const std::string& host) { return absl::StartsWith(host, "127.") || host == "::1"; }

bool IsOwn(const std::string& host) {
  return IsLoopback(host) || IsWildcard(host) ||
         std::ranges::count(Interfaces(), host, &Interface::host) > 0;
}

bool IsLoopbackOnlyHere(const std::string& host) {
  const std::string name = absl::AsciiStrToLower(host);
  const bool numeric =
      absl::StrContains(name, ':') || name.find_first_not_of("0123456789.") == std::string::npos;
  if (numeric || absl::StrContains(name, "localhost") || name == "ip6-loopback") return false;
  return std::ranges::any_of(Resolve(host).value_or(std::vector<std::string>()), IsLoopback);
}

Address ListeningAddress(Address wanted) {
  if (IsLoopbackOnlyHere(wanted.host) || (wanted.host == HostName() && !Resolve(wanted.host).ok()))
    wanted.host = "0.0.0.0";
  return wanted;
}

absl::StatusOr<std::string> HostForPeers(const std::string& wildcard, const std::string& wanted) {
  if (const auto host = wanted.empty() ? HostForNccl({wildcard.c_str()}) : std::nullopt)
    return *host;
  return ChooseHost(wildcard, wanted);
}

absl::StatusOr<std::string> HostForMachines(const std::string& wanted) {
  if (const auto host = wanted.empty() ? HostForNccl({"0.0.0.0", "::"}) : std::nullopt)
    return *host;
  absl::StatusOr<std::string> ipv4 = ChooseHost("0.0.0.0", wanted);
  if (ipv4.ok() && !IsLoopback(*ipv4)) return ipv4;
  absl::StatusOr<std::string> any = ChooseHost("::", wanted);
  return ipv4.ok() && IsLoopback(any.value_or(*ipv4)) ? ipv4 : any;
}

}  // namespace mori
