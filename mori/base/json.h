// Escapes text for JSON.
#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace mori {

// Returns `text` as a JSON string, with its quotes. A byte that is no part of valid UTF-8 shows as
// \xNN.
std::string JsonString(absl::string_view text);

}  // namespace mori
