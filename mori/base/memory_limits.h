// How much more host memory this process can touch before the kernel kills something.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mori {

// The machine's memory, or the limit of one cgroup.
struct MemoryLimit {
  std::string id;    // the same in all processes that are under this limit, also in containers
  std::string name;  // the name that messages use
  int64_t free_bytes = 0;  // counting the caches that the kernel would drop
};

// Reads the machine's limit, and the limits of this process's cgroup and its ancestors, in cgroups
// of version 1 or 2. The files of /proc and /sys are looked for under `root`.
std::vector<MemoryLimit> ReadMemoryLimits(const std::string& root = "");

}  // namespace mori
