#include "mori/device/device_op_queue.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/device_op_kernel.h"
#include "mori/device/kernel_source.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

struct Page {
  DeviceOpRing ring;
  alignas(128) DeviceOpPreview preview;
};
static_assert(sizeof(Page) <= Device::kHostPageBytes);

// A launch that has not ended after this long may be held up, and its ring counts as late.
constexpr absl::Duration kLate = absl::Milliseconds(2);
// A kernel that lingers waits this long for another device op.
constexpr absl::Duration kPatience = absl::Microseconds(250);
// A wide launch has so many blocks at most, and is worth its cost from so many bytes.
constexpr int kWideBlocks = 16;
constexpr uint64_t kLeastWideBytes = 128 << 10;
// The kernel ends after this long even if device ops keep coming, since other work may be behind it
// in a hardware queue, or waiting for the whole GPU.
constexpr absl::Duration kLifetime = absl::Milliseconds(1);
// The launching thread sleeps after this long without a request.
constexpr absl::Duration kSpin = absl::Milliseconds(2);
constexpr int64_t kMaxRings = 4096;

// A DeviceOpRing, and all that launching kernels for it takes. A lane that has read the ring's
// address as the late ring may come to it at any later time, so it is never freed, but used again.
struct RingResources {
  Memory page;
  Stream stream;
  std::unique_ptr<Launcher> launcher;
  Kernel kernel;
  // It never changes, so no lane comes to a ring that has wide launches.
  bool lingers;
};

// What a process has for each device.
struct DeviceState {
  Memory late_ring;  // a host word: the address of a ring that is late, or zero
  Memory turns;      // device memory: each ring's DeviceOpRing::turn
  std::vector<std::unique_ptr<RingResources>> rings;
  std::vector<RingResources*> spares;
};

struct Registry {
  Mutex mutex;
  std::map<Device*, DeviceState> by_device ABSL_GUARDED_BY(mutex);
};

Registry& All() {
  static auto* const kAll = new Registry;
  return *kAll;
}

absl::StatusOr<uint64_t*> LateRing(Device& device) {
  const MutexLock lock(All().mutex);
  Memory& late_ring = All().by_device[&device].late_ring;
  if (late_ring == nullptr) {
    MORI_ASSIGN_OR_RETURN(late_ring, device.AllocateHostPage());
  }
  return reinterpret_cast<uint64_t*>(late_ring.get());
}

absl::StatusOr<RingResources*> TakeRing(Device& device, bool lingers) {
  const MutexLock lock(All().mutex);
  DeviceState& state = All().by_device[&device];
  if (const auto found = std::ranges::find(state.spares, lingers, &RingResources::lingers);
      found != state.spares.end()) {
    RingResources* const spare = *found;
    state.spares.erase(found);
    return spare;
  }
  if (std::ssize(state.rings) == kMaxRings) {
    return absl::ResourceExhaustedError(
        absl::StrCat("more than ", kMaxRings, " proxies use ", device.name()));
  }
  auto resources = std::make_unique<RingResources>();
  resources->lingers = lingers;
  MORI_ASSIGN_OR_RETURN(resources->kernel, device.Load(SourceOf<DeviceOpKernel>(kDeviceOpImages)));
  MORI_ASSIGN_OR_RETURN(resources->page, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(resources->stream, device.NewStream());
  MORI_ASSIGN_OR_RETURN(resources->launcher, device.NewLauncher(lingers ? 1 : kWideBlocks));
  if (state.turns == nullptr) {
    const std::vector<uint64_t> zeros(kMaxRings);
    constexpr int64_t kBytes = kMaxRings * sizeof(uint64_t);
    MORI_ASSIGN_OR_RETURN(Memory turns, device.Allocate(kBytes));
    MORI_RETURN_IF_ERROR(device.Copy(turns.get(), zeros.data(), kBytes, resources->stream.get()));
    MORI_RETURN_IF_ERROR(device.Synchronize(resources->stream.get()));
    state.turns = std::move(turns);
  }
  reinterpret_cast<Page*>(resources->page.get())->ring.turn =
      reinterpret_cast<uint64_t*>(state.turns.get()) + state.rings.size();
  return state.rings.emplace_back(std::move(resources)).get();
}

void GiveBack(Device& device, RingResources* resources) {
  const MutexLock lock(All().mutex);
  All().by_device[&device].spares.push_back(resources);
}

// Whether the ops are all copies, long enough together, of which none writes what another uses.
bool SuitsAWideLaunch(const DeviceOpRing& ring, uint64_t begin, uint64_t end) {
  struct Access {
    uintptr_t start;
    uint64_t bytes;
    bool writes;
  };
  std::vector<Access> accesses;
  uint64_t bytes = 0;
  for (uint64_t number = begin; number < end; ++number) {
    const DeviceOp& op = ring.ops[number % DeviceOpRing::kDepth];
    if (op.kind != DeviceOp::Kind::kCopy) return false;
    accesses.push_back({reinterpret_cast<uintptr_t>(op.to), op.value, true});
    accesses.push_back({reinterpret_cast<uintptr_t>(op.other), op.value, false});
    bytes += op.value;
  }
  if (end - begin < 2 || bytes < kLeastWideBytes) return false;
  std::ranges::sort(accesses, {}, &Access::start);
  uintptr_t used_to = 0;
  uintptr_t written_to = 0;
  for (const Access& access : accesses) {
    if (access.start < (access.writes ? used_to : written_to)) return false;
    used_to = std::max(used_to, access.start + access.bytes);
    if (access.writes) written_to = std::max(written_to, access.start + access.bytes);
  }
  return true;
}

}  // namespace

