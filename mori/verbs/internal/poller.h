// A NIC's completion queue. It hands each entry to the work queue that it is about, and lets any
// number of threads wait for what those make of them.
#pragma once

#include <condition_variable>
#include <mutex>
#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "mori/base/deadline.h"
#include "mori/base/fd.h"
#include "mori/verbs/internal/domain.h"
#include "mori/verbs/internal/fifo.h"
#include "mori/verbs/request.h"

namespace mori::verbs {

// One mutex guards it and its clients. Every method after mutex() needs that held.
class Poller {
 public:
  using Lock = std::unique_lock<std::mutex>;

  class Client {
   public:
    virtual void Complete(const ibv_wc& entry) = 0;
    virtual void Inspect() {}

   protected:
    ~Client() = default;
  };

  // A client's work requests have this in the high half of their ids. Unlike the numbers of queue
  // pairs, none is used again soon, so an entry that outlives its client is dropped.
  using Tag = uint64_t;

  static absl::StatusOr<std::shared_ptr<Poller>> Create(std::shared_ptr<const Domain> domain,
                                                        int entries);

  const Domain& domain() const { return *domain_; }
  ibv_cq* cq() const { return cq_.get(); }
  std::mutex& mutex() { return mutex_; }

  // Makes room for a client that has up to `depth` work requests at once.
  absl::StatusOr<Tag> Add(Client* client, int depth);
  void Remove(Tag tag);

  // Hands on all that the NIC has completed.
  absl::Status Drain();

  // For when nothing has come. Once a second, it lets the clients look for what the NIC keeps
  // quiet.
  void InspectIfDue();

  // Drains until `done`, and releases the lock meanwhile. Fails with kDeadlineExceeded, or
  // kCancelled if the thread is interrupted.
  absl::Status WaitUntil(Lock& lock, Deadline deadline, absl::FunctionRef<bool()> done);

  // Adds a completion for users: a success with no bytes, until the caller changes that.
  RdmaCompletion& Deliver(uint64_t id, RdmaOp op, uint32_t endpoint) {
    if (user_armed_) WakeUser();
    RdmaCompletion& completion = ready_.Append();  // whose status Take() has left OK
    completion.id = id;
    completion.op = op;
    completion.endpoint = endpoint;
    completion.bytes = 0;
    completion.immediate.reset();
    return completion;
  }
  bool has_completions() const { return !ready_.empty(); }
  int Take(std::span<RdmaCompletion> completions);
  absl::StatusOr<int> ArmForUser();

 private:
  struct Member {
    Client* client;
    int depth;
  };

  absl::Status Sleep(Lock& lock, Deadline deadline, absl::FunctionRef<bool()> done);
  absl::Status Arm();
  void ForgetInterrupts();
  void WakeUser();

  std::shared_ptr<const Domain> domain_;
  std::shared_ptr<ibv_comp_channel> channel_;
  std::shared_ptr<ibv_cq> cq_;

  std::mutex mutex_;
  std::unordered_map<Tag, Member> members_;
  Tag last_tag_ = 0;
  int64_t reserved_ = 0;
  Deadline next_inspection_{absl::Seconds(1)};
  Fifo<RdmaCompletion> ready_;

  // One thread sleeps on the channel, and the others on the condition.
  bool has_leader_ = false;
  int followers_ = 0;
  std::condition_variable changed_;

  // A user's loop watches the channel, and a bell for what another thread has taken from that.
  Fd user_epoll_;
  Fd user_bell_;
  bool user_armed_ = false;
};

}  // namespace mori::verbs
