// An endpoint's receives, from posting to completion.
#pragma once

#include "mori/verbs/internal/requests.h"

namespace mori::verbs {

// Receives wait here until the NIC has room for them. One that is as long as the largest message
// goes to the NIC part by part, and holds back the later ones, since only the sender knows how many
// parts there will be.
class ReceiveQueue final : public Poller::Client {
 public:
  ReceiveQueue(Poller& poller, QueuePair& pair);
  LightMutex& mutex() const ABSL_LOCK_RETURNED(poller_.mutex()) { return poller_.mutex(); }

  absl::Status Attach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Detach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { poller_.Remove(tag_); }

  // Takes a checked request.
  void Add(const RdmaRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Gives the NIC all the receives that it can take. After a failure, reports those that the NIC
  // does not have.
  void Flush() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    if (posted_ < receives_.size()) PostWaiting();
  }

  void Complete(const ibv_wc& entry) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Some devices fail an endpoint without giving its receives back.
  void Inspect() override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    if (posted_ > 0) pair_.Inspect();
  }

 private:
  static constexpr int kChain = 32;

  struct Receive {
    uint64_t id = 0;
    AddressMap::Ptr map;
    int64_t offset = 0;
    int64_t bytes = 0;
    int64_t received = 0;
  };

  void PostWaiting() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  bool CanPost(size_t index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Completes the oldest receive.
  void Report(absl::Status status, std::optional<uint32_t> immediate = {})
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  Poller& poller_;
  QueuePair& pair_;
  const size_t depth_;
  const int pieces_;
  Poller::Tag tag_ ABSL_GUARDED_BY(mutex()) = 0;
  Fifo<Receive> receives_ ABSL_GUARDED_BY(mutex());
  size_t posted_ ABSL_GUARDED_BY(mutex()) = 0;  // how many of the oldest receives the NIC has
  std::vector<ibv_recv_wr> chain_ ABSL_GUARDED_BY(mutex());
  std::vector<ibv_sge> lists_ ABSL_GUARDED_BY(mutex());
};

}  // namespace mori::verbs
