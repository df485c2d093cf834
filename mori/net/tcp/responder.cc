// What comes from the peer of a TcpConnection: its requests, and its answers to this side's.
#include <cstring>

#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/net/tcp/connection.h"

namespace mori::net {
namespace {

// The most of an answer that is copied, and not pointed to.
constexpr uint64_t kShortAnswerBytes = 256;
// A peer that keeps asking and reads no answers is not heard beyond this many bytes of them. A peer
// that holds back while it is full() never gets near.
constexpr size_t kMaxOwedBytes = 64 << 20;
constexpr size_t kMaxOwedCopiedBytes = 4 << 20;

absl::Status MalformedRequest() { return InvalidArgument("it has sent a malformed request"); }

template <class Word>
uint64_t ChangeOnHost(const Frame& frame, char* place) {
  auto* const word = reinterpret_cast<Word*>(place);
  CpuLane::FlushWrites();  // a long copy may have used streaming stores
  if (frame.kind != Frame::Kind::kStore)
    return CpuLane::Atomic<Word>(AtomicOp{frame.detail}, word, frame.value, frame.extra);
  CpuLane::StoreRelease(word, frame.value);
  return 0;
}

}  // namespace

absl::StatusOr<Pace> TcpConnection::Receive(int64_t slice) {
  const uint64_t start = inbox_.received();
  bool moved = false;
  is_stalled_ = false;
  for (Frame frame; status_.ok();) {
    const char* payload = nullptr;
    const bool lands = !inbox_.landings().empty();
    if (inbox_.has_frame()) {
      MORI_RETURN_IF_ERROR(inbox_.Peek(frame, payload));
      // A run of long payloads is read together, and all of it before any other frame's turn.
      absl::StatusOr<bool> taken = false;
      if (!lands || frame.is_long != 0) taken = Take(frame, payload);
      MORI_RETURN_IF_ERROR(taken.status());
      if (*taken) {
        inbox_.Pop(frame);
        moved = true;
        continue;
      }
      is_stalled_ = !lands;
      if (is_stalled_) break;
    }
    if (inbox_.received() - start >= static_cast<uint64_t>(slice)) {
      inbox_.readable = true;  // so that what is in the buffer is taken too
      return Pace::kMoving;
    }
    MORI_ASSIGN_OR_RETURN(const bool more,
                          lands ? inbox_.Land(*socket_) : inbox_.ReadHead(*socket_));
    if (!more) {
      is_stalled_ = lands && inbox_.lacks_slot();
      break;
    }
    moved = true;
    for (; landing_ > 0 && inbox_.landings().empty(); --landing_) {
      Question& question = questions_[answered_++];
      if (question.to.staging != nullptr) question.ticket = question.to.staging->ticket();
    }
  }
  if (moved || inbox_.received() != start) return Pace::kMoving;
  // Whatever ends a stall moves too: the staging, another connection, or this one's sending.
  return Pace::kIdle;
}

absl::StatusOr<bool> TcpConnection::Take(const Frame& frame, const char* payload) {
  using enum Frame::Kind;
  if (frame.kind == kAnswer) return TakeAnswer(frame, payload);
  if (outbox_.answer_bytes() > kMaxOwedBytes || outbox_.copied_bytes() > kMaxOwedCopiedBytes)
    return false;
  switch (frame.kind) {
    case kPut:
    case kSend:
    case kSent:
      return ServeWrite(frame, payload);
    case kGet:
      return ServeGet(frame);
    case kQuiet:
      if (!inbox_.settled()) return false;
      outbox_.Add({.kind = kAnswer});
      return true;
    case kRefusal:
      MORI_RETURN_IF_ERROR(
          CheckRange("a verdict", frame.detail, 1, static_cast<int>(Verdict::kAfterRefusal)));
      refusals_.push_back({frame.extra, frame.place(), Verdict{frame.detail}});
      return true;
    case kMessage:
      if (!on_message_) return MalformedRequest();
      MORI_RETURN_IF_ERROR(on_message_({payload, frame.value}));
      return true;
    default:
      return ServeWord(frame);
  }
}

bool TcpConnection::TakePayload(const Frame& frame, const Payload& to, const char* payload) {
  if (frame.is_long == 0) return inbox_.Write(to, payload);
  if (!inbox_.CanWrite(to.staging)) return false;
  inbox_.Expect({to, frame.place()});
  return true;
}

absl::StatusOr<bool> TcpConnection::TakeAnswer(const Frame& frame, const char* payload) {
  const Verdict verdict{frame.detail};
  const size_t index = answered_ + landing_;
  if (index == questions_.size() || verdict > Verdict::kAfterRefusal ||
      frame.value != (verdict == Verdict::kDone ? questions_[index].to.bytes : 0)) {
    return InvalidArgument("it has sent an answer that was not asked for");
  }
  Question& question = questions_[index];
  if (verdict != Verdict::kDone) {
    refusals_.push_back({question.to.tag, question.place, verdict, /*reads=*/true});
  } else if (!TakePayload(frame, question.to, payload)) {
    return false;
  } else if (question.to.staging != nullptr) {
    question.ticket = question.to.staging->ticket();
  }
  ++(frame.is_long != 0 ? landing_ : answered_);
  return true;
}

Place TcpConnection::Find(const Frame& frame, uint64_t bytes) const {
  if (regions_ == nullptr) return {Verdict::kUnknownKey};
  using enum RegionTable::Use;
  return regions_->Find(frame.place(), bytes,
                        frame.kind == Frame::Kind::kGet ? kPeerReads : kPeerWrites);
}

std::optional<Place> TcpConnection::Admit(const Frame& frame, Place place) const {
  const bool signals = frame.kind != Frame::Kind::kPut && frame.kind != Frame::Kind::kGet;
  if (strictness_ < (signals ? Strictness::kSignals : Strictness::kAll)) return place;
  if (has_refused_) return Place{Verdict::kAfterRefusal};
  // Earlier gets take their bytes from memory as those are sent.
  if (frame.kind != Frame::Kind::kGet && outbox_.answer_bytes() > 0) return std::nullopt;
  return place;
}

void TcpConnection::Refuse(const Frame& frame, Verdict verdict) {
  const bool answers = frame.kind == Frame::Kind::kGet || frame.kind == Frame::Kind::kFetch;
  has_refused_ |= !answers || strictness_ == Strictness::kAll;
  outbox_.Add({.kind = answers ? Frame::Kind::kAnswer : Frame::Kind::kRefusal,
               .detail = static_cast<uint8_t>(verdict),
               .key = frame.key,
               .address = frame.address,
               .extra = frame.extra});
}

Payload TcpConnection::PayloadOf(const Place& place, size_t bytes, uint64_t tag) {
  Staging* const staging = place.region == nullptr ? nullptr : StagingFor(place.region->gpu());
  return {status_.ok() ? place.data : nullptr, bytes, staging, place.region, tag};
}

absl::StatusOr<bool> TcpConnection::ServeWrite(const Frame& frame, const char* payload) {
  const bool is_put = frame.kind == Frame::Kind::kPut;
  const uint64_t bytes = frame.has_payload() ? frame.value : 0;
  std::optional<Place> place = Admit(frame, is_put ? Find(frame, bytes) : Place());
  if (!is_put && place && place->verdict == Verdict::kDone) {
    if (receives_ == nullptr || !Fits(frame.address, bytes, frame.key)) return MalformedRequest();
    place = receives_->Match(frame.key);
    if (place && place->data != nullptr) place->data += frame.address;
  }
  if (!place) return false;
  if (place->verdict != Verdict::kDone) {
    if (frame.is_long != 0) inbox_.Expect({{.bytes = bytes}});
    Refuse(frame, place->verdict);
    return true;
  }
  if (frame.has_payload())
    return TakePayload(frame, PayloadOf(*place, bytes, frame.extra), payload);
  if (!inbox_.settled()) return false;
  receives_->Complete(frame.key);
  return true;
}

absl::StatusOr<bool> TcpConnection::ServeGet(const Frame& frame) {
  if (frame.value == 0 || frame.value > kMaxOpBytes) return MalformedRequest();
  if (!inbox_.settled()) return false;
  const Place place = *Admit(frame, Find(frame, frame.value));
  const Payload from = PayloadOf(place, frame.value, 0);
  const Frame answer{.kind = Frame::Kind::kAnswer, .value = frame.value};
  if (from.data == nullptr) {
    Refuse(frame, place.verdict);
  } else if (from.staging == nullptr && from.bytes <= kShortAnswerBytes) {
    outbox_.Add(answer, from.data);
  } else {
    outbox_.AddLong(answer, from, 0);
  }
  return true;
}

// Returns whether the word's device op has been posted, and for a kFetch whether it is done.
bool TcpConnection::ChangeOnGpu(const Frame& frame, char* word, Staging& staging, uint64_t& old) {
  const bool fetches = frame.kind == Frame::Kind::kFetch;
  if (fetch_slot_ == nullptr) {
    char* const slot = fetches ? staging.Take() : nullptr;
    const bool posted =
        (!fetches || slot != nullptr) && inbox_.AddDeviceOp(staging, [&](auto& ops) {
          frame.kind == Frame::Kind::kStore
              ? ops.Store(word, frame.word_bytes, frame.value)
              : ops.Atomic(AtomicOp{frame.detail}, word, frame.word_bytes, frame.value, frame.extra,
                           reinterpret_cast<uint64_t*>(slot));
        });
    if (!posted && slot != nullptr) staging.GiveBack(slot);
    if (!posted || !fetches) return posted;
    fetch_slot_ = slot;
  }
  if (!inbox_.settled()) return false;
  old = CpuLane::Load(reinterpret_cast<uint64_t*>(fetch_slot_));
  staging.GiveBack(std::exchange(fetch_slot_, nullptr));
  return true;
}

absl::StatusOr<bool> TcpConnection::ServeWord(const Frame& frame) {
  const bool fetches = frame.kind == Frame::Kind::kFetch;
  const AtomicOp op{frame.detail};
  const bool known = op >= AtomicOp::kAdd && op <= AtomicOp::kCompareSwap &&
                     (fetches || op != AtomicOp::kCompareSwap);
  const size_t bytes = frame.word_bytes;
  if ((bytes != 4 && bytes != 8) || (frame.kind != Frame::Kind::kStore && !known))
    return MalformedRequest();
  uint64_t old = 0;
  if (fetch_slot_ != nullptr) {
    // An atomic that has started has happened, also if its region has gone since.
    if (!ChangeOnGpu(frame, nullptr, *inbox_.staging(), old)) return false;
  } else {
    std::optional<Place> place = Admit(frame, Find(frame, bytes));
    if (!place) return false;
    if (reinterpret_cast<uintptr_t>(place->data) % bytes != 0) place = {Verdict::kMisaligned};
    const Payload word = PayloadOf(*place, bytes, 0);
    if (word.data == nullptr) {
      Refuse(frame, place->verdict);
      return true;
    }
    if (word.staging != nullptr ? !ChangeOnGpu(frame, word.data, *word.staging, old)
                                : !inbox_.settled()) {
      return false;
    }
    if (word.staging == nullptr)
      old = bytes == 8 ? ChangeOnHost<uint64_t>(frame, word.data)
                       : ChangeOnHost<uint32_t>(frame, word.data);
    if (place->region->signalled != nullptr) *place->region->signalled = true;
  }
  if (fetches)
    outbox_.Add({.kind = Frame::Kind::kAnswer, .value = bytes}, reinterpret_cast<char*>(&old));
  return true;
}

}  // namespace mori::net
