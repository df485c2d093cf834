// Registered buffers of one size that stay posted, for a shared receive queue or for datagrams.
#pragma once

#include <deque>

#include "mori/verbs/internal/poller.h"
#include "mori/verbs/shared_receive_queue.h"

namespace mori::verbs {

// Thread-safe once it has been started.
//
// An endpoint that fails in the middle of a message may never give its buffer back. The NIC takes
// buffers in order, so if a later buffer completes first, the earlier one is being filled or is
// lost. Either way, a spare takes its place.
class ReceivePool final : public Poller::Client {
 public:
  static absl::StatusOr<std::shared_ptr<ReceivePool>> Create(
      const std::shared_ptr<const Domain>& domain, int buffers, int buffer_bytes);

  // Posts every buffer to a new shared receive queue.
  absl::Status StartShared();
  // Posts every buffer to a datagram queue pair.
  absl::Status StartDatagrams(std::shared_ptr<ibv_qp> qp);

  absl::StatusOr<int> Receive(RdmaMessageHandler handler, absl::Duration timeout);
  // Takes what has arrived out of the NIC's completion queue.
  void Collect();
  // Posts one more buffer, in case a destroyed endpoint has taken the last one with it.
  void AddSpare();

  const Domain& domain() const { return poller_->domain(); }
  ibv_srq* shared_queue() const { return shared_queue_.get(); }
  ibv_cq* cq() const { return poller_->cq(); }

  void Complete(const ibv_wc& entry) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex());

 private:
  struct Slab {
    std::shared_ptr<char> memory;
    RdmaMemoryRegion region;
  };
  struct Buffer {
    const char* data;
    RdmaPlace<RdmaMemoryRegion> place;
  };

  absl::Status Allocate(int count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex());
  // Posts spares until the pool has `buffers_` buffers again, counting those whose messages are
  // waiting for a handler or are with one.
  absl::Status Refill() ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex());
  absl::Status PostSpare() ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex());
  RdmaMessage MessageOf(const ibv_wc& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(poller_->mutex());

  std::shared_ptr<const Domain> domain_;
  size_t buffers_ = 0;
  int64_t buffer_bytes_ = 0;
  std::vector<Slab> slabs_ ABSL_GUARDED_BY(poller_->mutex());
  std::vector<Buffer> all_ ABSL_GUARDED_BY(poller_->mutex());
  std::vector<uint32_t> spares_ ABSL_GUARDED_BY(poller_->mutex());
  // The buffers that are posted, and that the NIC is not known to have taken.
  std::deque<uint32_t> posted_ ABSL_GUARDED_BY(poller_->mutex());
  size_t with_handlers_ ABSL_GUARDED_BY(poller_->mutex()) = 0;
  std::shared_ptr<Poller> poller_;
  Poller::Tag tag_ ABSL_GUARDED_BY(poller_->mutex()) = 0;
  Fifo<ibv_wc> arrived_ ABSL_GUARDED_BY(poller_->mutex());
  std::shared_ptr<ibv_srq> shared_queue_;
  std::shared_ptr<ibv_qp> datagram_qp_;
};

}  // namespace mori::verbs
