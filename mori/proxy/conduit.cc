#include "mori/proxy/conduit.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "mori/base/status.h"

namespace mori::proxy {
namespace {

class Tcp final : public Conduit {
 public:
  explicit Tcp(MessageSocket connection) : connection_(std::move(connection)) {}

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    const msghdr message = MessageOf(parts);
    return Moved(sendmsg(connection_.socket().get(), &message, MSG_NOSIGNAL));
  }

  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) override {
    msghdr message = MessageOf(parts);
    const ssize_t got = recvmsg(connection_.socket().get(), &message, 0);
    if (got == 0) return absl::UnavailableError("the connection was closed");
    return Moved(got);
  }

  // A socket that is closed with unread bytes, or gets more, discards what it has not transmitted.
  size_t Unsent() const override {
    int bytes = 0;
    return ioctl(connection_.socket().get(), SIOCOUTQNSD, &bytes) == 0 ? bytes : 0;
  }

  pollfd PollEntry(bool sending, bool /*sleeps*/) override {
    return {.fd = connection_.socket().get(),
            .events = static_cast<int16_t>(POLLIN | (sending ? POLLOUT : 0))};
  }

 private:
  static msghdr MessageOf(std::span<const iovec> parts) {
    return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
  }
  static absl::StatusOr<size_t> Moved(ssize_t bytes) {
    if (bytes >= 0) return bytes;
    if (errno == EAGAIN || errno == EINTR) return 0;
    if (errno == EFAULT) return InvalidArgument("a put or a get names memory that is not there");
    return absl::UnavailableError(SystemError("the connection has broken").message());
  }

  MessageSocket connection_;
};

}  // namespace

std::unique_ptr<Conduit> TcpConduit(MessageSocket connection) {
  return std::make_unique<Tcp>(std::move(connection));
}

}  // namespace mori::proxy
