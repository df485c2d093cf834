// A NIC's completion queue. It hands each entry to the work queue that posted the request, and lets
// any number of threads wait for the results.
#pragma once

#include <condition_variable>
#include <unordered_map>

#include "absl/functional/function_ref.h"
#include "mori/base/deadline.h"
#include "mori/base/fd.h"
#include "mori/verbs/internal/domain.h"
#include "mori/verbs/internal/fifo.h"
#include "mori/verbs/internal/light_mutex.h"
#include "mori/verbs/request.h"

namespace mori::verbs {

// Runs `body` with `lock` released, and returns its result. If it throws, `lock` stays released.
// Clang cannot tell which mutex a lock that is passed in holds.
template <class Body>
auto WithoutLock(LightLock& lock, Body body) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  lock.Unlock();
  const auto result = body();
  lock.Lock();
  return result;
}

// One mutex guards a poller and all its clients.
class Poller {
 public:
  // A work queue whose requests complete here. The poller calls it with the mutex held.
  class Client {
   public:
    virtual void Complete(const ibv_wc& entry) = 0;
    // Complete() for each entry, which a client can do without a call for each.
    virtual void CompleteAll(std::span<const ibv_wc> entries) {
      for (const ibv_wc& entry : entries) Complete(entry);
    }
    // Looks for a failure that the NIC reports with no completion.
    virtual void Inspect() {}

   protected:
    ~Client() = default;
  };

  // A client's work requests have its tag in the high half of their ids. Unlike the numbers of
  // queue pairs, no tag is used again soon, so an entry that outlives its client is dropped.
  using Tag = uint64_t;

  // A queue that is only polled can be made `beside` another such, whose descriptor it then shares.
  static absl::StatusOr<std::shared_ptr<Poller>> Create(std::shared_ptr<const Domain> domain,
                                                        int entries,
                                                        const Poller* beside = nullptr);

  const Domain& domain() const { return *domain_; }
  ibv_cq* cq() const { return cq_.get(); }
  LightMutex& mutex() ABSL_LOCK_RETURNED(mutex_) { return mutex_; }

  // Makes room for a client that has up to `depth` work requests at once.
  absl::StatusOr<Tag> Add(Client* client, int depth) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Remove(Tag tag) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Hands every entry that the NIC has completed to its client.
  absl::Status Drain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Calls every client's Inspect(), at most once a second. It is for when no completion has come.
  void InspectIfDue() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Drains until `done`, and releases the lock meanwhile. Fails with kDeadlineExceeded, or
  // kCancelled if the thread is interrupted.
  absl::Status WaitUntil(LightLock& lock, Deadline deadline, absl::FunctionRef<bool()> done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Adds a completion for users: a success with no bytes, until the caller changes that.
  RdmaCompletion& Deliver(uint64_t id, RdmaOp op, uint32_t endpoint)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (user_armed_) WakeUser();
    RdmaCompletion& completion = taker_ != takers_end_ ? *taker_++ : ready_.Append();
    if (!completion.status.ok()) [[unlikely]]
      completion.status = absl::OkStatus();
    completion.id = id;
    completion.op = op;
    completion.endpoint = endpoint;
    completion.bytes = 0;
    completion.immediate.reset();
    return completion;
  }
  bool has_completions() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !ready_.empty(); }
  int Take(std::span<RdmaCompletion> completions) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Drain() and Take(), but new completions go straight to `completions` where they can.
  absl::StatusOr<int> Poll(std::span<RdmaCompletion> completions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<int> ArmForUser() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

 private:
  struct Member {
    Client* client;
    int depth;
  };

  absl::Status Sleep(LightLock& lock, Deadline deadline, absl::FunctionRef<bool()> done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Arm() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetInterrupts() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeUser() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::shared_ptr<const Domain> domain_;
  std::shared_ptr<ibv_comp_channel> channel_;
  std::shared_ptr<ibv_cq> cq_;

  LightMutex mutex_;
  std::unordered_map<Tag, Member> members_ ABSL_GUARDED_BY(mutex_);
  Tag last_tag_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t reserved_ ABSL_GUARDED_BY(mutex_) = 0;
  Deadline next_inspection_ ABSL_GUARDED_BY(mutex_){absl::Seconds(1)};
  Fifo<RdmaCompletion> ready_ ABSL_GUARDED_BY(mutex_);
  // During Poll(), the places that its caller has left.
  RdmaCompletion* taker_ ABSL_GUARDED_BY(mutex_) = nullptr;
  RdmaCompletion* takers_end_ ABSL_GUARDED_BY(mutex_) = nullptr;

  // One waiting thread, the leader, sleeps on `channel_`. The others sleep on `changed_`.
  bool has_leader_ ABSL_GUARDED_BY(mutex_) = false;
  int followers_ ABSL_GUARDED_BY(mutex_) = 0;
  std::condition_variable_any changed_;

  // A user's event loop watches `user_epoll_`, which has `channel_` and `user_waker_`. That eventfd
  // stands in for an event that another thread has taken from the channel.
  Fd user_epoll_ ABSL_GUARDED_BY(mutex_);
  Fd user_waker_ ABSL_GUARDED_BY(mutex_);
  bool user_armed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace mori::verbs
