// Both directions of one line between two ranks: it turns this rank's commands into frames, and
// carries out the peer's.
#pragma once

#include <deque>

#include "mori/proxy/outbox.h"

namespace mori::proxy {

struct Traffic {
  int64_t sent_bytes = 0;     // the bytes sent, with their frames
  int64_t written_bytes = 0;  // the part of `sent_bytes` that a NIC took from memory to memory
  int64_t retries = 0;        // sends that found the link full
};

// A Path is not thread-safe. An error of kUnavailable is the conduit's, and any other is this
// rank's or the peer's mistake, and fails the communicator.
class Path {
 public:
  Path(int rank, int peer, Staging& staging) : rank_(rank), peer_(peer), staging_(staging) {}

  int peer() const { return peer_; }
  // Null until it is connected, and after that has broken.
  std::unique_ptr<Conduit>& conduit() { return conduit_; }
  const Outbox& outbox() const { return outbox_; }
  const Traffic& traffic() const { return traffic_; }
  // Whether commands should wait in their rings.
  bool full() const { return outbox_.full() || (conduit_ != nullptr && conduit_->is_busy()); }

  // Posts any command but a quiet or a flush.
  void Post(queue::ProxyHeader header, Ticket ticket);
  // Holds `ticket`, if there is one, until all that was posted has taken effect.
  void PostQuiet(Ticket ticket);
  // Whether all that was posted has taken effect, and the peer has all of its answers.
  bool settled() const { return confirmed_ == posted_ && awaited_.empty() && outbox_.empty(); }
  // Holds `ticket` until all that was posted has left this machine, which EndFlushes() finds out.
  void PostFlush(Ticket ticket);
  bool is_flushing() const { return !flushes_.empty(); }
  bool EndFlushes();
  // Several paths hold a quiet or a flush. This makes the blame for it go to one that still does.
  void NoteHolds() const;

  // Sends from the outbox. Returns whether anything has moved.
  absl::StatusOr<bool> Send();
  // Receives and carries out the peer's frames. Returns whether anything has moved.
  absl::StatusOr<bool> Receive();

  // Makes sure that the path does not touch `memory` again.
  void LetGo(std::span<const char> memory);
  // Gives up on a peer that has closed. Writes to it end without effect, as they do where it is
  // mapped. Returns false if a command needs its answer.
  bool Abandon();

 private:
  // A request that awaits its answer.
  struct Awaited {
    queue::ProxyOp op;
    Ticket ticket;
    uint64_t posted;  // how many commands the answer vouches for
    std::span<char> destination = {};
    bool staged = false;   // only the staging can write the destination
    bool dropped = false;  // the destination is no longer there
  };
  struct Flush {
    Ticket ticket;
    uint64_t streamed;  // how many bytes must have left
  };
  // The payload that is arriving.
  struct Landing {
    char* to = nullptr;  // null to drop it
    size_t bytes = 0;
    bool staged = false;
    bool answers = false;
  };

  void Put(uint64_t address, std::span<const char> from, bool staged, Ticket ticket);
  void EndWrites(size_t count);
  void Ask(const Frame& frame, queue::ProxyOp op, Ticket ticket, std::span<char> destination = {},
           bool staged = false);
  // Returns how many bytes came.
  absl::StatusOr<size_t> ReceiveAll();
  absl::Status Parse(std::span<const char> bytes);
  absl::Status Handle(const Frame& frame);
  absl::Status HandleWord(const Frame& frame);
  absl::Status HandleAnswer(const Frame& frame);
  void Landed(size_t bytes);
  void EndOldest();
  // Where the frame's `bytes` are in this rank's memory. Null if that memory is gone and the
  // request can be dropped.
  absl::StatusOr<char*> Find(const Frame& frame, uint64_t bytes) const;
  template <class... Parts>
  absl::Status PeersMistake(const Parts&... parts) const;

  const int rank_;
  const int peer_;
  Staging& staging_;
  std::unique_ptr<Conduit> conduit_;
  Outbox outbox_;
  std::deque<Ticket> writing_;
  Traffic traffic_;
  uint64_t posted_ = 0;
  uint64_t confirmed_ = 0;
  std::deque<Awaited> awaited_;
  uint64_t streamed_ = 0;  // the bytes that the conduit has taken from the outbox
  uint64_t departed_ = 0;  // the streamed bytes that are known to have left
  std::deque<Flush> flushes_;

  Frame frame_;
  size_t frame_bytes_ = 0;  // the bytes of `frame_` that have come
  Landing landing_;
};

}  // namespace mori::proxy
