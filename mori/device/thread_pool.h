// Runs tasks side by side on the calling thread and on helper threads, which sleep between tasks.
#pragma once

#include <condition_variable>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "mori/base/mutex.h"

namespace mori {

class ThreadPool {
 public:
  // Starts `size` - 1 helpers.
  static absl::StatusOr<std::unique_ptr<ThreadPool>> Start(int size);
  ~ThreadPool();

  // Runs task(0) here and task(1) to task(count - 1) on helpers, all at once, and waits for them.
  void Run(int count, absl::FunctionRef<void(int)> task);

 private:
  void Help();

  std::vector<std::thread> helpers_;
  Mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  const absl::FunctionRef<void(int)>* task_ ABSL_GUARDED_BY(mutex_) = nullptr;
  int unclaimed_ ABSL_GUARDED_BY(mutex_) = 0;
  int unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace mori
