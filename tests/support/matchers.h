// Assertions on statuses.
#pragma once

#include <string>

#include "gmock/gmock.h"
#include "mori/base/status.h"

namespace mori::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Whether `result` is an error with `code`, whose message contains `text`.
template <class T>
::testing::AssertionResult Fails(const T& result, absl::StatusCode code, const std::string& text) {
  const absl::Status status = StatusOf(result);
  if (status.code() == code && status.message().find(text) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "wanted " << code << " with \"" << text << "\", got " << status;
}

template <class T>
::testing::AssertionResult Refused(const T& result, const std::string& text) {
  return Fails(result, absl::StatusCode::kInvalidArgument, text);
}

template <class T>
::testing::AssertionResult Blames(const T& result, absl::StatusCode code, int rank) {
  if (BlamedRank(StatusOf(result)) == rank) return Fails(result, code, absl::StrCat("rank ", rank));
  return ::testing::AssertionFailure()
         << "wanted rank " << rank << " blamed, got " << StatusOf(result);
}

}  // namespace mori::testing

#define ASSERT_OK(...) ASSERT_EQ(::mori::testing::StatusOf(__VA_ARGS__), absl::OkStatus())
#define EXPECT_OK(...) EXPECT_EQ(::mori::testing::StatusOf(__VA_ARGS__), absl::OkStatus())

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define ASSERT_OK_AND_ASSIGN(target, ...)            \
  auto MORI_CONCAT(result_, __LINE__) = __VA_ARGS__; \
  ASSERT_OK(MORI_CONCAT(result_, __LINE__));         \
  target = *std::move(MORI_CONCAT(result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
