// Non-blocking stream sockets: TCP, and Unix sockets that have no file to leave behind.
#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "mori/base/address.h"
#include "mori/base/deadline.h"
#include "mori/base/fd.h"

namespace mori {

// Binds without listening. That keeps the port from other users, while ListenTcp() can still
// take it. Port zero picks a free one.
absl::StatusOr<Fd> ReserveTcp(const Address& address);
absl::StatusOr<Fd> ListenTcp(const Address& address);
// Listens on `port` for IPv4, and for IPv6 too where the machine has it.
absl::StatusOr<Fd> ListenOnAllInterfaces(uint16_t port);
absl::StatusOr<uint16_t> PortOf(const Fd& socket);

// Makes one attempt to connect. Fails with kUnavailable if nothing listens there.
absl::StatusOr<Fd> ConnectTcp(const Address& address, Deadline deadline);
// Starts to connect to a numeric address, and does not wait. A failure may show only when the
// socket is read.
absl::StatusOr<Fd> StartConnectingTcp(const Address& address);

absl::StatusOr<Fd> ListenLocal(absl::string_view name);
absl::StatusOr<Fd> ConnectLocal(absl::string_view name);

// Makes an idle TCP socket fail if the other machine answers nothing for `timeout`. A wait for
// bytes that were sent has its own deadline.
void KeepAlive(const Fd& socket, absl::Duration timeout);

// The next waiting connection, or an invalid Fd if there is none.
absl::StatusOr<Fd> Accept(const Fd& listener);

// Who the process at the other end of a Unix socket was when the socket was connected.
struct Credentials {
  pid_t process;
  uid_t user;
};
std::optional<Credentials> PeerCredentials(int socket);
// False for a TCP socket, and whenever the kernel cannot tell this user from another.
bool PeerIsThisUser(const Fd& socket);

// Returns a descriptor that becomes readable when the process at the other end of a Unix socket
// ends. The socket itself does not show that while a child that was cloned without fork() holds it
// open. The descriptor is invalid where the kernel cannot tell.
Fd WatchPeerProcess(const Fd& socket);

// Waits for the poll() `events`, and returns false at the deadline.
bool WaitFor(const Fd& fd, int16_t events, Deadline deadline);

}  // namespace mori
