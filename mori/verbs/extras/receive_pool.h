// Registered buffers of one size that stay posted, for a shared receive queue or for datagrams.
#pragma once

#include <deque>

#include "mori/verbs/internal/poller.h"
#include "mori/verbs/shared_receive_queue.h"

namespace mori::verbs {

// Thread-safe once it has been started.
//
// An endpoint that fails in the middle of a message may never give its buffer back. The NIC takes
// buffers in order, so one that a later one overtakes is being filled or is lost. Either way, a
// spare takes its place.
class ReceivePool final : public Poller::Client {
 public:
  static absl::StatusOr<std::shared_ptr<ReceivePool>> Create(
      const std::shared_ptr<const Domain>& domain, int buffers, int buffer_bytes);

  // Posts every buffer to a new shared receive queue, or to a datagram queue pair.
  absl::Status StartShared();
  absl::Status StartDatagrams(std::shared_ptr<ibv_qp> qp);

  absl::StatusOr<int> Receive(RdmaMessageHandler handler, absl::Duration timeout);
  // Takes what has arrived out of the NIC's completion queue.
  void Collect();
  // In case an endpoint has taken the last buffer with it.
  void AddSpare();

  const Domain& domain() const { return poller_->domain(); }
  ibv_srq* shared_queue() const { return shared_queue_.get(); }
  ibv_cq* cq() const { return poller_->cq(); }

  void Complete(const ibv_wc& entry) override;

 private:
  struct Slab {
    std::vector<char> memory;
    RdmaMemoryRegion region;
  };
  struct Buffer {
    const char* data;
    RdmaPlace<RdmaMemoryRegion> place;
  };

  absl::Status Allocate(int count);
  // Posts spares until the pool has `buffers_` again, with those that users have.
  absl::Status Refill();
  absl::Status PostSpare();
  RdmaMessage MessageOf(const ibv_wc& entry) const;

  std::shared_ptr<const Domain> domain_;
  size_t buffers_ = 0;
  int64_t buffer_bytes_ = 0;
  std::vector<Slab> slabs_;
  std::vector<Buffer> all_;
  std::vector<uint32_t> spares_;
  std::deque<uint32_t> posted_;  // and not known to be taken
  size_t with_handlers_ = 0;
  std::shared_ptr<Poller> poller_;
  Poller::Tag tag_ = 0;
  Fifo<ibv_wc> arrived_;
  std::shared_ptr<ibv_srq> shared_queue_;
  std::shared_ptr<ibv_qp> datagram_qp_;
};

}  // namespace mori::verbs
