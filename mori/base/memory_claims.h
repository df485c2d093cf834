// Refuses host memory that could not be backed. The kernel grants any amount, gives it pages only
// when they are touched, and kills a process when there are none left.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/memory_limits.h"

namespace mori {

// New memory, all of which may be touched later.
struct MemoryClaim {
  // Null for another rank's memory that is not mapped here. Such a claim counts only in the call
  // that makes it.
  char* pages = nullptr;
  int64_t bytes = 0;
  // The ids of the limits that the memory's owner is under. Empty stands for all of this process's
  // limits.
  std::vector<std::string> limits = {};
};

// Fails with kResourceExhausted unless each limit has room for `claims` and for the untouched pages
// of earlier claims. The claims lie in `memory`. Use the result in its place: the claims end when
// the result is dropped.
absl::StatusOr<std::shared_ptr<char>> ClaimMemory(
    std::shared_ptr<char> memory, std::vector<MemoryClaim> claims,
    const std::vector<MemoryLimit>& limits = ReadMemoryLimits());

}  // namespace mori
