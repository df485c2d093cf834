// The host's side of a CPU or a GPU: memory, streams, graphs and kernels.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "mori/base/fd.h"
#include "mori/device/kernel.h"

namespace mori {

enum class DeviceKind : uint8_t { kCpu, kCuda, kHip };

absl::string_view DeviceKindName(DeviceKind kind);

// Tells a machine's GPUs apart, however each process numbers them. NVIDIA's MIG instances share a
// bus id, and some of AMD's GPUs have no UUID of their own.
struct GpuId {
  auto operator<=>(const GpuId&) const = default;

  std::string bus_id;
  std::string uuid;
};

// What one GPU's kernels can do to another's memory, as far as the driver tells.
enum class GpuLink : uint8_t { kUnknown, kNone, kLoadsAndStores, kAtomics };

struct DeviceInfo {
  DeviceKind kind = DeviceKind::kCpu;
  int ordinal = 0;
  std::string model;
  std::string bus_id;
  std::string uuid;
  int64_t memory_bytes = 0;
  int resident_blocks = 1;  // how many blocks can run at once
  int workers_per_block = 1;
  int64_t segment_alignment = 0;
  int64_t ticks_per_second = 1'000'000'000;
  bool joins_segments = true;  // whether Device::MapSegments() takes more than one segment
  // Whether the kernels of all GPUs see a NIC's writes to this device's memory in their order. If
  // not, a flag may show before its data unless the NIC has read the memory in between.
  bool orders_nic_writes = true;

  GpuId id() const { return {bus_id, uuid}; }
  // Whether the device's kernels run on lanes, as a GPU's do, and not on host threads.
  bool simt() const { return workers_per_block > 1; }
};

// Owns memory. Copies share it.
using Memory = std::shared_ptr<char>;

// Owns a stream; get() gives its StreamHandle.
using Stream = std::shared_ptr<void>;

// Owns a CUevent or a hipEvent_t. On the CPU it is null.
using Event = std::shared_ptr<void>;

// Replays captured work on a stream.
using Graph = std::function<absl::Status(StreamHandle)>;

// Memory that any process on the node can map, and that lives while one does.
struct Segment {
  std::shared_ptr<const Fd> fd;
  std::shared_ptr<void> owner;  // must be kept until the segment is mapped
};

// The equal segments that some memory lies in, for Device::MapSegments().
struct SegmentList {
  std::vector<std::shared_ptr<const Fd>> fds;
  int64_t segment_bytes = 0;
  int64_t offset = 0;  // where the first byte that was asked for lies
};

// GPU memory in the form that Linux's other drivers take, such as a NIC's.
struct DmaBuf {
  Fd fd;
  int64_t offset = 0;  // where the first byte that was asked for lies
};

enum class HostMemoryKind : uint8_t { kOrdinary, kRegisters };

// Thread-safe. There is one object for each device, which lives as long as the process.
class Device {
 public:
  // `name` is cpu, cuda:N or hip:N, or just cuda or hip. That is the GPU that the program has
  // chosen on this thread. If it has chosen none, it is the local rank's, which becomes current.
  static absl::StatusOr<Device*> Open(absl::string_view name);

  // Like Open(), but a GPU without a number is chosen by `local_rank`, wrapping around.
  static absl::StatusOr<Device*> OpenForRank(absl::string_view name, int local_rank);

  // How many devices there are of `kind`, or why there is none.
  static absl::StatusOr<int> Count(DeviceKind kind);

  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const DeviceInfo& info() const { return info_; }
  std::string name() const;

  // Allocates device memory, aligned to 256 bytes and not cleared. On a GPU, releasing it waits for
  // all running kernels.
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes) = 0;

  // Copies between any two places in host or device memory, in stream order.
  virtual absl::Status Copy(void* to, const void* from, int64_t bytes, StreamHandle stream) = 0;

  virtual absl::StatusOr<Stream> NewStream() = 0;
  virtual absl::Status Synchronize(StreamHandle stream) = 0;

  // Returns an event that marks the work that is on `stream` now.
  virtual absl::StatusOr<Event> RecordEvent(StreamHandle stream) = 0;
  // Tells, without waiting, whether the work that `event` marks has run.
  virtual absl::StatusOr<bool> HasPassed(void* event) = 0;

