#include "mori/queue/endpoint.h"

#include "absl/strings/str_cat.h"
#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/host/backend.h"

namespace mori {
namespace {

std::pair<absl::StatusCode, const char*> Describe(QueueStatus status) {
  using Code = absl::StatusCode;
  switch (status) {
    case QueueStatus::kBadRequest:
      return {Code::kInvalidArgument,
              "a kernel's call had the wrong provider, an empty batch or ticket, an atomic on an "
              "unaligned word, or a size that is negative, over 1 GiB or over 8 bytes inline"};
    case QueueStatus::kLocalAccess:
      return {Code::kPermissionDenied,
              "a request's local bytes are not in a region that allows it"};
    case QueueStatus::kRemoteAccess:
      return {Code::kPermissionDenied,
              "a request's remote bytes are not in a region that allows it"};
    case QueueStatus::kTooLong:
      return {Code::kFailedPrecondition, "the peer's message is longer than the receive"};
    case QueueStatus::kRefused:
      return {Code::kFailedPrecondition,
              "the peer's receive is too short or has lost its memory, or its device does not do "
              "this operation"};
    case QueueStatus::kPeerLost:
      return {Code::kUnavailable,
              "the peer has ended, failed or not yet connected, or a link is down"};
    case QueueStatus::kFlushed:
      return {Code::kUnavailable,
              "the port has gone down, or a request of either side was refused"};
    case QueueStatus::kTimeout:
      return {Code::kDeadlineExceeded,
              "nothing has completed for the timeout; most likely a send has no receive, a "
              "receive no send, or a signal no sender"};
    case QueueStatus::kAborted:
      return {Code::kAborted, "it was aborted"};
    default:
      return {Code::kInternal, "a device or its driver is at fault; see the kernel's log"};
  }
}

}  // namespace

QueueEndpoint::QueueEndpoint(std::shared_ptr<queue::Backend> backend)
    : backend_(LeftToParent(std::move(backend))) {}

const QueueView& QueueEndpoint::view() const { return backend_->view(); }

std::string QueueEndpoint::Handle() const { return backend_->connection().Handle(); }

absl::Status QueueEndpoint::Connect(absl::string_view peer) const {
  MORI_RETURN_IF_ERROR(origin_.Check("an endpoint"));
  return backend_->connection().Connect(peer);
}

absl::Status QueueEndpoint::status() const {
  MORI_RETURN_IF_ERROR(origin_.Check("an endpoint"));
  const queue::Control& control = *view().control;
  auto failure = static_cast<QueueStatus>(CpuLane::Load(&control.failure));
  if (failure == QueueStatus::kOk && CpuLane::Load(&control.stop) != 0)
    failure = QueueStatus::kAborted;
  if (failure == QueueStatus::kOk) return absl::OkStatus();
  const auto [code, usual] = Describe(failure);
  const std::string exact = backend_->Explain(failure);
  return {code, absl::StrCat("the connection to ", backend_->connection().peer(),
                             " has failed: ", exact.empty() ? usual : exact)};
}

void QueueEndpoint::Abort() const {
  if (origin_.inherited()) return;
  CpuLane::Store(&view().control->stop, 1);
  backend_->connection().Abort();
  CpuLane::Wake(&view().control->waiters);
}

}  // namespace mori
