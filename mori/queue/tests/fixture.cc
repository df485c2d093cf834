#include "mori/queue/tests/fixture.h"

#include <algorithm>

#include "tests/support/flags.h"
#include "tests/support/holding_device.h"
#include "tests/support/lane_device.h"

namespace mori::testing {
namespace {

[[maybe_unused]] const bool kAdded =
    AddLaneKernels<ScriptKernel, ProducersKernel, MessagesKernel>();

absl::StatusOr<Device*> OpenUsable(const std::string& name) {
  if (name.starts_with("lanes")) return &LaneDevice(name == "lanes32" ? 32 : 64);
  MORI_ASSIGN_OR_RETURN(Device* const device, Device::Open(name));
  MORI_RETURN_IF_ERROR(device->Load(SourceOf<ScriptKernel>(kQueueTestImages)).status());
  return device;
}

// Checks that both sides' rows are what ProducersKernel should have left.
void CheckRows(const std::vector<uint64_t>& local, const std::vector<uint64_t>& remote) {
  constexpr int kWords = ProducersKernel::kRowWords;
  const int64_t rows = std::ssize(local) / kWords;
  std::vector<uint64_t> counts;
  counts.reserve(rows / 4);
  for (int64_t row = 0; row < rows; row += 4) {
    for (int i = 0; i < kWords; ++i) {
      const uint64_t word = i < ProducersKernel::WordsIn(row) ? ProducersKernel::WordOf(row, i) : 0;
      ASSERT_EQ(remote[row * kWords + i], word) << "the write " << row;
      ASSERT_EQ(local[(row + 3) * kWords + i], word) << "the read " << row + 3;
    }
    ASSERT_EQ(remote[(row + 1) * kWords], ProducersKernel::WordOf(row + 1, 0)) << row + 1;
    counts.push_back(local[(row + 2) * kWords]);
  }
  std::ranges::sort(counts);
  for (size_t i = 0; i < counts.size(); ++i) ASSERT_EQ(counts[i], i) << "an atomic's old value";
}

}  // namespace

std::string SettingName(const ::testing::TestParamInfo<Setting>& info) {
  return absl::StrCat(info.param.device, "_", info.param.name);
}

void PrintTo(const Setting& setting, std::ostream* out) {
  *out << setting.device << " " << setting.name;
}

void QueueTest::SetUp() {
  const absl::StatusOr<Device*> device = OpenUsable(GetParam().device);
  const bool on_gpu = GetParam().device == "cuda" || GetParam().device == "hip";
  if (!device.ok() && on_gpu && !TheFlags().require_gpu)
    GTEST_SKIP() << "skipped: " << device.status().message();
  ASSERT_OK(device);
  device_ = &HoldingDevice(**device);
  ASSERT_OK_AND_ASSIGN(stream_, device_->NewStream());
  factory_ = GetParam().make();
  Connect();
}

void QueueTest::Connect(QueueEndpointOptions options) {
  options.on_gpu = device_;
  options.timeout = options.timeout.value_or(absl::Seconds(30));
  for (const int side : {0, 1}) {
    ASSERT_OK_AND_ASSIGN(ends[side], factory_->CreateEndpoint(side, options));
  }
  for (const int side : {0, 1}) ASSERT_OK(ends[side]->Connect(ends[1 - side]->Handle()));
}

QueueTest::Buffer QueueTest::NewBuffer(int side, const Words& words, RdmaAccess access) {
  const int64_t bytes = 8 * std::ssize(words);
  Memory memory = device_->Allocate(bytes).value();
  Copy(memory.get(), words.data(), bytes);
  Device* const owner = on_host_ ? nullptr : device_;
  QueueRegion region = factory_->Register(side, memory.get(), bytes, {access, owner}).value();
  return {std::move(memory), std::move(region), std::ssize(words)};
}

QueueTest::Words QueueTest::Fetch(const Buffer& buffer) const {
  Words words(buffer.count);
  Copy(words.data(), buffer.words(), 8 * buffer.count);
  return words;
}

QueueTest::Results QueueTest::Run(std::vector<Step> steps) {
  const int64_t bytes = std::ssize(steps) * int64_t{sizeof(Step)};
  const Memory memory = device_->Allocate(bytes).value();
  Copy(memory.get(), steps.data(), bytes);
  ScriptKernel::Args args{.steps = reinterpret_cast<Step*>(memory.get()),
                          .count = static_cast<int>(steps.size())};
  for (const Step& step : steps) args.sides[step.side] = ends[step.side]->view();
  Launch<ScriptKernel>({.workers = 1}, args);
  Copy(steps.data(), memory.get(), bytes);
  Results results;
  results.reserve(steps.size());
  for (const Step& step : steps) results.push_back(step.result);
  return results;
}

void QueueTest::RunProducers(Grid grid, ProducersKernel::Args args) {
  using Producer = ProducersKernel::Producer;
  if (grid.workers == 0) grid.workers = device_->info().workers_per_block;
  const int64_t in_block = args.producer == Producer::kBlock    ? 1
                           : args.producer == Producer::kWorker ? grid.workers
                                                                : grid.workers * args.threads;
  const int64_t rows = in_block * grid.blocks * args.rounds * args.batch;
  // The simulator is too slow to run a kernel for each of so many device ops.
  on_host_ = device_->info().kind == DeviceKind::kCpu;
  const Buffer local = NewBuffer(0, Words(rows * ProducersKernel::kRowWords));
  const Buffer remote = NewBuffer(1, Words(rows * ProducersKernel::kRowWords));
  const Buffer counter = NewBuffer(1, {0});
  args.view = ends[0]->view();
  args.rows = local.words();
  args.local = local.local();
  args.remote = remote.remote();
  args.counter = counter.remote();
  Launch<ProducersKernel>(grid, args);
  ASSERT_OK(ends[0]->status());
  EXPECT_EQ(Fetch(counter)[0], rows / 4);
  CheckRows(Fetch(local), Fetch(remote));
}

void QueueTest::Launch(const KernelSource& source, const Grid& grid, const void* args) {
  ASSERT_OK_AND_ASSIGN(const Kernel kernel, device_->Load(source));
  ASSERT_OK_AND_ASSIGN(const auto launcher, device_->NewLauncher(grid.blocks));
  ASSERT_OK(launcher->Launch(kernel, grid, args, stream_.get()));
  ASSERT_OK(device_->Synchronize(stream_.get()));
}

void QueueTest::Copy(void* to, const void* from, int64_t bytes) const {
  ASSERT_OK(device_->Copy(to, from, bytes, stream_.get()));
  ASSERT_OK(device_->Synchronize(stream_.get()));
}

}  // namespace mori::testing
