// Reads a keyword as people type it: in any letter case, with spaces around it.
#pragma once

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/types/span.h"
#include "mori/base/status.h"

namespace mori {

template <class T>
struct Keyword {
  absl::string_view name;
  T value;
};

template <class T>
absl::StatusOr<T> ParseKeyword(absl::string_view what, absl::string_view text,
                               absl::Span<const Keyword<T>> keywords) {
  std::string valid;
  for (const auto& [name, value] : keywords) {
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(text), name)) return value;
    absl::StrAppend(&valid, valid.empty() ? "" : ", ", name);
  }
  return InvalidArgument(what, " is ", Quoted(text), ", but must be one of: ", valid);
}

}  // namespace mori
