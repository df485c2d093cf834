// Checks the timeout of a single wait, which may be zero, unlike the timeout of the settings.
#pragma once

#include "absl/time/time.h"
#include "mori/base/status.h"

namespace mori {

inline absl::Status CheckWait(absl::Duration timeout) {
  if (timeout >= absl::ZeroDuration()) return absl::OkStatus();
  return InvalidArgument("the timeout is ", absl::FormatDuration(timeout), ", which is negative");
}

}  // namespace mori
