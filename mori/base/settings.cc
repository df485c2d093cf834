#include "mori/base/settings.h"

#include <cmath>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "mori/base/keyword.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori {
namespace {

absl::string_view Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any
  return absl::StripAsciiWhitespace(value == nullptr ? "" : value);
}

absl::StatusOr<absl::string_view> RequiredVariable(const char* name) {
  const absl::string_view value = Variable(name);
  if (!value.empty()) return value;
  return InvalidArgument(name,
                         " is not set. A job needs MORI_RANK, MORI_WORLD_SIZE, MORI_ADDRESS and "
                         "MORI_TOKEN; `mori run` sets them all");
}

absl::StatusOr<int> IntegerVariable(const char* name, int low, int high) {
  MORI_ASSIGN_OR_RETURN(const absl::string_view text, RequiredVariable(name));
  int64_t value = 0;
  if (!absl::SimpleAtoi(text, &value)) {
    return InvalidArgument(name, " is ", Quoted(text), ", but must be a whole number");
  }
  MORI_RETURN_IF_ERROR(CheckRange(name, value, low, high));
  return static_cast<int>(value);
}

absl::StatusOr<absl::Duration> ParseTimeout(absl::string_view text) {
  absl::Duration timeout;
  std::string compact = absl::AsciiStrToLower(text);
  std::erase(compact, ' ');
  if (double seconds = 0; absl::SimpleAtod(compact, &seconds) && !std::isnan(seconds)) {
    timeout = absl::Seconds(seconds);
  } else if (!absl::ParseDuration(compact, &timeout)) {
    return InvalidArgument("MORI_TIMEOUT is ", Quoted(text),
                           ", but must be seconds, or a time such as 500ms, 30s or 5m");
  }
  MORI_RETURN_IF_ERROR(Annotate(CheckTimeout(timeout), "MORI_TIMEOUT"));
  return timeout;
}

}  // namespace

absl::StatusOr<Settings> ReadSettings() {
  Settings settings;
  if (const absl::string_view text = Variable("MORI_TIMEOUT"); !text.empty()) {
    MORI_ASSIGN_OR_RETURN(settings.timeout, ParseTimeout(text));
  }
  if (const absl::string_view text = Variable("MORI_LOG"); !text.empty()) {
    static constexpr Keyword<LogLevel> kLevels[] = {
        {"off", LogLevel::kOff}, {"warning", LogLevel::kWarning}, {"info", LogLevel::kInfo}};
    MORI_ASSIGN_OR_RETURN(settings.log, ParseKeyword<LogLevel>("MORI_LOG", text, kLevels));
  }
  return settings;
}

absl::StatusOr<std::optional<JobSettings>> ReadJobSettings() {
  if (Variable("MORI_RANK").empty() && Variable("MORI_WORLD_SIZE").empty()) return std::nullopt;
  JobSettings job;
  MORI_ASSIGN_OR_RETURN(job.size, IntegerVariable("MORI_WORLD_SIZE", 1, kMaxRanks));
  MORI_ASSIGN_OR_RETURN(job.rank, IntegerVariable("MORI_RANK", 0, job.size - 1));
  job.local_rank = job.rank;
  if (!Variable("LOCAL_RANK").empty()) {
    MORI_ASSIGN_OR_RETURN(job.local_rank, IntegerVariable("LOCAL_RANK", 0, kMaxRanks - 1));
  }
  if (job.size == 1) return job;

  MORI_ASSIGN_OR_RETURN(const absl::string_view text, RequiredVariable("MORI_ADDRESS"));
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok()) return Annotate(address.status(), "MORI_ADDRESS");
  if (address->port == 0) {
    return InvalidArgument("MORI_ADDRESS is ", Quoted(text), ", but needs a port, as in ",
                           Address{address->host, 29400}.ToString());
  }
  job.address = *address;
  MORI_ASSIGN_OR_RETURN(job.token, RequiredVariable("MORI_TOKEN"));
  return job;
}

}  // namespace mori
