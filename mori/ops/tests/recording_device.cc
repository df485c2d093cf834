#include "mori/ops/tests/recording_device.h"

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "mori/device/cpu_device.h"
#include "mori/device/device_op_kernel.h"
#include "mori/kernels/tests/lane_simulator.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/internode/kernels.h"
#include "mori/ops/moe/combine/combine.h"
#include "mori/ops/moe/dispatch/dispatch.h"
#include "mori/ops/moe/internode/kernels.h"

namespace mori::testing {
namespace {

// The fewest lanes with which kernels take a GPU's paths. A fiber for each of a GPU's lanes would
// take gigabytes.
constexpr int kLanes = 2;

struct Recording {
  int rank = 0;
  int size = 0;
  Region own;  // the kernel's plan or workspace
  Region other;
  std::vector<std::vector<uint8_t>> peers;
};
thread_local Recording recording;

struct RecordingLane : SimulatedLane<kLanes> {
  template <class T>
  static T ReadOnce(const T* from) {
    if constexpr (sizeof(T) == sizeof(Vector)) Record(from);
    return SimulatedLane::ReadOnce(from);
  }
  template <class T>
  static void Write(T* to, T value) {
    if constexpr (sizeof(T) == sizeof(Vector)) Record(to);
    SimulatedLane::Write(to, value);
  }

  __attribute__((noinline)) static void Record(const void* address) {
    if (Id() != 0) return;
    for (const Region* region : {&recording.own, &recording.other}) {
      // In host memory, the ranks' parts lie side by side.
      const auto first = reinterpret_cast<uintptr_t>(region->At(0, 0));
      if (first == 0) continue;
      const uintptr_t part = reinterpret_cast<uintptr_t>(region->At(1, 0)) - first;
      const auto peer = static_cast<int64_t>((reinterpret_cast<uintptr_t>(address) - first) / part);
      if (peer < recording.size && peer != recording.rank)
        recording.peers[(Block() * BlockLanes() + IdInBlock()) / kLanes].push_back(peer);
    }
  }
};

// Moves rows as a GPU does, but has the arithmetic for bfloat16 alone, which is far less to
// compile.
struct RecordingWorker : SimtWorker<RecordingLane> {
  static void Reduce(Reduction reduction, RowLists rows, Range bytes) {
    if (reduction.dtype != DType::kBFloat16) std::abort();
    SimtReducer<Lane, DType::kBFloat16>::Reduce(reduction, rows, bytes);
    Lane::Sync();
  }
  static void QuantizeToMany(Quantizer /*quantizer*/, const QuantizedRow* /*to*/, int /*count*/,
                             const void* /*from*/, int /*values*/) {
    std::abort();
  }
  template <class Row>
  static void SumFromMany(DType dtype, void* to, const Row* from, int count, int64_t bytes) {
    if (dtype != DType::kBFloat16) std::abort();
    SimtRows<Lane>::SumFromMany<DType::kBFloat16>(to, from, count, bytes);
    Lane::Sync();
  }
};

using Entry = void (*)(const SimulatedGrid& grid, const void* args);

void Begin(const SimulatedGrid& grid, const ChannelContext& context, const Region& region) {
  recording.rank = context.rank;
  recording.size = context.size;
  recording.own = region;
  recording.peers.assign(static_cast<size_t>(grid.blocks) * grid.workers_per_block, {});
}

template <class K>
void RunRecorded(const SimulatedGrid& grid, const void* erased) {
  const auto& args = *static_cast<const typename K::Args*>(erased);
  if constexpr (requires { args.slot; }) Begin(grid, args.slot.context, args.slot.region);
  if constexpr (requires { args.call; }) Begin(grid, args.call.context, args.call.region);
  SimulateLanes(grid, [&] {
    RecordingWorker worker;
    K::Run(worker, args);
  });
}

void RunMissing(const SimulatedGrid& /*grid*/, const void* /*args*/) {
  std::fputs("the recording device lacks a kernel that was launched\n", stderr);
  std::abort();
}

template <class... Kernels>
Entry Find(std::string_view name) {
  Entry entry = RunMissing;
  ((entry = name == Kernels::kName ? RunRecorded<Kernels> : entry), ...);
  return entry;
}

class RecordingLauncher final : public HostLauncher {
 public:
  RecordingLauncher(int max_blocks, int workers) : HostLauncher(max_blocks), workers_(workers) {}

 private:
  void Run(Kernel kernel, const Grid& grid, const void* args) override {
    reinterpret_cast<Entry>(kernel.entry)(
        {kLanes, grid.blocks, grid.workers == 0 ? workers_ : grid.workers, grid.scratch_bytes},
        args);
  }

  int workers_;
};

class Recorder final : public CpuDevice {
 public:
  explicit Recorder(int workers_per_block) : CpuDevice(Describe(workers_per_block)) {}

  absl::StatusOr<Kernel> Load(const KernelSource& source) override {
    const Entry entry =
        Find<DeviceOpKernel, moe::FastDispatchKernel, moe::FastSendKernel, moe::FastReceiveKernel,
             moe::FastCombineKernel, moe::InternodeDispatchKernel,
             collectives::AllPairsReduceKernel, collectives::AllPairsCopyKernel,
             collectives::FastSumKernel, collectives::AllToAllKernel,
             collectives::HierarchicalKernel>(source.name);
    return Kernel{reinterpret_cast<void*>(entry), source.args_bytes};
  }

  absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int max_blocks) override {
    return std::make_unique<RecordingLauncher>(max_blocks, info().workers_per_block);
  }

 private:
  static DeviceInfo Describe(int workers_per_block) {
    DeviceInfo info = Instance().info();
    info.workers_per_block = workers_per_block;
    return info;
  }
};

}  // namespace

Device& RecordingDevice(int workers_per_block) {
  static auto* const kNvidia = new Recorder(32);
  static auto* const kAmd = new Recorder(16);
  return workers_per_block == 32 ? *kNvidia : *kAmd;
}

void RecordAccessesTo(const Region& region) { recording.other = region; }

const std::vector<std::vector<uint8_t>>& RecordedPeers() { return recording.peers; }

}  // namespace mori::testing
