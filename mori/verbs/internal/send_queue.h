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
  LightMutex& mutex() const ABSL_LOCK_RETURNED(poller_.mutex()) { return poller_.mutex(); }

  absl::Status Attach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Detach() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) { poller_.Remove(tag_); }

  // While one thread waits for room in the middle of its batch, no other may add to the queue.
  bool blocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    return blocked_thread_ != std::thread::id();
  }
  absl::Status AwaitTurn(LightLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  // Posts checked requests, and skips the receives among them.
  void Post(LightLock& lock, std::span<const RdmaRequest> requests)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Post() for one request that FitsFastPath(), on a connected queue that is not blocked. It does
  // nothing and returns false unless the request is one work request that finds room.
  [[gnu::always_inline]] bool PostWhole(LightLock& lock, const RdmaRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    if (!StageWhole(request, 0)) return false;
    if (!PostChain(1)) [[unlikely]]
      Abandon(lock);
    return true;
  }
  // Posts a checked request, and waits for its result.
  absl::Status Execute(LightLock& lock, const RdmaRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

  int room() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex()) {
    return static_cast<int>(depth_ - (staged_ - retired_));
  }

  void Complete(const ibv_wc& entry) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void CompleteAll(std::span<const ibv_wc> entries) override ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());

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
  void Add(LightLock& lock, const RdmaRequest& request, std::optional<absl::Status>* outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Ends a batch: hands what is staged to the NIC, or abandons it if the endpoint has failed.
  void Flush(LightLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Rings the doorbell, and waits if there is no room. Returns false if the endpoint has failed.
  bool MakeRoom(LightLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Stages one work request, from the request's byte `done` on. Returns how many bytes it has.
  int64_t Stage(const RdmaRequest& request, int64_t done, std::optional<absl::Status>* outcome)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Stage()'s fast path, for a read or a write of registered memory. Most have one piece on each
  // side and find room, and it returns false for the others. `link` is the next in the chain.
  bool StageWhole(const RdmaRequest& request, uint32_t link) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void RingDoorbell() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Hands the `count` staged work requests to the NIC, and returns whether it has taken them.
  bool PostChain(uint32_t count) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Retire(const ibv_wc& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  void Refused(const ibv_send_wr* first, int error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // Waits until `done`. Fails the endpoint if the peer completes nothing for the timeout.
  void AwaitProgress(LightLock& lock, absl::FunctionRef<bool()> done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
  // After a failure, reports every request that is still in the ring.
  void Abandon(LightLock& lock) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex());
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
  std::condition_variable_any turn_;
};

[[gnu::always_inline]] inline bool SendQueue::StageWhole(const RdmaRequest& request,
                                                         uint32_t link) {
  const int64_t bytes = request.bytes;
  if (request.fenced || bytes == 0 || bytes > pair_.max_message_bytes() || link == kChain ||
      room() < 2 || !pair_.failure().ok()) [[unlikely]]
    return false;
  const MappedRange* const local = request.local.map->flat();
  const MappedRange* const remote = request.remote.map->flat();
  if (local == nullptr || remote == nullptr) [[unlikely]]
    return false;
  const uint32_t sequence = staged_++;
  const bool signaled = request.signaled || unsignaled_ >= depth_ / 2;
  unsignaled_ = signaled ? 0 : unsignaled_ + 1;
  ibv_send_wr& work = chain_[link];
  ibv_sge& piece = lists_[size_t{link} * pieces_];
  piece = {local->address + request.local.offset, static_cast<uint32_t>(bytes), local->key};
  work.wr_id = tag_ | sequence;
  work.next = &work + 1;
  work.sg_list = &piece;
  work.num_sge = 1;
  work.opcode = request.op == RdmaOp::kRead ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE;
  work.send_flags = signaled ? IBV_SEND_SIGNALED : 0;
  work.wr.rdma = {remote->address + request.remote.offset, remote->key};
  SlotOf(sequence) = {request.id, bytes, nullptr, request.op, true, request.signaled};
  return true;
}

[[gnu::always_inline]] inline bool SendQueue::PostChain(uint32_t count) {
  chain_[count - 1].next = nullptr;
  ibv_send_wr* refused = chain_.data();
  const int error = ibv_post_send(pair_.get(), chain_.data(), &refused);
  if (error != 0) [[unlikely]] {
    Refused(refused, error);
    return false;
  }
  posted_ = staged_;
  return true;
}

}  // namespace mori::verbs
