// Hands the library's log over to Python. The library logs on its own threads and under its locks,
// so its callback only adds to a queue, and never takes the GIL.
#include <unistd.h>

#include <deque>
#include <mutex>
#include <optional>
#include <tuple>
#include <utility>

#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

class LogQueue {
 public:
  static constexpr size_t kCapacity = 1024;

  struct Line {
    mori_log_level level;
    int64_t time_ns;
    int32_t rank;
    std::string device, message, whole;
  };

  // `wake` is the non-blocking end of a pipe, which gets a byte when the queue stops being empty.
  explicit LogQueue(int wake) : wake_(wake) {}

  void Add(const mori_log_record& record) {
    const std::lock_guard lock(mutex_);
    if (lines_.size() == kCapacity) {
      ++dropped_;
      return;
    }
    lines_.push_back(
        {record.level, record.time_ns, record.rank, record.device, record.message, record.line});
    if (lines_.size() == 1) std::ignore = write(wake_, "", 1);
  }

  std::optional<Line> Take() {
    const std::lock_guard lock(mutex_);
    if (lines_.empty()) return std::nullopt;
    Line line = std::move(lines_.front());
    lines_.pop_front();
    return line;
  }

  int64_t TakeDropped() {
    const std::lock_guard lock(mutex_);
    return std::exchange(dropped_, 0);
  }

 private:
  const int wake_;
  std::mutex mutex_;
  std::deque<Line> lines_;
  int64_t dropped_ = 0;
};

// Python has only a pointer, and never frees the queue. The library may log after the interpreter
// has ended, and a forked child may have inherited the queue locked.
struct LogQueueHandle {
  explicit LogQueueHandle(int wake) : queue(new LogQueue(wake)) {}

  LogQueue* queue;
};

nb::object TakeLogLine(const LogQueueHandle& handle) {
  const std::optional<LogQueue::Line> line = handle.queue->Take();
  if (!line) return nb::none();
  return nb::make_tuple(line->level, line->time_ns, line->rank, line->device.c_str(),
                        line->message.c_str(), line->whole.c_str());
}

void LogToQueue(const LogQueueHandle& handle, mori_log_level level) {
  const auto add = [](void* queue, const mori_log_record* record) {
    static_cast<LogQueue*>(queue)->Add(*record);
  };
  Run([&] { return mori_set_log_callback(add, handle.queue, level); });
}

}  // namespace

void DefineLog(nb::module_& module) {
  module.attr("LOG_QUEUE_LINES") = LogQueue::kCapacity;
  module.def("log_to_stderr", [](mori_log_level level) {
    Run([&] { return mori_set_log_callback(nullptr, nullptr, level); });
  });
  nb::class_<LogQueueHandle>(module, "LogQueue")
      .def(nb::init<int>())
      .def("attach", LogToQueue)
      .def("take", TakeLogLine)
      .def("take_dropped",
           [](const LogQueueHandle& handle) { return handle.queue->TakeDropped(); });
}

}  // namespace mori::python
