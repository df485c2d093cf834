// The target's end of a stream link. It trusts nothing of a request.
#pragma once

#include "mori/transport/stream_frames.h"

namespace mori::transport {

class StreamTarget final : public LinkTarget {
 public:
  explicit StreamTarget(const Fd& socket) : pipe_(socket) {}

  absl::StatusOr<Pace> Progress(int64_t slice) override;
  void AddPollEntries(std::vector<pollfd>& entries) override;
  AccessOffer Grant(const std::shared_ptr<Buffer>& buffer) override;
  void Withdraw(const Buffer& buffer) override;
  void Close() override;
  bool Fenced() const override { return true; }

  bool Has(const Buffer& buffer) const { return granted_.contains(buffer.key()); }
  const std::map<uint64_t, std::shared_ptr<Buffer>>& granted() const { return granted_; }

 private:
  // A request that has been read, and not yet answered.
  struct Task {
    Request request;
    Verdict verdict = Verdict::kDone;
    Cargo cargo;  // of a read, or the word of an atomic
    uint64_t landing = 0;
    Copier* copier = nullptr;  // while a GPU is at an atomic
    Copier::Ticket ticket = 0;
  };
  enum class Stage : uint8_t { kRequest, kExtents, kCargo };

  // These return whether they have got on.
  absl::StatusOr<bool> ReadRequest();
  absl::StatusOr<bool> Answer(Task& task);
  absl::StatusOr<std::optional<uint64_t>> RunAtomic(Task& task);
  absl::Status Accept(std::span<const Extent> extents);
  Verdict Judge(const Buffer* buffer, std::span<const Extent> extents) const;

  Pipe pipe_;
  std::map<uint64_t, std::shared_ptr<Buffer>> granted_;
  Stage stage_ = Stage::kRequest;
  Request request_{};
  std::deque<Task> tasks_;
  bool has_refused_write_ = false;
  bool awaits_gpu_ = false;
};

}  // namespace mori::transport
