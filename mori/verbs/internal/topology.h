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
  bool has_address = true;  // whether it has an address that is not link-local
  std::string bus_id = {};  // its PCI address, for a device that rdma-core does not list

  bool operator==(const NicPort&) const = default;
};

// The ports in `all` that `list` allows. `list` is a value of MORI_RDMA_DEVICES.
absl::StatusOr<std::vector<NicPort>> AllowedNics(std::span<const NicPort> all,
                                                 absl::string_view list);

struct RankedNic {
  size_t index;  // into the ports that were ranked
  int distance;  // as in RdmaActivePort
};

// Ranks the ports for a GPU, or without a bus id for the host's memory. The best come first: by the
// class of their path on the PCI bus, then by speed, then by the path's length. Equal ports are in
// the order of their PCI addresses, but GPUs that share the best ones get different ones first.
std::vector<RankedNic> RankNics(std::span<const NicPort> nics, absl::string_view gpu_bus_id,
                                const std::string& sysfs);

// The numbers in a list of the kernel's such as "0-3,8". The result is empty if it is no such list.
std::vector<int> ParseCoreList(absl::string_view list);
std::vector<int> CoresNear(const std::string& device, const std::string& sysfs);

}  // namespace mori::verbs
