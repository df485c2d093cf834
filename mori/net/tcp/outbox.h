// What has yet to go through one socket. Frames and short payloads are copied here, and long ones
// are read where they lie. Puts to adjacent places share a frame.
#pragma once

#include <deque>
#include <vector>

#include "absl/functional/function_ref.h"
#include "mori/net/staging.h"
#include "mori/net/tcp/frame.h"
#include "mori/net/tcp/socket.h"

namespace mori::net {

class Outbox {
 public:
  Outbox() = default;
  Outbox(const Outbox&) = delete;
  Outbox& operator=(const Outbox&) = delete;
  ~Outbox() { Unstage(); }

  // How many bytes have been added, and how many of those the socket has taken.
  uint64_t added() const { return added_; }
  uint64_t sent() const { return sent_; }
  bool empty() const { return added_ == sent_; }
  // Whether something has been added since the last Flush().
  bool is_open() const { return head_ != kNone; }
  // Of the bytes that are left, how many are copies, and how many answer the peer's gets.
  size_t copied_bytes() const { return text_end_ - text_sent_; }
  size_t answer_bytes() const { return answer_bytes_; }
  // The number of the first op whose memory is still to be read, or UINT64_MAX.
  uint64_t first_unread() const { return unread_.empty() ? UINT64_MAX : unread_.front().number; }

  // Adds a frame, with a copy of its payload if it has one.
  void Add(const Frame& frame, const char* payload = nullptr);
  // Adds a kPut, with a copy of its bytes. If those are `padded`, kMaxInlineBytes can be read.
  void AddPut(const Op& op, bool padded);
  // Adds a frame whose payload is read where it lies. `number` is its op's, if it is this side's
  // own.
  void AddLong(Frame frame, const Payload& payload, uint64_t number);

  // Makes one attempt to send up to `most` bytes. Returns kMoving if the socket took all that it
  // was given, kPolling if nothing could go before a GPU is done, and kIdle if the socket is full.
  absl::StatusOr<Pace> Flush(Socket& socket, size_t most);
  // Whether a payload that only `staging` reaches is still to be sent.
  bool Needs(const Staging& staging) const;
  // Takes a copy of the long payloads that `matches`.
  void Release(absl::FunctionRef<bool(const Payload&)> matches);

 private:
  // A run of the stream: a batch's head, or a long payload.
  struct Fragment {
    Payload payload;              // without data for a head, which is the next bytes of `text_`
    std::vector<char> kept = {};  // the payload, if it has been released
    char* staged = nullptr;       // where its staging has a copy, once `ticket` is done
    uint64_t ticket = 0;
    char* slot = nullptr;  // the slot that is free once this has gone
  };
  // The first op of a batch that has a long payload, and where that batch ends in the stream.
  struct Unread {
    uint64_t number;
    uint64_t end;
  };
  static constexpr size_t kNone = SIZE_MAX;

  void Grow();
  char* Extend(size_t bytes);
  bool MergePut(const RemoteAddress& to, uint64_t tag, size_t bytes, bool is_long);
  void EndBatch();
  void Stage();
  void Unstage();
  void Advance(size_t bytes);

  uint64_t added_ = 0;
  uint64_t sent_ = 0;
  size_t answer_bytes_ = 0;
  std::vector<char> text_;  // the heads
  size_t text_sent_ = 0;
  size_t text_end_ = 0;
  std::deque<Fragment> fragments_;  // of the batches that have ended
  std::deque<Unread> unread_;
  size_t looked_ = 0;  // how many of the fragments need no more staging
  int slots_ = 0;

  // The open batch: where it starts in `text_`, and its long payloads.
  size_t head_ = kNone;
  std::vector<Payload> payloads_;
  size_t payload_bytes_ = 0;
  // Its last frame, if that is a put, and what a put must have to continue it.
  size_t last_put_ = kNone;
  RemoteAddress next_place_;
  uint64_t last_tag_ = 0;
  bool last_is_long_ = false;
};

}  // namespace mori::net
