#include "mori/net/tcp/outbox.h"

#include <algorithm>
#include <cstring>

#include "mori/base/status.h"

namespace mori::net {
namespace {

// A batch ends once it has this much.
constexpr size_t kFullHeadBytes = 16 << 10;
constexpr size_t kFullPayloadBytes = 1 << 20;
// The most parts of one send, and so the most long payloads of a batch.
constexpr size_t kMaxSentParts = 512;

}  // namespace

[[gnu::noinline]] void Outbox::Grow() { text_.resize(2 * text_end_ + kMaxInlineBytes); }

// Appends `bytes` to the open batch's head, and returns their place. After them there is room for
// kMaxInlineBytes.
inline char* Outbox::Extend(size_t bytes) {
  const size_t opening = head_ == kNone ? sizeof(HeadSize) : 0;
  if (opening > 0) head_ = text_end_;
  text_end_ += opening + bytes;
  added_ += opening + bytes;
  if (text_end_ + kMaxInlineBytes > text_.size()) [[unlikely]]
    Grow();
  return &text_[text_end_ - bytes];
}

// Lengthens the last frame, if that is a put which this one continues.
inline bool Outbox::MergePut(const RemoteAddress& to, uint64_t tag, size_t bytes, bool is_long) {
  const bool continues =
      last_put_ != kNone && next_place_ == to && last_tag_ == tag && last_is_long_ == is_long;
  next_place_ = to + static_cast<int64_t>(bytes);
  last_tag_ = tag;
  last_is_long_ = is_long;
  if (!continues) return false;
  char* const size = &text_[last_put_ + offsetof(Frame, value)];
  uint64_t total = 0;
  std::memcpy(&total, size, sizeof(total));
  total += bytes;
  std::memcpy(size, &total, sizeof(total));
  return true;
}

void Outbox::Add(const Frame& frame, const char* payload) {
  const size_t bytes = payload == nullptr ? 0 : frame.value;
  char* const place = Extend(sizeof(frame) + bytes);
  std::memcpy(place, &frame, sizeof(frame));
  std::copy_n(payload, bytes, place + sizeof(frame));
  last_put_ = kNone;
  if (text_end_ - head_ >= kFullHeadBytes) EndBatch();
}

void Outbox::AddPut(const Op& op, bool padded) {
  const size_t bytes = op.bytes;
  const bool merged = MergePut(op.remote, op.tag, bytes, /*is_long=*/false);
  char* place = Extend(merged ? bytes : sizeof(Frame) + bytes);
  if (!merged) {
    last_put_ = place - text_.data();
    // Word by word, since reading back a frame that was just written stalls the core.
    static_assert(offsetof(Frame, key) == 4 && sizeof(Frame) == 32);
    const auto write = [&place](uint64_t word) {
      std::memcpy(std::exchange(place, place + sizeof(word)), &word, sizeof(word));
    };
    write(static_cast<uint64_t>(Frame::Kind::kPut) | uint64_t{op.remote.key} << 32);
    write(op.remote.address);
    write(bytes);
    write(op.tag);
  }
  padded ? std::memcpy(place, op.local, kMaxInlineBytes) : std::memcpy(place, op.local, bytes);
  if (text_end_ - head_ >= kFullHeadBytes) EndBatch();
}

void Outbox::AddLong(Frame frame, const Payload& payload, uint64_t number) {
  const bool is_put = frame.kind == Frame::Kind::kPut;
  if (!is_put || !MergePut(frame.place(), frame.extra, payload.bytes, /*is_long=*/true)) {
    frame.is_long = 1;
    char* const place = Extend(sizeof(frame));
    std::memcpy(place, &frame, sizeof(frame));
    last_put_ = is_put ? place - text_.data() : kNone;
  }
  if (!payload.is_own) {
    answer_bytes_ += payload.bytes;
  } else if (unread_.empty() || unread_.back().end != UINT64_MAX) {
    unread_.push_back({number, UINT64_MAX});
  }
  payloads_.push_back(payload);
  added_ += payload.bytes;
  payload_bytes_ += payload.bytes;
  if (payload_bytes_ >= kFullPayloadBytes || payloads_.size() + 1 == kMaxSentParts) EndBatch();
}

[[gnu::noinline]] void Outbox::EndBatch() {
  if (head_ == kNone) return;
  const auto size = static_cast<HeadSize>(text_end_ - head_ - sizeof(HeadSize));
  std::memcpy(&text_[head_], &size, sizeof(size));
  fragments_.push_back({{.bytes = text_end_ - head_}});
  for (const Payload& payload : payloads_) fragments_.push_back({payload});
  if (!unread_.empty()) unread_.back().end = std::min(unread_.back().end, added_);
  payloads_.clear();
  payload_bytes_ = 0;
  head_ = last_put_ = kNone;
}

// Starts to copy the next payloads that are on a GPU into slots.
void Outbox::Stage() {
  char* next = nullptr;
  Fragment* last = nullptr;  // the fragment that has the slot being filled
  for (; looked_ < fragments_.size(); ++looked_) {
    Fragment& fragment = fragments_[looked_];
    const Payload& payload = fragment.payload;
    if (payload.staging == nullptr) continue;
    if (payload.staging->room() == 0) return;
    if (last != nullptr && last->payload.staging == payload.staging &&
        Staging::PlaceFor(next, payload.data) + payload.bytes <= last->slot + Staging::kSlotBytes) {
      fragment.slot = std::exchange(last->slot, nullptr);
    } else {
      next = fragment.slot =
          slots_ < payload.staging->slots_ahead() ? payload.staging->Take() : nullptr;
      if (next == nullptr) return;
      ++slots_;
    }
    fragment.staged = Staging::PlaceFor(next, payload.data);
    payload.staging->Copy(fragment.staged, payload.data, static_cast<int64_t>(payload.bytes));
    fragment.ticket = payload.staging->ticket();
    next = fragment.staged + payload.bytes;
    last = &fragment;
  }
}

// Gives all slots back. Their payloads are staged again when they are next.
void Outbox::Unstage() {
  for (; looked_ > 0; --looked_) {
    Fragment& fragment = fragments_[looked_ - 1];
    fragment.staged = nullptr;
    if (fragment.slot != nullptr)
      fragment.payload.staging->GiveBack(std::exchange(fragment.slot, nullptr));
  }
  slots_ = 0;
}

absl::StatusOr<Pace> Outbox::Flush(Socket& socket, size_t most) {
  EndBatch();
  Stage();
  iovec parts[kMaxSentParts];
  size_t count = 0;
  size_t total = 0;
  bool crowds = false;  // whether it has slots that others may need
  for (size_t text = text_sent_; count < fragments_.size() && count < kMaxSentParts && total < most;
       ++count) {
    const Fragment& fragment = fragments_[count];
    const Payload& payload = fragment.payload;
    if (payload.staging != nullptr) {
      MORI_RETURN_IF_ERROR(payload.staging->status());
      crowds |= payload.staging->scarce();
      if (fragment.staged == nullptr || !payload.staging->IsDone(fragment.ticket)) {
        // A head that went without its first payload would cost a packet for nothing.
        if (count > 0 && fragments_[count - 1].payload.data == nullptr)
          total -= parts[--count].iov_len;
        break;
      }
    }
    char* const data = payload.staging != nullptr ? fragment.staged : payload.data;
    parts[count] = {data == nullptr ? &text_[std::exchange(text, text + payload.bytes)] : data,
                    std::min(payload.bytes, most - total)};
    total += parts[count].iov_len;
  }
  if (count == 0) return Pace::kPolling;
  // The GPU fills the next slots while the socket takes these.
  if (looked_ > count && fragments_[looked_ - 1].payload.staging != nullptr)
    fragments_[looked_ - 1].payload.staging->Start();
  MORI_ASSIGN_OR_RETURN(const size_t sent, socket.Send({parts, count}));
  Advance(sent);
  if (sent < total && crowds) {
    Unstage();
  } else {
    Stage();
  }
  return sent == total ? Pace::kMoving : Pace::kIdle;
}

void Outbox::Advance(size_t bytes) {
  sent_ += bytes;
  while (!unread_.empty() && unread_.front().end <= sent_) unread_.pop_front();
  while (bytes > 0) {
    Fragment& fragment = fragments_.front();
    Payload& payload = fragment.payload;
    const size_t taken = std::min(bytes, payload.bytes);
    if (payload.data != nullptr && !payload.is_own) answer_bytes_ -= taken;
    payload.data == nullptr ? void(text_sent_ += taken) : void(payload.data += taken);
    if (fragment.staged != nullptr) fragment.staged += taken;
    bytes -= taken;
    payload.bytes -= taken;
    if (payload.bytes > 0) break;
    if (fragment.slot != nullptr) {
      payload.staging->GiveBack(fragment.slot);
      --slots_;
    }
    fragments_.pop_front();
    --looked_;
  }
  if (text_sent_ == 0 || text_sent_ < text_end_ - text_sent_) return;
  std::memmove(text_.data(), text_.data() + text_sent_, text_end_ - text_sent_);
  text_end_ -= std::exchange(text_sent_, 0);
}

bool Outbox::Needs(const Staging& staging) const {
  const auto needs = [&](const Payload& payload) { return payload.staging == &staging; };
  return std::ranges::any_of(payloads_, needs) ||
         std::ranges::any_of(fragments_, needs, &Fragment::payload);
}

void Outbox::Release(absl::FunctionRef<bool(const Payload&)> matches) {
  EndBatch();
  for (Fragment& fragment : fragments_) {
    Payload& payload = fragment.payload;
    if (payload.data == nullptr || !fragment.kept.empty() || !matches(payload)) continue;
    fragment.kept.resize(payload.bytes);
    if (payload.staging == nullptr) {
      std::memcpy(fragment.kept.data(), payload.data, payload.bytes);
    } else {
      Unstage();
      payload.staging->Read(fragment.kept.data(), payload.data, std::ssize(fragment.kept));
      // Flush() finds a GPU that has failed, and sends nothing in the payload's place.
      if (!payload.staging->status().ok()) continue;
    }
    payload = {.data = fragment.kept.data(), .bytes = payload.bytes, .is_own = payload.is_own};
  }
}

}  // namespace mori::net
