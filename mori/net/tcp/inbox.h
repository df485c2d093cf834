// What comes through one socket: it finds the frames, and takes payloads to their memory. The
// host's memory is written in place. A GPU's goes through slots, so that copying and receiving
// overlap.
#pragma once

#include <deque>
#include <vector>

#include "mori/net/staging.h"
#include "mori/net/tcp/frame.h"
#include "mori/net/tcp/socket.h"

namespace mori::net {

// No method waits. Those that give a bool say whether they have done their part.
class Inbox {
 public:
  // A long payload that is to come. Without data, it is dropped.
  struct Landing {
    Payload payload;
    RemoteAddress place = {};  // for a refusal
  };

  Inbox() = default;
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox() { EndTurn(); }

  // Set by whoever learns that the socket may have bytes, and cleared when it has none.
  bool readable = true;
  uint64_t received() const { return received_; }

  // Whether the batch has a frame left. If not, and all has landed, ReadHead() starts the next.
  bool has_frame() const { return next_ < head_end_; }
  absl::StatusOr<bool> ReadHead(const Socket& socket);
  // Checks and gives the next frame. Its short payload is valid until the next ReadHead().
  absl::Status Peek(Frame& frame, const char*& payload) const;
  void Pop(const Frame& frame) { next_ += sizeof(frame) + ShortBytes(frame); }

  // Whether writes through `staging`, or without one in place, may begin. Only one GPU is written
  // at a time.
  bool CanWrite(const Staging* staging) const;
  // Says where the next long payload goes. Requires CanWrite().
  void Expect(const Landing& landing);
  std::deque<Landing>& landings() { return landings_; }
  // Reads some of the payloads that are expected.
  absl::StatusOr<bool> Land(const Socket& socket);
  // Whether Land() last failed for lack of room in the staging, and not of bytes.
  bool lacks_slot() const { return lacks_slot_; }
  // Writes a short payload.
  bool Write(const Payload& to, const char* from);
  // Lets `post` add one device op to `staging`, after all that has been written.
  template <class Post>
  bool AddDeviceOp(Staging& staging, Post post) {
    if (!CanWrite(&staging) || staging.room() == 0) return false;
    post(staging.ops());
    NoteStaged(staging);
    return true;
  }

  // The staging that has been written through last, if any, and the ticket for that.
  Staging* staging() const { return staging_; }
  uint64_t ticket() const { return ticket_; }
  // Whether all that has been written is in its memory.
  bool settled() const { return staging_ == nullptr || staging_->IsDone(ticket_); }
  // Gives the slot back that this turn's payloads went through.
  void EndTurn();

 private:
  static size_t ShortBytes(const Frame& frame) {
    return frame.has_payload() && frame.is_long == 0 ? frame.value : 0;
  }

  // Reads into all but the last of `parts`, and through the last up to `ahead` more bytes into the
  // buffer. Gives the first amount.
  absl::StatusOr<size_t> Read(const Socket& socket, std::span<iovec> parts, size_t ahead);
  size_t TakeBuffered(std::span<iovec>& parts);
  // Takes up to `bytes` of a slot for a copy to `to`. Empty if the staging has no room now.
  std::span<char> Reserve(Staging& staging, const char* to, size_t bytes, bool may_change_slot);
  void NoteStaged(Staging& staging);

  uint64_t received_ = 0;
  // The buffer has the batch's head, of which the frames from `next_` on are left. What has been
  // read beyond that is from `begin_` to `end_`.
  std::vector<char> buffer_;
  size_t next_ = 0;
  size_t head_end_ = 0;
  size_t begin_ = 0;
  size_t end_ = 0;
  std::deque<Landing> landings_;
  bool lacks_slot_ = false;

  Staging* staging_ = nullptr;
  uint64_t ticket_ = 0;
  char* slot_ = nullptr;  // of `staging_`
  char* slot_next_ = nullptr;
};

}  // namespace mori::net
