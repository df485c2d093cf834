#include "mori/base/settings.h"

#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "mori/base/keyword.h"
#include "mori/base/log.h"
#include "mori/base/portable.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"

namespace mori {
namespace {

absl::string_view Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any
  return absl::StripAsciiWhitespace(value == nullptr ? "" : value);
}

absl::StatusOr<absl::string_view> RequiredVariable(const char* name) {
  const absl::string_view value = Variable(name);
  if (!value.empty()) return value;
  if (!absl::StartsWith(name, "MORI_")) return InvalidArgument("the launcher has not set ", name);
  return InvalidArgument(name,
                         " is not set. A job needs MORI_RANK, MORI_WORLD_SIZE, MORI_ADDRESS and "
                         "MORI_TOKEN; `mori run` sets them all. Under another launcher, ranks on "
                         "several nodes need the last two, and ranks on one need none");
}

absl::StatusOr<int> IntegerVariable(const char* name, int low, int high) {
  MORI_ASSIGN_OR_RETURN(const absl::string_view text, RequiredVariable(name));
  int64_t value = 0;
  if (!absl::SimpleAtoi(text, &value)) {
    return InvalidArgument(name, " is ", Quoted(text), ", but must be a whole number");
  }
  MORI_RETURN_IF_ERROR(CheckRange(name, value, low, high));
  return static_cast<int>(value);
}

absl::StatusOr<absl::Duration> ParseTimeout(absl::string_view text) {
  absl::Duration timeout;
  std::string compact = absl::AsciiStrToLower(text);
  std::erase(compact, ' ');
  if (double seconds = 0; absl::SimpleAtod(compact, &seconds) && !std::isnan(seconds)) {
    timeout = absl::Seconds(seconds);
  } else if (!absl::ParseDuration(compact, &timeout)) {
    return InvalidArgument("MORI_TIMEOUT is ", Quoted(text),
                           ", but must be seconds, or a time such as 500ms, 30s or 5m");
  }
  MORI_RETURN_IF_ERROR(Annotate(CheckTimeout(timeout), "MORI_TIMEOUT"));
  return timeout;
}

// The file that MORI_TRACE names, or empty for none. The variable may hold a switch such as "on" or
// "0" in place of a file's name.
std::string TraceFileOf(absl::string_view text) {
  const std::string word = absl::AsciiStrToLower(text);
  for (const char* off : {"0", "off", "false", "no", "none"}) {
    if (word == off) return "";
  }
  for (const char* on : {"1", "on", "true", "yes"}) {
    if (word == on) return "mori-trace.json";
  }
  return std::string(text);
}

absl::StatusOr<LogLevel> LogLevelVariable() {
  static constexpr Keyword<LogLevel> kLevels[] = {
      {"off", LogLevel::kOff}, {"warning", LogLevel::kWarning}, {"info", LogLevel::kInfo}};
  const absl::string_view text = Variable("MORI_LOG");
  return text.empty() ? Settings().log : ParseKeyword<LogLevel>("MORI_LOG", text, kLevels);
}

// A whole number in decimal, or in hexadecimal after 0x.
std::optional<int64_t> ParseNumber(absl::string_view text) {
  int64_t value = 0;
  const bool valid = absl::StartsWithIgnoreCase(text, "0x") ? absl::SimpleHexAtoi(text, &value)
                                                            : absl::SimpleAtoi(text, &value);
  return valid ? std::optional(value) : std::nullopt;
}

// A size such as 65536, 0x10000, 64k, 1.5 MB or 4MiB. The units are powers of 1024.
std::optional<double> ParseBytes(absl::string_view text) {
  if (const std::optional<int64_t> whole = ParseNumber(text)) return static_cast<double>(*whole);
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view number = lower;
  if (!absl::ConsumeSuffix(&number, "ib")) absl::ConsumeSuffix(&number, "b");
  double unit = 1;
  if (absl::ConsumeSuffix(&number, "k")) {
    unit = 0x1p10;
  } else if (absl::ConsumeSuffix(&number, "m")) {
    unit = 0x1p20;
  } else if (absl::ConsumeSuffix(&number, "g")) {
    unit = 0x1p30;
  }
  double count = 0;
  return absl::SimpleAtod(number, &count) ? std::optional(count * unit) : std::nullopt;
}

struct NamedNumber {
  std::optional<int> value;
  std::string variable;  // empty if none is set to a value that can be used
};

// The value of the first of `names` that is set. To NCCL and to AMD's MORI, -1 means no choice.
absl::StatusOr<NamedNumber> FirstNumber(std::initializer_list<const char*> names, int low,
                                        int high) {
  for (const char* name : names) {
    const absl::string_view text = Variable(name);
    if (text.empty()) continue;
    const std::optional<int64_t> value = ParseNumber(text);
    if (value == -1 || absl::EqualsIgnoreCase(text, "auto")) return NamedNumber{{}, name};
    if (value && *value >= low && *value <= high)
      return NamedNumber{static_cast<int>(*value), name};
    MORI_RETURN_IF_ERROR(
        RefuseVariable(name, absl::StrCat("must be a whole number from ", low, " to ", high)));
  }
  return NamedNumber{};
}

absl::Status ReadNumber(std::initializer_list<const char*> names, int low, int high,
                        std::optional<int>& value) {
  MORI_ASSIGN_OR_RETURN(const NamedNumber found, FirstNumber(names, low, high));
  value = found.value;
  return absl::OkStatus();
}

// The value of the first of `names` that is set, or else `otherwise`.
absl::StatusOr<bool> FirstSwitch(std::initializer_list<const char*> names, bool otherwise) {
  static constexpr Keyword<bool> kSwitches[] = {{"0", false},     {"1", true},   {"off", false},
                                                {"on", true},     {"no", false}, {"yes", true},
                                                {"false", false}, {"true", true}};
  for (const char* name : names) {
    if (!Variable(name).empty()) return ParseKeyword<bool>(name, Variable(name), kSwitches);
  }
  return otherwise;
}

absl::Status ReadPartition(RdmaSettings& rdma) {
  MORI_ASSIGN_OR_RETURN(NamedNumber found,
                        FirstNumber({"MORI_RDMA_PKEY", "NCCL_IB_PKEY_VALUE"}, 1, UINT16_MAX));
  // Without its bit for full membership this key is zero, which marks a table's empty entries.
  if (found.value == 0x8000) {
    MORI_RETURN_IF_ERROR(RefuseVariable(found.variable, "that is no partition's key"));
    found = {};
  }
  rdma.partition_key = found.value;
  if (!found.value && found.variable != "MORI_RDMA_PKEY") {
    MORI_ASSIGN_OR_RETURN(found, FirstNumber({"NCCL_IB_PKEY"}, 0, UINT16_MAX));
    rdma.partition_index = found.value;
  }
  rdma.partition_variable = std::move(found.variable);
  return absl::OkStatus();
}

absl::Status ReadPacketSettings(RdmaSettings& rdma) {
  MORI_RETURN_IF_ERROR(
      ReadNumber({"MORI_RDMA_TC", "MORI_IO_TC", "NCCL_IB_TC"}, 0, UINT8_MAX, rdma.traffic_class));
  MORI_RETURN_IF_ERROR(
      ReadNumber({"MORI_RDMA_SL", "MORI_IO_SL", "NCCL_IB_SL"}, 0, 15, rdma.service_level));
  MORI_ASSIGN_OR_RETURN(
      NamedNumber gid,
      FirstNumber({"MORI_RDMA_GID_INDEX", "MORI_IB_GID_INDEX", "NCCL_IB_GID_INDEX"}, 0, UINT8_MAX));
  rdma.gid_index = gid.value;
  rdma.gid_variable = std::move(gid.variable);
  MORI_RETURN_IF_ERROR(ReadPartition(rdma));
  MORI_RETURN_IF_ERROR(ReadNumber({"MORI_IB_PATH_MTU"}, 256, 4096, rdma.mtu));
  if (rdma.mtu && !std::has_single_bit(static_cast<unsigned>(*rdma.mtu)))
    return RefuseVariable("MORI_IB_PATH_MTU", "must be 256, 512, 1024, 2048 or 4096");
  // A NIC takes a timeout of zero to mean for ever, and a lost rail would then never be noticed.
  MORI_RETURN_IF_ERROR(
      ReadNumber({"MORI_RDMA_ACK_TIMEOUT", "NCCL_IB_TIMEOUT"}, 1, 31, rdma.ack_timeout));
  return ReadNumber({"MORI_RDMA_RETRIES", "NCCL_IB_RETRY_CNT"}, 0, 7, rdma.retries);
}

absl::Status ReadRailSettings(RdmaSettings& rdma) {
  if (const absl::string_view text = Variable("MORI_RDMA_BYTES_IN_FLIGHT"); !text.empty()) {
    const double bytes = ParseBytes(text).value_or(0);
    if (std::isnan(bytes) || bytes < 0x1p12 || bytes > 0x1p30)
      return RefuseVariable("MORI_RDMA_BYTES_IN_FLIGHT", "must be a size from 4K to 1G");
    rdma.bytes_in_flight = static_cast<int64_t>(bytes);
  }
  // NCCL's 2 leaves each of these two choices to the library.
  MORI_ASSIGN_OR_RETURN(const NamedNumber relaxed,
                        FirstNumber({"NCCL_IB_PCI_RELAXED_ORDERING"}, 0, 2));
  MORI_ASSIGN_OR_RETURN(rdma.relaxed_ordering, FirstSwitch({"MORI_RDMA_RELAXED_ORDERING",
                                                            "MORI_IB_ENABLE_RELAXED_ORDERING"},
                                                           relaxed.value == 1));
  MORI_ASSIGN_OR_RETURN(const NamedNumber cross, FirstNumber({"NCCL_CROSS_NIC"}, 0, 2));
  MORI_ASSIGN_OR_RETURN(rdma.cross_nic, FirstSwitch({"MORI_RDMA_CROSS_NIC"}, cross.value != 0));
  return absl::OkStatus();
}

// The variables that a launcher sets.
struct LauncherVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
};

