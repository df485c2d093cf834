// Whole messages over a non-blocking stream socket. On a Unix socket, each may carry a descriptor.
#pragma once

#include <poll.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "mori/base/deadline.h"
#include "mori/base/fd.h"

namespace mori {

// The version of every message that mori sends. Ranks of different versions refuse each other.
inline constexpr uint32_t kWireVersion = 4;

struct Message {
  std::string bytes;
  std::shared_ptr<const Fd> fd;  // arrives as null if the receiver is out of descriptors
};

// One end of a socket that carries Messages. Not thread-safe. A connection that the peer closed or
// reset fails with kUnavailable.
class MessageSocket {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{16} << 20;

  explicit MessageSocket(Fd socket) : socket_(std::move(socket)) {}

  // Sends what fits now and keeps the rest for Flush(). A peer that has gone shows in Receive(),
  // after the messages that it sent first.
  void Send(const Message& message);
  // Sends as much of what Send() has kept as fits now.
  void Flush();
  bool flushed() const { return outbox_.empty(); }

  // Returns the next message, if all of it has arrived. A message over `limit` bytes is an error.
  absl::StatusOr<std::optional<Message>> Receive(size_t limit = kMaxMessageBytes);

  // Flushes and receives until a message comes.
  absl::StatusOr<Message> Await(Deadline deadline);

  // What to give poll() to learn when Flush() or Receive() can make progress.
  pollfd PollEntry() const;
  const Fd& socket() const { return socket_; }
  // For other bytes than messages, once all messages have been sent and received.
  Fd TakeSocket() && { return std::move(socket_); }

 private:
  // Reads until `incoming_` has `size` bytes. Returns false if they have not come yet.
  absl::StatusOr<bool> Fill(size_t size);

  Fd socket_;
  std::deque<Message> outbox_;  // messages not yet sent in full, with their headers
  size_t sent_ = 0;             // bytes sent of the first message in `outbox_`
  Message incoming_;
  size_t received_ = 0;
};

}  // namespace mori
