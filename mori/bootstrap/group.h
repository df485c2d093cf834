// The ranks of a communicator as their hosts see them: collectives for set-up, and one error that
// all of them share. The process's watcher thread brings the peers' news without any call being
// made.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/bootstrap/mesh.h"
#include "mori/bootstrap/rounds.h"

namespace mori {

// Thread-safe, but all ranks must make their collective calls in the same order.
class Group final : private Mesh::Receiver {
 public:
  // Links the group to a device. Its methods are mostly called on the watcher, which serves all of
  // the process's groups, so they must not wait. Only OnFailure() may, and it can run beside the
  // others. None runs under the group's `mutex_`.
  class Observer {
   public:
    virtual ~Observer() = default;
    // Called many times a second. Returns a rank that the device is waiting for, and reports the
    // device's own errors through Fail().
    virtual std::optional<int> Poll() = 0;
    virtual void OnFailure(const RankError& error) = 0;
    // `rank` has closed, or has `ended` without closing. The group fails only if a wait needs that
    // rank.
    virtual void OnLeft(int rank, bool ended) = 0;
    // A rank of this node has called TellDrained(rank).
    virtual void OnDrained(int rank) = 0;
  };

  // How often the observer is polled.
  static constexpr absl::Duration kTick = ControlPlane::kTick;

  // How long a rank waits before it tells the others for whom, and then between such notices. The
  // time grows with the group, so that the notices that reach a rank in a second do not.
  static absl::Duration NoticeInterval(int size, absl::Duration timeout) {
    return std::min(size * absl::Milliseconds(5), timeout / 8);
  }
  // How often in such an interval a rank passes on the others' notices, at most.
  static constexpr int kPassesPerInterval = 16;

  // Something that all ranks must give the same value.
  struct Field {
    template <class T>
    Field(absl::string_view name, const T& value) : name(name), value(absl::StrCat(value)) {}

    std::string name;
    std::string value;
  };

  // What a peer gave SendRegroupMessage(), or, if `gone`, word that the peer has died or closed.
  struct RegroupMessage {
    int from = 0;
    bool gone = false;
    std::string bytes;
  };

  // Collective; see Mesh::Connect().
  static absl::StatusOr<std::unique_ptr<Group>> Connect(Bootstrap& bootstrap,
                                                        absl::Duration timeout,
                                                        const absl::Status& readiness,
                                                        const RankLocation& location = {});
  ~Group() override { Close(); }

  int rank() const { return mesh_->rank(); }
  int size() const { return mesh_->size(); }
  const Overlay& overlay() const { return mesh_->overlay(); }
  const Nodes& nodes() const { return mesh_->nodes(); }
  bool OnThisNode(int rank) const { return mesh_->OnThisNode(rank); }
  bool InThisProcess(int rank) const { return mesh_->InThisProcess(rank); }
  const std::string& host() const { return mesh_->host(); }

  // A secret that all ranks of the group have, and that mori has sent over no network.
  const std::string& secret() const { return mesh_->secret(); }

  // Collective. Returns every rank's payload. If the ranks differ in `operation` or a field, or any
  // one's `status` is an error, all get an error that says so, and the group stays usable.
  absl::StatusOr<std::vector<Payload>> AllGather(absl::string_view operation,
                                                 const std::vector<Field>& fields = {},
                                                 const absl::Status& status = {},
                                                 Payload mine = {});

  // Fails the group. The first error sticks, and every rank is told of it. On the watcher this is
  // FailSoon(). Elsewhere the group has failed when it returns.
  void Fail(const RankError& error);
  // Fail() for a thread that serves other groups too. It leaves OnFailure() to a short-lived
  // thread.
  void FailSoon(const RankError& error);

  // Fails because a wait for `rank` timed out. If that rank is itself waiting, blames the one at
  // the end of the chain. `wait` says what this rank was doing, and what it lacked.
  void FailLate(int rank, absl::string_view wait);

  // Sends `bytes` to all peers. It works after a failure too, so that the ranks can regroup.
  void SendRegroupMessage(std::string bytes) { Tell(Kind::kRegroup, {std::move(bytes)}); }
  // Returns the regroup messages that have come, after waiting up to `time` for one.
  std::vector<RegroupMessage> AwaitRegroupMessages(absl::Duration time);
  // Waits until the watcher has read what is in the sockets now, as after this process was stopped.
  void CatchUp() { mesh_->CatchUp(); }

  // Tells this node's ranks that all bytes of `rank`, which has ended, have landed here.
  void TellDrained(int rank);

  absl::Status status() const;
  bool failed() const { return failed_.load(std::memory_order_acquire); }

  bool closed() const { return closing_; }

  absl::Duration timeout() const;
  void SetTimeout(absl::Duration timeout);

  // Sets the observer, and tells it of a failure and of ranks that have left so far. `observer`
  // must stay alive until Close() has returned.
  void Observe(Observer* observer);

  // Tells the peers that this rank has closed, and stops watching them. Waits for none of them.
  void Close();

 private:
  enum class Kind : uint8_t { kGather, kRegroup, kDrained };
  // The rank that a peer last said it was waiting for, and when that report goes stale.
  struct Waiting {
    int rank = -1;
    Deadline stale{absl::ZeroDuration()};
  };

  Group(std::unique_ptr<Mesh> mesh, absl::Duration timeout);

  absl::StatusOr<std::vector<Payload>> Exchange(absl::string_view operation, Payload mine);
  // Sends `payload` to all peers.
  void Tell(Kind kind, Payload payload);
  // Returns whether `error` is the first. If so, the peers are told, and Stop() must follow.
  bool Claim(const RankError& error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Stop(const RankError& error);
  void Receive(Delivery delivery) override;
  void HandleMessage(int from, Payload payload);
  void HandleLeaving(int rank, bool ended);
  void Tick() override;

  const std::unique_ptr<Mesh> mesh_;
  std::atomic<Observer*> observer_ = nullptr;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> failed_ = false;
  int reported_waiting_ = -1;  // the awaited rank that peers were last told of; watcher only
  // When the last notice was sent, or there was last nothing to tell; watcher only.
  std::chrono::nanoseconds quiet_since_ = RunningClock::Now();
  std::chrono::nanoseconds passed_on_at_ = {};  // watcher only

  Mutex collective_mutex_;  // lets one collective run at a time
  Mutex failure_mutex_;     // held while an observer is told of the failure; taken before `mutex_`
  mutable Mutex mutex_;
  std::condition_variable changed_;
  absl::Duration timeout_ ABSL_GUARDED_BY(mutex_);
  Rounds<Payload> rounds_ ABSL_GUARDED_BY(mutex_);
  // For each rank, whether it has left without closing.
  std::vector<bool> ended_ ABSL_GUARDED_BY(mutex_);
  bool gathering_ ABSL_GUARDED_BY(mutex_) = false;
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;  // whether `error_` is set, or about to be
  std::thread stopper_ ABSL_GUARDED_BY(mutex_);   // runs Stop() for FailSoon()
  std::vector<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
  std::vector<RegroupMessage> regroup_messages_ ABSL_GUARDED_BY(mutex_);
  std::optional<RankError> error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori
