// This side's ops on a TcpConnection. responder.cc has what comes from the peer.
#include "mori/net/tcp/connection.h"

#include <algorithm>

#include "mori/base/status.h"

namespace mori::net {
namespace {

// A shorter put is cheaper to copy than to point to.
constexpr int64_t kShortPutBytes = 256;
// A connection is full with this much to send, or to wait for.
constexpr size_t kFullCopiedBytes = 256 << 10;
constexpr uint64_t kFullUnsentBytes = 4 << 20;
constexpr int64_t kFullAskedBytes = 8 << 20;
constexpr size_t kFullQuestions = 4096;
// Beside rails, the socket stays urgent for this many turns after it has carried something.
constexpr int kUrgentLooks = 1000;

}  // namespace

TcpConnection::TcpConnection(Loop& loop, const ConnectionOptions& options,
                             MessageHandler on_message)
    : loop_(loop),
      regions_(options.regions),
      receives_(options.receives),
      strictness_(options.strictness),
      on_message_(std::move(on_message)) {}

TcpConnection::~TcpConnection() {
  if (fetch_slot_ != nullptr) inbox_.staging()->GiveBack(fetch_slot_);
  for (const auto& [gpu, staging] : stagings_) staging->Finish();
}

// After an error, which fails the connection, the result is null.
Staging* TcpConnection::StagingFor(Device* gpu) {
  if (gpu == nullptr) return nullptr;
  for (const auto& [known, staging] : stagings_) {
    if (known == gpu) return staging;
  }
  const absl::StatusOr<Staging*> staging = loop_.StagingFor(gpu);
  status_.Update(staging.status());
  return staging.ok() ? stagings_.emplace_back(gpu, *staging).second : nullptr;
}

Payload TcpConnection::PayloadOf(const Op& op) {
  Staging* const staging = StagingFor(op.gpu);
  const size_t bytes = op.bytes;
  return {status_.ok() ? op.local : nullptr, bytes, staging, op.region, op.tag, /*is_own=*/true};
}

[[gnu::flatten]] void TcpConnection::Post(const Op& op) {
  const uint64_t before = outbox_.added();
  ++posted_;
  if (op.code == OpCode::kPutInline ||
      (op.code == OpCode::kPut && op.bytes <= kShortPutBytes && op.gpu == nullptr)) {
    outbox_.AddPut(op, /*padded=*/op.code == OpCode::kPutInline);
  } else {
    PostOther(op);
  }
  traffic_.bytes += static_cast<int64_t>(outbox_.added() - before);
  full_ |= outbox_.copied_bytes() >= kFullCopiedBytes;
}

[[gnu::noinline]] void TcpConnection::PostOther(const Op& op) {
  using enum Frame::Kind;
  Frame frame{.key = op.remote.key, .address = op.remote.address, .extra = op.tag};
  const Payload payload = PayloadOf(op);
  if (!status_.ok()) return;
  if (op.code == OpCode::kPut || op.code == OpCode::kSend) {
    frame.kind = op.code == OpCode::kPut ? kPut : kSend;
    frame.value = op.bytes;
    if (op.code == OpCode::kSend) frame.key = static_cast<uint32_t>(op.operand);
    if (op.bytes > 0) outbox_.AddLong(frame, payload, posted_);
    if (op.code == OpCode::kSend && op.remote.address + op.bytes == op.operand)
      outbox_.Add({.kind = kSent, .key = frame.key, .extra = op.tag});
  } else if (op.code == OpCode::kFlush) {
    flushes_.push_back({posted_, outbox_.added()});
  } else if (op.code == OpCode::kGet || op.code == OpCode::kQuiet) {
    frame.kind = op.code == OpCode::kGet ? kGet : kQuiet;
    frame.value = op.bytes;
    outbox_.Add(frame);
  } else {
    frame.kind = op.code == OpCode::kStore ? kStore : op.code == OpCode::kAtomic ? kAtomic : kFetch;
    frame.detail = static_cast<uint8_t>(op.atomic);
    frame.word_bytes = static_cast<uint8_t>(op.bytes);
    frame.value = op.operand;
    if (op.code == OpCode::kFetch) frame.extra = op.expected;
    outbox_.Add(frame);
  }
  if (frame.kind == kGet || frame.kind == kFetch || frame.kind == kQuiet) {
    questions_.push_back({posted_, payload, op.remote});
    asked_bytes_ += op.bytes;
    traffic_.bytes += op.bytes;
  }
  full_ |= outbox_.added() - outbox_.sent() >= kFullUnsentBytes ||
           asked_bytes_ >= kFullAskedBytes || questions_.size() >= kFullQuestions;
}

void TcpConnection::SendMessage(absl::string_view message) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the frame has the size.
  outbox_.Add({.kind = Frame::Kind::kMessage, .value = message.size()}, message.data());
}

