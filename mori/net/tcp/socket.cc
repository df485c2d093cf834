#include "mori/net/tcp/socket.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "mori/base/status.h"

namespace mori::net {
namespace {

msghdr MessageOf(std::span<const iovec> parts) {
  return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
}

absl::StatusOr<size_t> Moved(ssize_t bytes) {
  if (bytes >= 0) return bytes;
  if (errno == EAGAIN || errno == EINTR) return 0;
  if (errno == EFAULT) {
    return absl::FailedPreconditionError(
        "a put or a get names memory that is no longer mapped, or is constant");
  }
  return absl::UnavailableError(SystemError("the connection has broken").message());
}

}  // namespace

absl::StatusOr<size_t> Socket::Send(std::span<const iovec> parts) {
  const msghdr message = MessageOf(parts);
  return Moved(sendmsg(fd(), &message, MSG_NOSIGNAL));
}

absl::StatusOr<size_t> Socket::Receive(std::span<const iovec> parts) const {
  msghdr message = MessageOf(parts);
  const ssize_t got = recvmsg(fd(), &message, 0);
  if (got == 0) return absl::UnavailableError("the connection was closed");
  return Moved(got);
}

// A socket that is closed with unread bytes, or gets more, discards what it has not transmitted.
size_t Socket::Unsent() const {
  int bytes = 0;
  return ioctl(fd(), SIOCOUTQNSD, &bytes) == 0 ? bytes : 0;
}

}  // namespace mori::net
