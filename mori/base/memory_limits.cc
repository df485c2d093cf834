#include "mori/base/memory_limits.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "mori/base/system.h"

namespace mori {
namespace {

using std::filesystem::path;

// What the two versions of cgroups call the same things.
struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  // The prefix of the counters in memory.stat that cover the cgroup with its descendants.
  const char* counter_prefix;
};
constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "memory.current", ""};
// Version 1 writes "no limit" as a number beyond this.
constexpr int64_t kUnlimited = int64_t{1} << 60;

std::optional<int64_t> ReadNumber(const path& file) {
  int64_t number = 0;
  if (std::ifstream(file) >> number && number >= 0 && number < kUnlimited) return number;
  return std::nullopt;
}

// Reads a file with a name and a number on each line.
std::map<std::string, int64_t> ReadCounters(const path& file) {
  std::map<std::string, int64_t> counters;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    std::string name;
    int64_t number = 0;
    if (std::istringstream(line) >> name >> number)
      counters[name] = std::clamp<int64_t>(number, 0, kUnlimited >> 10);
  }
  return counters;
}

void AddCgroup(const path& directory, const CgroupFiles& files, std::vector<MemoryLimit>& limits) {
  const std::optional<int64_t> limit = ReadNumber(directory / files.limit);
  struct stat about{};
  if (!limit || stat(directory.c_str(), &about) != 0) return;
  std::map<std::string, int64_t> counters = ReadCounters(directory / "memory.stat");
  const std::string prefix = files.counter_prefix;
  const int64_t caches = counters[prefix + "active_file"] + counters[prefix + "inactive_file"] +
                         counters["slab_reclaimable"];
  const int64_t used = ReadNumber(directory / files.usage).value_or(0) - caches;
  limits.push_back({absl::StrCat(KernelId(), " ", about.st_ino),
                    absl::StrCat("this process's cgroup, whose limit is ", *limit, ","),
                    std::clamp<int64_t>(*limit - used, 0, *limit)});
}

}  // namespace

std::vector<MemoryLimit> ReadMemoryLimits(const std::string& root) {
  std::vector<MemoryLimit> limits;
  std::map<std::string, int64_t> kibibytes = ReadCounters(root + "/proc/meminfo");
  if (kibibytes.contains("MemAvailable:")) {
    limits.push_back(
        {KernelId(), "this machine", 1024 * (kibibytes["MemAvailable:"] + kibibytes["SwapFree:"])});
  }
  std::ifstream lines(root + "/proc/self/cgroup");
  for (std::string line; std::getline(lines, line);) {
    // A line has a number, the controllers and a path. Version 2 lists no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && fields[1] != "memory")) continue;
    const CgroupFiles& files = fields[1].empty() ? kVersion2 : kVersion1;
    // A container has its own cgroup mounted as the top, and may lack the rest of the path.
    path directory = root + files.mount;
    AddCgroup(directory, files, limits);
    for (const path& part : path(fields[2]).relative_path())
      AddCgroup(directory /= part, files, limits);
  }
  return limits;
}

}  // namespace mori
