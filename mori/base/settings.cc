#include "mori/base/settings.h"

#include <unistd.h>

#include <cmath>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "mori/base/keyword.h"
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

// The variables that a launcher sets.
struct LauncherVariables {
  const char* rank;
  const char* size;
  const char* local_rank;
};

struct Launched {
  LauncherVariables variables;
  std::string local_job;  // empty unless all ranks are known to be here
};

// Hydra names no job, but each rank inherits a socket from the process that started them all.
std::string HydraJob() {
  int socket = -1;
  const std::optional<Credentials> proxy =
      absl::SimpleAtoi(Variable("PMI_FD"), &socket) ? PeerCredentials(socket) : std::nullopt;
  return absl::StrCat("hydra ", proxy ? proxy->process : getppid());
}

// The launcher's own store holds the port, so it only tells jobs apart.
Launched TorchJob() {
  const bool local = Variable("LOCAL_WORLD_SIZE") == Variable("WORLD_SIZE") ||
                     Variable("MASTER_ADDR") == "localhost" ||
                     Variable("MASTER_ADDR") == "127.0.0.1";
  return {{"RANK", "WORLD_SIZE", "LOCAL_RANK"},
          local ? absl::StrCat("torch ", Variable("MASTER_ADDR"), ":", Variable("MASTER_PORT"), " ",
                               Variable("TORCHELASTIC_RESTART_COUNT"))
                : ""};
}

// The innermost one: mpirun often runs inside Slurm, torchrun inside either, and `mori run` inside
// any.
std::optional<Launched> FindLauncher() {
  const auto set = [](const char* name) { return !Variable(name).empty(); };
  const auto same = [](const char* one, const char* other) {
    return Variable(one) == Variable(other);
  };
  if (set("MORI_RANK") || set("MORI_WORLD_SIZE"))
    return Launched{{"MORI_RANK", "MORI_WORLD_SIZE", "LOCAL_RANK"}};
  if (set("TORCHELASTIC_RUN_ID")) return TorchJob();
  if (set("OMPI_COMM_WORLD_RANK")) {
    const bool local =
        same("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE") && set("PMIX_NAMESPACE");
    return Launched{{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
                    local ? absl::StrCat("open mpi ", Variable("PMIX_NAMESPACE")) : ""};
  }
  if (set("MPI_LOCALNRANKS")) {
    // With -pmi-port, Hydra sets neither PMI_RANK nor PMI_SIZE, and the error says so.
    return Launched{{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
                    same("MPI_LOCALNRANKS", "PMI_SIZE") ? HydraJob() : ""};
  }
  // A batch script is in no step, and a step of one task is often a shell to start ranks from.
  if (!set("SLURM_STEP_NUM_TASKS") || Variable("SLURM_STEP_NUM_TASKS") == "1") {
    // Other launchers for PyTorch set only what its init_process_group() reads.
    return set("RANK") && set("WORLD_SIZE") && set("MASTER_PORT") ? std::optional(TorchJob())
                                                                  : std::nullopt;
  }
  return Launched{
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      Variable("SLURM_STEP_NUM_NODES") == "1"
          ? absl::StrCat("slurm ", Variable("SLURM_JOB_ID"), ".", Variable("SLURM_STEP_ID"))
          : ""};
}

}  // namespace

absl::StatusOr<Settings> ReadSettings() {
  Settings settings;
  if (const absl::string_view text = Variable("MORI_TIMEOUT"); !text.empty()) {
    MORI_ASSIGN_OR_RETURN(settings.timeout, ParseTimeout(text));
  }
  if (const absl::string_view text = Variable("MORI_LOG"); !text.empty()) {
    static constexpr Keyword<LogLevel> kLevels[] = {
        {"off", LogLevel::kOff}, {"warning", LogLevel::kWarning}, {"info", LogLevel::kInfo}};
    MORI_ASSIGN_OR_RETURN(settings.log, ParseKeyword<LogLevel>("MORI_LOG", text, kLevels));
  }
  if (const absl::string_view text = Variable("MORI_TRANSPORT"); !text.empty()) {
    static constexpr Keyword<Transport> kTransports[] = {
        {"auto", Transport::kAuto}, {"tcp", Transport::kTcp}, {"verbs", Transport::kVerbs}};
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
  settings.trace = std::string(Variable("MORI_TRACE"));
  settings.rdma_devices = std::string(Variable("MORI_RDMA_DEVICES"));
  return settings;
}

absl::StatusOr<std::optional<JobSettings>> ReadJobSettings() {
  const std::optional<Launched> launched = FindLauncher();
  if (!launched) return std::nullopt;
  const auto [rank, size, local_rank] = launched->variables;
  JobSettings job;
  MORI_ASSIGN_OR_RETURN(job.size, IntegerVariable(size, 1, kMaxRanks));
  MORI_ASSIGN_OR_RETURN(job.rank, IntegerVariable(rank, 0, job.size - 1));
  job.local_rank = job.rank;
  if (!Variable(local_rank).empty()) {
    MORI_ASSIGN_OR_RETURN(job.local_rank, IntegerVariable(local_rank, 0, kMaxRanks - 1));
  }
  if (Variable("MORI_ADDRESS").empty()) job.local_job = launched->local_job;
  if (job.size == 1 || !job.local_job.empty()) return job;

  MORI_ASSIGN_OR_RETURN(const absl::string_view text, RequiredVariable("MORI_ADDRESS"));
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
