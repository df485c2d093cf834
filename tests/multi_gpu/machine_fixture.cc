#include "tests/multi_gpu/machine_fixture.h"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <thread>

#include "absl/strings/str_replace.h"
#include "mori/base/deadline.h"
#include "mori/device/device_op_kernel.h"
#include "mori/kernels/cpu_worker.h"
#include "mori/kernels/images.h"
#include "tests/multi_gpu/standins/code_object.h"
#include "tests/support/flags.h"
#include "tests/support/forwarding_device.h"
#include "tests/support/rank_processes.h"

namespace mori::testing {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(40);

// Loads a code object that only declares the kernel, in place of the program's own. Staging
// waits for what the kernel of device ops does, so the host runs that one, with the GPU's view.
class MadeUpKernels final : public ForwardingDevice {
 public:
  MadeUpKernels(Device& device, int gpu) : ForwardingDevice(device), gpu_(gpu) {}

  static Device& For(Device& device, int gpu) {
    static auto* const kDevices = new std::map<Device*, MadeUpKernels>;
    const auto lock = LockMachine();
    return kDevices->try_emplace(&device, device, gpu).first->second;
  }

  absl::StatusOr<Kernel> Load(const KernelSource& source) override {
    const KernelImage image = ImageOf(DeclarationOf(source.name, source.args_bytes));
    const KernelImages images{image, image};
    MORI_ASSIGN_OR_RETURN(
        const Kernel kernel,
        ForwardingDevice::Load({source.name, &images, source.run_on_cpu, source.args_bytes}));
    const auto lock = LockMachine();
    if (absl::string_view(source.name) == DeviceOpKernel::kName) device_ops_.insert(kernel.entry);
    return kernel;
  }

  absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int max_blocks) override {
    MORI_ASSIGN_OR_RETURN(auto inner, ForwardingDevice::NewLauncher(max_blocks));
    return std::make_unique<RunsDeviceOps>(*this, std::move(inner));
  }

 private:
  struct RunsDeviceOps final : Launcher {
    RunsDeviceOps(const MadeUpKernels& its_device, std::unique_ptr<Launcher> its_inner)
        : device(its_device), inner(std::move(its_inner)) {}

    absl::Status Launch(Kernel kernel, const Grid& grid, const void* args,
                        StreamHandle stream) override {
      MORI_RETURN_IF_ERROR(inner->Launch(kernel, grid, args, stream));
      const auto lock = LockMachine();
      if (!device.device_ops_.contains(kernel.entry)) return absl::OkStatus();
      std::vector<char> scratch(grid.scratch_bytes);
      CpuWorker worker(0, 1, scratch.data(), false);
      RunOnGpu(device.gpu_, [&] {
        DeviceOpKernel::Run(worker, *static_cast<const DeviceOpKernel::Args*>(args));
      });
      return absl::OkStatus();
    }
    bool Idle() override { return inner->Idle(); }

    const MadeUpKernels& device;
    const std::unique_ptr<Launcher> inner;
  };

  // A device knows its modules by their images' addresses, so the images stay.
  static KernelImage ImageOf(const std::string& source) {
    static auto* const kImages = new std::map<std::string, std::string>;
    const auto lock = LockMachine();
    const std::string& image = kImages->try_emplace(source, CodeObjectOf(source)).first->second;
    const auto* const begin = reinterpret_cast<const unsigned char*>(image.data());
    return {begin, begin + image.size()};
  }

  const int gpu_;
  std::set<void*> device_ops_;  // each load may give another entry
};

// Returns the path of a copy of the HIP runtime, whose file and soname have names that mori cannot
// know.
std::string RenamedRuntime() {
  std::ostringstream library;
  library << std::ifstream(MORI_HIP_LIBRARY, std::ios::binary).rdbuf();
  std::string path = absl::StrCat(::testing::TempDir(), "libamdhip64-", getpid(), ".so.9");
  std::ofstream(path, std::ios::binary)
      << absl::StrReplaceAll(library.str(), {{"libamdhip64.so.6", "libamdhip64.so.9"}});
  return path;
}

std::vector<std::string> LibrariesFor(DeviceKind kind, const GpuJob& job) {
  const std::string standins = "tests/multi_gpu/standins/";
  if (kind == DeviceKind::kHip) {
    return {standins + "libhsa-runtime64.so.1", standins + "libamd_comgr.so.2", MORI_NUMA_LIBRARY,
            job.renames_runtime ? RenamedRuntime() : MORI_HIP_LIBRARY};
  }
  if (!job.machine.has_nvml) return {standins + "libcuda.so.1"};
  return {standins + "libcuda.so.1", standins + "libnvidia-ml.so.1"};
}

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
void SetUpProcess(DeviceKind kind, const GpuJob& job, int first_rank, int ranks) {
  TheMachine() = job.machine;
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}) unsetenv(name);
  if (job.hides_gpus) {
    std::string visible = absl::StrCat(first_rank);
    for (int i = 1; i < ranks; ++i) absl::StrAppend(&visible, ",", first_rank + i);
    setenv(kind == DeviceKind::kHip ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES",
           visible.c_str(), 1);
  }
  setenv("MORI_TRANSPORT", "tcp", 1);
  setenv("MORI_SOCKET_IFNAME", "lo", 1);
  for (const std::string& library : LibrariesFor(kind, job))
    ASSERT_NE(dlopen(library.c_str(), RTLD_NOW), nullptr) << dlerror();
}
// NOLINTEND(concurrency-mt-unsafe)

