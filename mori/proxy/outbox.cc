#include "mori/proxy/outbox.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "mori/base/status.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

constexpr size_t kInlineBytes = queue::ProxyCommand::kInlineBytes;
constexpr size_t kMaxParts = 512;
// The most that one Flush() sends. More would keep the proxy from its other conduits.
constexpr size_t kMaxBytes = 2 << 20;

}  // namespace

// Appends `bytes` to `text_`, and returns their place. After them, there is room for all the inline
// bytes of a command.
inline char* Outbox::Extend(size_t bytes) {
  const size_t end = text_end_ + bytes;
  if (end + kInlineBytes > text_.size()) text_.resize(2 * end + kInlineBytes);
  if (fragments_.empty() || fragments_.back().data != nullptr) fragments_.emplace_back();
  fragments_.back().bytes += bytes;
  return &text_[std::exchange(text_end_, end)];
}

// Starts a put of `bytes`, or extends the last put if this one is adjacent. Returns the place for
// the first `copied` of the bytes.
inline char* Outbox::StartPut(uint64_t address, uint64_t bytes, size_t copied) {
  // Symmetric memories never have adjacent addresses, so a merged put stays within one.
  if (std::exchange(next_address_, address + bytes) == address && open_put_ != kNoPut) {
    char* const size = &text_[open_put_ + offsetof(Frame, value)];
    uint64_t total = 0;
    std::memcpy(&total, size, sizeof(total));
    total += bytes;
    std::memcpy(size, &total, sizeof(total));
    return copied == 0 ? &text_[text_end_] : Extend(copied);
  }
  open_put_ = text_end_;
  char* const frame = Extend(sizeof(Frame) + copied);
  // Field by field, since reading back a frame that was just written stalls the core.
  std::memset(frame, 0, sizeof(Frame));
  frame[offsetof(Frame, kind)] = static_cast<char>(Frame::Kind::kPut);
  std::memcpy(frame + offsetof(Frame, address), &address, sizeof(address));
  std::memcpy(frame + offsetof(Frame, value), &bytes, sizeof(bytes));
  return frame + sizeof(Frame);
}

size_t Outbox::bytes() const {
  size_t total = 0;
  for (const Fragment& fragment : fragments_) total += fragment.bytes;
  return total;
}

void Outbox::Add(const Frame& frame) {
  open_put_ = kNoPut;
  std::memcpy(Extend(sizeof(frame)), &frame, sizeof(frame));
}

void Outbox::AddPut(uint64_t address, std::span<const char> bytes) {
  std::ranges::copy(bytes, StartPut(address, bytes.size(), bytes.size()));
}

void Outbox::AddPut(const queue::ProxyCommand& command, size_t bytes) {
  std::memcpy(StartPut(command.address, bytes, bytes), command.words, kInlineBytes);
}

void Outbox::AddLongPut(uint64_t address, std::span<const char> memory, bool staged,
                        Ticket ticket) {
  StartPut(address, memory.size(), 0);
  AddMemory(memory, staged, ticket);
}

void Outbox::AddMemory(std::span<const char> memory, bool staged, Ticket ticket) {
  fragments_.push_back({memory.data(), memory.size(), ticket, staged});
}

// Fills a new batch from the fragment `first` on. It cuts the last fragment to fit.
void Outbox::Stage(size_t first, Staging& staging) {
  last_batch_ = staging.NewBatch();
  for (size_t i = first; i < fragments_.size() && i < first + kMaxParts; ++i) {
    if (!fragments_[i].staged) continue;
    const char* const data = fragments_[i].data;
    const std::span<char> copy = staging.Stage({data, fragments_[i].bytes});
    if (copy.size() == fragments_[i].bytes) {
      fragments_[i].on_stage = copy.data();
      fragments_[i].batch = last_batch_;
      continue;
    }
    if (copy.empty()) break;
    fragments_[i].data += copy.size();
    fragments_[i].bytes -= copy.size();
    fragments_[i].batch = 0;
    fragments_.insert(fragments_.begin() + static_cast<int64_t>(i),
                      {data, copy.size(), {}, true, {}, copy.data(), last_batch_});
    break;
  }
  staging.Start();
}

