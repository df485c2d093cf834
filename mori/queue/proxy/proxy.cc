#include "mori/queue/proxy/proxy.h"

#include <bit>
#include <cstring>
#include <deque>

#include "mori/base/deadline.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/queue/device/proxy_format.h"
#include "mori/queue/host/view_memory.h"
#include "mori/queue/proxy/futex_relay.h"

namespace mori::queue {
namespace {

using Encoding = Format<ProviderType::kProxy>;

// For this long after its last work, the proxy of a CPU's kernels polls, and needs no waking.
constexpr absl::Duration kSpin = absl::Microseconds(200);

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

class ProxyBackend final : public Backend, net::Task {
 public:
  ProxyBackend(std::shared_ptr<net::Loop> loop, std::unique_ptr<Carrier> carrier)
      : loop_(std::move(loop)), carrier_(std::move(carrier)) {}

  ~ProxyBackend() override {
    carrier_->Abort();
    const std::scoped_lock lock(*loop_);
    loop_->Remove(*this);
  }

  absl::Status Start(Device& device, const ProxyOptions& options) {
    QueueView view{.provider = ProviderType::kProxy, .receives = {.rings = {.receives = true}}};
    MORI_RETURN_IF_ERROR(sends_.Allocate(device, options.send_depth, view.sends));
    MORI_RETURN_IF_ERROR(receives_.Allocate(device, options.receive_depth, view.receives));
    MORI_ASSIGN_OR_RETURN(memory_, ViewMemory::Create(device, view, options.timeout));
    if (device.info().kind == DeviceKind::kCpu) {
      MORI_ASSIGN_OR_RETURN(relay_, FutexRelay::Start(control().proxy, *loop_));
    }
    ticks_per_ns_ = static_cast<double>(device.info().ticks_per_second) / 1e9;
    PublishRunningTime();
    const std::scoped_lock lock(*loop_);
    carrier_->WakeThrough(control());
    loop_->Add(*this);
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
    if (relay_ != nullptr || !next_publication_.passed()) return;
    next_publication_ = Deadline(absl::Milliseconds(1));
    const double ticks = ticks_per_ns_ * static_cast<double>(RunningClock::Now().count());
    CpuLane::Store(&control().running_ticks, static_cast<uint64_t>(ticks));
  }

  void Watch(net::Poller& poller) override {
    if (report_.failure == QueueStatus::kOk) carrier_->Watch(poller);
    if (!poller.sleeps() || relay_ == nullptr) return;
    relay_->Arm(true);
    if (sends_.has_new() || receives_.has_new()) poller.StayAwake();
  }

  net::Pace Progress(int64_t /*slice*/) override {
    if (relay_ != nullptr) relay_->Arm(false);
    PublishRunningTime();
    if (Step()) {
      spin_ = Deadline(kSpin);
      return net::Pace::kMoving;
    }
    // A GPU's kernels cannot wake the loop.
    if (relay_ == nullptr || !spin_.passed()) return net::Pace::kPolling;
    if (report_.failure != QueueStatus::kOk) return net::Pace::kIdle;
    return carrier_->pace(sends_.busy() || receives_.busy());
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
    carrier_->Close();
    const MutexLock lock(mutex_);
    failure_ = report_.failure;
    cause_ = report_.cause;
    // Orders `ended` after all that the peer has written.
    CpuLane::StoreRelease(&control().ended, static_cast<uint8_t>(failure_));
    CpuLane::Wake(&control().waiters);
  }

  const std::shared_ptr<net::Loop> loop_;
  const std::unique_ptr<Carrier> carrier_;
  ProxyQueue sends_;
  ProxyQueue receives_;
  ViewMemory memory_;
  std::unique_ptr<FutexRelay> relay_;  // null for a GPU's kernels
  Deadline spin_{kSpin};
  double ticks_per_ns_ = 1;
  Deadline next_publication_{absl::ZeroDuration()};
  std::vector<QueueRequest> requests_;
  Report report_;

  mutable Mutex mutex_;
  // Copies of `report_`'s failure and cause, for other threads.
  QueueStatus failure_ ABSL_GUARDED_BY(mutex_) = QueueStatus::kOk;
  std::string cause_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartProxy(Device& device,
                                                    std::unique_ptr<Carrier> carrier,
                                                    const ProxyOptions& options) {
  MORI_ASSIGN_OR_RETURN(std::shared_ptr<net::Loop> loop,
                        options.loop != nullptr ? options.loop : net::Loop::Start());
  auto proxy = std::make_unique<ProxyBackend>(std::move(loop), std::move(carrier));
  MORI_RETURN_IF_ERROR(proxy->Start(device, options));
  return proxy;
}

}  // namespace mori::queue
