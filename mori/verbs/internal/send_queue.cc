#include "mori/verbs/internal/send_queue.h"

#include <endian.h>

#include "mori/base/interrupt.h"

namespace mori::verbs {
namespace {

// How long a failed queue pair has to give its work requests back.
constexpr absl::Duration kFlushTime = absl::Seconds(1);

ibv_wr_opcode OpcodeOf(RdmaOp op, bool last) {
  switch (op) {
    case RdmaOp::kSend:
      return last ? IBV_WR_SEND : IBV_WR_SEND_WITH_IMM;
    case RdmaOp::kWriteWithImmediate:
      return last ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    case RdmaOp::kRead:
      return IBV_WR_RDMA_READ;
    case RdmaOp::kFetchAdd:
      return IBV_WR_ATOMIC_FETCH_AND_ADD;
    case RdmaOp::kCompareSwap:
      return IBV_WR_ATOMIC_CMP_AND_SWP;
    default:
      return IBV_WR_RDMA_WRITE;
  }
}

}  // namespace

SendQueue::SendQueue(Poller& poller, QueuePair& pair, absl::Duration timeout)
    : poller_(poller),
      pair_(pair),
      timeout_(timeout),
      depth_(pair.sizes().max_send_wr),
      mask_(std::bit_ceil(depth_) - 1),
      pieces_(static_cast<int>(pair.sizes().max_send_sge)),
      read_pieces_(std::clamp(pair.domain().limits.max_sge_rd, 1, pieces_)),
      slots_(mask_ + 1),
      chain_(kChain + 1),
      lists_(size_t{kChain} * pieces_) {}

absl::Status SendQueue::Attach() {
  MORI_ASSIGN_OR_RETURN(tag_, poller_.Add(this, static_cast<int>(depth_)));
  return absl::OkStatus();
}

// The blocked thread has a deadline, so this wait needs none.
absl::Status SendQueue::AwaitTurn(LightLock& lock) {
  if (blocked_thread_ == std::this_thread::get_id())
    return absl::FailedPreconditionError("this thread is in the middle of posting to the endpoint");
  while (!turn_.wait_for(lock, Interrupt::kInterval,
                         [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { return !blocked(); })) {
    if (WithoutLock(lock, Interrupt::Asked))
      return absl::CancelledError("the wait was interrupted");
  }
  return absl::OkStatus();
}

[[gnu::always_inline]] inline int64_t SendQueue::Stage(const RdmaRequest& request, int64_t done,
                                                       std::optional<absl::Status>* outcome) {
  const uint32_t link = staged_ - posted_;
  ibv_send_wr& work = chain_[link];
  ibv_sge* const list = &lists_[size_t{link} * pieces_];
  const RdmaOp op = request.op;
  const int64_t total = BytesOf(request);
  int64_t bytes = std::min(total - done, pair_.max_message_bytes());
  MappedRange target{};
  if (op != RdmaOp::kSend && bytes > 0) {
    target = request.remote.map->At(request.remote.offset + done);
    bytes = std::min(bytes, target.bytes);
  }
  unsigned flags = request.fenced && done == 0 ? IBV_SEND_FENCE : 0;
  if (request.inline_data != nullptr) {
    *list = {reinterpret_cast<uintptr_t>(request.inline_data) + done, static_cast<uint32_t>(bytes),
             0};
    work.num_sge = bytes > 0 ? 1 : 0;
    flags |= IBV_SEND_INLINE;
  } else {
    const Gathered gathered = Gather(request.local.map, request.local.offset + done, bytes,
                                     op == RdmaOp::kRead ? read_pieces_ : pieces_, list);
    work.num_sge = gathered.pieces;
    bytes = gathered.bytes;
  }

  // Only a completion frees slots. So some work requests are signaled although the user has not
  // asked for that, and the one in the last free slot always is.
  const bool last = done + bytes == total;
  const bool signaled = request.signaled || outcome != nullptr;
  if ((last && signaled) || ++unsignaled_ > depth_ / 2 || room() == 1) {
    flags |= IBV_SEND_SIGNALED;
    unsignaled_ = 0;
  }
  work.wr_id = tag_ | staged_;
  work.next = &chain_[link + 1];
  work.sg_list = list;
  work.opcode = OpcodeOf(op, last);
  work.send_flags = flags;
  work.imm_data = htobe32(op == RdmaOp::kSend ? kMoreFollows : request.immediate);
  if (op == RdmaOp::kFetchAdd) {
    work.wr.atomic = {target.address, request.operand, 0, target.key};
  } else if (op == RdmaOp::kCompareSwap) {
    work.wr.atomic = {target.address, request.expected, request.operand, target.key};
  } else {
    work.wr.rdma = {target.address, target.key};
  }
  SlotOf(staged_++) = {request.id, total, outcome, op, last, signaled};
  return bytes;
}

void SendQueue::Refused(const ibv_send_wr* first, int error) {
  // Where the doorbell itself has failed, a provider may name no work request.
  if (first != nullptr) posted_ += first - chain_.data();
  const SlotState& slot = SlotOf(posted_);
  pair_.Fail(absl::InternalError(
      VerbsError(absl::StrCat("posting ", pair_.Describe(slot.op, slot.bytes)), error).message()));
}

inline void SendQueue::RingDoorbell() {
  const uint32_t count = staged_ - posted_;
  if (count > 0 && pair_.failure().ok()) PostChain(count);
}

inline void SendQueue::Flush(LightLock& lock) {
  RingDoorbell();
  if (staged_ != posted_) [[unlikely]]
    Abandon(lock);
}

bool SendQueue::MakeRoom(LightLock& lock) {
  RingDoorbell();
  if (room() == 0) {
    blocked_thread_ = std::this_thread::get_id();
    AwaitProgress(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { return room() > 0; });
    blocked_thread_ = {};
    turn_.notify_all();
  }
  if (!pair_.failure().ok()) Abandon(lock);
  return pair_.failure().ok();
}

[[gnu::noinline]] void SendQueue::Add(LightLock& lock, const RdmaRequest& request,
                                      std::optional<absl::Status>* outcome) {
  const int64_t total = BytesOf(request);
  int64_t done = 0;
  do {
    const bool ready = staged_ - posted_ < kChain && room() > 0 && pair_.failure().ok();
    if (!ready && !MakeRoom(lock)) [[unlikely]] {
      const SlotState slot{request.id, total, outcome, request.op, true, true};
      return Report(slot, part_failure_.ok() ? pair_.Abandoned(request.op, total)
                                             : std::exchange(part_failure_, {}));
    }
    done += Stage(request, done, outcome);
  } while (done < total);
}

void SendQueue::Post(LightLock& lock, std::span<const RdmaRequest> requests) {
  for (const RdmaRequest& request : requests) {
    const bool moves = request.op == RdmaOp::kWrite || request.op == RdmaOp::kRead;
    if (moves && request.inline_data == nullptr && StageWhole(request, staged_ - posted_))
        [[likely]]
      continue;
    if (request.op != RdmaOp::kReceive) Add(lock, request, nullptr);
  }
  Flush(lock);
}

absl::Status SendQueue::Execute(LightLock& lock, const RdmaRequest& request) {
  std::optional<absl::Status> outcome;
  Add(lock, request, &outcome);
  Flush(lock);
  AwaitProgress(lock, [&] { return outcome.has_value(); });
  if (!outcome) Abandon(lock);
  return *outcome;
}

void SendQueue::AwaitProgress(LightLock& lock, absl::FunctionRef<bool()> done) {
  while (!done() && pair_.failure().ok()) {
    const uint32_t before = retired_;
    const absl::Status status =
        poller_.WaitUntil(lock, Deadline(timeout_), [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
          return retired_ != before || !pair_.failure().ok();
        });
    if (status.ok()) continue;
    if (!absl::IsDeadlineExceeded(status)) return pair_.Fail(status);
    pair_.Fail(absl::DeadlineExceededError(absl::StrCat(
        pair_.peer(), " has completed no request for ", absl::FormatDuration(timeout_),
        ". Most likely it has posted no receive for a send or a write with immediate")));
  }
}

// Unsignaled work requests that had succeeded never get a completion, hence the time limit.
void SendQueue::Abandon(LightLock& lock) {
  const auto flushed = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { return retired_ == posted_; };
  // Not even an interrupt ends this wait, since the NIC may use the requests' memory until then.
  for (const Deadline deadline(kFlushTime); !flushed() && !deadline.passed();)
    poller_.WaitUntil(lock, deadline, flushed).IgnoreError();
  for (; retired_ != staged_; ++retired_) {
    const SlotState& slot = SlotOf(retired_);
    if (slot.ends_request) Report(slot, pair_.Abandoned(slot.op, slot.bytes));
  }
  posted_ = staged_;
}

[[gnu::always_inline]] inline void SendQueue::Retire(const ibv_wc& entry) {
  const auto sequence = static_cast<uint32_t>(entry.wr_id);
  if (sequence - retired_ >= posted_ - retired_) return;  // the request has been abandoned
  // The work requests before this one were unsignaled, and have succeeded.
  retired_ = sequence + 1;
  const SlotState& slot = SlotOf(sequence);
  if (entry.status != IBV_WC_SUCCESS) [[unlikely]]
    return CompleteFailed(entry, slot);
  if (!slot.ends_request || !slot.signaled) return;
  if (slot.outcome != nullptr) return Report(slot, absl::OkStatus());
  poller_.Deliver(slot.id, slot.op, pair_.handle().number).bytes = slot.bytes;
}

void SendQueue::Complete(const ibv_wc& entry) { CompleteAll({&entry, 1}); }

void SendQueue::CompleteAll(std::span<const ibv_wc> entries) {
  for (const ibv_wc& entry : entries) Retire(entry);
}

void SendQueue::CompleteFailed(const ibv_wc& entry, const SlotState& slot) {
  if (part_failure_.ok()) part_failure_ = pair_.Blame(entry, slot.op, slot.bytes);
  if (slot.ends_request) Report(slot, std::exchange(part_failure_, {}));
}

void SendQueue::Report(const SlotState& slot, absl::Status status) {
  if (slot.outcome != nullptr) {
    *slot.outcome = std::move(status);
    return;
  }
  poller_.Deliver(slot.id, slot.op, pair_.handle().number).status = std::move(status);
}

}  // namespace mori::verbs
