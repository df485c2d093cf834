// Which NICs to use: those that the user allows, and of those the nearest to a GPU.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace mori::verbs {

struct NicPort {
  std::string device;
  int port = 1;
  double gigabits_per_second = 0;

  bool operator==(const NicPort&) const = default;
};

// The ports in `all` that `list` allows. `list` is a value of MORI_RDMA_DEVICES.
absl::StatusOr<std::vector<NicPort>> AllowedNics(std::span<const NicPort> all,
                                                 absl::string_view list);

// Sorts the ports nearest to the GPU first, and equally near ones fastest first. GPUs that share
// several best ports get different ones first. A port that `sysfs` does not place on the PCI bus
// comes last.
std::vector<NicPort> SortByDistance(std::span<const NicPort> nics, absl::string_view gpu_bus_id,
                                    const std::string& sysfs);

}  // namespace mori::verbs
