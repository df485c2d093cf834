#include "mori/device/thread_pool.h"

#include "mori/base/interrupt.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Start(int size) {
  auto block = std::make_unique<ThreadPool>();
  for (int i = 1; i < size; ++i) {
    MORI_ASSIGN_OR_RETURN(std::thread helper,
                          StartThread("mori-helper", [self = block.get()] { self->Help(); }));
    block->helpers_.push_back(std::move(helper));
  }
  return block;
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  work_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int count, absl::FunctionRef<void(int)> task) {
  if (count == 1) return task(0);
  std::unique_lock lock(mutex_);
  task_ = &task;
  unclaimed_ = unfinished_ = count - 1;
  lock.unlock();
  work_.notify_all();
  task(0);
  lock.lock();
  while (!done_.wait_for(lock, Interrupt::kInterval, [this] { return unfinished_ == 0; })) {
    lock.unlock();
    Interrupt::Asked();
    lock.lock();
  }
}

void ThreadPool::Help() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
    if (stopping_) return;
    const int index = unclaimed_--;
    lock.unlock();
    (*task_)(index);
    lock.lock();
    if (--unfinished_ == 0) done_.notify_one();
  }
}

}  // namespace mori
