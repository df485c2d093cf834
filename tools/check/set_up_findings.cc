// The findings that follow from the ranks' facts alone.
#include <functional>
#include <map>
#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "tools/check/findings.h"

namespace mori::check {
namespace {

// A message names at most this many different values or causes.
constexpr int kMostCauses = 4;
constexpr int64_t kAmpleLockedBytes = int64_t{16} << 30;
// The descriptors of the program, its GPU's driver, and what mori opens once.
constexpr int64_t kOtherFiles = 128;
// A rank has control connections to at most this many ranks of other nodes.
constexpr int64_t kMostRelays = 20;

using Describe = std::function<std::string(const Facts&)>;

void AddCpus(const std::string& list, std::set<int>& cpus) {
  for (const absl::string_view range : absl::StrSplit(list, ',')) {
    const size_t dash = range.find('-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(range.substr(0, dash), &first) ||
        !absl::SimpleAtoi(range.substr(dash + 1), &last))
      continue;
    for (int cpu = first; cpu <= last; ++cpu) cpus.insert(cpu);
  }
}

class SetUpReview {
 public:
  explicit SetUpReview(const std::vector<Facts>& ranks) : ranks_(ranks) {
    for (const Facts& facts : ranks) {
      Machine& machine = machines_[facts.machine];
      // A GPU's proxy polls on a core of its own.
      machine.busy_threads += facts.on_gpu() && !facts.network.empty() ? 2 : 1;
      AddCpus(facts.cpus, machine.cpus);
      if (facts.on_gpu()) ++machine.users[facts.gpu()];
    }
  }

  std::vector<Finding> Run() && {
    Usability();
    Agreement();
    Gpus();
    Network();
    Limits();
    return std::move(findings_);
  }

 private:
  struct Machine {
    int busy_threads = 0;
    std::set<int> cpus;
    std::map<std::string, int> users;  // how many ranks each GPU has
  };

  // The ranks for each text that `describe` gives, but for the empty text.
  std::map<std::string, std::vector<int>> Group(const Describe& describe) const {
    std::map<std::string, std::vector<int>> groups;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank)
      groups[describe(ranks_[rank])].push_back(rank);
    groups.erase("");
    return groups;
  }

  // Adds a finding if `describe` has something to say of any rank.
  void Each(Severity severity, const char* kind, const Describe& describe, std::string fix) {
    Finding finding{.severity = severity, .kind = kind, .fix = std::move(fix)};
    for (int causes = 0; const auto& [text, ranks] : Group(describe)) {
      finding.ranks.insert(finding.ranks.end(), ranks.begin(), ranks.end());
      if (++causes == kMostCauses + 1) finding.problem += "; and more";
      if (causes > kMostCauses) continue;
      absl::StrAppend(&finding.problem, causes == 1 ? "" : "; ", NameRanks(ranks, ranks_), ": ",
                      text);
    }
    std::sort(finding.ranks.begin(), finding.ranks.end());
    if (!finding.ranks.empty()) findings_.push_back(std::move(finding));
  }

  // Adds a finding about the ranks whose `value` is not the most common one. Ranks without a value
  // do not count.
  void Same(Severity severity, const char* kind, const char* what, const Describe& value,
            std::string fix) {
    std::string usual;
    std::vector<int> majority;
    for (const auto& [text, ranks] : Group(value)) {
      if (ranks.size() < majority.size() ||
          (ranks.size() == majority.size() && ranks[0] > majority[0]))
        continue;
      usual = text;
      majority = ranks;
    }
    const auto differs = [&](const Facts& facts) {
      const std::string own = value(facts);
      if (own.empty() || own == usual) return std::string();
      return absl::StrCat(what, " is ", own, ", but rank ", majority[0], " has ", usual);
    };
    Each(severity, kind, differs, std::move(fix));
  }

  void Usability() {
    Each(Severity::kError, "bad-setting", &Facts::settings_problem,
         "Correct the variable, or unset it.");
    Each(Severity::kError, "unusable-device", &Facts::device_problem,
         "`mori info` on that host shows what the process sees. A container must be given its "
         "GPUs. To check without them, pass --device cpu.");
    Same(Severity::kError, "different-devices", "the kind of device", &Facts::kind,
         "Run on hosts that have the same kind of GPU, or pass --device cpu.");
  }

  void Agreement() {
    Same(Severity::kWarning, "different-versions", "mori's version", &Facts::version,
         "Install the same mori on every host.");
    Same(Severity::kWarning, "different-versions", "the GPU driver's version", &Facts::driver,
         "Install the same driver on every host.");
    const auto connections = [](const Facts& facts) {
      return facts.settings_problem.empty() ? absl::StrCat(facts.connections) : "";
    };
    const std::pair<const char*, Describe> settings[] = {{"MORI_TRANSPORT", &Facts::transport},
                                                         {"MORI_GPU_QUEUES", &Facts::gpu_queues},
                                                         {"MORI_TIMEOUT", &Facts::timeout},
                                                         {"MORI_CONNECTIONS", connections}};
    for (const auto& [name, value] : settings) {
      Same(Severity::kWarning, "different-settings", name, value,
           absl::StrCat("Give all ranks the same ", name,
                        ". mpirun passes a variable to other hosts only with -x."));
    }
  }

  void Gpus() {
    const auto model = [](const Facts& facts) { return facts.on_gpu() ? facts.model : ""; };
    Same(Severity::kWarning, "different-gpus", "the GPU", model,
         "Give a job GPUs of one model, since every call waits for the slowest.");
    const auto shares = [&](const Facts& facts) {
      const std::map<std::string, int>& users = machines_.at(facts.machine).users;
      if (!facts.on_gpu() || users.at(facts.gpu()) == 1 || std::ssize(users) >= facts.visible_gpus)
        return std::string();
      return absl::StrCat(facts.device, " is shared, while the job uses only ", users.size(),
                          " of ", facts.visible_gpus, " visible GPUs");
    };
    Each(Severity::kWarning, "shared-gpu", shares,
         "Name the device without a number, and have the launcher give each rank of a host its "
         "own LOCAL_RANK.");
    const auto apart = [](const Facts& facts) {
      if (facts.peer_access_problem.empty()) return std::string();
      return "GPUs cannot map each other's memory, so their traffic goes through the host: " +
             facts.peer_access_problem;
    };
    Each(Severity::kWarning, "no-peer-access", apart,
         "GeForce cards and MIG instances have no peer access. On others, see `nvidia-smi topo "
         "-p2p r` or `rocm-smi --showtopoaccess`, and the host's IOMMU and PCIe ACS settings.");
    const auto atomics = [](const Facts& facts) -> std::string {
      return facts.lacks_atomics != 0 ? "the links between the GPUs are not known to have atomics"
                                      : "";
    };
    Each(Severity::kWarning, "no-atomics", atomics,
         "Only SHMEM's atomics and added signals need them. Make all of a host's GPUs visible to "
         "each rank, and use GPUs that NVLink or XGMI joins.");
  }

  void Network() {
    const bool has_nics =
        std::ranges::any_of(ranks_, [](const Facts& facts) { return facts.rdma_devices > 0; });
    const auto tcp = [&](const Facts& facts) {
      if (machines_.size() == 1 || !has_nics || facts.network != "tcp") return std::string();
      const std::string cause =
          facts.transport == "tcp" ? "MORI_TRANSPORT is tcp" : facts.nic_problem;
      return cause.empty() ? "" : "the hosts have RDMA NICs but use TCP, because " + cause;
    };
    Each(Severity::kWarning, "tcp-despite-rdma", tcp,
         "Every rank needs rdma-core, /dev/infiniband and an active port, which `mori info` "
         "shows. MORI_TRANSPORT=verbs makes their lack an error.");
    const auto staged = [](const Facts& facts) {
      if (facts.registration_problem.empty()) return std::string();
      return absl::StrCat("the NIC cannot reach ", facts.on_gpu() ? "GPU" : "symmetric",
                          " memory, so the proxy copies every byte: ", facts.registration_problem);
    };
    Each(Severity::kWarning, "staged-memory", staged,
         "GPUDirect RDMA needs dma-buf in the kernel (5.12 or later) and in the GPU's driver, or "
         "a peer-memory module such as nvidia-peermem. Also see `ulimit -l`.");
    const auto rate = [](const Facts& facts) {
      if (facts.nic.empty() || facts.network.empty() || facts.network == "tcp")
        return std::string();
      return absl::StrCat(static_cast<double>(facts.nic_megabits) / 1000, " Gb/s");
    };
    Same(Severity::kWarning, "different-nics", "the NIC's rate", rate,
         "Check the slower ports and their cables, or leave them out with MORI_RDMA_DEVICES.");
  }

