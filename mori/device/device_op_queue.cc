#include "mori/device/device_op_queue.h"

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/device_op_kernel.h"
#include "mori/device/kernel_source.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

static_assert(sizeof(DeviceOpRing) <= Device::kHostPageBytes);

// A launch that has not ended after this long may be held up.
constexpr absl::Duration kLate = absl::Milliseconds(2);
// The kernel waits this long for another device op. It ends after its lifetime even if there is
// one, for what may be behind it in a hardware queue, or waiting for the whole GPU.
constexpr absl::Duration kPatience = absl::Microseconds(250);
constexpr absl::Duration kLifetime = absl::Milliseconds(1);
// The launching thread sleeps after this long without a request.
constexpr absl::Duration kSpin = absl::Milliseconds(2);
// A lane is a thousand times as slow as the kernel, so it takes little at a time.
constexpr int64_t kLongestCopy = 256 << 10;
constexpr int64_t kMaxLists = 4096;

// A list, and all that launching for it takes. A lane that has heard the bell may come to it at any
// later time, so it is never freed, but used again.
struct RingResources {
  Memory page;
  Stream stream;
  std::unique_ptr<Launcher> launcher;
  Kernel kernel;
};

// What a process has for each device.
struct DeviceState {
  Memory late_ring;
  Memory turns;
  std::vector<std::unique_ptr<RingResources>> rings;
  std::vector<RingResources*> spares;
};

struct Registry {
  std::mutex mutex;
  std::map<Device*, DeviceState> by_device;
};

Registry& All() {
  static auto* const kAll = new Registry;
  return *kAll;
}

absl::StatusOr<uint64_t*> LateRing(Device& device) {
  const std::scoped_lock lock(All().mutex);
  Memory& late_ring = All().by_device[&device].late_ring;
  if (late_ring == nullptr) {
    MORI_ASSIGN_OR_RETURN(late_ring, device.AllocateHostPage());
  }
  return reinterpret_cast<uint64_t*>(late_ring.get());
}

absl::StatusOr<RingResources*> TakeRing(Device& device) {
  const std::scoped_lock lock(All().mutex);
  DeviceState& state = All().by_device[&device];
  if (!state.spares.empty()) {
    RingResources* const spare = state.spares.back();
    state.spares.pop_back();
    return spare;
  }
  if (std::ssize(state.rings) == kMaxLists) {
    return absl::ResourceExhaustedError(
        absl::StrCat("more than ", kMaxLists, " proxies use ", device.name()));
  }
  auto resources = std::make_unique<RingResources>();
  MORI_ASSIGN_OR_RETURN(resources->kernel, device.Load(SourceOf<DeviceOpKernel>(kDeviceOpImages)));
  MORI_ASSIGN_OR_RETURN(resources->page, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(resources->stream, device.NewStream());
  MORI_ASSIGN_OR_RETURN(resources->launcher, device.NewLauncher(1));
  if (state.turns == nullptr) {
    const std::vector<uint64_t> zeros(kMaxLists);
    constexpr int64_t kBytes = kMaxLists * sizeof(uint64_t);
    MORI_ASSIGN_OR_RETURN(Memory turns, device.Allocate(kBytes));
    MORI_RETURN_IF_ERROR(device.Copy(turns.get(), zeros.data(), kBytes, resources->stream.get()));
    MORI_RETURN_IF_ERROR(device.Synchronize(resources->stream.get()));
    state.turns = std::move(turns);
  }
  reinterpret_cast<DeviceOpRing*>(resources->page.get())->turn =
      reinterpret_cast<uint64_t*>(state.turns.get()) + state.rings.size();
  return state.rings.emplace_back(std::move(resources)).get();
}

void GiveBack(Device& device, RingResources* resources) {
  const std::scoped_lock lock(All().mutex);
  All().by_device[&device].spares.push_back(resources);
}

}  // namespace

// What the owner shares with the thread that launches for it. That thread can be held in the driver
// for as long as any kernel runs, so nobody waits for it.
class DeviceOpQueue::Launching {
 public:
  Launching(Device& device, RingResources& resources, uint64_t& late_ring)
      : device_(device), resources_(resources), late_ring_(late_ring) {}
  Launching(const Launching&) = delete;
  Launching& operator=(const Launching&) = delete;
  ~Launching() {
    if (!failed_) GiveBack(device_, &resources_);  // otherwise device ops may be left in its list
  }

  DeviceOpRing& list() const { return *reinterpret_cast<DeviceOpRing*>(resources_.page.get()); }
  uint64_t undone() const { return list().posted - CpuLane::LoadAcquire(&list().done); }
  absl::Status status() const { return failed_ ? failure_ : absl::OkStatus(); }

  // A launch covers all that is posted while it runs. Once it is old, the next is put behind it.
  void Request() {
    if (undone() == 0) return;
    const uint64_t running = requested_ - CpuLane::Load(&list().launches_ended);
    if (running > 1 || (running == 1 && !old_.passed())) return;
    // The second begins when the first has ended.
    old_ = Deadline(running == 0 ? kLifetime * 0.75 : kLifetime);
    late_ = Deadline(kLate);
    Tell([&] {
      ++requested_;
      is_ahead_ = running == 1;
    });
  }
  void Close() {
    Tell([this] { closing_ = true; });
  }

