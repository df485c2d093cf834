// One rank's or agent's part of a trace. A thread takes its events to the file, so that adding one
// never waits for a disk.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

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

  // Tracks are shown by their `order`. Before each write, `collect` can add events.
  static absl::StatusOr<std::unique_ptr<Track>> Open(const std::string& path,
                                                     absl::string_view name, int order,
                                                     std::function<void(Track&)> collect = {});
  ~Track();

  // An operation and its phases, on the line of that name, or on a further one if that is busy.
  void Add(absl::string_view line, Slice operation, absl::string_view detail,
           std::span<const Slice> phases = {});
  void Note(absl::string_view name, absl::string_view detail);

  // Writes what there is. It waits for other processes' writes for at most a second.
  void Flush();

 private:
  struct Line {
    uint32_t id;
    int64_t free_ns;  // from when
  };

  explicit Track(TraceFile file) : file_(std::move(file)) {}
  void Append(absl::string_view kind, absl::string_view name, uint32_t line, int64_t ns,
              absl::string_view rest);
  uint32_t Occupy(absl::string_view line, Slice operation);
  bool TryWrite();

  TraceFile file_;
  uint32_t id_ = 0;
  std::function<void(Track&)> collect_;
  std::thread thread_;
  std::mutex writing_;  // guards the file, the calls of `collect_`, and the next
  std::string unwritten_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable changed_;
  bool closing_ = false;
  std::string events_;
  std::map<std::string, std::vector<Line>> lines_;
};

}  // namespace mori
