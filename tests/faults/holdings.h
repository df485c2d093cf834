// Counts this process's descriptors, mappings, threads and memory, to find leaks.
#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace mori::testing {

inline int64_t EntriesIn(const std::filesystem::path& directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

inline std::string Holdings() {
  int mappings = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) mappings += absl::StrContains(line, "memfd:");
  int threads = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    threads += absl::StartsWith(name, "mori-");
  }
  return absl::StrCat(EntriesIn("/proc/self/fd"), " descriptors, ", mappings,
                      " shared mappings and ", threads, " threads");
}

inline int64_t ResidentBytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

}  // namespace mori::testing
