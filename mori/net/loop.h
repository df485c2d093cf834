// The progress loop: a thread that drives tasks. Callers can take its turns too, which saves the
// time of a wake-up.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "absl/functional/function_ref.h"
#include "mori/base/deadline.h"
#include "mori/base/fd.h"
#include "mori/base/mutex.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/net/poller.h"
#include "mori/net/staging.h"

namespace mori::net {

// The most that a task should copy in one turn: the thread's turn, and that of a caller in a hurry.
inline constexpr int64_t kLongSlice = 2 << 20;
inline constexpr int64_t kShortSlice = 64 << 10;

// Both methods are called with the loop locked, and neither may wait for a peer.
class Task {
 public:
  virtual ~Task() = default;

  virtual void Watch(Poller& poller) = 0;
  virtual Pace Progress(int64_t slice) = 0;
};

// The loop's lock guards its tasks and all that they use: connections, region tables and staging.
// The last owner of a loop must not be one of its own turns.
class Loop {
 public:
  // Where the thread is: working, waiting for descriptors, or leaving the work to a caller.
  struct Presence {
    enum State : uint8_t { kAwake, kAsleep, kParked };

    // Whether the thread needs a Nudge() to see what the caller has written.
    bool NeedsNudge() const {
      CpuLane::Fence();  // either the thread sees the caller's writes, or this sees it asleep
      return state == kAsleep;
    }

    std::atomic<State> state = kAwake;
  };

  // The thread runs on those of `near_cores` that it is allowed, if there are any.
  static absl::StatusOr<std::shared_ptr<Loop>> Start(std::span<const int> near_cores = {});
  // The least used of a few loops that the process shares. Their tasks may call a GPU's driver.
  static absl::StatusOr<std::shared_ptr<Loop>> Shared(std::span<const int> near_cores = {});
  ~Loop();

  // For std::scoped_lock. The thread lets a caller in between two turns.
  void lock() ABSL_NO_THREAD_SAFETY_ANALYSIS;
  bool try_lock() ABSL_NO_THREAD_SAFETY_ANALYSIS { return mutex_.TryLock(); }
  void unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.Unlock(); }

  // These need the lock. A task can add and remove tasks, itself included. The thread does not keep
  // the descriptors of a task open that has been removed.
  void Add(Task& task);
  void Remove(Task& task);
  // Takes a turn, and wakes the thread if there is more to do.
  Pace Step(int64_t slice = kShortSlice);
  // Gives the lock up until `done`, which it calls with the lock, or the deadline, or an interrupt.
  absl::StatusOr<bool> Await(Deadline deadline, absl::FunctionRef<bool()> done);
  // The staging for a GPU's memory, or without one for the host's. The first call for a GPU can
  // wait for its running kernels, so it belongs in set-up.
  absl::StatusOr<Staging*> StagingFor(Device* gpu);

  // The rest needs no lock.

  // Makes the staging for `gpu` without holding the lock meanwhile, so that no task waits for that.
  absl::Status PrepareStaging(Device& gpu);
  // Says that the caller takes turns for now. The thread stands aside until it has not heard that
  // for `parking`, so that the two do not put each other to sleep on the lock.
  void NoteHelp(std::chrono::microseconds parking);
  // NoteHelp(), and a turn unless another thread has the lock. Returns whether anything moved.
  bool Help(std::chrono::microseconds parking, int64_t slice = kLongSlice);
  // Makes the thread take over from a caller that has helped.
  void HandBack();
  // Makes the thread take a turn soon, which sees what the caller has written.
  void Nudge();
  // For a caller that nudges often, and may outlive the loop.
  std::shared_ptr<const Presence> presence() const { return presence_; }

 private:
  using Clock = Deadline::Clock;

  Loop() = default;

  void Look(Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pace Turn(int64_t slice, Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Run();
  void Park(std::chrono::microseconds time);
  void Sleep(std::optional<std::chrono::microseconds> time,
             MutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  void Wake();

  Fd wake_fd_;
  std::thread thread_;
  std::atomic<bool> stopping_ = false;
  const std::shared_ptr<Presence> presence_ = std::make_shared<Presence>();
  bool serves_kernels_ = true;           // which wait for its staging, and so want that to linger
  std::atomic<int64_t> parking_us_ = 0;  // nonzero if a caller has helped since the last look
  std::atomic<int> entering_ = 0;
  std::atomic<bool> holds_descriptors_ = false;  // which it does while it sleeps on them
  Poller sleeping_;                              // the thread's own

  Mutex mutex_;
  std::condition_variable_any turned_;
  int awaiting_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Task*> tasks_ ABSL_GUARDED_BY(mutex_);  // null for one that has just been removed
  std::map<Device*, std::unique_ptr<Staging>> stagings_ ABSL_GUARDED_BY(mutex_);
  Poller looking_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_thorough_look_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::net
