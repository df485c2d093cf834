// Diagnostics on standard error, filtered by MORI_LOG.
#pragma once

#include "absl/strings/string_view.h"
#include "mori/base/settings.h"

namespace mori {

void Log(LogLevel level, absl::string_view message);

}  // namespace mori
