#include "tools/benchmarks/socket_stream.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/comm/state.h"

namespace mori::bench {
namespace {

// One send() or recv(), which takes what it has moved off `data`.
template <class Byte>
absl::Status MoveSome(const Fd& socket, std::span<Byte>& data, int flags = 0) {
  ssize_t moved = 0;
  if constexpr (std::is_const_v<Byte>) {
    moved = send(socket.get(), data.data(), data.size(), flags | MSG_NOSIGNAL);
  } else {
    moved = recv(socket.get(), data.data(), data.size(), flags);
  }
  if (moved == 0) return absl::UnavailableError("the other rank has closed the floor's socket");
  if (moved > 0) data = data.subspan(moved);
  const bool is_fine = moved > 0 || errno == EINTR || (errno == EAGAIN && flags == MSG_DONTWAIT);
  return is_fine ? absl::OkStatus() : SystemError("using the floor's socket");
}

absl::Status MakeBlocking(const Fd& socket) {
  const timeval limit = absl::ToTimeval(kDefaultTimeout);
  if (fcntl(socket.get(), F_SETFL, 0) != 0 ||
      setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit)) != 0 ||
      setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)) != 0) {
    return SystemError("making the floor's socket block");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SocketStream> SocketStream::Connect(Harness& harness, int peer) {
  MORI_ASSIGN_OR_RETURN(auto streams, ConnectAll(harness, {&peer, 1}));
  return std::move(streams.at(peer));
}

absl::StatusOr<std::map<int, SocketStream>> SocketStream::ConnectAll(Harness& harness,
                                                                     std::span<const int> peers) {
  const Group& group = harness.communicator().state()->group();
  Address own{group.nodes().count() > 1 ? group.host() : "127.0.0.1"};
  MORI_ASSIGN_OR_RETURN(const Fd listener, ListenTcp(own));
  MORI_ASSIGN_OR_RETURN(own.port, PortOf(listener));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> tokens, harness.GatherBytes(token));
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                        harness.GatherBytes(own.ToString()));
  const Deadline deadline(kDefaultTimeout);
  // A rank calls the higher ones, whose backlogs hold the calls, and then answers the lower ones. A
  // caller shows the listener's token, and names itself.
  std::map<int, SocketStream> streams;
  for (const int peer : peers) {
    if (peer < group.rank()) continue;
    MORI_ASSIGN_OR_RETURN(const Address theirs, Address::Parse(addresses[peer]));
    MORI_ASSIGN_OR_RETURN(Fd socket, ConnectTcp(theirs, deadline));
    MORI_RETURN_IF_ERROR(MakeBlocking(socket));
    SocketStream stream(std::move(socket));
    MORI_RETURN_IF_ERROR(stream.Send(WireWriter().String(tokens[peer]).Int(group.rank()).Take()));
    streams.emplace(peer, std::move(stream));
  }
  while (streams.size() < peers.size()) {
    if (!WaitFor(listener, POLLIN, deadline))
      return absl::DeadlineExceededError("a peer has not connected to the floor's socket");
    MORI_ASSIGN_OR_RETURN(Fd socket, Accept(listener));
    MORI_RETURN_IF_ERROR(MakeBlocking(socket));
    SocketStream stream(std::move(socket));
    std::string hello = WireWriter().String(token).Int(0).Take();
    MORI_RETURN_IF_ERROR(stream.Receive(hello));
    WireReader in(hello);
    if (in.String() != token)
      return absl::PermissionDeniedError("another program has connected to the floor's socket");
    streams.emplace(in.Int(0, group.size() - 1), std::move(stream));
  }
  return streams;
}

absl::Status SocketStream::Send(std::span<const char> data) const {
  while (!data.empty()) MORI_RETURN_IF_ERROR(MoveSome(socket_, data));
  return absl::OkStatus();
}

absl::Status SocketStream::Receive(std::span<char> data) const {
  while (!data.empty()) MORI_RETURN_IF_ERROR(MoveSome(socket_, data));
  return absl::OkStatus();
}

absl::Status SocketStream::Swap(std::vector<Share> shares) {
  const size_t count = shares.size();
  std::vector<pollfd> entries(count);
  while (true) {
    for (size_t i = 0; i < count; ++i) {
      auto& [stream, unsent, unreceived] = shares[i];
      const Fd& socket = stream->socket_;
      if (!unsent.empty()) MORI_RETURN_IF_ERROR(MoveSome(socket, unsent, MSG_DONTWAIT));
      if (!unreceived.empty()) MORI_RETURN_IF_ERROR(MoveSome(socket, unreceived, MSG_DONTWAIT));
      const int events = (unsent.empty() ? 0 : POLLOUT) | (unreceived.empty() ? 0 : POLLIN);
      entries[i] = {events == 0 ? -1 : socket.get(), static_cast<int16_t>(events)};
    }
    if (std::ranges::none_of(entries, &pollfd::events)) return absl::OkStatus();
    if (poll(entries.data(), count, static_cast<int>(kDefaultTimeout / absl::Milliseconds(1))) == 0)
      return absl::DeadlineExceededError("nothing moves through the floor's sockets");
  }
}

}  // namespace mori::bench
