#include "mori/queue/proxy/verbs_carrier.h"

#include <array>
#include <unordered_map>

#include "absl/strings/match.h"
#include "mori/base/mutex.h"
#include "mori/verbs/internal/address_map.h"
#include "mori/verbs/internal/domain.h"

namespace mori::queue {
namespace {

// A long batch completes in parts of this many requests, so that kernels refill the ring meanwhile.
constexpr uint64_t kLongestChain = 32;

RdmaOp RdmaOpOf(QueueOp op) {
  switch (op) {
    case QueueOp::kRead:
      return RdmaOp::kRead;
    case QueueOp::kSend:
      return RdmaOp::kSend;
    case QueueOp::kFetchAdd:
      return RdmaOp::kFetchAdd;
    case QueueOp::kCompareSwap:
      return RdmaOp::kCompareSwap;
    case QueueOp::kReceive:
      return RdmaOp::kReceive;
    default:
      return RdmaOp::kWrite;
  }
}

class VerbsCarrier final : public Carrier {
 public:
  VerbsCarrier(RdmaDeviceContext nic, RdmaEndpoint endpoint)
      : nic_(std::move(nic)),
        endpoint_(std::move(endpoint)),
        queue_(endpoint_.completion_queue()) {}

  std::string Handle() const override { return endpoint_.handle().Serialize(); }

  absl::Status Connect(absl::string_view peer) override {
    MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle handle, RdmaEndpointHandle::Parse(peer));
    MORI_RETURN_IF_ERROR(nic_.ConnectEndpoint(endpoint_, handle));
    const MutexLock lock(mutex_);
    peer_ = absl::StrCat("endpoint ", handle.number, " of ", Quoted(handle.name));
    return absl::OkStatus();
  }

  std::string peer() const override {
    const MutexLock lock(mutex_);
    return peer_;
  }

  void Abort() override { endpoint_.Abort(); }

  void Start(std::span<const QueueRequest> requests, Report& report) override {
    batch_.clear();
    for (const QueueRequest& request : requests) {
      if (IsSlow(request) && !batch_.empty()) batch_.back().signaled = true;
      RdmaRequest& link = batch_.emplace_back(Translate(request));
      if (request.op != QueueOp::kReceive) link.id = ++started_;
      link.signaled = IsSlow(request) || batch_.size() % kLongestChain == 0;
    }
    batch_.back().signaled = true;
    const absl::Status status = endpoint_.Post(batch_);
    if (status.ok()) return;
    Poll(report);  // an earlier request's failure says more
    report.Fail(absl::IsUnavailable(status) ? QueueStatus::kPeerLost : QueueStatus::kBadRequest,
                status.message());
  }

  void Poll(Report& report) override {
    for (size_t count = completions_.size(); count == completions_.size();) {
      const absl::StatusOr<int> polled = queue_.Poll(completions_);
      if (!polled.ok()) return report.Fail(QueueStatus::kNicFault, polled.status().message());
      count = *polled;
      for (const RdmaCompletion& done : std::span(completions_).first(count)) {
        // The requests before one that has ended have succeeded, or they would have been reported.
        if (done.op != RdmaOp::kReceive) {
          const uint64_t last_good = done.status.ok() ? done.id : done.id - 1;
          report.sends += static_cast<int>(last_good - std::exchange(succeeded_, last_good));
        }
        if (!done.status.ok()) return report.Fail(StatusOf(done), done.status.message());
        if (done.op == RdmaOp::kReceive) report.receives.push_back(done.bytes);
      }
    }
  }

 private:
  RdmaRequest Translate(const QueueRequest& request) {
    RdmaRequest result{.op = RdmaOpOf(request.op),
                       .bytes = request.bytes,
                       .operand = request.operand,
                       .expected = request.expected};
    if (request.bytes == 0) return result;
    if (request.op == QueueOp::kWriteInline) {
      result.inline_data = &request.operand;
    } else {
      result.local = {Everything(request.local.key), static_cast<int64_t>(request.local.address)};
    }
    if (request.op != QueueOp::kSend && request.op != QueueOp::kReceive)
      result.remote = {Everything(request.remote.key),
                       static_cast<int64_t>(request.remote.address)};
    return result;
  }

  // All addresses under one key. The NICs check them, as they do for a kernel that drives one.
  const verbs::AddressMap* Everything(uint32_t key) {
    constexpr int64_t kBytes = int64_t{1} << 60;
    verbs::AddressMap::Ptr& map = maps_[key];
    if (map == nullptr) {
      map = verbs::AddressMap::Make({{0, kBytes, kBytes, {key}}}, {{.bytes = kBytes}}, 1,
                                    {true, true}, nic_.domain().get())
                .value_or(nullptr);
    }
    return map.get();
  }

  QueueStatus StatusOf(const RdmaCompletion& done) const {
    const auto says = [&](ibv_wc_status status) {
      return absl::StrContains(done.status.message(), nic_.domain()->library.wc_status_str(status));
    };
    switch (done.status.code()) {
      case absl::StatusCode::kPermissionDenied:
        return says(IBV_WC_REM_ACCESS_ERR) ? QueueStatus::kRemoteAccess : QueueStatus::kLocalAccess;
      case absl::StatusCode::kFailedPrecondition:
        return done.op == RdmaOp::kReceive ? QueueStatus::kTooLong : QueueStatus::kRefused;
      case absl::StatusCode::kUnavailable:
        return says(IBV_WC_WR_FLUSH_ERR) ? QueueStatus::kFlushed : QueueStatus::kPeerLost;
      case absl::StatusCode::kDeadlineExceeded:
        return QueueStatus::kTimeout;
      case absl::StatusCode::kAborted:
        return QueueStatus::kAborted;
      default:
        return QueueStatus::kNicFault;
    }
  }

  const RdmaDeviceContext nic_;
  std::unordered_map<uint32_t, verbs::AddressMap::Ptr> maps_;
  const RdmaEndpoint endpoint_;
  const RdmaCompletionQueue queue_;
  std::vector<RdmaRequest> batch_;
  std::array<RdmaCompletion, 32> completions_;
  // Counts of the requests other than receives, which are their ids.
  uint64_t started_ = 0;
  uint64_t succeeded_ = 0;

  mutable Mutex mutex_;
  std::string peer_ ABSL_GUARDED_BY(mutex_) = "no peer yet";
};

}  // namespace

std::unique_ptr<Carrier> NewVerbsCarrier(RdmaDeviceContext nic, RdmaEndpoint endpoint) {
  return std::make_unique<VerbsCarrier>(std::move(nic), std::move(endpoint));
}

}  // namespace mori::queue
