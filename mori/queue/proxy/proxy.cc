#include "mori/queue/proxy/proxy.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <thread>

#include "mori/base/deadline.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/device/proxy_format.h"
#include "mori/queue/host/view_memory.h"

namespace mori::queue {
namespace {

using Encoding = Format<ProviderType::kProxy>;

// After this long without work, the proxy naps, and each time for twice as long.
constexpr absl::Duration kSpin = absl::Microseconds(200);
// A GPU's proxy spins for longer, as the GPU's next request would have to wait for the end of a
// nap.
constexpr absl::Duration kSpinForGpu = absl::Milliseconds(2);
constexpr absl::Duration kShortestNap = absl::Microseconds(30);
// Neither a GPU's kernels nor a completion can wake the proxy, so it looks at least this often.
constexpr absl::Duration kLongestNap = absl::Milliseconds(1);
// An idle proxy of the CPU's kernels is woken for new requests. It looks this often, and only for a
// peer that has gone.
constexpr absl::Duration kSleep = absl::Seconds(1);

// Whether `next` can be merged into `write`. A write of up to a word is never merged, since a
// kernel may wait for it.
bool Continues(const QueueRequest& write, const QueueRequest& next) {
  const auto follows = [&](QueueAddress start, QueueAddress later) {
    return later.key == start.key && later.address == start.At(write.bytes).address;
  };
  return write.op == QueueOp::kWrite && next.op == QueueOp::kWrite && write.bytes > 8 &&
         next.bytes > 8 && write.bytes + next.bytes <= kMaxRequestBytes &&
         follows(write.local, next.local) && follows(write.remote, next.remote);
}

// The proxy's side of one queue.
class ProxyQueue {
 public:
  absl::Status Allocate(Device& device, int depth, WorkQueue& queue) {
    static_assert(int64_t{kMaxDepth} * Encoding::kRequestBytes <= Device::kStagingBytes);
    const uint32_t size = std::bit_ceil<uint32_t>(depth);
    MORI_ASSIGN_OR_RETURN(work_, Zeros(device, int64_t{size} * Encoding::kRequestBytes));
    MORI_ASSIGN_OR_RETURN(completions_, Zeros(device, int64_t{size} * Encoding::kCompletionBytes));
    queue.rings.work = {work_.get(), size, Encoding::kRequestBytes};
    queue.rings.completions = {completions_.get(), size, Encoding::kCompletionBytes};
    queue.depth = depth;
    rings_ = queue.rings;
    return absl::OkStatus();
  }

  bool has_new() const {
    QueueRequest unused;
    return Encoding::Take<CpuLane>(rings_, taken_, unused);
  }
  bool busy() const { return !ends_.empty(); }

  // Appends the ring's new requests to `requests`, and merges adjacent writes.
  void TakeInto(std::vector<QueueRequest>& requests) {
    const size_t others = requests.size();
    for (QueueRequest request; Encoding::Take<CpuLane>(rings_, taken_, request);) {
      if (requests.size() > others && Continues(requests.back(), request)) {
        requests.back().bytes += request.bytes;
        ends_.back() = ++taken_;
      } else {
        requests.push_back(request);
        ends_.push_back(++taken_);
      }
    }
  }

  // Writes one completion for the next `count` of the requests that TakeInto() has given.
  void End(int64_t count, QueueStatus status, uint32_t bytes = 0) {
    if (count == 0) return;
    const auto end = static_cast<uint32_t>(ends_[count - 1]);
    ends_.erase(ends_.begin(), ends_.begin() + count);
    Encoding::Complete<CpuLane>(rings_, tail_++, {true, status, end, bytes});
  }
  void EndAll(QueueStatus status) { End(std::ssize(ends_), status); }

 private:
  static absl::StatusOr<Memory> Zeros(Device& device, int64_t bytes) {
    if (bytes <= Device::kHostPageBytes) return device.AllocateHostPage();
    MORI_ASSIGN_OR_RETURN(Memory memory, device.AllocateStaging());
    std::memset(memory.get(), 0, bytes);
    return memory;
  }

  Memory work_;
  Memory completions_;
  Rings rings_;
  uint64_t taken_ = 0;
  std::deque<uint64_t> ends_;  // for each request that is under way, the index after it
  uint64_t tail_ = 0;
};

class ProxyBackend final : public Backend {
 public:
  explicit ProxyBackend(std::unique_ptr<Carrier> carrier) : carrier_(std::move(carrier)) {}

  ~ProxyBackend() override {
    closing_ = true;
    carrier_->Abort();
    if (!thread_.joinable()) return;
    CpuLane::Wake(&control().proxy);
    thread_.join();
  }

  absl::Status Start(Device& device, const ProxyOptions& options) {
    QueueView view{.provider = ProviderType::kProxy, .receives = {.rings = {.receives = true}}};
    MORI_RETURN_IF_ERROR(sends_.Allocate(device, options.send_depth, view.sends));
    MORI_RETURN_IF_ERROR(receives_.Allocate(device, options.receive_depth, view.receives));
    MORI_ASSIGN_OR_RETURN(memory_, ViewMemory::Create(device, view, options.timeout));
    carrier_->WakeThrough(control());
    is_woken_ = device.info().kind == DeviceKind::kCpu;
    ticks_per_ns_ = static_cast<double>(device.info().ticks_per_second) / 1e9;
    PublishRunningTime();
    MORI_ASSIGN_OR_RETURN(thread_, StartThread("mori-queue", [this] { Run(); }));
    return absl::OkStatus();
  }

