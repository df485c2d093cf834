// The fixture of the queues' suite, which a device and an EndpointFactory join with one Setting.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "mori/device/kernel_source.h"
#include "mori/queue/tests/endpoint_factory.h"
#include "mori/queue/tests/kernels.h"
#include "tests/support/matchers.h"

namespace mori::testing {

struct Setting {
  std::string device;  // cpu, cuda, hip, or lanes32 or lanes64 for the simulator
  std::string name;    // the factory's name
  std::function<std::unique_ptr<EndpointFactory>()> make;
  bool emulated = false;  // Soft-RoCE in the guest, where the cases are smaller
};

std::string SettingName(const ::testing::TestParamInfo<Setting>& info);
void PrintTo(const Setting& setting, std::ostream* out);

// Skips the test where the setting's GPU is missing.
class QueueTest : public ::testing::TestWithParam<Setting> {
 protected:
  using Step = ScriptKernel::Step;
  using Call = ScriptKernel::Call;
  using Words = std::vector<uint64_t>;
  using Results = std::vector<int64_t>;

  // The device's memory, registered on one side.
  struct Buffer {
    uint64_t* words() const { return reinterpret_cast<uint64_t*>(memory.get()); }
    QueueAddress local(int64_t offset = 0) const { return region.local.At(offset); }
    QueueAddress remote(int64_t offset = 0) const { return region.remote.At(offset); }

    Memory memory;
    QueueRegion region;
    int64_t count = 0;
  };

  void SetUp() override;

  // Replaces both endpoints. SetUp() has called it with the defaults.
  void Connect(QueueEndpointOptions options = {});
  Buffer NewBuffer(int side, const Words& words, RdmaAccess access = RdmaAccess::kReadWrite);
  Words Fetch(const Buffer& buffer) const;

  // Runs `steps` in one ScriptKernel, and returns each step's result.
  Results Run(std::vector<Step> steps);
  template <class K>
  void Launch(const Grid& grid, const typename K::Args& args) {
    Launch(SourceOf<K>(kQueueTestImages), grid, &args);
  }

  // Has all of the grid's producers post, and checks every row. The caller fills in the fields of
  // `args` from `producer` on.
  void RunProducers(Grid grid, ProducersKernel::Args args);

  Device& device() const { return *device_; }
  std::optional<QueueEndpoint> ends[2];

 private:
  void Launch(const KernelSource& source, const Grid& grid, const void* args);
  void Copy(void* to, const void* from, int64_t bytes) const;

  Device* device_ = nullptr;
  bool on_host_ = false;  // whether new buffers are registered as the host's
  Stream stream_;
  std::unique_ptr<EndpointFactory> factory_;
};

}  // namespace mori::testing
