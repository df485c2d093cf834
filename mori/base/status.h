// Error handling: propagation macros, and errors that name a rank or a system call.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

#define MORI_RETURN_IF_ERROR(expression)                                             \
  do {                                                                               \
    if (absl::Status mori_status_ = (expression); !mori_status_.ok()) [[unlikely]] { \
      return mori_status_;                                                           \
    }                                                                                \
  } while (false)

#define MORI_CONCAT_TOKENS(a, b) a##b
#define MORI_CONCAT(a, b) MORI_CONCAT_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define MORI_ASSIGN_OR_RETURN(target, ...)                      \
  auto MORI_CONCAT(mori_result_, __LINE__) = __VA_ARGS__;       \
  if (!MORI_CONCAT(mori_result_, __LINE__).ok()) [[unlikely]] { \
    return MORI_CONCAT(mori_result_, __LINE__).status();        \
  }                                                             \
  target = *std::move(MORI_CONCAT(mori_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace mori {

// An error that one rank caused, in a form that can be sent to the others.
//
//   kDeadlineExceeded   the rank was late
//   kUnavailable        it died, or closed its communicator
//   kAborted            it called Abort()
//   any other code      its own call was at fault
struct RankError {
  absl::StatusCode code = absl::StatusCode::kOk;
  int rank = -1;
  std::string message;

  absl::Status ToStatus() const;
};

// The rank that `status` blames, if it blames one.
std::optional<int> BlamedRank(const absl::Status& status);

// The failure of the system call just made, with the fix where a limit caused it.
absl::Status SystemError(absl::string_view doing);

// `status` with `context` before its message.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

// Quotes text from a user or a peer for a message, with control characters escaped.
std::string Quoted(absl::string_view text);

// A kInvalidArgument error whose message is `parts` joined. It is out of line, so that a passing
// check costs only a comparison.
template <class... Parts>
[[gnu::cold, gnu::noinline]] absl::Status InvalidArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The error for a `value` outside [low, high]. It gives the value's name and the limits.
[[gnu::cold]] absl::Status RefuseRange(absl::string_view name, int64_t value, int64_t low,
                                       int64_t high);
inline absl::Status CheckRange(absl::string_view name, int64_t value, int64_t low, int64_t high) {
  return value >= low && value <= high ? absl::OkStatus() : RefuseRange(name, value, low, high);
}

}  // namespace mori
