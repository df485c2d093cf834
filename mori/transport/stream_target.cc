#include "mori/transport/stream_target.h"

#include "mori/kernels/cpu_lane.h"

namespace mori::transport {

LinkTarget::AccessOffer StreamTarget::Grant(const std::shared_ptr<Buffer>& buffer) {
  granted_[buffer->key()] = buffer;
  return {};
}

void StreamTarget::Withdraw(const Buffer& buffer) {
  pipe_.Release(&buffer);
  for (Task& task : tasks_) {
    if (task.request.key != buffer.key()) continue;
    // An atomic that has started has happened.
    if (task.copier != nullptr) {
      task.copier->Finish();
    } else {
      task.verdict = Verdict::kUnknownRegion;
    }
  }
  granted_.erase(buffer.key());
}

void StreamTarget::Close() {
  while (!granted_.empty()) Withdraw(*std::shared_ptr(granted_.begin()->second));
}

Verdict StreamTarget::Judge(const Buffer* buffer, std::span<const Extent> extents) const {
  const Op op{request_.op};
  if (buffer == nullptr) return Verdict::kUnknownRegion;
  if (op != Op::kRead && !buffer->writable()) return Verdict::kReadOnly;
  for (const Extent& extent : extents) {
    if (extent.offset < 0 || extent.offset > buffer->size() - extent.bytes)
      return Verdict::kOutOfBounds;
  }
  const bool is_word = extents.size() == 1 && extents[0].bytes == 8 &&
                       reinterpret_cast<uintptr_t>(buffer->data() + extents[0].offset) % 8 == 0;
  return op == Op::kAtomic && !is_word ? Verdict::kOutOfBounds : Verdict::kDone;
}

absl::Status StreamTarget::Accept(std::span<const Extent> extents) {
  int64_t bytes = 0;
  for (const Extent& extent : extents) {
    MORI_RETURN_IF_ERROR(
        CheckRange("a request's piece", extent.bytes, 1, Cargo::kMaxBytes - bytes));
    bytes += extent.bytes;
  }
  const auto found = granted_.find(request_.key);
  const Buffer* const buffer = found == granted_.end() ? nullptr : found->second.get();
  Task& task = tasks_.emplace_back(request_, Judge(buffer, extents));
  if (task.verdict == Verdict::kDone) {
    task.cargo = {.owner = buffer, .gpu = buffer->gpu()};
    for (const Extent& extent : extents)
      task.cargo.Add(buffer->data() + extent.offset, extent.bytes);
  }
  task.cargo.bytes = bytes;
  task.landing = pipe_.Expect(Op{request_.op} == Op::kWrite ? std::move(task.cargo) : Cargo());
  return absl::OkStatus();
}

absl::StatusOr<bool> StreamTarget::ReadRequest() {
  if (stage_ == Stage::kRequest) {
    if (tasks_.size() >= kWindow) return false;
    MORI_ASSIGN_OR_RETURN(const bool came, pipe_.Read(&request_, sizeof(request_)));
    if (!came) return false;
    MORI_RETURN_IF_ERROR(CheckRange("a request's operation", request_.op, 1, 3));
    MORI_RETURN_IF_ERROR(CheckRange("a request's count", request_.extents, 1, Cargo::kMaxParts));
    if (Op{request_.op} == Op::kAtomic)
      MORI_RETURN_IF_ERROR(CheckRange("a request's atomic", request_.atomic, 1, 6));
    stage_ = Stage::kExtents;
  }
  if (stage_ == Stage::kExtents) {
    Extent extents[Cargo::kMaxParts];
    MORI_ASSIGN_OR_RETURN(const bool came, pipe_.Read(extents, request_.extents * sizeof(Extent)));
    if (!came) return false;
    MORI_RETURN_IF_ERROR(Accept({extents, request_.extents}));
    stage_ = Stage::kCargo;
  }
  MORI_ASSIGN_OR_RETURN(const bool whole, pipe_.Receive());
  if (whole) stage_ = Stage::kRequest;
  return whole;
}

absl::StatusOr<std::optional<uint64_t>> StreamTarget::RunAtomic(Task& task) {
  const Request& request = task.request;
  auto* const word = static_cast<uint64_t*>(task.cargo.parts[0].iov_base);
  const AtomicOp op{request.atomic};
  if (task.cargo.gpu == nullptr)
    return CpuLane::Atomic(op, word, request.operand, request.expected);
  if (task.copier == nullptr) {
    MORI_ASSIGN_OR_RETURN(Copier* const copier, pipe_.copiers().For(*task.cargo.gpu));
    MORI_ASSIGN_OR_RETURN(task.ticket, copier->Atomic(op, word, request.operand, request.expected));
    task.copier = copier;
  }
  MORI_ASSIGN_OR_RETURN(const bool ended, task.copier->HasEnded(task.ticket));
  awaits_gpu_ = !ended;
  return ended ? std::optional(task.copier->Fetched()) : std::nullopt;
}

absl::StatusOr<bool> StreamTarget::Answer(Task& task) {
  MORI_ASSIGN_OR_RETURN(const bool landed, pipe_.HasLanded(task.landing));
  if (!landed || !pipe_.CanSend()) return false;
  const Op op{task.request.op};
  // Earlier reads take their bytes from memory as they are sent.
  if (op == Op::kAtomic && !pipe_.flushed()) return false;
  Reply reply{task.verdict};
  has_refused_write_ |= op == Op::kWrite && task.verdict != Verdict::kDone;
  if (op == Op::kAtomic && task.verdict == Verdict::kDone) {
    if (has_refused_write_) {
      reply.verdict = Verdict::kAfterRefusal;
    } else {
      MORI_ASSIGN_OR_RETURN(const std::optional<uint64_t> fetched, RunAtomic(task));
      if (!fetched) return false;
      reply.fetched = *fetched;
    }
  }
  const bool has_cargo = op == Op::kRead && task.verdict == Verdict::kDone;
  MORI_RETURN_IF_ERROR(
      pipe_.Send(std::string(BytesIn(reply)), has_cargo ? std::move(task.cargo) : Cargo()));
  return true;
}

absl::StatusOr<Pace> StreamTarget::Progress(int64_t slice) {
  const int64_t start = pipe_.bytes_moved();
  bool more = true;
  while (more && pipe_.bytes_moved() - start < slice) {
    MORI_ASSIGN_OR_RETURN(more, ReadRequest());
  }
  for (; !tasks_.empty(); tasks_.pop_front()) {
    MORI_ASSIGN_OR_RETURN(const bool answered, Answer(tasks_.front()));
    if (!answered) break;
  }
  MORI_ASSIGN_OR_RETURN(const Pace sending, pipe_.Flush());
  // Whoever sleeps for it must now watch for room in the socket too.
  if (!pipe_.flushed() && !more && sending == Pace::kIdle && !awaits_gpu_ && !pipe_.polling())
    return Pace::kWaiting;
  const bool polling = awaits_gpu_ || pipe_.polling();
  return std::max(
      {more ? Pace::kMoving : Pace::kIdle, sending, polling ? Pace::kPolling : Pace::kIdle});
}

void StreamTarget::AddPollEntries(std::vector<pollfd>& entries) {
  entries.push_back(pipe_.PollEntry(stage_ != Stage::kRequest || tasks_.size() < kWindow));
}

}  // namespace mori::transport
