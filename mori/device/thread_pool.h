// The calling thread and its helpers, which sleep between tasks.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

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
  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable done_;
  const absl::FunctionRef<void(int)>* task_ = nullptr;
  int unclaimed_ = 0;
  int unfinished_ = 0;
  bool stopping_ = false;
};

}  // namespace mori