// What a DeviceOpQueue shares with the thread that launches its kernels. That thread can be held in
// the driver for as long as any kernel runs, so nobody waits for it.
class DeviceOpQueue::Launching {
 public:
  Launching(Device& device, RingResources& resources, uint64_t& late_ring)
      : device_(device), resources_(resources), late_ring_(late_ring) {}
  Launching(const Launching&) = delete;
  Launching& operator=(const Launching&) = delete;
  ~Launching() {
    // After a failure, device ops may be left in the ring, so it is not used again.
    if (!failed_) GiveBack(device_, &resources_);
  }

  Page& page() const { return *reinterpret_cast<Page*>(resources_.page.get()); }
  DeviceOpRing& ring() const { return page().ring; }
  uint64_t undone() const { return ring().posted - CpuLane::LoadAcquire(&ring().done); }
  absl::Status status() const { return failed_ ? failure_ : absl::OkStatus(); }

  // Asks the thread for a launch, if one is needed. A launch that lingers runs all device ops that
  // are posted while it lasts. Once it nears the end of its lifetime, the next is queued behind it.
  void Request() {
    if (undone() == 0) return;
    const uint64_t running = requested_ - CpuLane::Load(&ring().launches_ended);
    if (running > 1 || (running == 1 && (!lingers_ || !old_.passed()))) return;
    // A queued launch begins only when the running one has ended, so it gets old later.
    old_ = Deadline(running == 0 ? kLifetime * 0.75 : kLifetime);
    late_ = Deadline(kLate);
    Tell([&] {
      ++requested_;
      queued_early_ = running == 1;
    });
  }
  void Close() {
    Tell([this] { closing_ = true; });
  }

  // Asks for a launch if one is needed, and lets waiting lanes run the ops if that is late. Returns
  // whether any op is left.
  bool Poll() {
    const auto own = reinterpret_cast<uint64_t>(&ring());
    const bool pending = undone() > 0 && !failed_;
    if (pending) Request();
    // Rings that are late together overwrite each other as the late ring, and so take turns.
    if (pending && lingers_ && late_.passed()) {
      CpuLane::StoreRelease(&late_ring_, own);
    } else if (CpuLane::Load(&late_ring_) == own) {
      CpuLane::Atomic<uint64_t>(AtomicOp::kCompareSwap, &late_ring_, 0, own);
    }
    return pending;
  }

  // Waits until all posted device ops are done, or a launch has failed.
  void Await() {
    while (Poll()) Relax();
  }

  // The body of the launching thread.
  void Serve(uint64_t launched) {
    absl::Status status;
    while (status.ok() && AwaitRequest(launched, status)) status = Launch(++launched);
    failure_ = status;
    failed_ = !status.ok();
  }
  uint64_t requested() const { return requested_; }

 private:
  template <class Change>
  void Tell(Change change) {
    const MutexLock lock(mutex_);
    change();
    changed_.notify_one();
  }

  uint64_t Ticks(absl::Duration time) const {
    return absl::ToInt64Microseconds(time * device_.info().ticks_per_second) / 1'000'000;
  }

  absl::Status Launch(uint64_t number) {
    DeviceOpKernel::Args args{&ring(), &page().preview,  ring().turn,
                              number,  Ticks(kPatience), Ticks(kLifetime)};
    // Half a block leaves room on its multiprocessor for another block.
    Grid grid{.scratch_bytes = sizeof(DeviceOpKernel::Scratch),
              .workers = DivideUp(device_.info().workers_per_block, 2)};
    const auto launch = [&] {
      return resources_.launcher->Launch(resources_.kernel, grid, &args, resources_.stream.get());
    };
    if (lingers_) return launch();
    args.end = CpuLane::LoadAcquire(&page().preview.words[0]);
    args.begin = std::exchange(launched_ops_, args.end);
    if (!SuitsAWideLaunch(ring(), args.begin, args.end)) return launch();
    args.is_wide = true;
    grid.blocks = static_cast<int>(std::min<uint64_t>(kWideBlocks, args.end - args.begin));
    MORI_RETURN_IF_ERROR(launch());
    args.is_wide = false;
    args.begin = args.end;
    grid.blocks = 1;
    return launch();
  }

