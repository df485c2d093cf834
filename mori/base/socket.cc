#include "mori/base/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <future>
#include <memory>

#include "absl/functional/function_ref.h"
#include "mori/base/interrupt.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kBacklog = 4096;

void Enable(const Fd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof(on));
}

Fd NewSocket(int family) {
  const ForkGuard guard;
  return Fd(socket(family, SOCK_STREAM | kSocketFlags, 0));
}

using Addresses = absl::StatusOr<std::shared_ptr<addrinfo>>;

Addresses LookUp(const Address& address, int flags = 0) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV | flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const std::string port = absl::StrCat(address.port);
  if (const int error = getaddrinfo(address.host.c_str(), port.c_str(), &hints, &list)) {
    return InvalidArgument("cannot resolve ", Quoted(address.host), ": ", gai_strerror(error));
  }
  return std::shared_ptr<addrinfo>(list, freeaddrinfo);
}

// LookUp() with a deadline. A name service can take any time, so a separate thread asks it.
Addresses LookUpBy(const Address& address, Deadline deadline) {
  if (Addresses numeric = LookUp(address, AI_NUMERICHOST); numeric.ok()) return numeric;
  const auto promise = std::make_shared<std::promise<Addresses>>();
  std::future<Addresses> answer = promise->get_future();
  MORI_ASSIGN_OR_RETURN(std::thread thread, StartThread("mori-resolve", [address, promise] {
                          promise->set_value(LookUp(address));
                        }));
  while (answer.wait_for(RunningClock::kLookInterval) != std::future_status::ready) {
    if (!deadline.passed() && !Interrupt::Asked()) continue;
    thread.detach();
    return absl::DeadlineExceededError(absl::StrCat("cannot resolve ", Quoted(address.host),
                                                    ": the name service does not answer"));
  }
  thread.join();
  return answer.get();
}

// Returns a socket for the first of the host's addresses on which `use` succeeds.
absl::StatusOr<Fd> OpenTcp(const Address& address, const Addresses& found, absl::string_view doing,
                           absl::FunctionRef<bool(const Fd&, const addrinfo&)> use) {
  MORI_RETURN_IF_ERROR(found.status());
  absl::Status status;
  for (const addrinfo* entry = found->get(); entry != nullptr; entry = entry->ai_next) {
    Fd fd = NewSocket(entry->ai_family);
    if (fd.valid() && use(fd, *entry)) return fd;
    const absl::Status failure = SystemError(absl::StrCat(doing, " ", address.ToString()));
    // A refusal is worth trying again, whatever the host's other addresses said.
    if (!absl::IsUnavailable(status)) status = failure;
  }
  return status;
}

// A socket that connects to a local port on which nothing listens can be given that very port.
bool ConnectedToItself(const Fd& socket) {
  sockaddr_storage local{};
  sockaddr_storage remote{};
  socklen_t size = sizeof(local);
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&local), &size);
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&remote), &size);
  return std::memcmp(&local, &remote, size) == 0;
}

absl::StatusOr<Fd> OpenLocal(absl::string_view name, absl::string_view doing,
                             int (*use)(int, const sockaddr*, socklen_t)) {
  // A name that starts with a zero byte is in Linux's abstract namespace.
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Fd fd = NewSocket(AF_UNIX);
  if (!fd.valid() || use(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                         offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
    return SystemError(doing);
  }
  return fd;
}

absl::StatusOr<Fd> Listen(absl::StatusOr<Fd> bound) {
  if (bound.ok() && listen(bound->get(), kBacklog) != 0) return SystemError("listening");
  return bound;
}

// The id that a user namespace shows for each user that it does not map. Read when the library is
// loaded, since later the process may have no descriptor to spare.
const uid_t kOverflowUser = [] {
  uid_t user = 0;
  return std::ifstream("/proc/sys/kernel/overflowuid") >> user ? user : 65534;
}();

bool EveryUserIsMapped() {
  uint64_t total = 0;
  std::ifstream map("/proc/self/uid_map");
  for (uint64_t inside = 0, outside = 0, count = 0; map >> inside >> outside >> count;)
    total += count;
  return total == UINT32_MAX;
}

// The kernel decides this by the users' real ids, whatever a namespace shows. The process is named
// by a descriptor, since its number could have passed to another.
bool MaySignalPeer(const Fd& socket) {
  constexpr int kPeerPidfd = 77;         // SO_PEERPIDFD: Linux 6.5, newer than the pinned headers
  constexpr int kPidfdSendSignal = 424;  // Linux 5.1
  int fd = -1;
  socklen_t size = sizeof(fd);
  if (getsockopt(socket.get(), SOL_SOCKET, kPeerPidfd, &fd, &size) != 0) return false;
  const Fd process(fd);
  return syscall(kPidfdSendSignal, process.get(), 0, nullptr, 0) == 0;
}

}  // namespace

// Only sockets of one user can share a port by SO_REUSEPORT.
absl::StatusOr<Fd> ReserveTcp(const Address& address) {
  return OpenTcp(address, LookUp(address), "reserving", [](const Fd& fd, const addrinfo& entry) {
    Enable(fd, SOL_SOCKET, SO_REUSEPORT);
    return bind(fd.get(), entry.ai_addr, entry.ai_addrlen) == 0;
  });
}