struct Launched {
  LauncherVariables variables;
  std::string local_job;  // empty unless all ranks are known to be here
  bool complete = true;   // false if only one of the rank and the size is set
};

bool IsSet(const char* name) { return !Variable(name).empty(); }
bool Same(const char* one, const char* other) { return Variable(one) == Variable(other); }
bool IsAbove(const char* name, int limit) {
  int64_t value = 0;
  return absl::SimpleAtoi(Variable(name), &value) && value > limit;
}

// Hydra names no job, but each rank inherits a socket from the process that started them all.
std::string HydraJob() {
  int socket = -1;
  const std::optional<Credentials> proxy =
      absl::SimpleAtoi(Variable("PMI_FD"), &socket) ? PeerCredentials(socket) : std::nullopt;
  return absl::StrCat("hydra ", proxy ? proxy->process : getppid());
}

std::string LocalSlurmStep() {
  if (Variable("SLURM_STEP_NUM_NODES") != "1") return "";
  return absl::StrCat("slurm ", Variable("SLURM_JOB_ID"), ".", Variable("SLURM_STEP_ID"));
}

// A job that PyTorch's variables describe. The launcher's own store holds the port, so MASTER_PORT
// only tells jobs apart.
Launched TorchJob() {
  Launched job{{"RANK", "WORLD_SIZE", "LOCAL_RANK"}};
  // A script around each task of srun often copies Slurm's numbers into PyTorch's variables.
  if (!IsSet("TORCHELASTIC_RUN_ID") && !IsSet("LOCAL_WORLD_SIZE") &&
      Same("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")) {
    if (!IsSet("LOCAL_RANK") && Same("RANK", "SLURM_PROCID"))
      job.variables.local_rank = "SLURM_LOCALID";
    // Each task may as well start a job of that size, so the port stays in the name.
    if (const std::string step = LocalSlurmStep(); !step.empty()) {
      job.local_job = absl::StrCat(step, " ", Variable("MASTER_PORT"));
      if (IsSet("MASTER_PORT") || Same("RANK", "SLURM_PROCID")) return job;
      job.local_job.clear();
    }
  }
  const bool one_agent = Same("LOCAL_WORLD_SIZE", "WORLD_SIZE");
  const absl::string_view master = Variable("MASTER_ADDR");
  if (IsSet("MASTER_PORT") && (one_agent || master == "localhost" || master == "127.0.0.1")) {
    // Each of torchrun's agents counts only the restarts that its own ranks have caused.
    job.local_job = absl::StrCat("torch ", master, ":", Variable("MASTER_PORT"), " ",
                                 one_agent ? Variable("TORCHELASTIC_RESTART_COUNT") : "");
  }
  return job;
}

