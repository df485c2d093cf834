#include "mori/net/tcp/inbox.h"

#include <algorithm>
#include <cstring>

#include "mori/base/status.h"

namespace mori::net {
namespace {

// What is read beyond the known bytes may be a long payload, which is then copied once more.
constexpr size_t kAheadBytes = 4 << 10;
constexpr size_t kMaxReadParts = 512;

// Where the payloads go that nobody wants.
std::span<char> Bin() {
  static thread_local std::vector<char> bin(64 << 10);
  return bin;
}

}  // namespace

absl::StatusOr<size_t> Inbox::Read(const Socket& socket, std::span<iovec> parts, size_t ahead) {
  if (!readable) return 0;
  size_t wanted = 0;
  for (const iovec& part : parts.first(parts.size() - 1)) wanted += part.iov_len;
  parts.back() = {buffer_.data() + end_, ahead};
  MORI_ASSIGN_OR_RETURN(const size_t got, socket.Receive(parts));
  readable = got == wanted + ahead;
  received_ += got;
  end_ += got - std::min(got, wanted);
  return std::min(got, wanted);
}

absl::StatusOr<bool> Inbox::ReadHead(const Socket& socket) {
  while (true) {
    HeadSize size = 0;
    if (end_ - begin_ >= sizeof(size)) {
      std::memcpy(&size, &buffer_[begin_], sizeof(size));
      MORI_RETURN_IF_ERROR(CheckRange("a batch's head", size, sizeof(Frame), kMaxHeadBytes));
    }
    const size_t whole = sizeof(size) + size;
    // The head stays while its long payloads are read, so what is read beyond those needs room too.
    const size_t room = whole + kAheadBytes;
    if (begin_ == end_ || begin_ + room > buffer_.size()) {
      std::copy(buffer_.data() + begin_, buffer_.data() + end_, buffer_.data());
      end_ -= std::exchange(begin_, 0);
      next_ = head_end_ = 0;
      if (buffer_.size() < room) buffer_.resize(room + kAheadBytes);
    }
    if (end_ - begin_ >= whole) {
      next_ = begin_ + sizeof(size);
      begin_ = head_end_ = begin_ + whole;
      return true;
    }
    if (!readable) return false;
    iovec only[1];
    MORI_RETURN_IF_ERROR(Read(socket, only, begin_ + room - end_).status());
  }
}

absl::Status Inbox::Peek(Frame& frame, const char*& payload) const {
  if (head_end_ - next_ >= sizeof(frame)) {
    std::memcpy(&frame, &buffer_[next_], sizeof(frame));
    payload = buffer_.data() + next_ + sizeof(frame);
    const bool may_be_long = frame.kind < Frame::Kind::kMessage && frame.value > 0;
    if (frame.kind >= Frame::Kind::kPut && frame.kind <= Frame::Kind::kRefusal &&
        (frame.is_long == 0 || may_be_long) &&
        ShortBytes(frame) <= std::min<size_t>(head_end_ - next_ - sizeof(frame), kMaxOpBytes)) {
      return absl::OkStatus();
    }
  }
  return InvalidArgument("it has sent a malformed frame");
}

bool Inbox::CanWrite(const Staging* staging) const {
  return staging == nullptr || staging == staging_ || (landings_.empty() && settled());
}

void Inbox::Expect(const Landing& landing) {
  if (Staging* const staging = landing.payload.staging) NoteStaged(*staging);
  landings_.push_back(landing);
}

void Inbox::NoteStaged(Staging& staging) {
  if (staging_ != &staging) EndTurn();
  staging_ = &staging;
  ticket_ = staging.ticket();
}

void Inbox::EndTurn() {
  if (slot_ != nullptr) staging_->GiveBack(std::exchange(slot_, nullptr));
}

std::span<char> Inbox::Reserve(Staging& staging, const char* to, size_t bytes,
                               bool may_change_slot) {
  bytes = std::min<size_t>(bytes, kMaxOpBytes);
  if (slot_ == nullptr || Staging::PlaceFor(slot_next_, to) + bytes > slot_ + Staging::kSlotBytes) {
    if (!may_change_slot) return {};
    EndTurn();
    slot_next_ = slot_ = staging.Take();
    if (slot_ == nullptr) return {};
  }
  char* const place = Staging::PlaceFor(slot_next_, to);
  slot_next_ = place + bytes;
  return {place, bytes};
}

bool Inbox::Write(const Payload& to, const char* from) {
  if (to.data == nullptr || to.bytes == 0) return true;
  if (to.staging == nullptr) {
    std::memcpy(to.data, from, to.bytes);
    return true;
  }
  if (uint64_t word = 0; to.bytes == 8 && reinterpret_cast<uintptr_t>(to.data) % 8 == 0) {
    std::memcpy(&word, from, sizeof(word));
    return AddDeviceOp(*to.staging, [&](DeviceOpQueue& ops) { ops.CopyWord(to.data, word); });
  }
  if (!CanWrite(to.staging) || to.staging->room() == 0) return false;
  NoteStaged(*to.staging);
  const std::span<char> place = Reserve(*to.staging, to.data, to.bytes, /*may_change_slot=*/true);
  if (place.empty()) return false;
  std::memcpy(place.data(), from, to.bytes);
  to.staging->Copy(to.data, place.data(), std::ssize(place));
  NoteStaged(*to.staging);
  return true;
}

// Fills the start of `parts` from the buffer, and leaves the rest of them in `parts`.
size_t Inbox::TakeBuffered(std::span<iovec>& parts) {
  const size_t before = begin_;
  while (begin_ < end_ && parts.size() > 1) {
    iovec& part = parts.front();
    const size_t bytes = std::min(part.iov_len, end_ - begin_);
    std::memcpy(part.iov_base, &buffer_[std::exchange(begin_, begin_ + bytes)], bytes);
    part = {static_cast<char*>(part.iov_base) + bytes, part.iov_len - bytes};
    if (part.iov_len == 0) parts = parts.subspan(1);
  }
  return begin_ - before;
}

absl::StatusOr<bool> Inbox::Land(const Socket& socket) {
  lacks_slot_ = false;
  if (begin_ == end_ && !readable) return false;
  std::span<char> places[kMaxReadParts];
  iovec all[kMaxReadParts + 1];
  size_t count = 0;
  bool covers_all = true;
  for (int copies = 0; covers_all && count < landings_.size();) {
    const Payload& payload = landings_[count].payload;
    std::span<char> place(payload.data, payload.data == nullptr ? 0 : payload.bytes);
    if (payload.data == nullptr) {
      place = Bin().first(std::min(payload.bytes, Bin().size()));
    } else if (payload.staging != nullptr) {
      place = copies < payload.staging->room()
                  ? Reserve(*payload.staging, payload.data, payload.bytes, copies == 0)
                  : std::span<char>();
      ++copies;
    }
    covers_all = place.size() == payload.bytes && count + 1 < kMaxReadParts;
    if (place.empty()) break;
    places[count] = place;
    all[count++] = {place.data(), place.size()};
  }
  lacks_slot_ = count == 0;
  if (lacks_slot_) return false;
  std::span<iovec> parts(all, count + 1);
  size_t got = TakeBuffered(parts);
  if (parts.size() > 1) {
    begin_ = end_ = head_end_;
    MORI_ASSIGN_OR_RETURN(const size_t read, Read(socket, parts, covers_all ? kAheadBytes : 0));
    got += read;
  }
  const bool moved = got > 0;
  for (const std::span<char>* place = places; got > 0; ++place) {
    Payload& payload = landings_.front().payload;
    const size_t bytes = std::min(got, place->size());
    if (payload.data != nullptr && payload.staging != nullptr) {
      payload.staging->Copy(payload.data, place->data(), static_cast<int64_t>(bytes));
      NoteStaged(*payload.staging);
    }
    if (payload.data != nullptr) payload.data += bytes;
    got -= bytes;
    payload.bytes -= bytes;
    if (payload.bytes == 0) landings_.pop_front();
  }
  return moved;
}

}  // namespace mori::net
