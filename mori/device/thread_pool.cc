#include "mori/device/thread_pool.h"

#include "mori/base/interrupt.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Start(int size) {
  auto pool = std::make_unique<ThreadPool>();
  for (int i = 1; i < size; ++i) {
    MORI_ASSIGN_OR_RETURN(std::thread helper,
                          StartThread("mori-helper", [self = pool.get()] { self->Help(); }));
    pool->helpers_.push_back(std::move(helper));
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int count, absl::FunctionRef<void(int)> task) {
  if (count == 1) return task(0);
  MutexLock lock(mutex_);
  task_ = &task;
  unclaimed_ = unfinished_ = count - 1;
  lock.Unlock();
  work_.notify_all();
  task(0);
  lock.Lock();
  const auto finished = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return unfinished_ == 0; };
  while (!done_.wait_for(lock, Interrupt::kInterval, finished)) {
    lock.Unlock();
    Interrupt::Asked();
    lock.Lock();
  }
}

void ThreadPool::Help() {
  MutexLock lock(mutex_);
  while (true) {
    work_.wait(lock, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return stopping_ || unclaimed_ > 0;
    });
    if (stopping_) return;
    const int index = unclaimed_--;
    const absl::FunctionRef<void(int)> task = *task_;
    lock.Unlock();
    task(index);
    lock.Lock();
    if (--unfinished_ == 0) done_.notify_one();
  }
}

}  // namespace mori
