// An endpoint's receives, from posting to completion.
#pragma once

#include "mori/verbs/internal/requests.h"

namespace mori::verbs {

// Receives wait here until the NIC has room for them. One that is as long as the largest message
// goes to the NIC part by part, and holds back the later ones, since only the sender knows how many
// parts there will be. Every method needs the poller's mutex held.
class ReceiveQueue final : public Poller::Client {
 public:
  ReceiveQueue(Poller& poller, QueuePair& pair);
  absl::Status Attach();
  void Detach() { poller_.Remove(tag_); }

  // Takes a checked request.
  void Add(const RdmaRequest& request);
  // Gives the NIC all that it can take. After a failure, reports what the NIC does not have.
  void Flush() {
    if (posted_ < receives_.size()) PostWaiting();
  }

  void Complete(const ibv_wc& entry) override;
  // Some devices fail an endpoint without giving its receives back.
  void Inspect() override {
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

  void PostWaiting();
  bool CanPost(size_t index);
  // Completes the oldest.
  void Report(absl::Status status, std::optional<uint32_t> immediate = {});

  Poller& poller_;
  QueuePair& pair_;
  const size_t depth_;
  const int pieces_;
  Poller::Tag tag_ = 0;
  Fifo<Receive> receives_;
  size_t posted_ = 0;  // the oldest ones, which the NIC has
  std::vector<ibv_recv_wr> chain_;
  std::vector<ibv_sge> lists_;
};

}  // namespace mori::verbs