  bool AwaitRequest(uint64_t launched, absl::Status& status) {
    const auto wanted = [&] { return requested_ != launched || closing_; };
    if (queued_early_) {
      // The last launch was queued behind a running one, so the next probably will be too. That
      // leaves this thread time to wake, so it sleeps and does not take a core by spinning.
      MutexLock lock(mutex_);
      changed_.wait_for(lock, absl::ToChronoNanoseconds(kSpin), wanted);
    } else {
      for (const Deadline spin(kSpin); !HasOneCore() && !wanted() && !spin.passed();)
        std::this_thread::yield();
    }
    // Only the driver can tell of a kernel that never will end.
    if (requested_ == launched && CpuLane::Load(&ring().launches_ended) != launched)
      status = device_.Synchronize(resources_.stream.get());
    if (!status.ok()) return false;
    if (!wanted()) {
      MutexLock lock(mutex_);
      changed_.wait(lock, wanted);
    }
    return requested_ != launched;
  }

  Device& device_;
  RingResources& resources_;
  uint64_t& late_ring_;
  const bool lingers_ = resources_.lingers;
  uint64_t launched_ops_ = ring().posted;  // without lingering, and for the launching thread only
  // Only the queue's owner uses `old_` and `late_`.
  Deadline old_{kLifetime};  // when to queue the next launch
  Deadline late_{kLate};     // when the ring counts as late
  // Held to change `queued_early_`, `requested_` or `closing_`, so that a wait on `changed_` misses
  // no change. They are atomics, and are read without it.
  Mutex mutex_;
  std::atomic<bool> queued_early_ = false;
  std::atomic<uint64_t> requested_ = ring().launches_ended;
  std::atomic<bool> closing_ = false;
  std::condition_variable changed_;
  absl::Status failure_;  // written before `failed_` is set
  std::atomic<bool> failed_ = false;
};

absl::StatusOr<const uint64_t*> DeviceOpQueue::LateRingOf(Device& device) {
  if (!device.info().simt()) return nullptr;
  return LateRing(device);
}

absl::StatusOr<DeviceOpQueue> DeviceOpQueue::Create(Device& device, bool lingers) {
  MORI_ASSIGN_OR_RETURN(uint64_t* const late_ring, LateRing(device));
  MORI_ASSIGN_OR_RETURN(RingResources* const resources, TakeRing(device, lingers));
  auto launching = std::make_shared<Launching>(device, *resources, *late_ring);
  MORI_ASSIGN_OR_RETURN(
      std::thread thread,
      StartThread("mori-device-ops",
                  [launching, launched = launching->requested()] { launching->Serve(launched); }));
  thread.detach();
  return DeviceOpQueue(std::move(launching));
}

DeviceOpQueue::~DeviceOpQueue() {
  if (launching_ == nullptr) return;
  launching_->Await();
  launching_->Close();
}

void DeviceOpQueue::Post(const DeviceOp& op) {
  DeviceOpRing& ring = launching_->ring();
  if (launching_->undone() == DeviceOpRing::kDepth) launching_->Await();
  if (!launching_->status().ok()) return;
  ring.ops[ring.posted % DeviceOpRing::kDepth] = op;
  CpuLane::FlushWrites();  // the bytes to copy may have come by streaming stores
  CpuLane::StoreRelease(&ring.posted, ring.posted + 1);
  launching_->page().preview.Post<CpuLane>(ring.posted - 1, op);
}

void DeviceOpQueue::Copy(void* to, const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLongestCopy) {
    Post({static_cast<char*>(to) + at, static_cast<char*>(const_cast<void*>(from)) + at,
          static_cast<uint64_t>(Min(kLongestCopy, bytes - at))});
  }
}

void DeviceOpQueue::CopyWord(void* word, uint64_t value) {
  Post({word, nullptr, value, /*expected=*/1, DeviceOp::Kind::kStore, {}, sizeof(value)});
}

void DeviceOpQueue::Store(void* word, int bytes, uint64_t value) {
  Post({word, nullptr, value, 0, DeviceOp::Kind::kStore, {}, static_cast<uint8_t>(bytes)});
}

void DeviceOpQueue::Atomic(AtomicOp op, void* word, int bytes, uint64_t operand, uint64_t expected,
                           uint64_t* old) {
  Post({word, old != nullptr ? old : &launching_->ring().fetched, operand, expected,
        DeviceOp::Kind::kAtomic, op, static_cast<uint8_t>(bytes)});
}

uint64_t DeviceOpQueue::posted() const { return launching_->ring().posted; }

uint64_t DeviceOpQueue::done() const { return CpuLane::LoadAcquire(&launching_->ring().done); }

int DeviceOpQueue::room() const {
  return static_cast<int>(DeviceOpRing::kDepth - launching_->undone());
}

absl::Status DeviceOpQueue::Poll() {
  launching_->Poll();
  return launching_->status();
}

absl::Status DeviceOpQueue::Finish() {
  launching_->Await();
  return launching_->status();
}

}  // namespace mori