absl::StatusOr<Fd> ListenTcp(const Address& address) {
  return Listen(
      OpenTcp(address, LookUp(address), "listening on", [](const Fd& fd, const addrinfo& entry) {
        Enable(fd, SOL_SOCKET, SO_REUSEADDR);
        Enable(fd, IPPROTO_TCP, TCP_NODELAY);  // accepted sockets inherit it
        const int off = 0;
        if (entry.ai_family == AF_INET6)
          setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
        if (bind(fd.get(), entry.ai_addr, entry.ai_addrlen) == 0) return true;
        // Only a reserved port is shared, so a second listener on an ordinary one is still refused.
        Enable(fd, SOL_SOCKET, SO_REUSEPORT);
        return bind(fd.get(), entry.ai_addr, entry.ai_addrlen) == 0;
      }));
}

absl::StatusOr<Fd> ListenOnAllInterfaces(uint16_t port) {
  absl::StatusOr<Fd> both = ListenTcp({"::", port});
  return both.ok() ? std::move(both) : ListenTcp({"0.0.0.0", port});
}

absl::StatusOr<uint16_t> PortOf(const Fd& socket) {
  sockaddr_in6 address{};  // the port is in the same place for IPv4
  socklen_t size = sizeof(address);
  if (getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    return SystemError("getsockname");
  }
  return ntohs(address.sin6_port);
}

absl::StatusOr<Fd> ConnectTcp(const Address& address, Deadline deadline) {
  const Addresses found = LookUpBy(address, deadline);
  return OpenTcp(address, found, "connecting to", [deadline](const Fd& fd, const addrinfo& entry) {
    Enable(fd, IPPROTO_TCP, TCP_NODELAY);
    if (connect(fd.get(), entry.ai_addr, entry.ai_addrlen) != 0 && errno != EINPROGRESS) {
      return false;
    }
    int error = ETIMEDOUT;
    socklen_t size = sizeof(error);
    if (WaitFor(fd, POLLOUT, deadline)) getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error == 0 && ConnectedToItself(fd)) error = ECONNREFUSED;
    errno = error;
    return error == 0;
  });
}

absl::StatusOr<Fd> StartConnectingTcp(const Address& address) {
  return OpenTcp(
      address, LookUp(address), "connecting to", [](const Fd& fd, const addrinfo& entry) {
        Enable(fd, IPPROTO_TCP, TCP_NODELAY);
        return connect(fd.get(), entry.ai_addr, entry.ai_addrlen) == 0 || errno == EINPROGRESS;
      });
}

absl::StatusOr<Fd> ListenLocal(absl::string_view name) {
  return Listen(OpenLocal(name, "binding a Unix socket", bind));
}

absl::StatusOr<Fd> ConnectLocal(absl::string_view name) {
  return OpenLocal(name, "connecting to a Unix socket", connect);
}

void KeepAlive(const Fd& socket, absl::Duration timeout) {
  const auto set = [&](int option, int64_t value) {
    const int number = static_cast<int>(std::min<int64_t>(value, INT32_MAX));
    setsockopt(socket.get(), IPPROTO_TCP, option, &number, sizeof(number));
  };
  Enable(socket, SOL_SOCKET, SO_KEEPALIVE);
  // TCP_USER_TIMEOUT would also end a connection whose receiver is only stopped, with a full
  // buffer.
  const int64_t total = std::max<int64_t>(absl::ToInt64Seconds(timeout), 2);
  const int64_t seconds =
      std::clamp<int64_t>(std::max(std::min<int64_t>(total / 4, 10), total / 100), 1, INT16_MAX);
  set(TCP_KEEPIDLE, seconds);
  set(TCP_KEEPINTVL, seconds);
  set(TCP_KEEPCNT, std::clamp<int64_t>(total / seconds - 1, 1, INT8_MAX));
}

absl::StatusOr<Fd> Accept(const Fd& listener) {
  const ForkGuard guard;
  Fd fd(accept4(listener.get(), nullptr, nullptr, kSocketFlags));
  if (fd.valid() || errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return fd;
  absl::Status status = SystemError("accepting a connection");
  // Linux asks for a free descriptor before it looks whether anyone is waiting.
  if (!WaitFor(listener, POLLIN, Deadline(absl::ZeroDuration()))) return fd;
  return status;
}

std::optional<Credentials> PeerCredentials(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return std::nullopt;
  return Credentials{peer.pid, peer.uid};
}

bool PeerIsThisUser(const Fd& socket) {
  int family = AF_UNSPEC;
  socklen_t size = sizeof(family);
  getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &size);
  const std::optional<Credentials> peer = PeerCredentials(socket.get());
  if (family != AF_UNIX || !peer || peer->user != geteuid()) return false;
  return peer->user != kOverflowUser || EveryUserIsMapped() || MaySignalPeer(socket);
}

Fd WatchPeerProcess(const Fd& socket) {
  constexpr int kPidfdOpen = 434;  // Linux 5.3, newer than the pinned headers
  const std::optional<Credentials> peer = PeerCredentials(socket.get());
  return peer ? Fd(static_cast<int>(syscall(kPidfdOpen, peer->process, 0))) : Fd();
}

bool WaitFor(const Fd& fd, int16_t events, Deadline deadline) {
  pollfd entry{.fd = fd.get(), .events = events};
  static_assert(RunningClock::kLookInterval <= Interrupt::kInterval);
  while (poll(&entry, 1, deadline.PollMilliseconds()) <= 0) {
    if (deadline.passed() || Interrupt::Asked()) return false;
  }
  return true;
}

}  // namespace mori
