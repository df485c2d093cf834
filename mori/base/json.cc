#include "mori/base/json.h"

#include <bit>
#include <cstdint>

#include "absl/strings/str_format.h"

namespace mori {
namespace {

// The length in bytes of the UTF-8 character that `text` starts with, or zero if that is not valid.
size_t Utf8Length(absl::string_view text) {
  const auto first = static_cast<uint8_t>(text[0]);
  const size_t length = std::countl_one(first);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  uint32_t code = first & (0x7f >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6 | (next & 0x3f);
  }
  constexpr uint32_t kLeast[] = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLeast[length - 2] && code <= 0x10ffff && !surrogate ? length : 0;
}

}  // namespace

std::string JsonString(absl::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    const size_t length = Utf8Length(text);
    if (length == 0) {
      absl::StrAppendFormat(&json, R"(\\x%02x)", first);
    } else if (first < 0x20 || first == 0x7f) {
      absl::StrAppendFormat(&json, R"(\u%04x)", first);
    } else {
      if (first == '"' || first == '\\') json += '\\';
      json += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return json + '"';
}

}  // namespace mori
