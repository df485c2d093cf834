// mori's log, which goes to standard error or to a program's callback. docs/diagnosis.md is the
// guide.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "mori/base/settings.h"

namespace mori {

// One line of the log. Its strings are UTF-8 without control characters.
struct LogRecord {
  LogLevel level = LogLevel::kWarning;
  absl::Time time;
  int rank = -1;       // -1 if it is not known
  std::string device;  // as in "cuda:3", or empty if it is not known
  std::string message;
  std::string line;  // all of the above with the host and the process, as standard error gets it
};

// It is called on any thread, one call at a time, and often under mori's locks. So it must return
// soon, and must not throw, call mori or wait for a thread that does.
using LogCallback = std::function<void(const LogRecord&)>;

// Gives the log to `callback`, or with null to standard error. `level` takes the place of MORI_LOG.
// Once the call has returned, the earlier callback is not running and is not called again. A forked
// child starts without a callback.
absl::Status SetLogCallback(LogCallback callback, std::optional<LogLevel> level = std::nullopt);

// The rest is for mori's own layers.

// Whom a line is about. Without a rank, the launcher's is used.
struct LogSource {
  int rank = -1;
  std::string device;
};

bool LogEnabled(LogLevel level);

void Log(LogLevel level, absl::string_view message);
void Log(LogLevel level, const LogSource& source, absl::string_view message);

// Logs a warning, unless its message is among the process's last 4,096 distinct ones.
void WarnOnce(absl::string_view message);
void WarnOnce(const LogSource& source, absl::string_view message);

}  // namespace mori
