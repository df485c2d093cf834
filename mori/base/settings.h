// The only place that reads the environment. docs/settings.md lists the variables.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/base/address.h"
#include "mori/base/deadline.h"

namespace mori {

enum class LogLevel : uint8_t { kOff, kWarning, kInfo };

// The link between nodes.
enum class Transport : uint8_t { kAuto, kTcp, kVerbs };

inline constexpr int kMaxConnections = 8;

// What holds for any communicator or agent, however it was started.
struct Settings {
  absl::Duration timeout = kDefaultTimeout;
  LogLevel log = LogLevel::kWarning;
  Transport transport = Transport::kAuto;
  int connections = 1;         // of a communicator, to each rank on another node
  bool direct_queues = false;  // whether kernels drive a NIC's own queues, and not a proxy's
  // These are as typed.
  std::string rdma_devices;
  std::string socket_interfaces;
  std::string node_id;
  std::string token;
  std::string trace;  // a file, or empty for none
};

// This process's place in a job that a launcher started.
struct JobPlace {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
};

// That, and how the ranks meet.
struct JobSettings {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  // With several ranks, either where rank 0 listens and the secret that it asks for, or else what
  // the launcher calls a job that is all on this machine.
  Address address;
  std::string token;
  std::string local_job;
};

// An empty variable counts as unset. An error names the variable and its value.
absl::StatusOr<Settings> ReadSettings();

// Both are empty if no launcher started this process. Ranks that meet through a framework need only
// the first, which takes a lone variable such as WORLD_SIZE for no launcher.
absl::StatusOr<std::optional<JobPlace>> ReadJobPlace();
absl::StatusOr<std::optional<JobSettings>> ReadJobSettings();

}  // namespace mori
