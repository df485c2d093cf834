// An endpoint's requests other than receives, from posting to completion.
#pragma once

#include <thread>

#include "mori/verbs/internal/requests.h"

namespace mori::verbs {

// A request becomes one or more work requests, each with a slot in a ring. They are staged in a
// chain, and go to the NIC with one doorbell.
class SendQueue final : public Poller::Client {
 public:
  SendQueue(Poller& poller, QueuePair& pair, absl::Duration timeout);
  Mutex& mutex() const ABSL_LOCK_RETURNED(poller_.mutex()) { return poller_.mutex(); }

  absl::Status Attach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Detach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { poller_.Remove(tag_); }

  // While one thread waits for room in the middle of its batch, no other may add to the queue.
  bool blocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    return blocked_thread_ != std::thread::id();
  }
  absl::Status AwaitTurn(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  // Posts checked requests, and skips the receives among them.
  void Post(MutexLock& lock, std::span<const RdmaRequest> requests)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Posts a checked request, and waits for its result.
  absl::Status Execute(MutexLock& lock, const RdmaRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  int room() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    return static_cast<int>(depth_ - (staged_ - retired_));
  }

  void Complete(const ibv_wc& entry) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

 private:
  static constexpr int kChain = 32;

  struct SlotState {
    uint64_t id;
    int64_t bytes;
    std::optional<absl::Status>* outcome;
    RdmaOp op;
    bool ends_request;
    bool signaled;
  };

  // Stages all of a request. If `outcome` is not null, it gets the result in place of the poller.
  void Add(MutexLock& lock, const RdmaRequest& request, std::optional<absl::Status>* outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Ends a batch: hands what is staged to the NIC, or abandons it if the endpoint has failed.
  void Flush(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Rings the doorbell, and waits if there is no room. Returns false if the endpoint has failed.
  bool MakeRoom(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Stages one work request, from the request's byte `done` on. Returns how many bytes it has.
  int64_t Stage(const RdmaRequest& request, int64_t done, std::optional<absl::Status>* outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void RingDoorbell() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Refused(const ibv_send_wr* first, int error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Waits until `done`. Fails the endpoint if the peer completes nothing for the timeout.
  void AwaitProgress(MutexLock& lock, absl::FunctionRef<bool()> done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // After a failure, reports every request that is still in the ring.
  void Abandon(MutexLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Report(const SlotState& slot, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void CompleteFailed(const ibv_wc& entry, const SlotState& slot)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  SlotState& SlotOf(uint32_t sequence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    return slots_[sequence & mask_];
  }

  Poller& poller_;
  QueuePair& pair_;
  const absl::Duration timeout_;
  const uint32_t depth_;
  const uint32_t mask_;
  const int pieces_;
  const int read_pieces_;
  Poller::Tag tag_ ABSL_GUARDED_BY(mutex()) = 0;

  // Counts of work requests, which wrap.
  uint32_t retired_ ABSL_GUARDED_BY(mutex()) = 0;
  uint32_t posted_ ABSL_GUARDED_BY(mutex()) = 0;
  uint32_t staged_ ABSL_GUARDED_BY(mutex()) = 0;
  uint32_t unsignaled_ ABSL_GUARDED_BY(mutex()) = 0;  // since the last signaled one

  std::vector<SlotState> slots_ ABSL_GUARDED_BY(mutex());
  std::vector<ibv_send_wr> chain_ ABSL_GUARDED_BY(mutex());
  std::vector<ibv_sge> lists_ ABSL_GUARDED_BY(mutex());
  // The first failure of the request whose work requests are now completing.
  absl::Status part_failure_ ABSL_GUARDED_BY(mutex());
  std::thread::id blocked_thread_ ABSL_GUARDED_BY(mutex());
  std::condition_variable turn_;
};

}  // namespace mori::verbs
