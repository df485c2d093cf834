// What an RDMA device and its ports are, and what can happen to them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace mori {

struct RdmaDeviceInfo {
  std::string name;
  std::string firmware;
  uint32_t vendor = 0;  // as on PCI
  int ports = 0;        // the number of ports, which count from 1
  int64_t max_region_bytes = 0;
  int max_endpoints = 0;
  int max_depth = 0;
  int max_pieces = 0;  // the most pieces in one scatter list
  bool has_atomics = false;
  bool claims_path_migration = false;
  std::vector<int> near_cores;  // the host's cores that are nearest to the NIC; empty if unknown
};

enum class RdmaProtocol : uint8_t { kInfiniBand = 1, kRoceV1 = 2, kRoceV2 = 3 };

struct RdmaGid {
  std::array<uint8_t, 16> bytes{};
  RdmaProtocol protocol = RdmaProtocol::kRoceV2;
  int index = 0;  // the GID's index in its port's table

  // Formats the GID as an IP address.
  std::string ToString() const;
  bool operator==(const RdmaGid&) const = default;
};

struct RdmaPortInfo {
  int number = 0;
  bool active = false;
  bool ethernet = false;
  bool needs_gids = false;  // always, with Ethernet
  int mtu = 0;
  double gigabits_per_second = 0;
  int64_t max_message_bytes = 0;
  uint16_t lid = 0;
  std::vector<RdmaGid> gids;  // the best first
  // The GIDs of other network namespaces that share the port. Only `gid_index` chooses one.
  std::vector<RdmaGid> foreign_gids;
};

enum class RdmaEventKind : uint8_t {
  kPortUp = 1,
  kPortDown = 2,
  kAddressChanged = 3,
  kPathMigrated = 4,
  kPathMigrationFailed = 5,
  kEndpointFailed = 6,
  kDeviceFailed = 7,
  kOther = 8,
};

struct RdmaEvent {
  RdmaEventKind kind = RdmaEventKind::kOther;
  int port = 0;           // zero if the event is not about a port
  uint32_t endpoint = 0;  // the endpoint's number, or zero if the event is not about an endpoint
  std::string text;
};

}  // namespace mori
