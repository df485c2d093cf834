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
  int connections = 1;         // from a communicator to each rank on another node
  bool direct_queues = false;  // whether kernels drive a NIC's own queues, and not a proxy's
  // The strings below are not parsed here: they are as the user typed them.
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

// This process's place in a job, as in JobPlace, and how the job's ranks meet.
struct JobSettings {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  // A job of several ranks has either `address` and `token`, which are where rank 0 listens and the
  // secret that it asks for, or else `local_job`, the launcher's name for a job that is all on this
  // machine.
  Address address;
  std::string token;
  std::string local_job;
};

// An empty variable counts as unset. An error names the variable and its value.
absl::StatusOr<Settings> ReadSettings();

// Reads the rank and the size, which is all that ranks need if they meet through a framework. Empty
// if no launcher started this process, or if only a lone variable such as WORLD_SIZE is set.
absl::StatusOr<std::optional<JobPlace>> ReadJobPlace();
// Reads the rank, the size and how the ranks meet. Empty if no launcher started this process. A
// lone variable such as WORLD_SIZE is an error.
absl::StatusOr<std::optional<JobSettings>> ReadJobSettings();

}  // namespace mori
