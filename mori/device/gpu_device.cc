#include "mori/device/gpu_device.h"

#include <array>
#include <cstring>
#include <map>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/base/interrupt.h"
#include "mori/base/mutex.h"
#include "mori/base/portable.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/device/gpu_driver.h"
#include "mori/device/gpu_host_memory.h"
#include "mori/device/gpu_ipc_segments.h"
#include "mori/device/gpu_links.h"
#include "mori/device/gpu_segments.h"
#include "mori/device/gpu_user_memory.h"
#include "mori/device/retire.h"
#include "mori/kernels/images.h"

namespace mori {
namespace {

using gpu::Context;
using gpu::Current;
using gpu::DriverApi;
using gpu::Handle;
using gpu::Scope;

constexpr int kBlockLanes = 1024;
// The clock rate to assume where a runtime reports zero. If the real clock is slower, timeouts only
// get longer.
constexpr int kUsualAmdKilohertz = 100'000;

// Owns `handle`, and ends it with the driver's function `destroy`.
std::shared_ptr<void> Own(const Context& context, Handle handle, int (*destroy)(Handle)) {
  return {handle, [context, destroy](Handle owned) {
            const Scope scope(context);
            destroy(owned);
          }};
}

// Whether `stream` is being captured. The default stream cannot be, which spares a call of the
// driver. A failure shows in the next call on the stream.
bool IsCaptured(const Current& driver, StreamHandle stream) {
  int capturing = 0;
  if (stream != nullptr) driver->is_capturing(stream, &capturing);
  return capturing != 0;
}

class GpuLauncher final : public Launcher {
 public:
  GpuLauncher(const Context& context, int worker_lanes, std::shared_ptr<void> event)
      : context_(context), worker_lanes_(worker_lanes), last_launch_(std::move(event)) {}

  absl::Status Launch(Kernel kernel, const Grid& grid, const void* args,
                      StreamHandle stream) override {
    const Current driver(context_);
    if (last_stream_.value_or(stream) != stream) [[unlikely]]
      MORI_RETURN_IF_ERROR(FollowLastLaunch(driver, stream));
    const unsigned blocks = grid.blocks;
    const unsigned lanes = grid.workers == 0 ? kBlockLanes : grid.workers * worker_lanes_;
    const unsigned scratch = grid.scratch_bytes;
    void* parameters[] = {const_cast<void*>(args)};
    const gpu::EarlyLaunch early;
    const gpu::LaunchConfig config{{blocks, 1, 1}, {lanes, 1, 1}, scratch, stream, &early, 1};
    MORI_RETURN_IF_ERROR(driver->Check(
        context_.launches_early ? driver->cuda_launch(&config, kernel.entry, parameters, nullptr)
                                : driver->launch(kernel.entry, blocks, 1, 1, lanes, 1, 1, scratch,
                                                 stream, parameters, nullptr),
        "launching a kernel"));
    if (IsCaptured(driver, stream)) return absl::OkStatus();
    last_stream_ = stream;
    return driver->Check(driver->record_event(last_launch_.get(), stream), "recording an event");
  }

  bool Idle() override {
    return Scope(context_)->query_event(last_launch_.get()) != gpu::kNotReady;
  }

 private:
  // Makes `stream` wait for the last launch, which was on another stream. A graph cannot wait for
  // work outside it, so its replays are the caller's to order.
  absl::Status FollowLastLaunch(const Current& driver, StreamHandle stream) {
    if (IsCaptured(driver, stream)) return absl::OkStatus();
    return driver->Check(driver->wait_event(stream, last_launch_.get(), 0), "ordering two streams");
  }

