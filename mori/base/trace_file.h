// The file that MORI_TRACE names, in the JSON form that Perfetto opens. Any number of processes add
// to it, and it is whole after each write.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "mori/base/fd.h"

namespace mori {

class TraceFile {
 public:
  // Makes the file, or goes on with a trace that is there. It refuses any other file.
  static absl::StatusOr<TraceFile> Open(const std::string& path);

  // What the events' times count from, in nanoseconds since 1970.
  int64_t origin_ns() const { return origin_ns_; }

  // Appends `events`, each of which starts with a comma and a newline. Returns false, and writes
  // nothing, if another process is writing.
  absl::StatusOr<bool> TryAppend(const std::string& events);

 private:
  absl::Status Prepare();
  absl::StatusOr<int64_t> FindEnd() const;

  Fd fd_;
  int64_t origin_ns_ = 0;
};

}  // namespace mori
