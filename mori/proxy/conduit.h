// An ordered stream of bytes between two ranks' proxies, in both directions.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "mori/base/message_socket.h"

namespace mori::proxy {

// Nothing blocks. After an error from Send(), what the peer has sent can still be received.
class Conduit {
 public:
  virtual ~Conduit() = default;

  // These give how many bytes they have moved, which may be none.
  virtual absl::StatusOr<size_t> Send(std::span<const iovec> parts) = 0;
  virtual absl::StatusOr<size_t> Receive(std::span<const iovec> parts) = 0;

  // How many of the bytes that Send() has taken would be lost if this process ended now.
  virtual size_t Unsent() const { return 0; }

  // Starts a put from memory to memory, if the link can do this one now. It arrives before what is
  // sent later. `from` is in use until TakeWritten() has counted it, which Receive() brings about.
  virtual bool Write(uint64_t /*address*/, std::span<const char> /*from*/) { return false; }
  virtual int TakeWritten() { return 0; }
  // Whether it takes no write until one has ended.
  virtual bool is_busy() const { return false; }

  // What tells when Receive() can get on, or Send() if the caller is `sending`. Without a
  // descriptor, they can already. Only for a caller that `sleeps` need it ever wake.
  virtual pollfd PollEntry(bool sending, bool sleeps) = 0;
};

// All messages on `connection` have been sent and read.
std::unique_ptr<Conduit> TcpConduit(MessageSocket connection);

}  // namespace mori::proxy
