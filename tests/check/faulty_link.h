// A link between nodes that changes, reorders or delays the frames that it sends.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <thread>

#include "mori/base/status.h"
#include "mori/net/tcp/frame.h"
#include "mori/net/tcp/socket.h"

namespace mori::testing {

enum class LinkFault : uint8_t { kNone, kCorrupt, kReorder, kDelay };

// Send() blocks until the socket has taken all whole batches, so only one end of a link may be one.
class FaultyLink final : public net::Socket {
 public:
  // `fault_now` is asked for each frame.
  FaultyLink(Fd fd, LinkFault (*fault_now)()) : Socket(std::move(fd)), fault_now_(fault_now) {}

  absl::StatusOr<size_t> Send(std::span<const iovec> parts) override {
    const size_t before = pending_.size();
    for (const iovec& part : parts)
      pending_.append(static_cast<const char*>(part.iov_base), part.iov_len);
    const size_t taken = pending_.size() - before;
    for (Frames frames = TakeBatch(); !frames.empty(); frames = TakeBatch()) {
      for (const auto& [frame, payload] : frames) MORI_RETURN_IF_ERROR(Forward(frame, payload));
    }
    return taken;
  }

 private:
  using Frame = net::Frame;
  using Frames = std::vector<std::pair<Frame, std::string>>;

  // The frames of the next batch with their payloads, or none until all of it is there.
  Frames TakeBatch() {
    net::HeadSize size = 0;
    if (pending_.size() >= sizeof(size)) std::memcpy(&size, pending_.data(), sizeof(size));
    const size_t head_end = sizeof(size) + size;
    size_t end = head_end;
    Frames frames;
    for (size_t at = sizeof(size); at < head_end && end <= pending_.size();) {
      Frame frame;
      std::memcpy(&frame, &pending_[std::exchange(at, at + sizeof(frame))], sizeof(frame));
      size_t& from = frame.is_long != 0 ? end : at;
      const size_t bytes = frame.has_payload() ? frame.value : 0;
      frames.emplace_back(frame, pending_.substr(std::exchange(from, from + bytes), bytes));
    }
    if (end > pending_.size()) return {};
    pending_.erase(0, end);
    return frames;
  }

  // Sends the frame as a batch of its own.
  absl::Status Forward(Frame frame, std::string payload) {
    const LinkFault fault = fault_now_();
    const bool adds = AtomicOp{frame.detail} == AtomicOp::kAdd &&
                      (frame.kind == Frame::Kind::kAtomic || frame.kind == Frame::Kind::kFetch);
    const bool is_flag =
        frame.kind == Frame::Kind::kStore || (frame.kind == Frame::Kind::kAtomic && !adds);
    // Short puts may be the library's own words, which it would refuse.
    if (fault == LinkFault::kCorrupt && payload.size() >= 256) payload[payload.size() / 2] ^= 16;
    if (fault == LinkFault::kCorrupt && adds) frame.value ^= 16;
    frame.is_long = payload.empty() ? 0 : 1;
    const net::HeadSize size = sizeof(frame);
    const std::string bytes = std::string(reinterpret_cast<const char*>(&size), sizeof(size)) +
                              std::string(reinterpret_cast<const char*>(&frame), size) + payload;
    if (fault == LinkFault::kDelay && is_flag) {
      // Only the first of the process's links to come here is slow.
      static const FaultyLink* const kSlow = this;
      if (this == kSlow) std::this_thread::sleep_for(std::chrono::milliseconds(250));
    }
    if (fault == LinkFault::kReorder && frame.kind == Frame::Kind::kPut) {
      held_ += bytes;
      return absl::OkStatus();
    }
    MORI_RETURN_IF_ERROR(SendAll(bytes));
    if (!is_flag || held_.empty()) return absl::OkStatus();
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return SendAll(std::exchange(held_, ""));
  }

  absl::Status SendAll(absl::string_view bytes) {
    for (; !bytes.empty(); std::this_thread::yield()) {
      const iovec part{const_cast<char*>(bytes.data()), bytes.size()};
      MORI_ASSIGN_OR_RETURN(const size_t sent, Socket::Send({&part, 1}));
      bytes.remove_prefix(sent);
    }
    return absl::OkStatus();
  }

  LinkFault (*fault_now_)();
  std::string pending_;  // the start of a batch
  std::string held_;     // puts that the next flag overtakes
};

}  // namespace mori::testing
