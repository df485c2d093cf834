// Hides the proxy's accesses to its rank's memory from ThreadSanitizer. What orders them after the
// rank's own accesses passes through other ranks, where the sanitizer cannot follow.
#pragma once

#include "absl/base/dynamic_annotations.h"

namespace mori::proxy {

struct Unwatched {
  // NOLINTBEGIN(modernize-use-equals-default): they are empty only without the sanitizer.
  Unwatched() { ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_BEGIN(); }
  ~Unwatched() { ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_END(); }
  // NOLINTEND(modernize-use-equals-default)
  Unwatched(const Unwatched&) = delete;
  Unwatched& operator=(const Unwatched&) = delete;
};

}  // namespace mori::proxy
