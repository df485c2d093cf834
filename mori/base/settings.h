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
enum class Transport : uint8_t { kAuto, kTcp, kVerbs, kLibfabric };

inline constexpr int kMaxConnections = 8;

// How a site's RDMA network is to be used. What is unset is left to mori.
struct RdmaSettings {
  bool operator==(const RdmaSettings&) const = default;

  std::optional<int> traffic_class;
  std::optional<int> service_level;
  std::optional<int> gid_index;
  std::optional<int> partition_key;
  std::optional<int> partition_index;  // into a port's table of P_Keys; only without a key
  std::optional<int> mtu;              // the most bytes in a packet
  std::optional<int> ack_timeout;  // a packet is sent again after 4.096 microseconds times 2^this
  std::optional<int> retries;
  int64_t bytes_in_flight = 4 << 20;  // the most that one rail has posted and not completed
  bool relaxed_ordering = false;      // whether PCIe may reorder the writes of data
  bool cross_nic = true;              // whether a NIC may reach NICs other than its counterpart
  bool avoid_verbs = false;           // whether NCCL_IB_DISABLE keeps Transport::kAuto off verbs
  // The variables that the GID index and the partition are from, for RefuseVariable().
  std::string gid_variable;
  std::string partition_variable;
};

// What holds for any communicator or agent, however it was started.
struct Settings {
  absl::Duration timeout = kDefaultTimeout;
  LogLevel log = LogLevel::kWarning;
  Transport transport = Transport::kAuto;
  int connections = 1;         // from a communicator to each rank on another node
  bool direct_queues = false;  // whether kernels drive a NIC's own queues, and not a proxy's
  RdmaSettings rdma;
  // The strings below are not parsed here: they are as the user typed them.
  std::string rdma_devices;
  std::string socket_interfaces;
  std::string nccl_rdma_devices;       // counts only without `rdma_devices`
  std::string nccl_socket_interfaces;  // counts only without `socket_interfaces`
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

// Answers a value that cannot be used, with `why` continuing the sentence "NAME is 'VALUE', but".
// A variable of mori's gives that as an error. A variable of NCCL's was set for another library, so
// it gives a warning and no error, and the caller goes on as if it were unset.
absl::Status RefuseVariable(const std::string& name, absl::string_view why);

// Reads MORI_LOG alone. A bad value gives the default here, and an error in ReadSettings().
LogLevel ReadLogLevel();

// Whether HSA_ENABLE_IPC_MODE_LEGACY puts AMD's runtime in its legacy mode of sharing memory.
bool ReadLegacyHsaIpc();

// Reads the rank and the size, which is all that ranks need if they meet through a framework. Empty
// if no launcher started this process, or if only a lone variable such as WORLD_SIZE is set.
absl::StatusOr<std::optional<JobPlace>> ReadJobPlace();
// Reads the rank, the size and how the ranks meet. Empty if no launcher started this process. A
// lone variable such as WORLD_SIZE is an error.
absl::StatusOr<std::optional<JobSettings>> ReadJobSettings();

}  // namespace mori
