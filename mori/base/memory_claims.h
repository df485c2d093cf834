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
  char* pages = nullptr;  // null for a neighbour's that is not mapped here, and counts only once
  int64_t bytes = 0;
  // The ids of the limits that its owner is under. Empty stands for all of this process's.
  std::vector<std::string> limits = {};
};

// Fails with kResourceExhausted unless each limit has room for `claims` and for the untouched pages
// of earlier ones. The result replaces `memory`, in which the claims lie, and they end with it.
absl::StatusOr<std::shared_ptr<char>> ClaimMemory(
    std::shared_ptr<char> memory, std::vector<MemoryClaim> claims,
    const std::vector<MemoryLimit>& limits = ReadMemoryLimits());

}  // namespace mori