  Context context_;
  int worker_lanes_;
  std::shared_ptr<void> last_launch_;
  std::optional<StreamHandle> last_stream_;
};

class GpuDevice final : public Device {
 public:
  GpuDevice(DeviceInfo info, const Context& context, Handle own_stream)
      : Device(std::move(info)), context_(context), own_stream_(own_stream) {}

  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, INT64_MAX));
    if (bytes == 0) return Memory();
    const Scope driver(context_);
    void* data = nullptr;
    MORI_RETURN_IF_ERROR(driver->Check(driver->allocate(&data, bytes),
                                       absl::StrCat("allocating ", bytes, " bytes on ", name())));
    return std::static_pointer_cast<char>(Own(context_, data, driver->free));
  }

  absl::Status Copy(void* to, const void* from, int64_t bytes, StreamHandle stream) override {
    MORI_RETURN_IF_ERROR(CheckRange("bytes", bytes, 0, INT64_MAX));
    if (bytes == 0) return absl::OkStatus();
    const Scope driver(context_);
    return driver->Check(driver->is_cuda()
                             ? driver->cuda_copy(to, from, bytes, stream)
                             : driver->hip_copy(to, from, bytes, gpu::kHipCopyAnyDirection, stream),
                         "copying");
  }

  absl::StatusOr<Stream> NewStream() override {
    const Scope driver(context_);
    Handle stream = nullptr;
    MORI_RETURN_IF_ERROR(driver->Check(driver->create_stream(&stream, gpu::kNonBlockingStream),
                                       "creating a stream"));
    return Own(context_, stream, driver->destroy_stream);
  }

  absl::Status Synchronize(StreamHandle stream) override {
    // The driver's own wait cannot be interrupted. After an interrupt, mori's kernels end.
    const Deadline soon(absl::Milliseconds(2));
    while (Interrupt::Possible() && Scope(context_)->query_stream(stream) == gpu::kNotReady) {
      if (!soon.passed()) continue;
      if (Interrupt::Asked()) break;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    const Scope driver(context_);
    return driver->Check(driver->synchronize(stream), "waiting for a stream");
  }

  absl::StatusOr<Event> RecordEvent(StreamHandle stream) override {
    MORI_ASSIGN_OR_RETURN(Event event, NewEvent());
    const Scope driver(context_);
    MORI_RETURN_IF_ERROR(
        driver->Check(driver->record_event(event.get(), stream), "recording an event"));
    return event;
  }

  absl::StatusOr<bool> HasPassed(void* event) override {
    const Scope driver(context_);
    const int result = driver->query_event(event);
    if (result == gpu::kNotReady) return false;
    MORI_RETURN_IF_ERROR(driver->Check(result, "asking about an event"));
    return true;
  }

  absl::StatusOr<bool> IsCapturing(StreamHandle stream) override {
    return stream == nullptr ? false : AskIfCapturing(stream);
  }

  absl::StatusOr<bool> IsIdle(StreamHandle stream) override {
    // For the default stream this fails while a query would break another stream's capture.
    MORI_ASSIGN_OR_RETURN(const bool capturing, AskIfCapturing(stream));
    if (capturing) return false;
    const Scope driver(context_);
    const int result = driver->query_stream(stream);
    if (result == gpu::kNotReady) return false;
    MORI_RETURN_IF_ERROR(driver->Check(result, "asking about a stream"));
    return true;
  }

  absl::StatusOr<Graph> Capture(StreamHandle stream,
                                absl::FunctionRef<absl::Status()> enqueue) override {
    const Scope driver(context_);
    MORI_RETURN_IF_ERROR(
        driver->Check(driver->begin_capture(stream, gpu::kRelaxedCapture), "starting a capture"));
    absl::Status status = enqueue();
    Handle graph = nullptr;
    Handle executable = nullptr;
    status.Update(driver->Check(driver->end_capture(stream, &graph), "ending a capture"));
    if (status.ok()) {
      status = driver->Check(driver->instantiate(&executable, graph, 0), "building a graph");
    }
    if (graph != nullptr) driver->destroy_graph(graph);
    MORI_RETURN_IF_ERROR(status);
    auto owner = Own(context_, executable, driver->destroy_executable);
    // Spares the first replay from loading the graph, which can wait for other ranks' kernels.
    if (driver->is_cuda()) {
      MORI_RETURN_IF_ERROR(
          driver->Check(driver->cuda_upload_graph(executable, stream), "loading a graph"));
    }
    return Graph([context = context_, owner = std::move(owner)](StreamHandle on) {
      const Scope scope(context);
      return scope->Check(scope->launch_graph(owner.get(), on), "replaying a graph");
    });
  }

  absl::StatusOr<Kernel> Load(const KernelSource& source) override {
    const Scope driver(context_);
    const KernelImage& image = driver->is_cuda() ? source.images->cuda : source.images->hip;
    if (image.empty()) {
      return absl::FailedPreconditionError(
          absl::StrCat("this program has no kernels for ", name(),
                       ": install mori with MORI_BUILD_GPUS=", DeviceKindName(info().kind),
                       ", or build it with --config=", DeviceKindName(info().kind)));
    }
    const MutexLock lock(mutex_);
    Handle& module = modules_[image.begin];
    if (module == nullptr) {
      MORI_RETURN_IF_ERROR(driver->Check(driver->load_module(&module, image.begin),
                                         absl::StrCat("loading kernels for ", info().model)));
    }
    Kernel kernel{.args_bytes = source.args_bytes};
    MORI_RETURN_IF_ERROR(driver->Check(driver->find_function(&kernel.entry, module, source.name),
                                       absl::StrCat("loading the kernel ", source.name)));
    return kernel;
  }

  absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int /*max_blocks*/) override {
    // A launcher's event only orders kernels of one GPU, so it can do without HIP's costly fence.
    MORI_ASSIGN_OR_RETURN(
        Event event, NewEvent(context_.driver->is_cuda() ? 0 : gpu::kHipEventWithoutSystemFence));
    return std::make_unique<GpuLauncher>(context_, kBlockLanes / info().workers_per_block,
                                         std::move(event));
  }

  absl::StatusOr<Memory> AllocateHostPage() override {
    MORI_ASSIGN_OR_RETURN(Memory page, AllocatePinned(kHostPageBytes));
    std::memset(page.get(), 0, kHostPageBytes);
    return page;
  }

  absl::StatusOr<Memory> AllocateStaging() override { return AllocatePinned(kStagingBytes); }

  absl::StatusOr<Memory> MapHostMemory(void* data, int64_t bytes, HostMemoryKind kind) override {
    return gpu::MapHostMemory(context_, data, bytes, kind);
  }

  absl::Status Poke(uint64_t* to, const uint64_t* from, std::shared_ptr<void> owner) override {
    MORI_RETURN_IF_ERROR(Copy(to, from, sizeof(*to), own_stream_));
    const auto landed = [this, owner = std::move(owner)] {
      return Scope(context_)->query_stream(own_stream_) != gpu::kNotReady;
    };
    // The copy can share a hardware queue with a long kernel. It still lands when that ends.
    for (const Deadline deadline(absl::Milliseconds(250)); !landed() && !deadline.passed();) {
      std::this_thread::yield();
    }
    Retire(landed);
    return absl::OkStatus();
  }

  absl::StatusOr<Segment> NewSegment(int64_t bytes) override {
    return context_.driver->is_cuda() ? gpu::NewSegment(context_, bytes)
                                      : gpu::NewIpcSegment(context_, bytes);
  }

  absl::StatusOr<Memory> MapSegments(std::span<const int> fds, int64_t bytes,
                                     std::span<const int> ordinals) override {
    if (context_.driver->is_cuda()) return gpu::MapSegments(context_, fds, bytes, ordinals);
    if (fds.size() != 1) return absl::UnimplementedError("HIP cannot join segments");
    return gpu::MapIpcSegment(context_, fds[0], bytes, ordinals);
  }

  absl::Status ClearSegment(void* data, int64_t bytes) override {
    const Scope driver(context_);
    MORI_RETURN_IF_ERROR(
        driver->Check(driver->fill(data, 0, bytes, own_stream_), "clearing memory"));
    return Synchronize(own_stream_);
  }

  std::optional<int> GpuHolding(const void* data) override {
    return gpu::GpuHolding(context_, data);
  }
  absl::Status CheckUserMemory(const void* data, int64_t bytes) override {
    return gpu::CheckUserMemory(context_, data, bytes);
  }
  absl::StatusOr<std::string> ExportUserMemory(const void* data) override {
    return gpu::ExportUserMemory(context_, data);
  }
  absl::StatusOr<Memory> ImportUserMemory(const std::string& exported) override {
    return gpu::ImportUserMemory(context_, exported);
  }
  absl::StatusOr<SegmentList> ExportSegments(const void* data, int64_t bytes) override {
    return gpu::ExportSegments(context_, data, bytes);
  }
  absl::StatusOr<DmaBuf> ExportDmaBuf(const void* data, int64_t bytes) override {
    return gpu::ExportDmaBuf(context_, data, bytes);
  }
  absl::Status ReachDevice(int ordinal) override { return gpu::ReachDevice(context_, ordinal); }

  absl::StatusOr<GpuLink> LinkTo(const GpuId& other) override {
    return gpu::LinkBetween(context_, info().id(), other);
  }

 private:
  absl::StatusOr<bool> AskIfCapturing(StreamHandle stream) {
    const Current driver(context_);
    int capturing = 0;
    MORI_RETURN_IF_ERROR(
        driver->Check(driver->is_capturing(stream, &capturing), "asking about a stream"));
    return capturing != 0;
  }

  absl::StatusOr<Event> NewEvent(unsigned flags = 0) {
    const Scope driver(context_);
    Handle event = nullptr;
    MORI_RETURN_IF_ERROR(driver->Check(
        driver->create_event(&event, gpu::kEventWithoutTiming | flags), "creating an event"));
    return Own(context_, event, driver->destroy_event);
  }

  // Freeing pinned memory waits for every running kernel, so it is kept for the next user.
  absl::StatusOr<Memory> AllocatePinned(int64_t bytes) {
    const MutexLock lock(mutex_);
    std::vector<void*>& spares = spare_pinned_[bytes];
    void* data = nullptr;
    if (spares.empty()) {
      const Scope driver(context_);
      const unsigned flags =
          gpu::kPortableMappedHost | (driver->is_cuda() ? 0 : gpu::kHipCoherentHost);
      MORI_RETURN_IF_ERROR(
          driver->Check(driver->allocate_host(&data, bytes, flags), "allocating pinned memory"));
    } else {
      data = spares.back();
      spares.pop_back();
    }
    return Memory(static_cast<char*>(data), [this, &spares](char* spare) {
      const MutexLock relock(mutex_);
      spares.push_back(spare);
    });
  }

  Context context_;
  Handle own_stream_;
  Mutex mutex_;
  std::map<const void*, Handle> modules_ ABSL_GUARDED_BY(mutex_);
  std::map<int64_t, std::vector<void*>> spare_pinned_ ABSL_GUARDED_BY(mutex_);  // by size
};

