// What this process holds of the system's.
#pragma once

#include <filesystem>
#include <fstream>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/strings/match.h"
#include "mori/base/deadline.h"

namespace mori::testing {

inline int64_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

inline int64_t Threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

// Counts the mappings of the memory that agents allocate, and of the page of each link within the
// node.
inline int64_t SharedMappings() {
  std::ifstream maps("/proc/self/maps");
  int64_t count = 0;
  for (std::string line; std::getline(maps, line);)
    count += absl::StrContains(line, "memfd:mori") ? 1 : 0;
  return count;
}

// Waits for `is_true`, as for a resource that another thread gives back.
inline bool Eventually(absl::FunctionRef<bool()> is_true) {
  for (const Deadline deadline(absl::Seconds(30)); !is_true();) {
    if (deadline.passed()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace mori::testing
