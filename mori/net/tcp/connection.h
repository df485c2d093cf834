// A connection over one socket, which reaches any memory. Each side carries out the other's ops,
// and trusts nothing of them.
#pragma once

#include <deque>
#include <functional>

#include "mori/net/connection.h"
#include "mori/net/tcp/inbox.h"
#include "mori/net/tcp/outbox.h"

namespace mori::net {

class TcpConnection final : public Connection {
 public:
  using MessageHandler = std::function<absl::Status(absl::string_view)>;

  // With a handler of messages, the socket is beside rails, and is urgent only while it is in use.
  TcpConnection(Loop& loop, const ConnectionOptions& options, MessageHandler on_message = {});
  ~TcpConnection() override;

  void Start(std::unique_ptr<Socket> socket) override { socket_ = std::move(socket); }
  void Post(const Op& op) override;
  void Push(int64_t slice) override;
  bool has_unsent() const override {
    return !outbox_.empty() || !flushes_.empty() || fetch_slot_ != nullptr;
  }
  void Watch(Poller& poller) override;
  absl::StatusOr<Pace> Progress(int64_t slice) override;
  void Release(uint64_t tag) override;
  bool CanLetGo() override;
  void Withdraw(const Region& region) override;

  // Queues a message of up to kMaxOpBytes for the peer's handler.
  void SendMessage(absl::string_view message);

 private:
  // An op that the peer answers.
  struct Question {
    uint64_t number;
    Payload to;  // without data if the answer is to be dropped
    RemoteAddress place;
    // Once it has been answered: the answer is in its memory when this ticket is done.
    uint64_t ticket = 0;
  };
  struct Flush {
    uint64_t number;
    uint64_t bytes;  // how many must have left
  };

  Staging* StagingFor(Device* gpu);
  Payload PayloadOf(const Op& op);
  Payload PayloadOf(const Place& place, size_t bytes, uint64_t tag);
  void PostOther(const Op& op);
  void Count();
  void ReleaseThose(absl::FunctionRef<bool(const Payload&)> matches);

  // The methods for a frame say whether they have dealt with it. If not, it is tried again later.
  absl::StatusOr<Pace> Receive(int64_t slice);
  absl::StatusOr<bool> Take(const Frame& frame, const char* payload);
  absl::StatusOr<bool> TakeAnswer(const Frame& frame, const char* payload);
  bool TakePayload(const Frame& frame, const Payload& to, const char* payload);
  absl::StatusOr<bool> ServeWrite(const Frame& frame, const char* payload);
  absl::StatusOr<bool> ServeGet(const Frame& frame);
  absl::StatusOr<bool> ServeWord(const Frame& frame);
  bool ChangeOnGpu(const Frame& frame, char* word, Staging& staging, uint64_t& old);
  // Applies the strictness to a request that `place` allows. Nothing if the request has to wait.
  std::optional<Place> Admit(const Frame& frame, Place place) const;
  Place Find(const Frame& frame, uint64_t bytes) const;
  void Refuse(const Frame& frame, Verdict verdict);

  Loop& loop_;
  const RegionTable* const regions_;
  Receives* const receives_;
  const Strictness strictness_;
  const MessageHandler on_message_;
  std::unique_ptr<Socket> socket_;
  absl::Status status_;                                 // a failure of this side's
  std::vector<std::pair<Device*, Staging*>> stagings_;  // those that it has used

  Outbox outbox_;
  bool writable_ = true;        // as far as is known
  Pace sending_ = Pace::kIdle;  // what came of the attempts to send since the last Progress()
  std::deque<Question> questions_;
  size_t answered_ = 0;  // the first of the questions, whose answers have come
  size_t landing_ = 0;   // the questions after those, whose answers are coming
  int64_t asked_bytes_ = 0;
  std::deque<Flush> flushes_;

  Inbox inbox_;
  bool is_stalled_ = false;  // a frame is waiting for something other than the socket
  bool has_refused_ = false;
  int urgent_looks_ = 0;  // how many more looks count the socket as urgent
  // The slot to which a GPU writes the old value of the kFetch that is next.
  char* fetch_slot_ = nullptr;
};

}  // namespace mori::net