absl::StatusOr<DeviceInfo> Describe(const Context& context) {
  const Scope driver(context);
  const bool cuda = driver->is_cuda();
  const int ordinal = context.ordinal;
  const gpu::AllocationProperties properties{.location = {.ordinal = ordinal}};
  std::array<char, 256> model{};
  MORI_ASSIGN_OR_RETURN(const GpuId id, gpu::IdOf(*context.driver, ordinal));
  size_t memory = 0;
  size_t alignment = 0;
  int processors = 0;
  int width = 0;
  int kilohertz = 1'000'000;
  for (const int result : {
           driver->device_name(model.data(), model.size() - 1, ordinal),
           driver->device_memory(&memory, ordinal),
           cuda ? driver->cuda_granularity(&alignment, &properties, /*recommended*/ 1) : 0,
           driver->device_attribute(
               &processors, cuda ? gpu::kCudaMultiprocessors : gpu::kHipMultiprocessors, ordinal),
           driver->device_attribute(&width, cuda ? gpu::kCudaWarpSize : gpu::kHipWarpSize, ordinal),
           cuda ? 0 : driver->device_attribute(&kilohertz, gpu::kHipWallClockKilohertz, ordinal),
       }) {
    MORI_RETURN_IF_ERROR(driver->Check(result, "reading a GPU's properties"));
  }
  int ordering = 0;  // HIP does not tell, and promises none
  if (cuda) driver->device_attribute(&ordering, gpu::kCudaRdmaWritesOrdering, ordinal);
  return DeviceInfo{
      .kind = driver->kind,
      .ordinal = ordinal,
      .model = model.data(),
      .bus_id = id.bus_id,
      .uuid = id.uuid,
      .memory_bytes = static_cast<int64_t>(memory),
      .resident_blocks = processors,
      .workers_per_block = kBlockLanes / width,
      .segment_alignment = Max<int64_t>(static_cast<int64_t>(alignment), 2 << 20),
      .ticks_per_second = int64_t{1000} * (kilohertz > 0 ? kilohertz : kUsualAmdKilohertz),
      .joins_segments = cuda,
      .orders_nic_writes = ordering >= gpu::kCudaOrderedForAllDevices};
}

