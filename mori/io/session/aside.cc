#include "mori/io/session/aside.h"

#include <condition_variable>
#include <cstdlib>
#include <deque>

#include "mori/base/fork.h"
#include "mori/base/log.h"
#include "mori/base/mutex.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

constexpr std::chrono::seconds kWaitAtExit(5);

struct Jobs {
  Mutex mutex;
  std::condition_variable ended;
  std::deque<std::function<void()>> waiting ABSL_GUARDED_BY(mutex);
  int threads ABSL_GUARDED_BY(mutex) = 0;
};

// A job for which no thread could be started goes to the next thread.
void RunJobs() {
  auto& jobs = PerProcess<Jobs>();
  MutexLock lock(jobs.mutex);
  while (!jobs.waiting.empty()) {
    std::function<void()> job = std::move(jobs.waiting.front());
    jobs.waiting.pop_front();
    lock.Unlock();
    std::exchange(job, nullptr)();
    lock.Lock();
  }
  --jobs.threads;
  jobs.ended.notify_all();
}

// A job must not be in a driver while that shuts down.
void AwaitJobs() {
  auto& jobs = PerProcess<Jobs>();
  MutexLock lock(jobs.mutex);
  jobs.ended.wait_for(lock, kWaitAtExit, [&] {
    jobs.mutex.AssumeHeld();
    return jobs.threads == 0;
  });
}

}  // namespace

void RunAside(std::function<void()> job) {
  [[maybe_unused]] static const int kInstalled = std::atexit(AwaitJobs);
  auto& jobs = PerProcess<Jobs>();
  MutexLock lock(jobs.mutex);
  jobs.waiting.push_back(std::move(job));
  absl::StatusOr<std::thread> thread = StartThread("mori-aside", RunJobs);
  if (!thread.ok()) return WarnOnce(thread.status().message());
  ++jobs.threads;
  thread->detach();
}

}  // namespace mori::io
