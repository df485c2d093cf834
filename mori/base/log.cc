#include "mori/base/log.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <deque>
#include <unordered_set>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "mori/base/fork.h"
#include "mori/base/mutex.h"
#include "mori/base/system.h"

namespace mori {
namespace {

constexpr size_t kMaxLoggedBytes = 8192;
constexpr size_t kRememberedWarnings = 4096;

// The environment is read as seldom as it can be, since the program may be changing it on another
// thread.
struct ProcessLog {
  std::atomic<LogLevel> level = ReadLogLevel();

  Mutex mutex;  // held while the callback runs
  LogCallback callback ABSL_GUARDED_BY(mutex);
  std::optional<int> launched_rank ABSL_GUARDED_BY(mutex);
  std::unordered_set<size_t> warned ABSL_GUARDED_BY(mutex);  // the messages' hashes
  std::deque<size_t> warned_in_order ABSL_GUARDED_BY(mutex);
};

thread_local bool in_log_callback = false;

// The length of the UTF-8 character that `text` starts with, or zero if that is malformed, is a
// control character, or ends a line.
size_t PrintableBytes(absl::string_view text) {
  const auto first = static_cast<uint8_t>(text[0]);
  if (first < 0x80) return first >= ' ' && first != 0x7f ? 1 : 0;
  const size_t bytes = first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : 2;
  if (first < 0xc0 || first > 0xf4 || text.size() < bytes) return 0;
  uint32_t code = first & (0x7f >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr uint32_t kLeast[] = {0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  const bool separator = code == 0x2028 || code == 0x2029;
  return code < kLeast[bytes - 2] || code > 0x10ffff || surrogate || separator ? 0 : bytes;
}

std::string Printable(absl::string_view text) {
  std::string printable;
  while (!text.empty() && printable.size() < kMaxLoggedBytes) {
    const size_t bytes = PrintableBytes(text);
    if (bytes == 0) {
      absl::StrAppend(&printable, "\\x", absl::Hex(static_cast<uint8_t>(text[0]), absl::kZeroPad2));
    } else {
      absl::StrAppend(&printable, text.substr(0, bytes));
    }
    text.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return text.empty() ? printable : printable + "...";
}

LogRecord RecordOf(LogLevel level, int rank, absl::string_view device, absl::string_view message) {
  LogRecord record{level, absl::Now(), rank, Printable(device), Printable(message)};
  record.line = absl::StrCat(
      "mori: ", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", record.time, absl::UTCTimeZone()),
      level == LogLevel::kWarning ? " warning " : " info ", Printable(HostName()), ":", getpid(),
      rank < 0 ? "" : absl::StrCat(" rank ", rank), device.empty() ? "" : " ", record.device, ": ",
      record.message);
  return record;
}

// One write, so that the lines of several ranks do not mix.
void PrintRecord(const LogRecord& record) {
  const std::string line = record.line + "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

bool IsNewWarning(ProcessLog& log, absl::string_view message)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(log.mutex) {
  const size_t hash = std::hash<std::string_view>()({message.data(), message.size()});
  if (!log.warned.insert(hash).second) return false;
  log.warned_in_order.push_back(hash);
  if (log.warned_in_order.size() > kRememberedWarnings) {
    log.warned.erase(log.warned_in_order.front());
    log.warned_in_order.pop_front();
  }
  return true;
}

void EmitLine(LogLevel level, const LogSource& source, absl::string_view message, bool once) {
  if (!LogEnabled(level)) return;
  // A callback that has called mori holds the mutex already.
  if (in_log_callback) return PrintRecord(RecordOf(level, source.rank, source.device, message));
  ProcessLog& log = PerProcess<ProcessLog>();
  const MutexLock lock(log.mutex);
  if (once && !IsNewWarning(log, message)) return;
  if (source.rank < 0 && !log.launched_rank) {
    const std::optional<JobPlace> place = ReadJobPlace().value_or(std::nullopt);
    log.launched_rank = place ? place->rank : -1;
  }
  const LogRecord record =
      RecordOf(level, source.rank < 0 ? *log.launched_rank : source.rank, source.device, message);
  if (log.callback == nullptr) return PrintRecord(record);
  in_log_callback = true;
  log.callback(record);
  in_log_callback = false;
}

}  // namespace

absl::Status SetLogCallback(LogCallback callback, std::optional<LogLevel> level) {
  if (in_log_callback)
    return absl::FailedPreconditionError("the log's callback cannot set the log's callback");
  ProcessLog& log = PerProcess<ProcessLog>();
  const MutexLock lock(log.mutex);
  // The earlier callback is destroyed with the parameter, after the mutex has been released.
  log.callback.swap(callback);
  log.level = level.value_or(ReadLogLevel());
  return absl::OkStatus();
}

bool LogEnabled(LogLevel level) {
  return level != LogLevel::kOff && level <= PerProcess<ProcessLog>().level;
}

void Log(LogLevel level, absl::string_view message) { Log(level, {}, message); }

void Log(LogLevel level, const LogSource& source, absl::string_view message) {
  EmitLine(level, source, message, /*once=*/false);
}

void WarnOnce(absl::string_view message) { WarnOnce({}, message); }

void WarnOnce(const LogSource& source, absl::string_view message) {
  EmitLine(LogLevel::kWarning, source, message, /*once=*/true);
}

}  // namespace mori