// Works out completed() and full().
void TcpConnection::Count() {
  if (!status_.ok()) return;
  for (; answered_ > 0; --answered_, questions_.pop_front()) {
    const Question& question = questions_.front();
    if (question.ticket != 0 && !question.to.staging->IsDone(question.ticket)) break;
    asked_bytes_ -= static_cast<int64_t>(question.to.bytes);
  }
  if (!flushes_.empty() && flushes_.front().bytes <= outbox_.sent()) {
    const uint64_t unsent = outbox_.sent() == 0 ? 0 : socket_->Unsent();
    const uint64_t departed = outbox_.sent() - std::min(unsent, outbox_.sent());
    while (!flushes_.empty() && flushes_.front().bytes <= departed) flushes_.pop_front();
  }
  completed_ = std::min({posted_ + 1, outbox_.first_unread(),
                         questions_.empty() ? UINT64_MAX : questions_.front().number,
                         flushes_.empty() ? UINT64_MAX : flushes_.front().number}) -
               1;
  full_ = outbox_.copied_bytes() >= kFullCopiedBytes ||
          outbox_.added() - outbox_.sent() >= kFullUnsentBytes || asked_bytes_ >= kFullAskedBytes ||
          questions_.size() >= kFullQuestions;
}

void TcpConnection::Push(int64_t slice) {
  if (socket_ != nullptr && writable_ && !outbox_.empty() && status_.ok()) {
    const uint64_t before = outbox_.sent();
    const absl::StatusOr<Pace> pace = outbox_.Flush(*socket_, slice);
    // Receiving finds a broken socket too, after all that the peer has sent.
    if (!absl::IsUnavailable(pace.status())) status_ = pace.status();
    writable_ = pace.value_or(Pace::kIdle) != Pace::kIdle;
    if (!writable_) ++traffic_.full_sends;
    const bool moved = outbox_.sent() != before;
    if (moved) urgent_looks_ = kUrgentLooks;
    sending_ = std::max(sending_, moved ? Pace::kMoving : pace.value_or(Pace::kIdle));
  }
  if (completed_ != posted_ || full_) Count();
}

void TcpConnection::Watch(Poller& poller) {
  if (socket_ == nullptr) return;
  if (poller.sleeps() && writable_ && outbox_.is_open()) poller.StayAwake();
  const bool urgent = !on_message_ || urgent_looks_ > 0;
  urgent_looks_ -= urgent_looks_ > 0 ? 1 : 0;
  const auto watch = [&](int16_t events, bool* ready) {
    const pollfd entry{.fd = socket_->fd(), .events = events};
    urgent ? poller.AddUrgent(entry, ready) : poller.Add(entry, ready);
  };
  if (!is_stalled_) watch(POLLIN, &inbox_.readable);
  if (!writable_) watch(POLLOUT, &writable_);
}

absl::StatusOr<Pace> TcpConnection::Progress(int64_t slice) {
  const uint64_t before = completed_;
  Push(slice);
  absl::StatusOr<Pace> pace = Pace::kIdle;
  if (socket_ != nullptr && status_.ok() && (inbox_.readable || is_stalled_)) {
    const uint64_t added = outbox_.added();
    pace = Receive(slice);
    inbox_.EndTurn();
    if (pace.value_or(Pace::kIdle) == Pace::kMoving) urgent_looks_ = kUrgentLooks;
    // A peer that has gone may have answered first.
    if (absl::IsUnavailable(pace.status()) && !inbox_.settled()) {
      is_stalled_ = true;
      pace = Pace::kIdle;
    }
    outbox_.added() != added ? Push(slice) : Count();
  }
  for (const auto& [gpu, staging] : stagings_) {
    if (!staging->status().ok()) status_.Update(staging->status());
  }
  if (!status_.ok()) return status_;
  if (!pace.ok() || completed_ != before) return pace.ok() ? Pace::kMoving : pace;
  // No descriptor tells when the bytes of a flush have left.
  const bool flushing = !flushes_.empty() && flushes_.front().bytes <= outbox_.sent();
  return std::max(
      {*pace, std::exchange(sending_, Pace::kIdle), flushing ? Pace::kPolling : Pace::kIdle});
}

bool TcpConnection::CanLetGo() {
  bool all = true;
  for (const auto& [gpu, staging] : stagings_) all &= staging->Responds(outbox_.Needs(*staging));
  return all;
}

void TcpConnection::ReleaseThose(absl::FunctionRef<bool(const Payload&)> matches) {
  outbox_.Release(matches);
  for (Inbox::Landing& landing : inbox_.landings()) {
    Payload& payload = landing.payload;
    if (payload.data == nullptr || !matches(payload)) continue;
    payload.data = nullptr;
    if (payload.is_own) continue;
    Refuse({.kind = Frame::Kind::kPut,
            .key = landing.place.key,
            .address = landing.place.address,
            .extra = payload.tag},
           Verdict::kOutOfRange);
  }
  for (Question& question : questions_) {
    if (matches(question.to)) question.to.data = nullptr;
  }
  if (!inbox_.settled()) inbox_.staging()->Finish();
  for (const Question& question : questions_) {
    if (question.ticket != 0) question.to.staging->Finish();
  }
  loop_.Nudge();
}

void TcpConnection::Release(uint64_t tag) {
  ReleaseThose([tag](const Payload& payload) { return payload.is_own && payload.tag == tag; });
}

void TcpConnection::Withdraw(const Region& region) {
  ReleaseThose([&region](const Payload& payload) { return payload.region == &region; });
}

}  // namespace mori::net
