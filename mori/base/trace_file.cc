#include "mori/base/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/base/status.h"

namespace mori {
namespace {

constexpr absl::string_view kHead =
    R"([{"ph":"M","name":"mori_trace","pid":0,"args":{"version":1,"unix_seconds":)";
constexpr absl::string_view kTail = "\n]\n";

std::string ReadAt(const Fd& fd, int64_t offset, size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(std::max<ssize_t>(0, pread(fd.get(), text.data(), bytes, offset)));
  return text;
}

absl::Status WriteAt(const Fd& fd, int64_t offset, absl::string_view text) {
  while (!text.empty()) {
    const ssize_t written = pwrite(fd.get(), text.data(), text.size(), offset);
    if (written < 0) return SystemError("writing to it");
    offset += written;
    text.remove_prefix(written);
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> TryLock(const Fd& fd) {
  if (flock(fd.get(), LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK || errno == EINTR) return false;
  return SystemError("locking it");
}

absl::Status NoTrace() {
  return InvalidArgument("it holds something other than a trace of mori's; name a new file");
}

}  // namespace

absl::StatusOr<TraceFile> TraceFile::Open(const std::string& path) {
  TraceFile file;
  file.fd_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666));
  const absl::Status status = file.fd_.valid() ? file.Prepare() : SystemError("opening it");
  MORI_RETURN_IF_ERROR(Annotate(status, absl::StrCat("MORI_TRACE is ", Quoted(path))));
  return file;
}

absl::Status TraceFile::Prepare() {
  struct stat about{};
  if (fstat(fd_.get(), &about) != 0 || !S_ISREG(about.st_mode))
    return InvalidArgument("it is not an ordinary file");
  // Only a new file needs the lock here, so a stopped process that has it holds up no set-up.
  const auto empty = [this] { return lseek(fd_.get(), 0, SEEK_END) == 0; };
  for (const Deadline deadline(absl::Seconds(30)); empty(); absl::SleepFor(absl::Milliseconds(1))) {
    if (deadline.passed()) return absl::DeadlineExceededError("another process keeps it locked");
    MORI_ASSIGN_OR_RETURN(const bool locked, TryLock(fd_));
    const absl::Cleanup unlock = [this] { flock(fd_.get(), LOCK_UN); };
    if (!locked || !empty()) continue;
    MORI_RETURN_IF_ERROR(
        WriteAt(fd_, 0, absl::StrCat(kHead, absl::ToUnixSeconds(absl::Now()), "}}", kTail)));
  }
  const std::string start = ReadAt(fd_, 0, kHead.size() + 16);
  absl::string_view rest = start;
  uint32_t seconds = 0;
  if (!absl::ConsumePrefix(&rest, kHead) ||
      !absl::SimpleAtoi(rest.substr(0, rest.find('}')), &seconds)) {
    return NoTrace();
  }
  origin_ns_ = int64_t{1'000'000'000} * seconds;
  return absl::OkStatus();
}

// Returns the offset at which the last whole event ends. A writer that was killed may have left
// part of another event, which this cuts off.
absl::StatusOr<int64_t> TraceFile::FindEnd() const {
  const int64_t size = lseek(fd_.get(), 0, SEEK_END);
  const int64_t from = std::max<int64_t>(0, size - (64 << 10));
  const std::string last = ReadAt(fd_, from, size - from);
  if (last.ends_with(kTail)) return size - std::ssize(kTail);
  const size_t end = last.rfind(",\n");
  if (end == std::string::npos) return NoTrace();
  if (ftruncate(fd_.get(), from + static_cast<int64_t>(end)) != 0) return SystemError("mending it");
  return from + static_cast<int64_t>(end);
}

absl::StatusOr<bool> TraceFile::TryAppend(const std::string& events) {
  MORI_ASSIGN_OR_RETURN(const bool locked, TryLock(fd_));
  if (!locked) return false;
  const absl::Cleanup unlock = [this] { flock(fd_.get(), LOCK_UN); };
  MORI_ASSIGN_OR_RETURN(const int64_t end, FindEnd());
  absl::Status status = WriteAt(fd_, end, absl::StrCat(events, kTail));
  if (status.ok()) return true;
  // A full disk leaves what was there before.
  if (ftruncate(fd_.get(), end) == 0) WriteAt(fd_, end, kTail).IgnoreError();
  return status;
}

}  // namespace mori
