#include "mori/net/loop.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>

#include <algorithm>

#include "mori/base/fork.h"
#include "mori/base/interrupt.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::net {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Tasks that poll do so at first without a pause, then with short naps, then with long ones.
constexpr milliseconds kSpinning(2);
constexpr milliseconds kDozing(200);
constexpr microseconds kShortNap(30);
constexpr microseconds kLongNap(1000);
// A yield is a system call, during which nothing is noticed.
constexpr uint32_t kTurnsBetweenYields = 8;
constexpr microseconds kTick(20'000);
constexpr microseconds kThoroughLooks(100);
constexpr int kMaxSharedLoops = 8;

void PollFor(std::span<pollfd> entries, std::optional<microseconds> time) {
  const timespec limit = absl::ToTimespec(absl::FromChrono(time.value_or(microseconds())));
  ppoll(entries.data(), entries.size(), time ? &limit : nullptr, nullptr);
}

cpu_set_t AllowedCores() {
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof(cores), &cores);
  return cores;
}

void MoveTo(std::span<const int> near_cores) {
  const cpu_set_t allowed = AllowedCores();
  cpu_set_t chosen{};
  for (const int core : near_cores) {
    if (CPU_ISSET(core, &allowed)) CPU_SET(core, &chosen);
  }
  if (CPU_COUNT(&chosen) > 0) sched_setaffinity(0, sizeof(chosen), &chosen);
}

struct SharedLoops {
  Mutex mutex;
  std::map<std::vector<int>, std::vector<std::weak_ptr<Loop>>> by_cores ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<std::shared_ptr<Loop>> Loop::Start(std::span<const int> near_cores) {
  std::shared_ptr<Loop> loop(new Loop);
  loop->wake_fd_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!loop->wake_fd_.valid()) return SystemError("making an event descriptor");
  const auto run = [self = loop.get(), cores = std::vector(near_cores.begin(), near_cores.end())] {
    MoveTo(cores);
    self->Run();
  };
  MORI_ASSIGN_OR_RETURN(loop->thread_, StartThread("mori-net", run));
  return LeftToParent(std::move(loop));
}

absl::StatusOr<std::shared_ptr<Loop>> Loop::Shared(std::span<const int> near_cores) {
  auto& shared = PerProcess<SharedLoops>();
  const MutexLock lock(shared.mutex);
  auto& loops = shared.by_cores[{near_cores.begin(), near_cores.end()}];
  std::erase_if(loops, [](const std::weak_ptr<Loop>& loop) { return loop.expired(); });
  const cpu_set_t allowed = AllowedCores();
  if (std::ssize(loops) >= std::clamp(CPU_COUNT(&allowed), 1, kMaxSharedLoops)) {
    if (auto least = std::ranges::min(loops, {}, &std::weak_ptr<Loop>::use_count).lock())
      return least;
  }
  MORI_ASSIGN_OR_RETURN(std::shared_ptr<Loop> loop, Start(near_cores));
  loop->serves_kernels_ = false;
  loops.push_back(loop);
  return loop;
}

Loop::~Loop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  eventfd_write(wake_fd_.get(), 1);
  thread_.join();
}

void Loop::lock() {
  ++entering_;
  mutex_.Lock();
  --entering_;
}

void Loop::Add(Task& task) {
  mutex_.AssumeHeld();
  tasks_.push_back(&task);
  Nudge();
}

void Loop::Remove(Task& task) {
  mutex_.AssumeHeld();
  std::ranges::replace(tasks_, &task, nullptr);
  Nudge();
  while (holds_descriptors_) Relax();
}

absl::StatusOr<Staging*> Loop::StagingFor(Device* gpu) {
  mutex_.AssumeHeld();
  if (const auto found = stagings_.find(gpu); found != stagings_.end()) return found->second.get();
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<Staging> staging, Staging::Create(gpu, serves_kernels_));
  return (stagings_[gpu] = std::move(staging)).get();
}

absl::Status Loop::PrepareStaging(Device& gpu) {
  if (const std::scoped_lock lock(*this); mutex_.AssumeHeld(), stagings_.contains(&gpu))
    return absl::OkStatus();
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<Staging> staging, Staging::Create(&gpu, serves_kernels_));
  const std::scoped_lock lock(*this);
  mutex_.AssumeHeld();
  stagings_.try_emplace(&gpu, std::move(staging));
  return absl::OkStatus();
}

void Loop::Look(Clock::time_point now) {
  looking_.Reset(/*sleeps=*/false, /*thorough=*/now >= next_thorough_look_);
  if (looking_.thorough()) next_thorough_look_ = now + kThoroughLooks;
  for (Task* const task : tasks_) task->Watch(looking_);
  std::vector<pollfd>& entries = looking_.entries_;
  // To try the only descriptor costs no more than to ask about it.
  const bool tries_all =
      looking_.watchers_.size() <= 1 || poll(entries.data(), entries.size(), 0) < 0;
  for (const auto& [entry, events, ready] : looking_.watchers_) {
    if (tries_all || (entries[entry].revents & (events | POLLERR | POLLHUP | POLLNVAL)) != 0)
      *ready = true;
  }
}

