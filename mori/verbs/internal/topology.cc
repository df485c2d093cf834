#include "mori/verbs/internal/topology.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "mori/base/status.h"

namespace mori::verbs {
namespace {

namespace fs = std::filesystem;

std::string NameOf(const NicPort& nic) { return absl::StrCat(nic.device, ":", nic.port); }

bool Names(absl::string_view entry, const NicPort& nic) {
  return absl::EqualsIgnoreCase(entry, nic.device) || absl::EqualsIgnoreCase(entry, NameOf(nic));
}

struct PciPlace {
  explicit PciPlace(const fs::path& link) {
    std::error_code error;
    for (const fs::path& step : fs::canonical(link, error)) {
      if (absl::StartsWith(step.native(), "pci") && absl::StrContains(step.native(), ':'))
        steps = {step};
      else if (!steps.empty())
        steps.push_back(step);
    }
    std::string vendor;
    std::ifstream(link / "numa_node") >> numa_node;
    std::ifstream(link / "vendor") >> vendor;
    std::ifstream(link / "class") >> kind;
    kind += vendor;
  }

  std::vector<std::string> steps;  // from the root complex down
  std::string numa_node;
  std::string kind;
};

// The number of PCI links between two devices under one switch. The result is ever larger if the
// path crosses one root complex, two root complexes, or sockets.
int Distance(const PciPlace& one, const PciPlace& other) {
  if (one.steps.empty() || other.steps.empty()) return 400;
  const auto [here, there] = std::ranges::mismatch(one.steps, other.steps);
  const auto common = here - one.steps.begin();
  if (common == 0) return one.numa_node == other.numa_node ? 200 : 300;
  if (common == 1) return 100;
  return static_cast<int>((one.steps.end() - here) + (other.steps.end() - there));
}

// How many GPUs like this one, and as near to the NIC, come before it on the bus. Ordinals would
// not do, as each process may see only its own GPU.
int64_t GpusBefore(const fs::path& gpu_link, const PciPlace& nic) {
  const PciPlace gpu(gpu_link);
  int64_t count = 0;
  std::error_code error;
  for (fs::directory_iterator entry(gpu_link.parent_path(), error), end; entry != end;
       entry.increment(error)) {
    if (entry->path() >= gpu_link) continue;
    const PciPlace other(entry->path());
    if (other.kind == gpu.kind && Distance(other, nic) == Distance(gpu, nic)) ++count;
  }
  return count;
}

}  // namespace

absl::StatusOr<std::vector<NicPort>> AllowedNics(std::span<const NicPort> all,
                                                 absl::string_view list) {
  absl::string_view rest = absl::StripAsciiWhitespace(list);
  const bool excludes = absl::ConsumePrefix(&rest, "^");
  const std::vector<absl::string_view> entries =
      absl::StrSplit(rest, absl::ByAnyChar(", \t"), absl::SkipEmpty());
  for (const absl::string_view entry : entries) {
    // One list of exclusions can serve machines that differ.
    if (excludes || std::ranges::any_of(all, [&](const NicPort& nic) { return Names(entry, nic); }))
      continue;
    return InvalidArgument("MORI_RDMA_DEVICES names ", Quoted(entry), ", but the ports here are ",
                           absl::StrJoin(all, ", ", [](std::string* text, const NicPort& nic) {
                             *text += NameOf(nic);
                           }));
  }
  std::vector<NicPort> allowed;
  for (const NicPort& nic : all) {
    const bool named = std::ranges::any_of(entries, [&](absl::string_view entry) {
      return Names(absl::StripPrefix(entry, "^"), nic);
    });
    if (entries.empty() || named != excludes) allowed.push_back(nic);
  }
  return allowed;
}

std::vector<NicPort> SortByDistance(std::span<const NicPort> nics, absl::string_view gpu_bus_id,
                                    const std::string& sysfs) {
  std::vector<NicPort> sorted(nics.begin(), nics.end());
  if (sorted.empty() || gpu_bus_id.empty()) return sorted;
  const fs::path gpu_link = fs::path(sysfs) / "bus/pci/devices" / absl::AsciiStrToLower(gpu_bus_id);
  const PciPlace gpu(gpu_link);
  const auto place = [&](const NicPort& nic) {
    return PciPlace(fs::path(sysfs) / "class/infiniband" / nic.device / "device");
  };
  const auto cost = [&](const NicPort& nic) {
    return std::pair(Distance(gpu, place(nic)), -nic.gigabits_per_second);
  };
  std::ranges::stable_sort(sorted, {}, cost);
  const auto equals = std::ranges::upper_bound(sorted, cost(sorted[0]), {}, cost);
  const int64_t turn = GpusBefore(gpu_link, place(sorted[0])) % (equals - sorted.begin());
  std::rotate(sorted.begin(), sorted.begin() + turn, equals);
  return sorted;
}

}  // namespace mori::verbs