struct OpenedGpus {
  Mutex mutex;
  std::map<std::pair<DeviceKind, int>, Device*> devices ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<Device*> NewGpu(const DriverApi* driver, int ordinal) {
  Context context{driver, ordinal};
  if (driver->is_cuda()) {
    // The primary context is the one that the CUDA runtime, and so PyTorch, uses.
    MORI_RETURN_IF_ERROR(driver->Check(driver->cuda_retain_context(&context.cuda_context, ordinal),
                                       "opening a GPU"));
    int major = 0;
    context.launches_early =
        driver->device_attribute(&major, gpu::kCudaMajorVersion, ordinal) == 0 && major >= 9;
  }
  MORI_ASSIGN_OR_RETURN(DeviceInfo info, Describe(context));
  Handle stream = nullptr;
  MORI_RETURN_IF_ERROR(driver->Check(
      Scope(context)->create_stream(&stream, gpu::kNonBlockingStream), "creating a stream"));
  return new GpuDevice(std::move(info), context, stream);
}

// The GPU that the program has made current on this thread, or has begun to use by default.
std::optional<int> ChosenGpu(const DriverApi& driver) {
  int ordinal = 0;
  if (!driver.Check(driver.current_device(&ordinal), "").ok()) return std::nullopt;
  if (driver.is_cuda() || ordinal != 0) return ordinal;
  // In HIP, GPU 0 is current from the start, so only its use shows a choice.
  unsigned flags = 0;
  int in_use = 0;
  driver.Check(driver.hip_context_state(0, &flags, &in_use), "").IgnoreError();
  return in_use != 0 ? std::optional(0) : std::nullopt;
}

// Makes the local rank's GPU current, so that the program's own allocations land there too.
absl::StatusOr<int> ChooseLocalRanksGpu(const DriverApi& driver) {
  // Making a communicator reports what is wrong with the launcher's variables.
  const std::optional<JobPlace> job = ReadJobPlace().value_or(std::nullopt);
  MORI_ASSIGN_OR_RETURN(const int count, CountGpus(driver.kind));
  const int ordinal = job ? job->local_rank % count : 0;
  if (ordinal == 0) return 0;
  constexpr absl::string_view kChoosing = "choosing the local rank's GPU";
  Handle context = nullptr;
  if (driver.is_cuda())
    MORI_RETURN_IF_ERROR(driver.Check(driver.cuda_retain_context(&context, ordinal), kChoosing));
  MORI_RETURN_IF_ERROR(driver.Check(
      driver.is_cuda() ? driver.cuda_set_context(context) : driver.hip_set_device(ordinal),
      kChoosing));
  return ordinal;
}

}  // namespace

absl::StatusOr<int> CountGpus(DeviceKind kind) {
  MORI_ASSIGN_OR_RETURN(const DriverApi* driver, DriverApi::Get(kind));
  int count = 0;
  MORI_RETURN_IF_ERROR(driver->Check(driver->device_count(&count), "counting GPUs"));
  if (count > 0) return count;
  return absl::FailedPreconditionError(
      absl::StrCat(DeviceKindName(kind), " is unavailable: no GPU is visible"));
}

absl::StatusOr<Device*> OpenGpu(DeviceKind kind, std::optional<int> ordinal) {
  MORI_ASSIGN_OR_RETURN(const DriverApi* driver, DriverApi::Get(kind));
  if (!ordinal) ordinal = ChosenGpu(*driver);
  if (!ordinal) {
    MORI_ASSIGN_OR_RETURN(ordinal, ChooseLocalRanksGpu(*driver));
  }
  static auto* const kOpened = new OpenedGpus;
  const MutexLock lock(kOpened->mutex);
  Device*& device = kOpened->devices[{kind, *ordinal}];
  if (device == nullptr) {
    MORI_ASSIGN_OR_RETURN(device, NewGpu(driver, *ordinal));
  }
  return device;
}

}  // namespace mori