absl::StatusOr<size_t> Outbox::Flush(Conduit& conduit, Staging& staging) {
  const bool has_stage = last_batch_ == staging.batch();
  iovec parts[kMaxParts];
  size_t count = 0;
  size_t total = 0;
  size_t text = text_sent_;
  uint64_t oldest = 0;  // the oldest of the batches in `parts`
  for (; count < fragments_.size() && count < kMaxParts && total < kMaxBytes; ++count) {
    if (fragments_[count].staged && !staging.Holds(fragments_[count].batch)) {
      if (oldest != 0) break;
      Stage(count, staging);
    }
    const Fragment& fragment = fragments_[count];
    if (fragment.staged) oldest = oldest == 0 ? fragment.batch : std::min(oldest, fragment.batch);
    const char* const data = fragment.staged ? fragment.on_stage : fragment.data;
    parts[count] = {const_cast<char*>(data == nullptr ? &text_[text] : data),
                    std::min(fragment.bytes, kMaxBytes - total)};
    if (data == nullptr) text += fragment.bytes;
    total += parts[count].iov_len;
  }
  MORI_RETURN_IF_ERROR(staging.Finish());
  // The GPU fills the next batch while the link takes this one, unless other paths would spoil it.
  if (has_stage && oldest == staging.batch() && count < fragments_.size() &&
      fragments_[count].staged && !staging.Holds(fragments_[count].batch)) {
    Stage(count, staging);
  }
  absl::StatusOr<size_t> sent = [&] {
    const Unwatched unwatched;
    return conduit.Send({parts, count});
  }();
  MORI_RETURN_IF_ERROR(staging.Finish());  // no device op outlasts a step
  if (sent.value_or(0) > 0) Advance(*sent);
  return sent;
}

void Outbox::Advance(size_t bytes) {
  open_put_ = kNoPut;
  while (bytes > 0) {
    Fragment& fragment = fragments_.front();
    const size_t taken = std::min(bytes, fragment.bytes);
    fragment.data == nullptr ? void(text_sent_ += taken) : void(fragment.data += taken);
    if (fragment.on_stage != nullptr) fragment.on_stage += taken;
    bytes -= taken;
    fragment.bytes -= taken;
    if (fragment.bytes > 0) break;
    if (fragment.ticket.ring != nullptr) fragment.ticket.ring->Release(fragment.ticket.number);
    fragments_.pop_front();
  }
  if (text_sent_ == 0 || text_sent_ < text_end_ - text_sent_) return;
  std::memmove(text_.data(), text_.data() + text_sent_, text_end_ - text_sent_);
  text_end_ -= std::exchange(text_sent_, 0);
}

void Outbox::LetGo(std::span<const char> memory, Staging& staging) {
  for (Fragment& fragment : fragments_) {
    const auto offset =
        reinterpret_cast<uintptr_t>(fragment.data) - reinterpret_cast<uintptr_t>(memory.data());
    if (fragment.data == nullptr || !fragment.copy.empty() || offset >= memory.size()) continue;
    fragment.copy.resize(fragment.bytes);
    if (std::exchange(fragment.staged, false)) {
      staging.Read(fragment.copy.data(), {fragment.data, fragment.bytes});
    } else {
      const Unwatched unwatched;
      std::memcpy(fragment.copy.data(), fragment.data, fragment.bytes);
    }
    fragment.data = fragment.copy.data();
  }
}

void Outbox::Drop() {
  size_t bytes = 0;
  for (const Fragment& fragment : fragments_) bytes += fragment.bytes;
  Advance(bytes);
}

}  // namespace mori::proxy
