#include "mori/verbs/internal/topology.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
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

fs::path DeviceLink(const std::string& device, const std::string& sysfs) {
  return fs::path(sysfs) / "class/infiniband" / device / "device";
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

constexpr int kDistanceClass = 100;

// The number of PCI links between two devices under one switch. The result is a further
// kDistanceClass for a path that crosses one root complex, two, or sockets, or is not known.
int Distance(const PciPlace& one, const PciPlace& other) {
  if (one.steps.empty() || other.steps.empty()) return 4 * kDistanceClass;
  const auto [here, there] = std::ranges::mismatch(one.steps, other.steps);
  const auto common = here - one.steps.begin();
  if (common == 0) return (one.numa_node == other.numa_node ? 2 : 3) * kDistanceClass;
  if (common == 1) return kDistanceClass;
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

std::vector<RankedNic> RankNics(std::span<const NicPort> nics, absl::string_view gpu_bus_id,
                                const std::string& sysfs) {
  if (nics.empty()) return {};
  const fs::path gpu_link = fs::path(sysfs) / "bus/pci/devices" / absl::AsciiStrToLower(gpu_bus_id);
  const PciPlace gpu(gpu_link);
  std::vector<PciPlace> places;
  std::vector<std::tuple<bool, int, double, int>> costs;
  std::vector<RankedNic> ranked;
  for (const NicPort& nic : nics) {
    const fs::path link =
        nic.bus_id.empty() ? DeviceLink(nic.device, sysfs) : gpu_link.parent_path() / nic.bus_id;
    const int distance = Distance(gpu, places.emplace_back(link));
    // A port that nobody has given an address is most likely not meant to be used, unless all those
    // with one are slower, as a machine's front-end NICs are.
    const bool spare = !nic.has_address && std::ranges::any_of(nics, [&](const NicPort& other) {
      return other.has_address && other.gigabits_per_second >= nic.gigabits_per_second;
    });
    ranked.push_back({costs.size(), 0});
    costs.emplace_back(spare, distance / kDistanceClass, -nic.gigabits_per_second, distance);
  }
  std::ranges::stable_sort(ranked, {}, [&](const RankedNic& nic) {
    const std::vector<std::string>& steps = places[nic.index].steps;
    return std::pair(costs[nic.index], steps.empty() ? "" : steps.back());
  });
  for (size_t i = 1; i < ranked.size(); ++i) {
    const bool worse = costs[ranked[i].index] != costs[ranked[i - 1].index];
    ranked[i].distance = ranked[i - 1].distance + (worse ? 1 : 0);
  }
  if (gpu.steps.empty()) return ranked;
  const int64_t best = std::ranges::count(ranked, 0, &RankedNic::distance);
  const int64_t turn = GpusBefore(gpu_link, places[ranked[0].index]) % best;
  std::rotate(ranked.begin(), ranked.begin() + turn, ranked.begin() + best);
  return ranked;
}

std::vector<int> ParseCoreList(absl::string_view list) {
  constexpr int kMaxCores = 1 << 16;
  std::vector<int> cores;
  for (const absl::string_view range : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
        last < first || last >= kMaxCores || (!cores.empty() && first <= cores.back()))
      return {};
    for (int core = first; core <= last; ++core) cores.push_back(core);
  }
  return cores;
}

std::vector<int> CoresNear(const std::string& device, const std::string& sysfs) {
  std::string list;
  std::ifstream(DeviceLink(device, sysfs) / "local_cpulist") >> list;
  return ParseCoreList(list);
}

}  // namespace mori::verbs
