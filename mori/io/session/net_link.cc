#include "mori/io/session/net_link.h"

#include <algorithm>

#include "mori/base/status.h"

namespace mori::io {
namespace {

// What posting an op takes of a slice.
constexpr int64_t kOpCost = 1 << 10;

absl::Status StatusOf(net::Verdict verdict) {
  using enum net::Verdict;
  switch (verdict) {
    case kForbidden:
      return absl::PermissionDeniedError("the peer's region is read-only");
    case kMisaligned:
      return InvalidArgument("a word is not aligned");
    case kAfterRefusal:
      return absl::FailedPreconditionError("a write before this atomic has failed");
    case kCancelled:
    case kInDoubt:
      return absl::UnavailableError("its rail has failed, and it may or may not have taken effect");
    default:  // a plan's pieces lie within what was granted
      return absl::PermissionDeniedError("the peer has deregistered the region");
  }
}

}  // namespace

void NetLink::PostNext(const WorkPtr& work) {
  using enum net::OpCode;
  const Plan& plan = *work->plan;
  const Part& part = *work->cursor.part();
  const Piece piece = work->cursor.Take(net::kMaxOpBytes);
  net::Op op{.code = plan.op == Op::kWrite  ? kPut
                     : plan.op == Op::kRead ? kGet
                     : plan.signals         ? kStore
                                            : kFetch,
             .atomic = plan.atomic,
             .remote = StartOf(part.remote->key) + piece.remote,
             .bytes = piece.bytes,
             .tag = work->number,
             .operand = plan.operand,
             .expected = plan.expected};
  if (part.local != nullptr) {
    op.local = part.local->data() + piece.local;
    op.gpu = part.local->gpu();
    op.region = part.local.get();
  }
  connection_->Post(op);
  if (work->cursor.part() == nullptr && (op.code == kPut || op.code == kStore))
    connection_->Post({.code = kQuiet, .tag = work->number});
  if (flights_.empty() || flights_.back().work != work) {
    Hold(*work);
    flights_.push_back({work});
  }
  flights_.back().last_op = connection_->posted();
}

void NetLink::Collect() {
  for (const net::Refusal& refusal : connection_->TakeRefusals()) {
    const auto flight = std::ranges::find(flights_, refusal.tag,
                                          [](const Flight& each) { return each.work->number; });
    if (flight != flights_.end()) flight->work->status.Update(StatusOf(refusal.verdict));
  }
  for (; !flights_.empty(); flights_.pop_front()) {
    const auto& [work, last_op] = flights_.front();
    // A put's refusal can come after the put is complete.
    if (last_op > connection_->completed() || (work->status.ok() && work->cursor.part() != nullptr))
      break;
    Release(work);
  }
}

absl::StatusOr<Pace> NetLink::Progress(int64_t slice) {
  WorkPtr work = Next();
  if (is_closed_) {
    if (connection_ != nullptr) return Pace::kIdle;
    for (const Flight& flight : std::exchange(flights_, {})) Release(flight.work);
    for (const WorkPtr& each : std::exchange(stopped_, {})) Release(each);
    for (const WorkPtr& each : std::exchange(released_, {})) Release(each);
    return Pace::kIdle;
  }
  for (int64_t used = 0; work != nullptr && used < slice && !connection_->full(); used += kOpCost) {
    PostNext(work);
    if (work->cursor.part() == nullptr) work = Next();
  }
  const uint64_t before = connection_->completed();
  const absl::StatusOr<Pace> pace = connection_->Progress(slice);
  if (connection_->completed() != before) Step();
  Collect();
  is_closed_ = !pace.ok();
  ReleaseStopped();
  return pace.ok() && Next() != nullptr && !connection_->full() ? Pace::kMoving : pace;
}

void NetLink::Abandon(const WorkPtr& work) {
  if (std::erase_if(flights_, [&](const Flight& flight) { return flight.work == work; }) == 0)
    return;
  stopped_.push_back(work);
  ReleaseStopped();
}

void NetLink::ReleaseStopped() {
  if (is_closed_) return;
  if (!stopped_.empty() && connection_->CanLetGo()) {
    for (WorkPtr& work : std::exchange(stopped_, {})) {
      connection_->Release(work->number);
      released_.push_back(std::move(work));
    }
  }
  std::erase_if(released_, [this](const WorkPtr& work) {
    if (connection_->Uses(work->number)) return false;
    Release(work);
    return true;
  });
}

}  // namespace mori::io