  void Await() {
    const auto own = reinterpret_cast<uint64_t>(&list());
    // Lists that are late together take the bell from each other, and so take turns.
    const auto ring = [&](bool rings) {
      if (rings) return CpuLane::StoreRelease(&late_ring_, own);
      if (CpuLane::Load(&late_ring_) == own)
        CpuLane::Atomic<uint64_t>(AtomicOp::kCompareSwap, &late_ring_, 0, own);
    };
    for (; undone() > 0 && !failed_; std::this_thread::yield()) {
      Request();
      ring(late_.passed());
    }
    ring(false);
  }

  // The thread.
  void Serve(uint64_t launched) {
    absl::Status status;
    while (status.ok() && AwaitRequest(launched, status)) {
      const DeviceOpKernel::Args args{&list(), list().turn, ++launched, Ticks(kPatience),
                                      Ticks(kLifetime)};
      // Half a block leaves room for another.
      const Grid grid{.scratch_bytes = sizeof(DeviceOpRing::ops),
                      .workers = DivideUp(device_.info().workers_per_block, 2)};
      status = resources_.launcher->Launch(resources_.kernel, grid, &args, resources_.stream.get());
    }
    failure_ = status;
    failed_ = !status.ok();
  }
  uint64_t requested() const { return requested_; }

 private:
  template <class Change>
  void Tell(Change change) {
    const std::scoped_lock lock(mutex_);
    change();
    changed_.notify_one();
  }

  uint64_t Ticks(absl::Duration time) const {
    return absl::ToInt64Microseconds(time * device_.info().ticks_per_second) / 1'000'000;
  }

  bool AwaitRequest(uint64_t launched, absl::Status& status) {
    const auto wanted = [&] { return requested_ != launched || closing_; };
    if (is_ahead_) {
      // So is the next likely to be, and then this thread has time to wake, and need not take a
      // core.
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, absl::ToChronoNanoseconds(kSpin), wanted);
    } else {
      for (const Deadline spin(kSpin); !wanted() && !spin.passed();) std::this_thread::yield();
    }
    // Only the driver can tell of a kernel that never will end.
    if (requested_ == launched && CpuLane::Load(&list().launches_ended) != launched)
      status = device_.Synchronize(resources_.stream.get());
    if (!status.ok()) return false;
    if (!wanted()) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, wanted);
    }
    return requested_ != launched;
  }

  Device& device_;
  RingResources& resources_;
  uint64_t& late_ring_;
  Deadline old_{kLifetime};  // these two are the owner's
  Deadline late_{kLate};
  std::mutex mutex_;  // held to change the next three
  std::atomic<bool> is_ahead_ = false;
  std::atomic<uint64_t> requested_ = list().launches_ended;
  std::atomic<bool> closing_ = false;
  std::condition_variable changed_;
  absl::Status failure_;  // written before the next
  std::atomic<bool> failed_ = false;
};

absl::StatusOr<const uint64_t*> DeviceOpQueue::LateRingOf(Device& device) {
  if (!device.info().simt()) return nullptr;
  return LateRing(device);
}

absl::StatusOr<DeviceOpQueue> DeviceOpQueue::Create(Device& device) {
  MORI_ASSIGN_OR_RETURN(uint64_t* const late_ring, LateRing(device));
  MORI_ASSIGN_OR_RETURN(RingResources* const resources, TakeRing(device));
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
  DeviceOpRing& list = launching_->list();
  if (launching_->undone() == DeviceOpRing::kDepth) launching_->Await();
  if (!launching_->status().ok()) return;
  list.ops[list.posted % DeviceOpRing::kDepth] = op;
  CpuLane::FlushWrites();  // the bytes to copy may have come by streaming stores
  CpuLane::StoreRelease(&list.posted, list.posted + 1);
}

void DeviceOpQueue::Copy(void* to, const void* from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLongestCopy) {
    Post({static_cast<char*>(to) + at, static_cast<char*>(const_cast<void*>(from)) + at,
          static_cast<uint64_t>(Min(kLongestCopy, bytes - at))});
  }
}

void DeviceOpQueue::Store(void* word, int bytes, uint64_t value) {
  Post({word, nullptr, value, 0, DeviceOp::Kind::kStore, {}, static_cast<uint8_t>(bytes)});
}

void DeviceOpQueue::Atomic(AtomicOp op, void* word, int bytes, uint64_t operand,
                           uint64_t expected) {
  Post({word, &launching_->list().fetched, operand, expected, DeviceOp::Kind::kAtomic, op,
        static_cast<uint8_t>(bytes)});
}

uint64_t DeviceOpQueue::fetched() const { return CpuLane::Load(&launching_->list().fetched); }

void DeviceOpQueue::Start() { launching_->Request(); }

absl::Status DeviceOpQueue::Finish() {
  launching_->Await();
  return launching_->status();
}

}  // namespace mori
