// Text as a JSON string.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace mori {

// With its quotes. A byte that is no part of valid UTF-8 shows as \xNN.
std::string JsonString(absl::string_view text);

}  // namespace mori
