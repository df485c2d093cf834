// One rank's or agent's part of a trace. A thread takes its events to the file, so that adding one
// never waits for a disk.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/base/trace_file.h"

namespace mori {

// Thread-safe. Times are nanoseconds since 1970.
class Track {
 public:
  struct Slice {
    absl::string_view name;
    int64_t begin_ns;
    int64_t end_ns;
  };

  // Adds a track to the trace at `path`. A viewer sorts tracks by their `order`. `collect` is
  // called before each write, never by two threads at once, and can add events.
  static absl::StatusOr<std::unique_ptr<Track>> Open(const std::string& path,
                                                     absl::string_view name, int order,
                                                     std::function<void(Track&)> collect = {});
  ~Track();

  // Adds an operation and its phases on the timeline named `line`. If an earlier operation there
  // overlaps it, it goes on a further timeline, such as "line (2)".
  void Add(absl::string_view line, Slice operation, absl::string_view detail,
           std::span<const Slice> phases = {});
  // Adds an instant event at the present time.
  void AddInstant(absl::string_view name, absl::string_view detail);

  // Writes the events so far to the file. It waits for other processes' writes for at most a
  // second.
  void Flush();

 private:
  struct Timeline {
    uint32_t id;
    int64_t free_ns;  // when its last operation ends
  };

  Track(TraceFile file, uint32_t id, absl::string_view name, int order);
  void Append(absl::string_view kind, absl::string_view name, uint32_t line, int64_t ns,
              absl::string_view rest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the id of a timeline of that name that is free for `operation`, and marks it as taken.
  uint32_t Occupy(absl::string_view line, Slice operation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns false if events are left to write, because another process holds the file.
  bool TryWrite();
  void WriteUntilClosed();

  TraceFile file_;
  uint32_t id_ = 0;
  std::function<void(Track&)> collect_;
  std::thread thread_;
  Mutex writing_;  // also held to append to `file_` and to call `collect_`
  std::string unwritten_ ABSL_GUARDED_BY(writing_);

  Mutex mutex_;
  std::condition_variable changed_;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::string events_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::vector<Timeline>> lines_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori
