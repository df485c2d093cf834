// Mixed MoE, collective, SHMEM and transfer work on one communicator. It uses only the public
// interface, and checks every result.
#pragma once

#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "mori/io/agent.h"
#include "mori/ops/collectives/collectives.h"
#include "mori/ops/moe/moe.h"
#include "mori/shmem/shmem.h"

namespace mori::testing {

// The code of the error for a wrong result, which no call of the workload's gives.
inline constexpr absl::StatusCode kWrongResult = absl::StatusCode::kDataLoss;

struct WorkloadOptions {
  LinkChoice link = LinkChoice::kAuto;
  // The timeout of the agent, and of the groups that the workload splits off.
  absl::Duration timeout = absl::Seconds(60);
  // Whether some steps make and free memory, plans, groups and regions.
  bool sets_up = true;
  // Set to have the next registration be of memory that is not mapped.
  bool* spoils_registration = nullptr;
};

// All calls are collective, with the same seeds on all ranks.
class Workload {
 public:
  Workload(Communicator& communicator, const WorkloadOptions& options)
      : comm_(communicator), device_(communicator.device()), options_(options) {}

  absl::Status SetUp(uint64_t seed);
  absl::Status Step(uint64_t seed);

 private:
  using Words = std::vector<int32_t>;

  absl::Status RouteTokens();
  absl::Status Reduce();
  absl::Status Exchange();
  absl::Status PassAround(const SymmetricMemory& memory);
  absl::Status MoveBlocks();

  absl::Status ReplacePlan();
  absl::Status ReplaceRegions();
  absl::Status UseAllocation();
  absl::Status UseRegistration();
  absl::Status UseGroup();

  int64_t Below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  int Neighbour(int by) const { return (comm_.rank() + comm_.size() + by) % comm_.size(); }
  // What `rank` gives in this step.
  Words WordsOf(int rank, int64_t count) const;
  char* Buffer(int index) const;
  template <class T>
  absl::Status Upload(void* to, const std::vector<T>& values);
  // Waits for the stream, and compares the memory `at` with `wanted`. An error of the communicator
  // comes before a wrong result.
  template <class T>
  absl::Status Expect(const char* what, const void* at, const std::vector<T>& wanted);

  Communicator& comm_;
  Device& device_;
  WorkloadOptions options_;
  uint64_t seed_ = 0;
  std::mt19937_64 random_;
  uint64_t passes_ = 0;

  Stream stream_;
  Memory buffers_;
  SymmetricMemory symmetric_;
  SymmetricMemory signals_;
  std::optional<Collectives> collectives_;
  std::optional<Shmem> shmem_;
  std::optional<MoePlan> plan_;
  std::optional<Agent> agent_;
  std::optional<LocalRegion> own_;
  std::optional<RemoteRegion> next_;
};

}  // namespace mori::testing