  // Whether work that this thread puts on `stream` goes into a graph.
  virtual absl::StatusOr<bool> IsCapturing(StreamHandle stream) = 0;
  // Whether all work on `stream` has ended, and no graph is recording the stream. Asking breaks no
  // capture.
  virtual absl::StatusOr<bool> IsIdle(StreamHandle stream) = 0;

  // Records what `enqueue` puts on `stream` from this thread, without running it. Whatever that
  // work uses must outlive the graph's replays.
  virtual absl::StatusOr<Graph> Capture(StreamHandle stream,
                                        absl::FunctionRef<absl::Status()> enqueue) = 0;

  // Loads a kernel. That can wait for running kernels, so it belongs in set-up.
  virtual absl::StatusOr<Kernel> Load(const KernelSource& source) = 0;
  virtual absl::StatusOr<std::unique_ptr<Launcher>> NewLauncher(int max_blocks) = 0;

  // The rest is for mori's own layers. Releasing what these calls return waits for no kernel.

  // AllocateHostPage() gives this much zeroed host memory, which kernels reach at the same address.
  static constexpr int64_t kHostPageBytes = 16 << 10;
  virtual absl::StatusOr<Memory> AllocateHostPage() = 0;

  // AllocateStaging() gives this much host memory to stage transfers through. Kernels reach it at
  // the same address. It is not zeroed.
  static constexpr int64_t kStagingBytes = 4 << 20;
  virtual absl::StatusOr<Memory> AllocateStaging() = 0;

  // Gives the address at which kernels reach memory that another driver has mapped for the host.
  // Releasing this mapping, as an exception, may wait for kernels.
  virtual absl::StatusOr<Memory> MapHostMemory(void* data, int64_t bytes, HostMemoryKind kind) = 0;

  // Copies a word from a host page to the device, beside whatever is running there. `owner` keeps
  // both words alive until the copy has landed.
  virtual absl::Status Poke(uint64_t* to, const uint64_t* from, std::shared_ptr<void> owner) = 0;

  // Makes a segment of `bytes`, which is a multiple of DeviceInfo::segment_alignment.
  virtual absl::StatusOr<Segment> NewSegment(int64_t bytes) = 0;

  // Maps segments of `bytes` each, one after another, for the devices with the given ordinals.
  // A negative descriptor leaves a hole.
  virtual absl::StatusOr<Memory> MapSegments(std::span<const int> fds, int64_t bytes,
                                             std::span<const int> ordinals) = 0;

  // Makes a new segment, which is mapped at `data`, read as zeros.
  virtual absl::Status ClearSegment(void* data, int64_t bytes) = 0;

  // The ordinal of the GPU whose memory `data` is in. Nothing for the host's, pinned or not.
  virtual std::optional<int> GpuHolding(const void* data) = 0;

  // Fails unless the `bytes` at `data` are memory that a user allocated on this device.
  virtual absl::Status CheckUserMemory(const void* data, int64_t bytes) = 0;
  // Returns what lets another process import a user's memory, or an empty string if the device
  // cannot share it.
  virtual absl::StatusOr<std::string> ExportUserMemory(const void* data) = 0;
  // Maps what another process has exported. Releasing the import may wait for kernels.
  virtual absl::StatusOr<Memory> ImportUserMemory(const std::string& exported) = 0;
  // Exports a user's memory that the driver's virtual-memory calls have made, as for PyTorch's
  // expandable segments. Fails with kUnimplemented for other memory.
  virtual absl::StatusOr<SegmentList> ExportSegments(const void* data, int64_t bytes) = 0;
  // Exports memory as a dma-buf. Fails with kUnimplemented where it cannot take that form.
  virtual absl::StatusOr<DmaBuf> ExportDmaBuf(const void* data, int64_t bytes) = 0;

  // Lets kernels use what this process has allocated on the device `ordinal`.
  virtual absl::Status ReachDevice(int ordinal) = 0;
  // The link from this device to a GPU of the same machine, which may be hidden from this process.
  virtual absl::StatusOr<GpuLink> LinkTo(const GpuId& other) = 0;

 protected:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  virtual ~Device() = default;

 private:
  DeviceInfo info_;
};

}  // namespace mori
