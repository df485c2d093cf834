// Work across queues: wait for completions on one, then post to others or reduce.
#pragma once

#include <variant>
#include <vector>

#include "mori/base/dtype.h"
#include "mori/base/reduce_op.h"
#include "mori/verbs/endpoint.h"

namespace mori {

// Takes `count` completions from the queue. One that has failed ends the list.
struct RdmaWaitTask {
  RdmaCompletionQueue queue;
  int count = 1;
};

// Posts sends, receives or any other requests. Their regions must outlive the list.
struct RdmaPostTask {
  RdmaEndpoint endpoint;
  std::vector<RdmaRequest> requests;
};

// Reduces buffers in host memory, with the collectives' rules. `to` may be one of `from`.
struct RdmaReduceTask {
  void* to = nullptr;
  std::vector<const void*> from;
  int64_t count = 0;  // the number of elements
  DType dtype{};
  ReduceOp op = ReduceOp::kSum;
};

using RdmaTask = std::variant<RdmaWaitTask, RdmaPostTask, RdmaReduceTask>;

// A host thread runs the tasks, in order, since no public verb lets a NIC do so.
class RdmaTaskList {
 public:
  // A wait task fails if it gets no completion for `timeout`.
  static absl::StatusOr<RdmaTaskList> Start(std::vector<RdmaTask> tasks,
                                            absl::Duration timeout = absl::Seconds(120));

  RdmaTaskList(RdmaTaskList&&) noexcept;
  RdmaTaskList& operator=(RdmaTaskList&&) noexcept;
  // Stops the list at its current task. If that task is waiting for room in an endpoint's queue,
  // the endpoint fails.
  ~RdmaTaskList();

  // Whether the list has ended within `timeout`, or the error of the task that ended it.
  absl::StatusOr<bool> Wait(absl::Duration timeout) const;

 private:
  struct State;
  explicit RdmaTaskList(std::unique_ptr<State> state);

  std::shared_ptr<State> state_;
};

}  // namespace mori
