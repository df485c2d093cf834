#include "mori/proxy/verbs_conduit.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "mori/base/status.h"
#include "mori/proxy/key_book.h"

namespace mori::proxy {
namespace {

// A sender has a credit for each message that its peer has a buffer for.
constexpr int kWindow = 64;
// A message that only returns credits needs none. It has half a window of them, so at most two are
// under way.
constexpr int kReceives = kWindow + 2;
constexpr int kWrites = 512;
constexpr size_t kMessageBytes = 8 << 10;
constexpr absl::Duration kSocketInterval = absl::Milliseconds(1);

struct Header {
  enum class Kind : uint8_t { kStream, kNote, kCredits };

  Kind kind;
  uint8_t credits;
  uint8_t unused[6] = {};
};

class Verbs final : public Conduit {
 public:
  Verbs(const Fabric& fabric, MessageSocket connection, RdmaEndpoint endpoint)
      : fabric_(fabric),
        connection_(std::move(connection)),
        keys_(fabric),
        endpoint_(std::move(endpoint)) {}

  absl::Status Start() {
    MORI_ASSIGN_OR_RETURN(
        region_, fabric_.nic().RegisterRdmaMemoryRegion(buffers_.data(), std::ssize(buffers_),
                                                        {RdmaAccess::kLocal}));
    for (int buffer = 0; buffer < kReceives; ++buffer) PostReceive(buffer);
    MORI_ASSIGN_OR_RETURN(const int completions, completions_.Arm());
    for (const int fd : {completions, connection_.socket().get()}) {
      epoll_event readable{.events = EPOLLIN};
      if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, fd, &readable) != 0)
        return SystemError("making an event descriptor");
    }
    connection_.Send({endpoint_.handle().Serialize()});
    return status_;
  }

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    MORI_RETURN_IF_ERROR(status_);
    size_t total = 0;
    for (size_t part = 0, done = 0; part < parts.size() && CanSend();) {
      const std::span<char> room = NextPayload();
      size_t used = 0;
      while (part < parts.size() && used < room.size()) {
        const size_t bytes = std::min(parts[part].iov_len - done, room.size() - used);
        std::copy_n(static_cast<char*>(parts[part].iov_base) + done, bytes, &room[used]);
        used += bytes;
        done += bytes;
        if (done == parts[part].iov_len) done = 0, ++part;
      }
      if (used > 0) PostMessage(Header::Kind::kStream, used);
      total += used;
    }
    return total;
  }

  absl::StatusOr<size_t> Receive(std::span<const iovec> parts) override {
    Progress();
    size_t total = 0;
    for (const iovec& part : parts) {
      for (size_t done = 0; done < part.iov_len && !arrivals_.empty();) {
        Arrival& next = arrivals_.front();
        const size_t bytes = std::min(part.iov_len - done, next.unread.size());
        std::memcpy(static_cast<char*>(part.iov_base) + done, next.unread.data(), bytes);
        done += bytes;
        total += bytes;
        next.unread = next.unread.subspan(bytes);
        if (!next.unread.empty()) break;
        Recycle(next.buffer);
        arrivals_.pop_front();
      }
    }
    SendOwn();
    if (total == 0) MORI_RETURN_IF_ERROR(status_);
    return total;
  }

  // Writes complete before the sends that follow them.
  size_t Unsent() const override {
    return std::accumulate(streaming_.begin(), streaming_.end(), size_t{0});
  }

  bool Write(uint64_t address, std::span<const char> from) override {
    if (!status_.ok() || stage_ != Stage::kUp || is_busy()) return false;
    const Fabric::Pin* const source = fabric_.Holding(from);
    const auto to = keys_.Find(address, from.size());
    if (source == nullptr || !to) return false;
    sources_.push_back(*source);
    Post({RdmaOp::kWrite, (*source)->region.At(from.data() - (*source)->memory.data()), *to,
          std::ssize(from)});
    return true;
  }
  bool is_busy() const override { return sources_.size() >= kWrites; }
  int TakeWritten() override { return std::exchange(written_, 0); }

  pollfd PollEntry(bool sending, bool sleeps) override {
    if (!sleeps) return {.fd = -1};
    next_look_ = Deadline(absl::ZeroDuration());
    Keep(completions_.Arm().status());
    if (!status_.ok() || !arrivals_.empty() || (CanSend() && (sending || !keys_.Unsent().empty())))
      return {.fd = connection_.socket().get(), .events = POLLOUT};  // which is so at once
    return {.fd = events_.get(), .events = POLLIN};
  }

 private:
  // What the socket is to bring next: the peer's handle, word that it has connected, or nothing.
  enum class Stage : uint8_t { kMeeting, kConnected, kUp };
  struct Arrival {
    int buffer;
    std::span<const char> unread;
  };

  void Keep(const absl::Status& status) {
    if (!status.ok()) status_.Update(absl::UnavailableError(status.message()));
  }
  void Post(const RdmaRequest& request) { Keep(endpoint_.Post(request)); }
  void PostBuffer(RdmaOp op, int buffer, size_t bytes) {
    Post({.op = op,
          .local = region_.At(static_cast<int64_t>(buffer * kMessageBytes)),
          .bytes = static_cast<int64_t>(bytes),
          .id = static_cast<uint64_t>(buffer)});
  }
  void PostReceive(int buffer) { PostBuffer(RdmaOp::kReceive, buffer, kMessageBytes); }
  void Recycle(int buffer) {
    PostReceive(buffer);
    ++credits_owed_;
  }

  bool HasBuffer() const { return stage_ == Stage::kUp && sends_ - sent_ < kWindow; }
  bool CanSend() const { return HasBuffer() && credits_ > 0; }
  int NextBuffer() const { return kReceives + static_cast<int>(sends_ % kWindow); }
  std::span<char> NextPayload() {
    return std::span(buffers_).subspan(NextBuffer() * kMessageBytes + sizeof(Header),
                                       kMessageBytes - sizeof(Header));
  }
  void PostMessage(Header::Kind kind, size_t bytes) {
    const Header header{kind, static_cast<uint8_t>(std::exchange(credits_owed_, 0))};
    std::memcpy(&buffers_[NextBuffer() * kMessageBytes], &header, sizeof(header));
    PostBuffer(RdmaOp::kSend, NextBuffer(), sizeof(header) + bytes);
    streaming_[sends_++ % kWindow] = kind == Header::Kind::kStream ? bytes : 0;
    if (kind != Header::Kind::kCredits) --credits_;
  }

  void SendOwn() {
    for (std::deque<std::string>& notes = keys_.Unsent(); !notes.empty() && CanSend();) {
      // Only an offer can be so long, and without one the peer's puts take the stream.
      if (notes.front().size() <= NextPayload().size()) {
        std::ranges::copy(notes.front(), NextPayload().begin());
        PostMessage(Header::Kind::kNote, notes.front().size());
      }
      notes.pop_front();
    }
    if (credits_owed_ >= kWindow / 2 && HasBuffer()) PostMessage(Header::Kind::kCredits, 0);
  }

  absl::Status TakeMessage(int buffer, size_t bytes) {
    Header header{};
    if (bytes < sizeof(header)) return InvalidArgument("it has sent a malformed message");
    std::memcpy(&header, &buffers_[buffer * kMessageBytes], sizeof(header));
    credits_ += header.credits;
    const std::span<const char> payload =
        std::span(buffers_).subspan(buffer * kMessageBytes, bytes).subspan(sizeof(header));
    if (header.kind == Header::Kind::kStream) {
      arrivals_.push_back({buffer, payload});
    } else if (header.kind == Header::Kind::kNote) {
      MORI_RETURN_IF_ERROR(keys_.Take({payload.data(), payload.size()}));
      Recycle(buffer);
    } else {
      PostReceive(buffer);
    }
    return absl::OkStatus();
  }

  absl::Status TakeCompletions() {
    for (size_t count = batch_.size(); count == batch_.size();) {
      MORI_ASSIGN_OR_RETURN(count, completions_.Poll(batch_));
      for (const RdmaCompletion& completion : std::span(batch_).first(count)) {
        if (!completion.status.ok()) {
          Keep(Annotate(completion.status, "over RDMA (MORI_TRANSPORT=tcp does without)"));
        } else if (completion.op == RdmaOp::kReceive) {
          MORI_RETURN_IF_ERROR(TakeMessage(static_cast<int>(completion.id), completion.bytes));
        } else if (completion.op == RdmaOp::kSend) {
          streaming_[sent_++ % kWindow] = 0;
        } else {
          sources_.pop_front();
          ++written_;
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadSocket() {
    next_look_ = Deadline(kSocketInterval);
    while (true) {
      connection_.Flush();
      MORI_ASSIGN_OR_RETURN(const std::optional<Message> message, connection_.Receive(64 << 10));
      if (!message) return absl::OkStatus();
      if (stage_ != Stage::kMeeting) {
        stage_ = Stage::kUp;
        continue;
      }
      MORI_ASSIGN_OR_RETURN(const auto peer, RdmaEndpointHandle::Parse(message->bytes));
      MORI_RETURN_IF_ERROR(fabric_.nic().ConnectEndpoint(endpoint_, peer));
      connection_.Send({});
      stage_ = Stage::kConnected;
    }
  }

  void Progress() {
    if (!status_.ok()) return;
    // In this order, what the peer has sent before it went is still received.
    const absl::Status socket =
        stage_ != Stage::kUp || next_look_.passed() ? ReadSocket() : absl::OkStatus();
    Keep(TakeCompletions());
    Keep(socket);
  }

  const Fabric& fabric_;
  MessageSocket connection_;
  Fd events_{epoll_create1(EPOLL_CLOEXEC)};
  Stage stage_ = Stage::kMeeting;
  Deadline next_look_{absl::ZeroDuration()};
  absl::Status status_;

  int credits_ = kWindow;
  int credits_owed_ = 0;
  uint64_t sends_ = 0;
  uint64_t sent_ = 0;
  std::array<size_t, kWindow> streaming_{};  // the stream's bytes in each send under way
  int written_ = 0;
  std::deque<Arrival> arrivals_;
  std::array<RdmaCompletion, 32> batch_;

  // The NIC uses these until the endpoint goes.
  KeyBook keys_;
  std::deque<Fabric::Pin> sources_;  // of the writes under way
  std::vector<char> buffers_ = std::vector<char>((kReceives + kWindow) * kMessageBytes);
  RdmaMemoryRegion region_;
  RdmaEndpoint endpoint_;
  RdmaCompletionQueue completions_ = endpoint_.completion_queue();
};

}  // namespace

absl::StatusOr<std::unique_ptr<Conduit>> VerbsConduit(const Fabric& fabric,
                                                      MessageSocket connection) {
  RdmaEndpointOptions options = fabric.endpoint_options();
  options.send_depth = kWindow + kWrites;
  options.receive_depth = kReceives;
  MORI_ASSIGN_OR_RETURN(RdmaEndpoint endpoint, fabric.nic().CreateRdmaEndpoint(options));
  auto conduit = std::make_unique<Verbs>(fabric, std::move(connection), std::move(endpoint));
  MORI_RETURN_IF_ERROR(conduit->Start());
  return conduit;
}

}  // namespace mori::proxy