// The last resort: launchers whose variables srun sets too, and variables that are only half set.
std::optional<Launched> FindOtherLauncher() {
  static constexpr LauncherVariables kLaunchers[] = {
      {"RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {"PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK"},
      {"PALS_RANKID", "MORI_WORLD_SIZE", "PALS_LOCAL_RANKID"},
      {"PMIX_RANK", "MORI_WORLD_SIZE", "LOCAL_RANK"},
  };
  std::optional<Launched> found;
  for (const LauncherVariables& variables : kLaunchers) {
    if (!IsAbove(variables.rank, 0) && !IsAbove(variables.size, 1)) continue;
    if (IsSet(variables.rank) && IsSet(variables.size)) return Launched{variables};
    if (!found) found = Launched{variables, "", /*complete=*/false};
  }
  if (!IsAbove("SLURM_PROCID", 0)) return found;
  return Launched{{"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"}, "", IsSet("SLURM_NTASKS")};
}

// Finds the innermost launcher: mpirun and PyTorch's launchers often run inside Slurm, torchrun
// inside mpirun too, and `mori run` inside any of them.
std::optional<Launched> FindLauncher() {
  if (IsSet("MORI_RANK") || IsSet("MORI_WORLD_SIZE"))
    return Launched{{"MORI_RANK", "MORI_WORLD_SIZE", "LOCAL_RANK"}};
  if (IsSet("TORCHELASTIC_RUN_ID")) return TorchJob();
  if (IsSet("OMPI_COMM_WORLD_RANK")) {
    const bool local =
        Same("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE") && IsSet("PMIX_NAMESPACE");
    return Launched{{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
                    local ? absl::StrCat("open mpi ", Variable("PMIX_NAMESPACE")) : ""};
  }
  if (IsSet("MPI_LOCALNRANKS")) {
    // With -pmi-port, Hydra sets neither PMI_RANK nor PMI_SIZE, and the error says so.
    return Launched{{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
                    Same("MPI_LOCALNRANKS", "PMI_SIZE") ? HydraJob() : ""};
  }
  // Other launchers for PyTorch set only what its init_process_group() reads. An image's default of
  // one rank comes without a local rank, and is no launcher.
  if (IsSet("RANK") && IsSet("WORLD_SIZE") &&
      (IsAbove("WORLD_SIZE", 1) || (IsSet("MASTER_PORT") && IsSet("LOCAL_RANK"))))
    return TorchJob();
  static constexpr LauncherVariables kInsideSlurm[] = {
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"},
      {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"},
      {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"}};
  for (const LauncherVariables& variables : kInsideSlurm) {
    if (IsSet(variables.rank) && IsSet(variables.size)) return Launched{variables};
  }
  // A batch script is in no step, and a step of one task is often a shell to start ranks from.
  if (IsAbove("SLURM_STEP_NUM_TASKS", 1))
    return Launched{{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}, LocalSlurmStep()};
  return FindOtherLauncher();
}

absl::StatusOr<JobPlace> ReadPlace(const LauncherVariables& variables) {
  const auto [rank, size, local_rank] = variables;
  for (const auto& [given, lacking] : {std::pair(rank, size), std::pair(size, rank)}) {
    if (!IsSet(given) || IsSet(lacking) || absl::StartsWith(given, "MORI_")) continue;
    return InvalidArgument(given, " is ", Quoted(Variable(given)),
                           ", but the launcher has not set ", lacking,
                           ". Set MORI_RANK and MORI_WORLD_SIZE, to 0 and 1 to run alone");
  }
  JobPlace place;
  MORI_ASSIGN_OR_RETURN(place.size, IntegerVariable(size, 1, kMaxRanks));
  MORI_ASSIGN_OR_RETURN(place.rank, IntegerVariable(rank, 0, place.size - 1));
  place.local_rank = place.rank;
  if (IsSet(local_rank)) {
    MORI_ASSIGN_OR_RETURN(place.local_rank, IntegerVariable(local_rank, 0, kMaxRanks - 1));
  }
  return place;
}

}  // namespace

absl::StatusOr<Settings> ReadSettings() {
  Settings settings;
  if (const absl::string_view text = Variable("MORI_TIMEOUT"); !text.empty()) {
    MORI_ASSIGN_OR_RETURN(settings.timeout, ParseTimeout(text));
  }
  MORI_ASSIGN_OR_RETURN(settings.log, LogLevelVariable());
  if (const absl::string_view text = Variable("MORI_TRANSPORT"); !text.empty()) {
    static constexpr Keyword<Transport> kTransports[] = {{"auto", Transport::kAuto},
                                                         {"tcp", Transport::kTcp},
                                                         {"verbs", Transport::kVerbs},
                                                         {"libfabric", Transport::kLibfabric}};
    MORI_ASSIGN_OR_RETURN(settings.transport,
                          ParseKeyword<Transport>("MORI_TRANSPORT", text, kTransports));
  }
  if (const absl::string_view text = Variable("MORI_GPU_QUEUES"); !text.empty()) {
    static constexpr Keyword<bool> kQueues[] = {{"proxy", false}, {"direct", true}};
    MORI_ASSIGN_OR_RETURN(settings.direct_queues,
                          ParseKeyword<bool>("MORI_GPU_QUEUES", text, kQueues));
  }
  if (!Variable("MORI_CONNECTIONS").empty()) {
    MORI_ASSIGN_OR_RETURN(settings.connections,
                          IntegerVariable("MORI_CONNECTIONS", 1, kMaxConnections));
  }
  settings.socket_interfaces = std::string(Variable("MORI_SOCKET_IFNAME"));
  settings.node_id = std::string(Variable("MORI_NODE_ID"));
  settings.token = std::string(Variable("MORI_TOKEN"));
  settings.trace = TraceFileOf(Variable("MORI_TRACE"));
  settings.rdma_devices = std::string(Variable("MORI_RDMA_DEVICES"));
  settings.nccl_rdma_devices = std::string(Variable("NCCL_IB_HCA"));
  settings.nccl_socket_interfaces = std::string(Variable("NCCL_SOCKET_IFNAME"));
  MORI_RETURN_IF_ERROR(ReadPacketSettings(settings.rdma));
  MORI_RETURN_IF_ERROR(ReadRailSettings(settings.rdma));
  if (!IsSet("MORI_TRANSPORT") && settings.rdma_devices.empty() && !settings.direct_queues) {
    MORI_ASSIGN_OR_RETURN(const NamedNumber disable, FirstNumber({"NCCL_IB_DISABLE"}, 0, 1));
    settings.rdma.avoid_verbs = disable.value == 1;
  }
  return settings;
}

absl::Status RefuseVariable(const std::string& name, absl::string_view why) {
  const std::string text =
      absl::StrCat(name, " is ", Quoted(Variable(name.c_str())), ", but ", why);
  if (!absl::StartsWith(name, "NCCL_")) return absl::InvalidArgumentError(text);
  WarnOnce(absl::StrCat(text, ". mori goes on without it"));
  return absl::OkStatus();
}

LogLevel ReadLogLevel() { return LogLevelVariable().value_or(Settings().log); }

bool ReadLegacyHsaIpc() { return Variable("HSA_ENABLE_IPC_MODE_LEGACY") == "1"; }

absl::StatusOr<std::optional<JobPlace>> ReadJobPlace() {
  const std::optional<Launched> launched = FindLauncher();
  if (!launched || !launched->complete) return std::nullopt;
  return ReadPlace(launched->variables);
}

absl::StatusOr<std::optional<JobSettings>> ReadJobSettings() {
  const std::optional<Launched> launched = FindLauncher();
  if (!launched) return std::nullopt;
  MORI_ASSIGN_OR_RETURN(const JobPlace place, ReadPlace(launched->variables));
  JobSettings job{place.rank, place.size, place.local_rank};
  if (Variable("MORI_ADDRESS").empty()) job.local_job = launched->local_job;
  if (job.size == 1 || !job.local_job.empty()) return job;

  const absl::StatusOr<absl::string_view> given = RequiredVariable("MORI_ADDRESS");
  MORI_RETURN_IF_ERROR(Annotate(
      given.status(), absl::StrCat(launched->variables.rank, " and ", launched->variables.size,
                                   " say that this is rank ", job.rank, " of ", job.size)));
  const absl::string_view text = *given;
  const absl::StatusOr<Address> address = Address::Parse(text);
  if (!address.ok()) return Annotate(address.status(), "MORI_ADDRESS");
  if (address->port == 0) {
    return InvalidArgument("MORI_ADDRESS is ", Quoted(text), ", but needs a port, as in ",
                           Address{address->host, 29400}.ToString());
  }
  job.address = *address;
  MORI_ASSIGN_OR_RETURN(job.token, RequiredVariable("MORI_TOKEN"));
  return job;
}

}  // namespace mori
