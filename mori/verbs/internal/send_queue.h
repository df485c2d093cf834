// An endpoint's requests other than receives, from posting to completion.
#pragma once

#include <thread>

#include "mori/verbs/internal/requests.h"

namespace mori::verbs {

// A request becomes one or more work requests, each with a slot in a ring. They are staged in a
// chain, and go to the NIC with one doorbell. Every method needs the poller's mutex held.
class SendQueue final : public Poller::Client {
 public:
  SendQueue(Poller& poller, QueuePair& pair, absl::Duration timeout);
  absl::Status Attach();
  void Detach() { poller_.Remove(tag_); }

  // While one thread waits for room in the middle of its batch, no other may add to the queue.
  bool blocked() const { return blocked_thread_ != std::thread::id(); }
  absl::Status AwaitTurn(Poller::Lock& lock);

  // These take checked requests. The first leaves out receives.
  void Post(Poller::Lock& lock, std::span<const RdmaRequest> requests);
  absl::Status Execute(Poller::Lock& lock, const RdmaRequest& request);

  int room() const { return static_cast<int>(depth_ - (staged_ - retired_)); }

  void Complete(const ibv_wc& entry) override;

 private:
  static constexpr int kChain = 32;

  struct Slot {
    uint64_t id;
    int64_t bytes;
    std::optional<absl::Status>* outcome;
    RdmaOp op;
    bool ends_request;
    bool signaled;
  };

  // If `outcome` is not null, that gets the result in place of the poller.
  void Add(Poller::Lock& lock, const RdmaRequest& request, std::optional<absl::Status>* outcome);
  // Ends a batch.
  void Flush(Poller::Lock& lock);
  // Rings, and waits if there is no room. Returns false if the endpoint has failed.
  bool MakeRoom(Poller::Lock& lock);
  // Returns how many more of the request's bytes are staged.
  int64_t Stage(const RdmaRequest& request, int64_t done, std::optional<absl::Status>* outcome);
  void Ring();
  void Refused(const ibv_send_wr* first, int error);
  // Fails the endpoint if the peer completes nothing for the timeout.
  void AwaitProgress(Poller::Lock& lock, absl::FunctionRef<bool()> done);
  // After a failure, reports all that is in the ring.
  void Abandon(Poller::Lock& lock);
  void Report(const Slot& slot, absl::Status status);
  void CompleteFailed(const ibv_wc& entry, const Slot& slot);
  Slot& SlotOf(uint32_t sequence) { return slots_[sequence & mask_]; }

  Poller& poller_;
  QueuePair& pair_;
  const absl::Duration timeout_;
  const uint32_t depth_;
  const uint32_t mask_;
  const int pieces_;
  const int read_pieces_;
  Poller::Tag tag_ = 0;

  // Counts of work requests, which wrap.
  uint32_t retired_ = 0;
  uint32_t posted_ = 0;
  uint32_t staged_ = 0;
  uint32_t unsignaled_ = 0;  // since the last that was

  std::vector<Slot> slots_;
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> lists_;
  absl::Status part_failure_;  // of the request whose work requests are coming back
  std::thread::id blocked_thread_;
  std::condition_variable turn_;
};

}  // namespace mori::verbs
