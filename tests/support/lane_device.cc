#include "tests/support/lane_device.h"

#include <map>
#include <string>

#include "mori/device/cpu_device.h"
#include "mori/device/device_op_kernel.h"

namespace mori::testing {
namespace {

constexpr int kWorkersPerBlock = 3;

std::map<std::string, LaneEntry>& Entries() {
  static auto* const kEntries = new std::map<std::string, LaneEntry>;
  return *kEntries;
}

[[maybe_unused]] const bool kAdded = AddLaneKernels<DeviceOpKernel>();

class LaneLauncher final : public HostLauncher {
 public:
  LaneLauncher(int max_blocks, int width) : HostLauncher(max_blocks), width_(width) {}

 private:
  void Run(Kernel kernel, const Grid& grid, const void* args) override {
    SimulateLanes({width_, grid.blocks, grid.workers == 0 ? kWorkersPerBlock : grid.workers,
                   grid.scratch_bytes},
                  [&] { reinterpret_cast<LaneEntry>(kernel.entry)(width_, args); });
  }

  int width_;
};

class Lanes final : public CpuDevice {
 public:
  explicit Lanes(int width) : CpuDevice(Describe(width)), width_(width) {}

  absl::StatusOr<Kernel> Load(const KernelSource& source) override {
    const auto found = Entries().find(source.name);
    if (found == Entries().end()) return absl::NotFoundError(source.name);
    return Kernel{reinterpret_cast<void*>(found->second), source.args_bytes};
  }

  absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int max_blocks) override {
    return std::make_unique<LaneLauncher>(max_blocks, width_);
  }

 private:
  static DeviceInfo Describe(int width) {
    DeviceInfo info = Instance().info();
    info.resident_blocks = 3;
    info.workers_per_block = kWorkersPerBlock;
    info.joins_segments = width == 32;  // as on NVIDIA's GPUs, and not on AMD's
    info.orders_nic_writes = false;
    return info;
  }

  int width_;
};

}  // namespace

Device& LaneDevice(int width) {
  static auto* const kNarrow = new Lanes(32);
  static auto* const kWide = new Lanes(64);
  return width == 32 ? *kNarrow : *kWide;
}

bool AddLaneKernel(const char* name, LaneEntry entry) {
  return Entries().emplace(name, entry).second;
}

}  // namespace mori::testing
