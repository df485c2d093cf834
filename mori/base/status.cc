#include "mori/base/status.h"

#include <cerrno>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"

namespace mori {
namespace {
constexpr absl::string_view kRankPayload = "mori.rank";
}  // namespace

absl::Status RankError::ToStatus() const {
  absl::Status status(code, message);
  if (rank >= 0) status.SetPayload(kRankPayload, absl::Cord(absl::StrCat(rank)));
  return status;
}

std::optional<int> BlamedRank(const absl::Status& status) {
  const auto payload = status.GetPayload(kRankPayload);
  int rank = 0;
  if (!payload || !absl::SimpleAtoi(std::string(*payload), &rank)) return std::nullopt;
  return rank;
}

absl::Status SystemError(absl::string_view doing) {
  const int error = errno;
  return {absl::ErrnoToStatusCode(error),
          absl::StrCat(doing, ": ", std::generic_category().message(error),
                       error == EMFILE ? " (raise `ulimit -n`)" : "")};
}

absl::Status Annotate(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return RankError{status.code(), BlamedRank(status).value_or(-1),
                   absl::StrCat(context, ": ", status.message())}
      .ToStatus();
}

std::string Quoted(absl::string_view text) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(text), "'");
}

absl::Status RefuseRange(absl::string_view name, int64_t value, int64_t low, int64_t high) {
  return InvalidArgument(name, " is ", value, ", but must be from ", low, " to ", high);
}

}  // namespace mori