void RunProcess(const Launch& launch, const GpuJob& job, int threads,
                const std::function<void(Bootstrap&)>& body) {
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<Bootstrap> processes, EnvironmentBootstrap());
  const int first = processes->rank() * threads;
  ASSERT_NO_FATAL_FAILURE(SetUpProcess(launch.kind, job, first, threads));
  const auto run = [&](Bootstrap& bootstrap) {
    SCOPED_TRACE(absl::StrCat("on rank ", bootstrap.rank(), " of ", bootstrap.size()));
    body(bootstrap);
  };
  if (threads == 1) return run(*processes);
  ASSERT_OK_AND_ASSIGN(const std::string own_id, NewUniqueId());
  ASSERT_OK_AND_ASSIGN(const std::vector<std::string> ids, processes->AllGather(own_id, kTimeout));
  std::vector<std::jthread> ranks;
  ranks.reserve(threads);
  for (int rank = first; rank < first + threads; ++rank) {
    ranks.emplace_back([&, rank] {
      ASSERT_OK_AND_ASSIGN(const auto bootstrap, UniqueIdBootstrap(ids[0], rank, job.ranks));
      run(*bootstrap);
    });
  }
}

}  // namespace

std::vector<Launch> LaunchesWith(std::initializer_list<int> threads) {
  std::vector<Launch> launches;
  for (const DeviceKind kind : {DeviceKind::kCuda, DeviceKind::kHip}) {
    for (const int count : threads) launches.push_back({kind, count});
  }
  return launches;
}

std::string LaunchName(const ::testing::TestParamInfo<Launch>& info) {
  const int threads = info.param.threads;
  return absl::StrCat(DeviceKindName(info.param.kind), threads == 1      ? "_processes"
                                                       : threads < kGpus ? "_mixed"
                                                                         : "_threads");
}

void PrintTo(const Launch& launch, std::ostream* out) { *out << DeviceKindName(launch.kind); }

void GpuRank::Meet() const { EXPECT_OK(bootstrap.Barrier(kTimeout)); }

void GpuRank::Connect() {
  comm.reset();
  ASSERT_OK_AND_ASSIGN(comm, Communicator::Create(bootstrap, {&device, kTimeout}));
}

void GpuRank::AsKernel(const std::function<void()>& kernel) const {
  const auto lock = LockMachine();
  RunOnGpu(rank(), kernel);
}

std::string GpuRank::Read(const void* from, size_t bytes) const {
  std::string contents(bytes, '\0');
  AsKernel([&] { std::memcpy(contents.data(), from, bytes); });
  return contents;
}

void GpuRank::Write(void* to, const std::string& bytes) const {
  AsKernel([&] { bytes.copy(static_cast<char*>(to), bytes.size()); });
}

void MachineTest::SetUp() {
#ifdef __SANITIZE_THREAD__
  if (OnAmd())
    GTEST_SKIP() << "skipped: ThreadSanitizer cannot follow the atomics in AMD's runtime";
#endif
}

void MachineTest::Start(const GpuJob& job, const std::function<void(Bootstrap&)>& body) {
  const int index = jobs_++;
  const int threads = std::min(GetParam().threads, job.ranks);
  if (TheFlags().rank_of_job < 0) return RunRankProcesses(index, job.ranks / threads, job.killed);
  if (TheFlags().rank_of_job != index) return;
  RunProcess(GetParam(), job, threads, body);
  EXPECT_THAT(ReadJournal().misuses, ::testing::IsEmpty());
  EndRankProcess();
}

void MachineTest::Run(const GpuJob& job, const std::function<void(GpuRank&)>& body) {
  Start(job, [&](Bootstrap& bootstrap) {
    ASSERT_OK_AND_ASSIGN(Device* const device, Device::OpenForRank(BareName(), bootstrap.rank()));
    GpuRank rank{bootstrap, MadeUpKernels::For(*device, bootstrap.rank())};
    rank.Connect();
    if (!rank.comm.has_value()) return;
    body(rank);
    // After a failure, the others need not wait for this rank.
    if (job.killed < 0 && !HasFailure()) rank.Meet();
  });
}

Link NoLinks(int /*from*/, int /*to*/) { return Link::kNone; }
Link PcieLinks(int /*from*/, int /*to*/) { return Link::kPcie; }

Journal ReadJournal() {
  const auto lock = LockMachine();
  return TheJournal();
}

VramUsage ReadVramUsage() {
  const auto lock = LockMachine();
  return CurrentVramUsage();
}

void PrintTo(const VramUsage& usage, std::ostream* out) {
  *out << usage.own_blocks << " allocations, " << usage.imported_blocks << " imports and "
       << usage.ranges << " ranges of addresses";
}

bool Eventually(const std::function<bool()>& holds) {
  for (const Deadline deadline(absl::Seconds(15)); !holds();) {
    if (deadline.passed()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

}  // namespace mori::testing