  void Limits() {
    std::map<std::pair<std::string, int64_t>, int64_t> node_sizes;
    for (const Facts& facts : ranks_) ++node_sizes[{facts.machine, facts.node}];
    const auto files = [&](const Facts& facts) {
      const int64_t local = node_sizes.at({facts.machine, facts.node});
      const int64_t remote = std::ssize(ranks_) - local;
      // A rank of the node takes a socket, a descriptor that watches its process, and one for its
      // memory during an allocation.
      const int64_t fixed = kOtherFiles + 3 * (local - 1) + std::min(remote, kMostRelays);
      // A connection for data takes a socket, and over verbs a descriptor for each rail in use. A
      // node's GPUs share its NICs out, and the CPU uses them all.
      const int64_t sharers = facts.on_gpu() ? local : 1;
      const bool has_rails = facts.network == "verbs" || facts.network == "direct";
      const int64_t rails = has_rails ? (facts.rdma_devices + sharers - 1) / sharers : 0;
      const int64_t each = facts.connections * (1 + rails);
      const int64_t for_gateways = fixed + each * (std::ssize(node_sizes) - 1);
      const int64_t for_all = fixed + each * remote;
      if (facts.max_open_files == Facts::kUnlimited || facts.max_open_files >= for_all)
        return std::string();
      std::string text = absl::StrCat("at most ", facts.max_open_files,
                                      " files can be open, and a rank can need ", for_all);
      if (for_gateways == for_all) return text;
      return absl::StrCat(text, " for SHMEM, or ", for_gateways, " for MoE and the collectives");
    };
    Each(Severity::kWarning, "open-files-limit", files,
         "Raise `ulimit -n` where the ranks are started.");
    const auto locked = [](const Facts& facts) {
      if (facts.nic.empty() || facts.transport == "tcp" ||
          facts.max_locked_bytes == Facts::kUnlimited ||
          facts.max_locked_bytes >= kAmpleLockedBytes)
        return std::string();
      return absl::StrCat("at most ", facts.max_locked_bytes >> 10,
                          " KiB can be locked, and so registered with a NIC");
    };
    Each(Severity::kWarning, "locked-memory-limit", locked,
         "Set `ulimit -l unlimited` where the ranks are started, or for Docker --ulimit "
         "memlock=-1.");
    const auto cores = [&](const Facts& facts) {
      const Machine& machine = machines_.at(facts.machine);
      if (machine.cpus.empty() || machine.busy_threads <= std::ssize(machine.cpus))
        return std::string();
      return absl::StrCat("the host's ranks keep ", machine.busy_threads,
                          " threads busy, but may use only ", machine.cpus.size(), " of its cores");
    };
    Each(Severity::kWarning, "too-few-cores", cores,
         "Start fewer ranks, or give them more cores, as with mpirun's --bind-to none or srun's "
         "--cpus-per-task.");
  }

  const std::vector<Facts>& ranks_;
  std::map<std::string, Machine> machines_;
  std::vector<Finding> findings_;
};

}  // namespace

std::vector<Finding> FindInSetUp(const std::vector<Facts>& ranks) {
  return SetUpReview(ranks).Run();
}

}  // namespace mori::check
