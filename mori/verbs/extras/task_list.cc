#include "mori/verbs/task_list.h"

#include <atomic>
#include <future>

#include "mori/base/deadline.h"
#include "mori/base/dtype_name.h"
#include "mori/base/fork.h"
#include "mori/base/interrupt.h"
#include "mori/base/system.h"
#include "mori/base/wait_limit.h"
#include "mori/kernels/cpu_rows.h"

namespace mori {
namespace {

absl::Status Check(const RdmaWaitTask& task) {
  return CheckRange("count", task.count, 0, INT32_MAX);
}
absl::Status Check(const RdmaPostTask& /*task*/) { return absl::OkStatus(); }

absl::Status Check(const RdmaReduceTask& task) {
  if (!IsReducible(task.dtype)) return InvalidArgument(DTypeName(task.dtype), " cannot be reduced");
  MORI_RETURN_IF_ERROR(CheckRange("op", static_cast<int>(task.op), 1, 5));
  MORI_RETURN_IF_ERROR(CheckRange("count", task.count, 0, INT64_MAX / 8));
  MORI_RETURN_IF_ERROR(CheckRange("the number of inputs", std::ssize(task.from), 1, INT32_MAX));
  if (task.count > 0 && (task.to == nullptr || std::ranges::count(task.from, nullptr) > 0))
    return InvalidArgument("a buffer is null");
  return absl::OkStatus();
}

// Runs tasks on this thread, whose waits end when `cancelled` is set.
class TaskRunner : public Interrupt {
 public:
  TaskRunner(const std::atomic<bool>& cancelled, absl::Duration timeout)
      : cancelled_(cancelled), timeout_(timeout) {}

  absl::Status operator()(const RdmaWaitTask& task) const {
    RdmaCompletion completion;
    for (int taken = 0; taken < task.count; ++taken) {
      MORI_ASSIGN_OR_RETURN(const int count, task.queue.Wait({&completion, 1}, timeout_));
      if (count == 0) {
        return absl::DeadlineExceededError(absl::StrCat("after ", taken, " of ", task.count,
                                                        " completions, none came for ",
                                                        absl::FormatDuration(timeout_)));
      }
      MORI_RETURN_IF_ERROR(completion.status);
    }
    return absl::OkStatus();
  }

  absl::Status operator()(const RdmaPostTask& task) const {
    return task.endpoint.Post(task.requests);
  }

  absl::Status operator()(const RdmaReduceTask& task) const {
    const int inputs = static_cast<int>(task.from.size());
    SupportedCpuRows().front().reduce({task.dtype, task.op, task.op == ReduceOp::kAvg ? inputs : 1},
                                      {&task.to, 1, task.from.data(), inputs},
                                      {0, task.count * SizeOf(task.dtype)});
    return absl::OkStatus();
  }

  absl::Status RunAll(const std::vector<RdmaTask>& tasks) const {
    for (size_t i = 0; i < tasks.size() && !cancelled_; ++i)
      MORI_RETURN_IF_ERROR(Annotate(std::visit(*this, tasks[i]), absl::StrCat("task ", i)));
    return absl::OkStatus();
  }

 private:
  bool Check() override { return cancelled_; }

  const std::atomic<bool>& cancelled_;
  absl::Duration timeout_;
};

}  // namespace

struct RdmaTaskList::State {
  ~State() {
    cancelled = true;
    if (thread.joinable()) thread.join();
  }

  std::vector<RdmaTask> tasks;
  std::atomic<bool> cancelled = false;
  std::promise<absl::Status> promise;
  std::shared_future<absl::Status> result = promise.get_future();
  std::thread thread;
  Origin origin;
};

RdmaTaskList::RdmaTaskList(std::unique_ptr<State> state)
    : state_(LeftToParent<State>(std::move(state))) {}
RdmaTaskList::RdmaTaskList(RdmaTaskList&&) noexcept = default;
RdmaTaskList& RdmaTaskList::operator=(RdmaTaskList&&) noexcept = default;
RdmaTaskList::~RdmaTaskList() = default;

absl::StatusOr<RdmaTaskList> RdmaTaskList::Start(std::vector<RdmaTask> tasks,
                                                 absl::Duration timeout) {
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  for (size_t i = 0; i < tasks.size(); ++i) {
    const absl::Status status = std::visit([](const auto& task) { return Check(task); }, tasks[i]);
    MORI_RETURN_IF_ERROR(Annotate(status, absl::StrCat("task ", i)));
  }
  auto state = std::make_unique<State>();
  state->tasks = std::move(tasks);
  MORI_ASSIGN_OR_RETURN(
      state->thread, StartThread("mori-tasks", [own = state.get(), timeout] {
        own->promise.set_value(TaskRunner(own->cancelled, timeout).RunAll(own->tasks));
      }));
  return RdmaTaskList(std::move(state));
}

absl::StatusOr<bool> RdmaTaskList::Wait(absl::Duration timeout) const {
  MORI_RETURN_IF_ERROR(CheckWait(timeout));
  MORI_RETURN_IF_ERROR(state_->origin.Check("a task list"));
  const Deadline deadline(timeout);
  while (state_->result.wait_until(deadline.NextLook()) != std::future_status::ready) {
    if (deadline.passed()) return false;
  }
  MORI_RETURN_IF_ERROR(state_->result.get());
  return true;
}

}  // namespace mori
