// Runs a test's ranks on a made-up machine of eight GPUs: NVIDIA's behind a stand-in driver, or
// AMD's behind the real HIP runtime and stand-ins for the libraries under it. No kernel runs,
// but the host does a staging's copies.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "mori/comm/communicator.h"
#include "tests/multi_gpu/standins/vram.h"
#include "tests/support/matchers.h"

namespace mori::testing {

struct Launch {
  DeviceKind kind;
  int threads = 1;  // the most ranks in each process
};

// Both vendors, with each of these numbers of ranks in a process.
std::vector<Launch> LaunchesWith(std::initializer_list<int> threads);
std::string LaunchName(const ::testing::TestParamInfo<Launch>& info);
void PrintTo(const Launch& launch, std::ostream* out);

#define MORI_TEST_WITH_THREADS(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(LaunchesWith({__VA_ARGS__})), LaunchName)

struct GpuJob {
  Machine machine = {};
  int ranks = kGpus;
  // Whether a process sees only the GPUs of its own ranks.
  bool hides_gpus = false;
  // A rank that ends by SIGKILL, as part of the test. It must have a process to itself.
  int killed = -1;
  // Whether the HIP runtime is loaded under the name of a later version.
  bool renames_runtime = false;
};

// A rank on the GPU with its own number. A failure in a helper is a failure of the test.
struct GpuRank {
  int rank() const { return bootstrap.rank(); }
  int size() const { return bootstrap.size(); }

  // Waits for the other ranks without using the communicator.
  void Meet() const;
  // Collective. Replaces `comm`.
  void Connect();

  // Runs `kernel` with this GPU's view of memory. If it touches more, the process crashes.
  void AsKernel(const std::function<void()>& kernel) const;
  std::string Read(const void* from, size_t bytes) const;
  void Write(void* to, const std::string& bytes) const;

  Bootstrap& bootstrap;
  Device& device;  // it loads made-up code for every kernel
  std::optional<Communicator> comm = {};
};

// A driver starts once in a process, so every job has new processes. A job fails if a stand-in has
// noted a misuse.
class MachineTest : public ::testing::TestWithParam<Launch> {
 protected:
  void SetUp() override;

  static bool OnAmd() { return GetParam().kind == DeviceKind::kHip; }
  static std::string BareName() { return std::string(DeviceKindName(GetParam().kind)); }

  // Runs `body` for each rank, with the vendor's libraries loaded but not yet started.
  void Start(const GpuJob& job, const std::function<void(Bootstrap&)>& body);
  // Runs `body` for each rank, once it has a device and a communicator.
  void Run(const GpuJob& job, const std::function<void(GpuRank&)>& body);

 private:
  int jobs_ = 0;
};

// Links for a Machine.
Link NoLinks(int from, int to);
Link PcieLinks(int from, int to);

// Copies of this process's records.
Journal ReadJournal();
VramUsage ReadVramUsage();
void PrintTo(const VramUsage& usage, std::ostream* out);

// Waits until `holds` returns true, and returns false if that takes too long.
bool Eventually(const std::function<bool()>& holds);

}  // namespace mori::testing