  const QueueView& view() const override { return memory_.view; }
  EndpointConnection& connection() override { return *carrier_; }
  std::string Explain(QueueStatus status) const override {
    const MutexLock lock(mutex_);
    return status == failure_ ? cause_ : "";
  }

 private:
  Control& control() const { return *memory_.view.control; }

  // Gives a GPU's kernels a clock that stops with this process. The CPU's kernels need none, as
  // they stop with it, and their proxy does not poll all the time.
  void PublishRunningTime() {
    if (is_woken_ || !next_publication_.passed()) return;
    next_publication_ = Deadline(absl::Milliseconds(1));
    const double ticks = ticks_per_ns_ * static_cast<double>(RunningClock::Now().count());
    CpuLane::Store(&control().running_ticks, static_cast<uint64_t>(ticks));
  }

  void Run() {
    const absl::Duration patience = is_woken_ ? kSpin : kSpinForGpu;
    Deadline spin(patience);
    absl::Duration nap = kShortestNap;
    while (!closing_) {
      PublishRunningTime();
      if (Step()) {
        spin = Deadline(patience);
        nap = kShortestNap;
      } else if (!spin.passed()) {
        std::this_thread::yield();
      } else {
        Sleep(is_woken_ && !sends_.busy() && !receives_.busy() ? kSleep : nap);
        nap = std::min(2 * nap, kLongestNap);
      }
    }
  }

  // Returns whether anything happened.
  bool Step() {
    requests_.clear();
    receives_.TakeInto(requests_);  // first, as the peer may answer a send at once
    sends_.TakeInto(requests_);
    if (report_.failure == QueueStatus::kOk) Carry();
    const bool ended = report_.sends > 0 || !report_.receives.empty();
    sends_.End(std::exchange(report_.sends, 0), QueueStatus::kOk);
    for (const uint32_t bytes : report_.receives) receives_.End(1, QueueStatus::kOk, bytes);
    report_.receives.clear();
    const bool fails = report_.failure != QueueStatus::kOk && (sends_.busy() || receives_.busy());
    if (fails) {
      sends_.EndAll(report_.failure);
      receives_.EndAll(report_.failure);
    }
    if (ended || fails) CpuLane::Wake(&control().waiters);
    return std::exchange(report_.moved, false) || ended || !requests_.empty();
  }

  void Carry() {
    // What a kernel has given up on must not start later.
    if (const uint64_t failed = CpuLane::Load(&control().failure); failed != 0) {
      report_.Fail(static_cast<QueueStatus>(failed), "");
    } else if (!requests_.empty()) {
      carrier_->Start(requests_, report_);
    }
    if (report_.failure == QueueStatus::kOk) carrier_->Poll(report_);
    if (report_.failure == QueueStatus::kOk) return;
    carrier_->Abort();
    const MutexLock lock(mutex_);
    failure_ = report_.failure;
    cause_ = report_.cause;
    // Orders `ended` after all that the peer has written.
    CpuLane::StoreRelease(&control().ended, static_cast<uint8_t>(failure_));
    CpuLane::Wake(&control().waiters);
  }

  void Sleep(absl::Duration most) {
    Waker& waker = control().proxy;
    // CpuLane::Wake() changes `sleepers` too, so either it sees this sleeper or this sees the new
    // request.
    __atomic_fetch_add(&waker.sleepers, 1, __ATOMIC_ACQ_REL);
    const uint32_t wakes = __atomic_load_n(&waker.wakes, __ATOMIC_ACQUIRE);
    const timespec limit = absl::ToTimespec(most);
    if (!closing_ && !sends_.has_new() && !receives_.has_new())
      syscall(SYS_futex, &waker.wakes, FUTEX_WAIT, wakes, &limit);
    __atomic_fetch_sub(&waker.sleepers, 1, __ATOMIC_RELAXED);
  }

  const std::unique_ptr<Carrier> carrier_;
  ProxyQueue sends_;
  ProxyQueue receives_;
  ViewMemory memory_;
  bool is_woken_ = false;
  double ticks_per_ns_ = 1;
  Deadline next_publication_{absl::ZeroDuration()};
  std::vector<QueueRequest> requests_;
  Report report_;

  mutable Mutex mutex_;
  // Copies of `report_`'s failure and cause, for other threads.
  QueueStatus failure_ ABSL_GUARDED_BY(mutex_) = QueueStatus::kOk;
  std::string cause_ ABSL_GUARDED_BY(mutex_);

  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartProxy(Device& device,
                                                    std::unique_ptr<Carrier> carrier,
                                                    const ProxyOptions& options) {
  auto proxy = std::make_unique<ProxyBackend>(std::move(carrier));
  MORI_RETURN_IF_ERROR(proxy->Start(device, options));
  return proxy;
}

}  // namespace mori::queue
