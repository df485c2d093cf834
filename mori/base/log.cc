#include "mori/base/log.h"

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"

namespace mori {

void Log(LogLevel level, absl::string_view message) {
  // A bad setting is reported where a communicator is made.
  static const LogLevel kThreshold = ReadSettings().value_or(Settings{}).log;
  if (level > kThreshold) return;
  // One write, so that the lines of several ranks do not mix.
  const std::string line = absl::StrCat("mori: ", message, "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace mori
