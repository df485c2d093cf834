#include "mori/base/track.h"

#include <mutex>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/base/json.h"
#include "mori/base/log.h"
#include "mori/base/status.h"
#include "mori/base/system.h"

namespace mori {
namespace {

constexpr std::chrono::milliseconds kInterval{25};
// Events are dropped once this many bytes of them are waiting for a locked file.
constexpr size_t kMaxUnwritten = 64 << 20;

uint32_t IdOf(const std::string& text) { return 1 + std::hash<std::string>()(text) % INT32_MAX; }

std::string Microseconds(int64_t ns) {
  ns = std::max<int64_t>(ns, 0);
  return absl::StrFormat("%d.%03d", ns / 1000, ns % 1000);
}

std::string Detail(absl::string_view detail) {
  return absl::StrCat(R"(,"args":{"detail":)", JsonString(detail), "}");
}

}  // namespace

Track::Track(TraceFile file, uint32_t id, absl::string_view name, int order)
    : file_(std::move(file)), id_(id) {
  Append("M", "process_name", 0, 0, absl::StrCat(R"(,"args":{"name":)", JsonString(name), "}"));
  Append("M", "process_sort_index", 0, 0, absl::StrCat(R"(,"args":{"sort_index":)", order, "}"));
}

absl::StatusOr<std::unique_ptr<Track>> Track::Open(const std::string& path, absl::string_view name,
                                                   int order, std::function<void(Track&)> collect) {
  MORI_ASSIGN_OR_RETURN(TraceFile file, TraceFile::Open(path));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  std::unique_ptr<Track> track(new Track(std::move(file), IdOf(token), name, order));
  track->collect_ = std::move(collect);
  MORI_ASSIGN_OR_RETURN(track->thread_, StartThread("mori-trace", [self = track.get()] {
                          self->WriteUntilClosed();
                        }));
  return track;
}

void Track::WriteUntilClosed() {
  MutexLock lock(mutex_);
  const auto closing = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return closing_; };
  while (!changed_.wait_for(lock, kInterval, closing)) {
    lock.Unlock();
    TryWrite();
    lock.Lock();
  }
}

Track::~Track() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  Flush();
}

void Track::Append(absl::string_view kind, absl::string_view name, uint32_t line, int64_t ns,
                   absl::string_view rest) {
  absl::StrAppendFormat(
      &events_, ",\n{\"ph\":\"%s\",\"name\":%s,\"pid\":%d,\"tid\":%d,\"ts\":%s%s}", kind,
      JsonString(name), id_, line == 0 ? id_ : line, Microseconds(ns - file_.origin_ns()), rest);
}

uint32_t Track::Occupy(absl::string_view line, Slice operation) {
  std::vector<Timeline>& lines = lines_[std::string(line)];
  for (Timeline& each : lines) {
    if (each.free_ns > operation.begin_ns) continue;
    each.free_ns = operation.end_ns;
    return each.id;
  }
  const std::string name =
      lines.empty() ? std::string(line) : absl::StrCat(line, " (", lines.size() + 1, ")");
  const uint32_t id = IdOf(absl::StrCat(id_, name));
  lines.push_back({id, operation.end_ns});
  Append("M", "thread_name", id, 0, absl::StrCat(R"(,"args":{"name":)", JsonString(name), "}"));
  return id;
}

void Track::Add(absl::string_view line, Slice operation, absl::string_view detail,
                std::span<const Slice> phases) {
  const MutexLock lock(mutex_);
  const uint32_t id = Occupy(line, operation);
  const auto add = [&](const Slice& slice,
                       absl::string_view rest) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Append("X", slice.name, id, slice.begin_ns,
           absl::StrCat(R"(,"dur":)", Microseconds(slice.end_ns - slice.begin_ns), rest));
  };
  add(operation, Detail(detail));
  for (const Slice& phase : phases) add(phase, "");
}

void Track::AddInstant(absl::string_view name, absl::string_view detail) {
  const MutexLock lock(mutex_);
  Append("i", name, 0, absl::GetCurrentTimeNanos(), R"(,"s":"p")" + Detail(detail));
}

bool Track::TryWrite() {
  const MutexLock one_at_a_time(writing_);
  if (collect_) collect_(*this);
  {
    const MutexLock lock(mutex_);
    unwritten_ += std::exchange(events_, {});
  }
  if (unwritten_.empty()) return true;
  absl::StatusOr<bool> written = file_.TryAppend(unwritten_);
  if (written.ok() && !*written) {
    if (unwritten_.size() < kMaxUnwritten) return false;
    written = absl::UnavailableError("another process keeps it locked");
  }
  static std::once_flag once;
  if (!written.ok()) {
    std::call_once(once, [&] {
      Log(LogLevel::kWarning,
          absl::StrCat("MORI_TRACE lacks events: ", written.status().message()));
    });
  }
  unwritten_.clear();
  return true;
}

void Track::Flush() {
  for (const Deadline deadline(absl::Seconds(1)); !TryWrite() && !deadline.passed();)
    absl::SleepFor(absl::Milliseconds(1));
}

}  // namespace mori
