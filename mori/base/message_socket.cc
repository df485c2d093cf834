#include "mori/base/message_socket.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>

#include "mori/base/socket.h"
#include "mori/base/status.h"

namespace mori {
namespace {

// Precedes each message. Its layout is the same in every version, so that a mismatch of versions
// can be reported.
struct Header {
  uint32_t magic = 0x69726f6d;  // "mori"
  uint32_t version = kWireVersion;
  uint64_t size = 0;
};

// A sendmsg() or recvmsg() argument for one buffer, with room for one descriptor.
struct MsgHdr {
  MsgHdr(char* data, size_t size) : buffer{data, size} {}

  iovec buffer;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header{.msg_iov = &buffer,
                .msg_iovlen = 1,
                .msg_control = control,
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

void MessageSocket::Send(const Message& message) {
  const Header header{.size = message.bytes.size()};
  const absl::string_view prefix(reinterpret_cast<const char*>(&header), sizeof(header));
  outbox_.push_back({absl::StrCat(prefix, message.bytes), message.fd});
  Flush();
}

void MessageSocket::Flush() {
  while (!outbox_.empty()) {
    Message& message = outbox_.front();
    MsgHdr msg(message.bytes.data() + sent_, message.bytes.size() - sent_);
    if (message.fd != nullptr && sent_ == 0) {
      cmsghdr* rights = CMSG_FIRSTHDR(&msg.header);
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      const int fd = message.fd->get();
      std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
    } else {
      msg.header.msg_controllen = 0;
    }
    const ssize_t sent = sendmsg(socket_.get(), &msg.header, MSG_NOSIGNAL);
    if (sent < 0) {
      // Any other error is temporary: a full buffer, or too many descriptors in flight.
      if (errno == EPIPE || errno == ECONNRESET) outbox_.clear(), sent_ = 0;
      return;
    }
    sent_ += sent;
    if (sent_ == message.bytes.size()) outbox_.pop_front(), sent_ = 0;
  }
}

absl::StatusOr<bool> MessageSocket::Fill(size_t size) {
  if (incoming_.bytes.size() < size) incoming_.bytes.resize(size);
  while (received_ < size) {
    MsgHdr msg(incoming_.bytes.data() + received_, size - received_);
    const ForkGuard guard;
    const ssize_t got = recvmsg(socket_.get(), &msg.header, MSG_CMSG_CLOEXEC);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (got <= 0) return absl::UnavailableError("the connection was closed");
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&msg.header);
        rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
      incoming_.fd = std::make_shared<Fd>(fd);
    }
    received_ += got;
  }
  return true;
}

absl::StatusOr<std::optional<Message>> MessageSocket::Receive(size_t limit) {
  MORI_ASSIGN_OR_RETURN(const bool has_header, Fill(sizeof(Header)));
  if (!has_header) return std::nullopt;
  Header header;
  std::memcpy(&header, incoming_.bytes.data(), sizeof(header));
  if (header.magic != Header{}.magic) return InvalidArgument("the peer is not a mori program");
  if (header.version != kWireVersion) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the peer speaks version ", header.version, " of mori's protocol, and this is ",
        kWireVersion, ": use one version of mori for all ranks"));
  }
  if (header.size > limit) {
    return InvalidArgument("a message of ", header.size, " bytes is over the limit of ", limit);
  }
  MORI_ASSIGN_OR_RETURN(const bool complete, Fill(sizeof(Header) + header.size));
  if (!complete) return std::nullopt;
  received_ = 0;
  incoming_.bytes.erase(0, sizeof(Header));
  return std::exchange(incoming_, {});
}

absl::StatusOr<Message> MessageSocket::Await(Deadline deadline) {
  while (true) {
    Flush();
    MORI_ASSIGN_OR_RETURN(std::optional<Message> message, Receive());
    if (message) return *std::move(message);
    if (!WaitFor(socket_, PollEntry().events, deadline)) {
      return absl::DeadlineExceededError("no answer came in time");
    }
  }
}

pollfd MessageSocket::PollEntry() const {
  return {.fd = socket_.get(),
          .events = static_cast<int16_t>(flushed() ? POLLIN : POLLIN | POLLOUT)};
}

}  // namespace mori
