// Preparing and posting batches.
#include "mori/io/agent_state.h"
#include "mori/io/attachment.h"
#include "mori/io/overlap.h"
#include "mori/io/transfer_state.h"

namespace mori {
namespace {

using io::Op;

absl::Status Outside(const char* side, size_t index, int64_t offset, int64_t bytes, int64_t size) {
  return InvalidArgument("piece ", index, " has ", bytes, " bytes at ", side, " offset ", offset,
                         ", but that region has ", size);
}

absl::Status AddPieces(const Pieces& pieces, io::Plan& plan) {
  io::Part& part = plan.parts.back();
  if (plan.op == Op::kWrite ? !part.remote->writable : !part.local->writable())
    return absl::PermissionDeniedError(
        absl::StrCat("the ", plan.op == Op::kWrite ? "remote" : "local", " region is read-only"));
  const size_t count = pieces.local_offsets.size();
  if (pieces.remote_offsets.size() != count ||
      (pieces.sizes.size() != count && pieces.sizes.size() != 1)) {
    return InvalidArgument("there are ", count, " local offsets, ", pieces.remote_offsets.size(),
                           " remote ones and ", pieces.sizes.size(), " sizes");
  }
  part.pieces.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const io::Piece piece{pieces.local_offsets[i], pieces.remote_offsets[i],
                          pieces.sizes[pieces.sizes.size() == 1 ? 0 : i]};
    if ((piece.bytes | piece.local) < 0 || piece.bytes > part.local->size() - piece.local)
      return Outside("local", i, piece.local, piece.bytes, part.local->size());
    if (piece.remote < 0 || piece.bytes > part.remote->size - piece.remote)
      return Outside("remote", i, piece.remote, piece.bytes, part.remote->size);
    if (__builtin_add_overflow(plan.bytes, piece.bytes, &plan.bytes))
      return InvalidArgument("the sizes overflow");
    part.Add(piece);
  }
  return absl::OkStatus();
}

absl::Status SetStart(const PostOptions& options, io::Work& work) {
  if (options.after_stream && options.after_event != nullptr)
    return InvalidArgument("it can start after a stream or after an event, but not both");
  if (!options.after_stream && options.after_event == nullptr) return absl::OkStatus();
  Device* gpu = options.device;
  for (const io::Part& part : work.plan->parts) gpu = gpu != nullptr ? gpu : part.local->gpu();
  if (gpu == nullptr && (options.after_stream.value_or(options.after_event) != nullptr))
    return InvalidArgument(
        "no local region is on a GPU, so give the device of the stream or event");
  if (gpu == nullptr) return absl::OkStatus();
  work.after_on = gpu;
  work.after = Event(Event(), options.after_event);
  if (!options.after_stream) return absl::OkStatus();
  MORI_ASSIGN_OR_RETURN(const bool capturing, gpu->IsCapturing(*options.after_stream));
  if (capturing) return absl::FailedPreconditionError("a transfer cannot be captured in a graph");
  MORI_ASSIGN_OR_RETURN(work.after, gpu->RecordEvent(*options.after_stream));
  return absl::OkStatus();
}

// Runs `work`, then `next` if there is one, and then sends the notification.
void Start(io::Initiator& session, const std::shared_ptr<io::TransferState>& state,
           const io::WorkPtr& work, std::shared_ptr<const io::Plan> next,
           std::optional<std::string> notify) {
  state->work = work;
  work->finished = [&session, state, next = std::move(next),
                    notify = std::move(notify)](io::Work& done) {
    if (done.status.ok() && next != nullptr) {
      Start(session, state, std::make_shared<io::Work>(next), nullptr, notify);
    } else if (done.status.ok() && notify) {
      state->EndWithNotification(*notify);
    } else {
      state->End(session.Blame(done.status));
    }
  };
  session.Start(work);
}

}  // namespace

absl::StatusOr<Batch> Agent::Prepare(Direction direction, std::span<const Pieces> parts) const {
  MORI_RETURN_IF_ERROR(CheckRange("direction", static_cast<int>(direction), 1, 2));
  if (parts.empty()) return InvalidArgument("a batch needs a pair of regions");
  MORI_RETURN_IF_ERROR(state_->CheckOpen());
  Batch batch;
  auto plan = std::make_shared<io::Plan>();
  plan->op = direction == Direction::kWrite ? Op::kWrite : Op::kRead;
  for (const Pieces& pieces : parts) {
    absl::Status status = CheckOwn(pieces.local, pieces.remote);
    if (status.ok() &&
        pieces.remote->attachment_->session() != parts[0].remote->attachment_->session())
      status = InvalidArgument(
          "its remote region is of another peer than the first, or of an earlier connection");
    if (status.ok()) {
      plan->parts.push_back({pieces.local->buffer_, pieces.remote->attachment_->buffer()});
      batch.attachments_.push_back(pieces.remote->attachment_);
      status = AddPieces(pieces, *plan);
    }
    if (!status.ok())
      return parts.size() == 1 ? status
                               : Annotate(status, absl::StrCat("part ", &pieces - parts.data()));
  }
  MORI_ASSIGN_OR_RETURN(batch.staged_, io::StagedPlan::Of(*plan));
  batch.session_ = parts[0].remote->attachment_->session();
  MORI_RETURN_IF_ERROR(batch.session_->SetUp(*plan));
  batch.plan_ = std::move(plan);
  return batch;
}

absl::StatusOr<Transfer> Batch::Post(const PostOptions& options) const {
  if (options.notify) MORI_RETURN_IF_ERROR(io::CheckNotification(*options.notify));
  io::StagedPlan::Steps steps{plan_};
  if (staged_ != nullptr) {
    MORI_ASSIGN_OR_RETURN(steps, staged_->NewSteps());
    MORI_RETURN_IF_ERROR(session_->CheckOrigin());
    MORI_RETURN_IF_ERROR(session_->SetUp(*steps.first));
    MORI_RETURN_IF_ERROR(session_->SetUp(*steps.second));
  }
  const auto work = std::make_shared<io::Work>(std::move(steps.first));
  MORI_RETURN_IF_ERROR(SetStart(options, *work));
  auto state = std::make_shared<io::TransferState>();
  state->session = session_;
  const absl::Status started = session_->Drive(
      [&] { Start(*session_, state, work, std::move(steps.second), options.notify); });
  if (!started.ok()) state->End(started);
  return Transfer(std::move(state));
}

int64_t Batch::bytes() const { return plan_->bytes; }

int64_t Batch::pieces() const {
  int64_t count = 0;
  for (const io::Part& part : plan_->parts) count += std::ssize(part.pieces);
  return count;
}

}  // namespace mori