Pace Loop::Turn(int64_t slice, Clock::time_point now) {
  std::erase(tasks_, nullptr);
  Look(now);
  Pace pace = Pace::kIdle;
  // NOLINTNEXTLINE(modernize-loop-convert): a task can add another.
  for (size_t i = 0; i < tasks_.size(); ++i) {
    if (tasks_[i] != nullptr) pace = std::max(pace, tasks_[i]->Progress(slice));
  }
  for (const auto& [gpu, staging] : stagings_) pace = std::max(pace, staging->Poll());
  if (awaiting_ > 0) turned_.notify_all();
  return pace;
}

Pace Loop::Step(int64_t slice) {
  mutex_.AssumeHeld();
  const Pace pace = Turn(slice, Clock::now());
  if (pace != Pace::kIdle) Nudge();
  return pace;
}

absl::StatusOr<bool> Loop::Await(Deadline deadline, absl::FunctionRef<bool()> done) {
  mutex_.AssumeHeld();
  for (auto next_question = Clock::now() + Interrupt::kInterval; !done();) {
    if (deadline.passed()) return false;
    ++awaiting_;
    // Not all that `done` asks about makes the loop turn.
    turned_.wait_for(*this, milliseconds(1));
    --awaiting_;
    if (Clock::now() < next_question) continue;
    next_question = Clock::now() + Interrupt::kInterval;
    unlock();
    const bool interrupted = Interrupt::Asked();
    lock();
    if (interrupted) return absl::CancelledError("the wait was interrupted");
  }
  return true;
}

void Loop::NoteHelp(microseconds parking) {
  parking_us_.store(parking.count(), std::memory_order_relaxed);
  // If the thread stayed asleep, all that comes would wake it, and it would miss new descriptors.
  if (presence_->state == Presence::kAsleep) Wake();
}

bool Loop::Help(microseconds parking, int64_t slice) {
  NoteHelp(parking);
  if (!mutex_.TryLock()) return false;
  const MutexLock lock(mutex_, std::adopt_lock);
  const Pace pace = Turn(slice, Clock::now());
  if (presence_->state == Presence::kAsleep) NoteHelp(parking);
  return pace == Pace::kMoving;
}

void Loop::HandBack() {
  parking_us_ = 0;
  Wake();
}

void Loop::Nudge() {
  if (presence_->NeedsNudge()) Wake();
}

void Loop::Wake() {
  if (presence_->state.exchange(Presence::kAwake) != Presence::kAwake)
    eventfd_write(wake_fd_.get(), 1);
}

void Loop::Run() {
  prctl(PR_SET_TIMERSLACK, 1000);
  uint32_t idle_turns = 0;
  for (auto moved = Clock::now(); !stopping_;) {
    if (parking_us_.load(std::memory_order_relaxed) != 0) {
      Park(microseconds(parking_us_.exchange(0)));
      moved = Clock::now();
      continue;
    }
    while (entering_ > 0) Relax();
    MutexLock lock(mutex_);
    const auto now = Clock::now();
    const Pace pace = Turn(kLongSlice, now);
    if (pace == Pace::kMoving) {
      moved = now;
    } else if (pace != Pace::kPolling) {
      Sleep(pace == Pace::kWaiting ? std::optional(kTick) : std::nullopt, lock);
      moved = Clock::now();
    } else if (now - moved > kSpinning || HasOneCore()) {
      Sleep(now - moved < kDozing ? kShortNap : kLongNap, lock);
    } else {
      lock.Unlock();
      if (++idle_turns % kTurnsBetweenYields == 0) std::this_thread::yield();
    }
  }
}

void Loop::Park(microseconds time) {
  presence_->state = Presence::kParked;
  pollfd wake{.fd = wake_fd_.get(), .events = POLLIN};
  PollFor({&wake, 1}, time);
  presence_->state = Presence::kAwake;
  if (eventfd_t wakes = 0; wake.revents != 0) eventfd_read(wake.fd, &wakes);
}

void Loop::Sleep(std::optional<microseconds> time, MutexLock& lock) {
  presence_->state = Presence::kAsleep;
  CpuLane::Fence();  // either the tasks see a caller's writes, or Nudge() sees the thread asleep
  sleeping_.Reset(/*sleeps=*/true, /*thorough=*/true);
  sleeping_.Add({.fd = wake_fd_.get(), .events = POLLIN});
  for (Task* const task : tasks_) {
    if (task != nullptr) task->Watch(sleeping_);
  }
  next_thorough_look_ = {};
  holds_descriptors_ = true;
  lock.Unlock();
  if (!sleeping_.stays_awake_ && parking_us_ == 0) PollFor(sleeping_.entries_, time);
  holds_descriptors_ = false;
  presence_->state = Presence::kAwake;
  if (eventfd_t wakes = 0; sleeping_.entries_[0].revents != 0) eventfd_read(wake_fd_.get(), &wakes);
}

}  // namespace mori::net
