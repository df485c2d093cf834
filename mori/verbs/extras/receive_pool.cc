#include "mori/verbs/extras/receive_pool.h"

#include <endian.h>

#include "absl/cleanup/cleanup.h"
#include "mori/verbs/internal/registration.h"
#include "mori/verbs/internal/requests.h"

namespace mori {

absl::StatusOr<int> RdmaSharedReceiveQueue::Receive(RdmaMessageHandler handler,
                                                    absl::Duration timeout) const {
  return pool_->Receive(handler, timeout);
}

namespace verbs {

absl::StatusOr<std::shared_ptr<ReceivePool>> ReceivePool::Create(
    const std::shared_ptr<const Domain>& domain, int buffers, int buffer_bytes) {
  MORI_RETURN_IF_ERROR(CheckRange("buffers", buffers, 1, domain->limits.max_cqe));
  // All the buffers together fit in a gibibyte, so each lies in at most two registered chunks.
  MORI_RETURN_IF_ERROR(CheckRange(absl::StrCat("for ", buffers, " buffers, buffer_bytes"),
                                  buffer_bytes, 1, (1 << 30) / buffers));
  auto pool = std::make_shared<ReceivePool>();
  pool->domain_ = domain;
  pool->buffers_ = buffers;
  pool->buffer_bytes_ = buffer_bytes;
  MORI_ASSIGN_OR_RETURN(pool->poller_, Poller::Create(domain, 2 * buffers));
  pool->poller_->mutex().AssumeHeld();  // no other thread has the pool yet
  MORI_RETURN_IF_ERROR(pool->Allocate(buffers));
  return pool;
}

absl::Status ReceivePool::Allocate(int count) {
  const int64_t bytes = count * buffer_bytes_;
  Slab slab;
  MORI_ASSIGN_OR_RETURN(slab.memory, AllocatePages(bytes));
  MORI_ASSIGN_OR_RETURN(slab.region, Registration::Register(domain_, slab.memory.get(), bytes,
                                                            {.access = RdmaAccess::kLocal}));
  MORI_ASSIGN_OR_RETURN(tag_, poller_->Add(this, count));
  for (int64_t at = 0; at < bytes; at += buffer_bytes_) {
    spares_.push_back(all_.size());
    all_.push_back({slab.memory.get() + at, slab.region.At(at)});
  }
  slabs_.push_back(std::move(slab));
  return absl::OkStatus();
}

absl::Status ReceivePool::StartShared() {
  const Domain& own = domain();
  if (own.limits.max_srq == 0)
    return absl::UnimplementedError(absl::StrCat(own.info.name, " has no shared receive queues"));
  MORI_RETURN_IF_ERROR(
      CheckRange("buffers", static_cast<int64_t>(buffers_), 1, own.limits.max_srq_wr / 2));
  ibv_srq_init_attr attributes{
      .attr = {.max_wr = static_cast<uint32_t>(2 * buffers_), .max_sge = 2}};
  MORI_ASSIGN_OR_RETURN(
      shared_queue_, Own(own.library.create_srq(own.pd.get(), &attributes), own.library.destroy_srq,
                         "making a shared receive queue"));
  poller_->mutex().AssumeHeld();  // no other thread has the pool until it has started
  return Refill();
}

absl::Status ReceivePool::StartDatagrams(std::shared_ptr<ibv_qp> qp) {
  datagram_qp_ = std::move(qp);
  poller_->mutex().AssumeHeld();  // no other thread has the pool until it has started
  return Refill();
}

absl::Status ReceivePool::Refill() {
  while (posted_.size() + arrived_.size() + with_handlers_ < buffers_)
    MORI_RETURN_IF_ERROR(PostSpare());
  return absl::OkStatus();
}

absl::Status ReceivePool::PostSpare() {
  if (spares_.empty()) MORI_RETURN_IF_ERROR(Allocate(1));
  const uint32_t buffer = spares_.back();
  const RdmaPlace<RdmaMemoryRegion>& place = all_[buffer].place;
  ibv_sge list[2];
  ibv_recv_wr work{tag_ | buffer, nullptr, list,
                   Gather(place.map, place.offset, buffer_bytes_, 2, list).pieces};
  ibv_recv_wr* refused = nullptr;
  const int error = shared_queue_ != nullptr ? ibv_post_srq_recv(shared_queue(), &work, &refused)
                                             : ibv_post_recv(datagram_qp_.get(), &work, &refused);
  if (error != 0) return VerbsError("posting a receive buffer", error);
  spares_.pop_back();
  posted_.push_back(buffer);
  return absl::OkStatus();
}

void ReceivePool::AddSpare() {
  const LightLock lock(poller_->mutex());
  // A lost buffer may still count as posted, so only the NIC knows whether there is room.
  PostSpare().IgnoreError();
}

void ReceivePool::Complete(const ibv_wc& entry) {
  arrived_.Push(entry);
  const auto buffer = std::ranges::find(posted_, static_cast<uint32_t>(entry.wr_id));
  if (buffer != posted_.end()) posted_.erase(posted_.begin(), buffer + 1);
}

RdmaMessage ReceivePool::MessageOf(const ibv_wc& entry) const {
  const bool datagram = datagram_qp_ != nullptr;
  RdmaMessage message{.endpoint = datagram ? entry.src_qp : entry.qp_num};
  if (entry.status != IBV_WC_SUCCESS) {
    message.status = absl::FailedPreconditionError(absl::StrCat(
        "a receive on endpoint ", entry.qp_num,
        " failed: ", domain().library.wc_status_str(entry.status), ". Most likely ",
        entry.status == IBV_WC_WR_FLUSH_ERR
            ? "the endpoint has failed or is gone"
            : absl::StrCat("the message is longer than a buffer's ", buffer_bytes_, " bytes")));
    return message;
  }
  if ((entry.wc_flags & IBV_WC_WITH_IMM) != 0) message.immediate = be32toh(entry.imm_data);
  if (entry.opcode == IBV_WC_RECV) {
    message.bytes = {all_[static_cast<uint32_t>(entry.wr_id)].data, entry.byte_len};
    if (datagram) message.bytes.remove_prefix(sizeof(ibv_grh));
  }
  return message;
}

// Clang cannot follow the lock, which a cleanup takes again after each handler.
absl::StatusOr<int> ReceivePool::Receive(RdmaMessageHandler handler,
                                         absl::Duration timeout) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  MORI_RETURN_IF_ERROR(CheckWait(timeout));
  LightLock lock(poller_->mutex());
  absl::Status status = poller_->WaitUntil(
      lock, Deadline(timeout),
      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex()) { return !arrived_.empty(); });
  if (absl::IsDeadlineExceeded(status)) return 0;
  int count = 0;
  for (; status.ok() && std::cmp_less(count, buffers_) && !arrived_.empty(); ++count) {
    const ibv_wc entry = arrived_.Pop();
    const RdmaMessage message = MessageOf(entry);
    ++with_handlers_;
    lock.Unlock();
    // The buffer goes back also if the handler throws.
    const absl::Cleanup refill = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
      lock.Lock();
      --with_handlers_;
      spares_.push_back(static_cast<uint32_t>(entry.wr_id));
      // A spare that cannot be had is no reason to stop while there are buffers.
      if (const absl::Status refilled = Refill(); posted_.empty()) status = refilled;
    };
    handler(message);
  }
  MORI_RETURN_IF_ERROR(status);
  return count;
}

void ReceivePool::Collect() {
  const LightLock lock(poller_->mutex());
  poller_->Drain().IgnoreError();  // Receive() reports it
}

}  // namespace verbs
}  // namespace mori
