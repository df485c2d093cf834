#include "mori/base/nccl_list.h"

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace mori {

bool NcclListAllows(absl::string_view list, absl::string_view name, int port) {
  const bool excludes = absl::ConsumePrefix(&list, "^");
  const bool exact = absl::ConsumePrefix(&list, "=");
  bool has_entries = false;
  for (const absl::string_view entry : absl::StrSplit(list, ',')) {
    const std::vector<absl::string_view> fields = absl::StrSplit(entry, ':');
    const absl::string_view wanted = absl::StripAsciiWhitespace(fields[0]);
    if (wanted.empty()) continue;
    has_entries = true;
    int wanted_port = 0;
    const bool other_port = port > 0 && fields.size() > 1 &&
                            absl::SimpleAtoi(fields[1], &wanted_port) && wanted_port >= 0 &&
                            wanted_port != port;
    if (!other_port && (exact ? name == wanted : absl::StartsWith(name, wanted))) return !excludes;
  }
  return excludes || !has_entries;
}

}  // namespace mori
