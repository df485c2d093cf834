// Which NICs to use: those that the user allows, and of those the nearest to a GPU.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace mori::verbs {

struct Nic {
  std::string device;
  int port = 1;
  double gigabits_per_second = 0;

  bool operator==(const Nic&) const = default;
};

// Those of `all` that `list` allows, which is a value of MORI_RDMA_DEVICES.
absl::StatusOr<std::vector<Nic>> AllowedNics(std::span<const Nic> all, absl::string_view list);

// The nearest first, and of equally near ones the fastest. GPUs that share several get different
// ones first. What `sysfs` does not place on the PCI bus comes last.
std::vector<Nic> SortByDistance(std::span<const Nic> nics, absl::string_view gpu_bus_id,
                                const std::string& sysfs);

}  // namespace mori::verbs
