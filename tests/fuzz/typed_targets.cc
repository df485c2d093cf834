// What people type: addresses, names of types, unique ids and environment variables.
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "mori/base/dtype_name.h"
#include "mori/base/log.h"
#include "mori/base/nccl_list.h"
#include "mori/base/settings.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/verbs/internal/topology.h"
#include "tests/fuzz/target.h"

namespace mori::testing {
namespace {

bool ReadAddress(const std::string& input) {
  const absl::StatusOr<Address> address = Address::Parse(input);
  if (!Accepted(address)) return false;
  const absl::StatusOr<Address> again = Address::Parse(address->ToString());
  Require(again.ok() && again->host == address->host && again->port == address->port,
          "an address is read as it is written");
  return true;
}

bool ReadDType(const std::string& input) {
  const absl::StatusOr<DType> dtype = ParseDType(input);
  if (!Accepted(dtype)) return false;
  Require(ParseDType(DTypeName(*dtype)) == dtype, "a type is read as it is written");
  return true;
}

// A bootstrap connects only in its first round, so this only parses the id.
bool ReadUniqueId(const std::string& input) { return Accepted(UniqueIdBootstrap(input, 1, 2)); }

// The input is a list of NCCL's, or the kernel's list of cores.
bool ReadList(const std::string& input) {
  const std::vector<int> cores = verbs::ParseCoreList(input);
  Require(std::ranges::is_sorted(cores) && (cores.empty() || cores[0] >= 0), "cores are in order");
  return NcclListAllows(input, "mlx5_0", 1) || !cores.empty();
}

bool LogText(const std::string& input) {
  std::string logged;
  SetLogCallback([&](const LogRecord& record) { logged = record.message; }, LogLevel::kInfo)
      .IgnoreError();
  Log(LogLevel::kInfo, input);
  SetLogCallback(nullptr).IgnoreError();
  Require(std::ranges::none_of(logged, absl::ascii_iscntrl), "a line has no control character");
  return logged == input;
}

// The input has NAME=VALUE between zero bytes, as the environment does.
bool ReadEnvironment(const std::string& input) {
  std::vector<std::string> entries = absl::StrSplit(input, '\0');
  std::vector<char*> pointers;
  pointers.reserve(entries.size() + 1);
  for (std::string& entry : entries) pointers.push_back(entry.data());
  pointers.push_back(nullptr);
  SetLogCallback([](const LogRecord&) {}).IgnoreError();  // NCCL's variables give warnings
  char** const before = std::exchange(environ, pointers.data());
  const absl::StatusOr<Settings> settings = ReadSettings();
  const absl::StatusOr<std::optional<JobSettings>> job = ReadJobSettings();
  environ = before;
  SetLogCallback(nullptr).IgnoreError();
  if (Accepted(settings)) {
    Require(CheckTimeout(settings->timeout).ok(), "the timeout is in range");
    Require(settings->connections >= 1 && settings->connections <= kMaxConnections,
            "the connections are in range");
    const RdmaSettings& rdma = settings->rdma;
    Require(rdma.bytes_in_flight >= 4096 && rdma.ack_timeout != 0 && rdma.retries <= 7 &&
                rdma.service_level <= 15 && rdma.traffic_class <= 255,
            "the RDMA settings are in range");
  }
  if (Accepted(job) && job->has_value()) {
    Require((*job)->rank >= 0 && (*job)->rank < (*job)->size && (*job)->local_rank >= 0,
            "the rank is one of the job's");
  }
  return settings.ok() && job.ok();
}

std::vector<std::string> Environments() {
  std::vector<std::string> all = {
      "MORI_TIMEOUT=1m30s,MORI_LOG=Warning,MORI_TRANSPORT= tcp,MORI_CONNECTIONS=4",
      "MORI_TIMEOUT=2.5,MORI_GPU_QUEUES=direct,MORI_NODE_ID=a,MORI_RDMA_DEVICES=^mlx5_0:1",
      "MORI_RDMA_TC=0x68,MORI_RDMA_PKEY=0x8012,MORI_RDMA_BYTES_IN_FLIGHT=1.5MiB,MORI_RDMA_SL=3",
      "NCCL_IB_TIMEOUT=22,NCCL_IB_RETRY_CNT=7,NCCL_IB_GID_INDEX=-1,NCCL_IB_PKEY=1,NCCL_CROSS_NIC=0",
      "MORI_RANK=1,MORI_WORLD_SIZE=2,LOCAL_RANK=1,MORI_ADDRESS=[::1]:9,MORI_TOKEN=t",
      "RANK=1,WORLD_SIZE=2,LOCAL_WORLD_SIZE=2,MASTER_ADDR=a,MASTER_PORT=1,TORCHELASTIC_RUN_ID=a",
      absl::StrCat("OMPI_COMM_WORLD_RANK=0,OMPI_COMM_WORLD_SIZE=2,",
                   "OMPI_COMM_WORLD_LOCAL_SIZE=2,PMIX_NAMESPACE=a"),
      "PMI_RANK=0,PMI_SIZE=2,MPI_LOCALNRANKS=2,MPI_LOCALRANKID=0,PMI_FD=99",
      "SLURM_PROCID=0,SLURM_STEP_NUM_TASKS=2,SLURM_STEP_NUM_NODES=1,SLURM_JOB_ID=1"};
  for (std::string& each : all) std::ranges::replace(each, ',', '\0');
  return all;
}

using Seeds = std::vector<std::string>;

const bool kAdded = AddFuzzTargets(
    {{"address",
      {ReadAddress, [] { return Seeds{"host", " 10.0.0.1:80", "[::1]:9", "::1", "tcp://a.b:1"}; }}},
     {"dtype", {ReadDType, [] { return Seeds{"bf16", " Float32", "float8_e4m3fn"}; }}},
     {"unique_id",
      {ReadUniqueId, [] { return Seeds{"mori/1/127.0.0.1:9/" + std::string(32, 'a')}; }}},
     {"list", {ReadList, [] { return Seeds{"mlx5", "=mlx5_0:1:0:0,a", "^=b::1", "0-3,8"}; }}},
     {"log_text", {LogText, [] { return Seeds{"plain", "gr\u00fc\u00df \u4e16 \U0001f600"}; }}},
     {"environment", {ReadEnvironment, Environments}}});

}  // namespace
}  // namespace mori::testing
