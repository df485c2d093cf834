#include "mori/io/carrier.h"

#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "mori/io/overlap.h"
#include "mori/io/transfer.h"
#include "mori/io/transfer_state.h"

namespace mori::io {
namespace {

// Null unless the bytes are all in one of `regions`.
template <class Region, class SizeOf>
std::shared_ptr<Region> Find(const std::vector<std::shared_ptr<Region>>& regions,
                             uint32_t first_key, QueueAddress at, int64_t bytes, SizeOf size_of) {
  const uint32_t index = at.key - first_key;
  if (index >= regions.size()) return nullptr;
  const int64_t size = std::invoke(size_of, *regions[index]);
  const bool inside = bytes <= size && at.address <= static_cast<uint64_t>(size - bytes);
  return inside ? regions[index] : nullptr;
}

// It must arrive whole and after earlier bytes, so that a kernel can wait for it. A GPU that maps
// the word writes it so. Otherwise it is a store of the session's connection.
bool IsSignal(const QueueRequest& request) {
  return request.op == QueueOp::kWriteInline && request.bytes == 8 &&
         request.remote.address % 8 == 0;
}

QueueStatus StatusOf(const absl::Status& failure) {
  switch (failure.code()) {
    case absl::StatusCode::kPermissionDenied:
      return QueueStatus::kRemoteAccess;
    case absl::StatusCode::kUnavailable:
      return QueueStatus::kPeerLost;
    case absl::StatusCode::kDeadlineExceeded:
      return QueueStatus::kTimeout;
    default:
      return QueueStatus::kRefused;
  }
}

// Transfers move in any order, so it runs one at a time. A signal can also follow a write that a
// GPU is copying, on the same stream.
class AgentCarrier final : public queue::Carrier {
 public:
  AgentCarrier(std::shared_ptr<Initiator> session, CarriedRegions regions, absl::Duration timeout)
      : session_(std::move(session)), regions_(std::move(regions)), timeout_(timeout) {}

  // Does now what could later wait for the kernel that is waiting for it, such as mapping.
  absl::Status Prepare() {
    MORI_ASSIGN_OR_RETURN(Device* const cpu, Device::Open("cpu"));
    MORI_ASSIGN_OR_RETURN(inline_bytes_, Buffer::Allocate(kMaxInlineBytes, *cpu, false));
    std::map<Device*, std::shared_ptr<Buffer>> pages;
    for (const auto& local : regions_.local) {
      for (const auto& remote : regions_.remote)
        MORI_RETURN_IF_ERROR(session_->SetUp({.parts = {{local, remote}}}));
      if (local->gpu() == nullptr || pages.contains(local->gpu())) continue;
      MORI_RETURN_IF_ERROR(session_->PrepareStaging(*local->gpu()));  // for what atomics fetch
      MORI_ASSIGN_OR_RETURN(pages[local->gpu()], Buffer::HostPageFor(*local->gpu()));
    }
    return session_->Drive([&]() -> absl::Status {
      for (const auto& local : regions_.local) {
        if (local->withdrawn())
          return absl::FailedPreconditionError("a local region has been deregistered");
        for (const auto& remote : regions_.remote) {
          MORI_ASSIGN_OR_RETURN(const LinkKind kind, session_->KindFor(*local, *remote));
          if (kind == LinkKind::kMapped && local->gpu() != nullptr)
            mapped_sources_[remote.get()] = pages[local->gpu()];
        }
      }
      return absl::OkStatus();
    });
  }

  std::string Handle() const override { return ""; }
  absl::Status Connect(absl::string_view /*peer*/) override {
    return absl::FailedPreconditionError("the agents are connected already");
  }
  std::string peer() const override { return "agent " + Quoted(session_->peer().name); }

  void Abort() override {
    const std::scoped_lock lock(mutex_);
    aborted_ = true;
    for (const Running& each : std::exchange(running_, {})) {
      const Transfer transfer(each.state);
      transfer.Cancel();
      transfer.Wait(timeout_).IgnoreError();
    }
  }

  void Start(std::span<const QueueRequest> requests, queue::Report& /*report*/) override {
    waiting_.insert(waiting_.end(), requests.begin(), requests.end());
  }

  void Poll(queue::Report& report) override {
    const std::scoped_lock lock(mutex_);
    if (aborted_) return report.Fail(QueueStatus::kAborted, "");
    if (!waiting_.empty() && (running_.empty() || CanFollow(waiting_.front()))) {
      Begin(waiting_.front(), report);
      waiting_.pop_front();
    } else if (!running_.empty()) {
      session_->Help();
    } else if (session_->closed()) {
      report.Fail(QueueStatus::kPeerLost, "it has ended, or either agent has closed or revoked");
    }
    while (!running_.empty() && running_.front().state->ended) {
      const absl::Status status = running_.front().state->status;
      running_.pop_front();
      if (!status.ok()) return report.Fail(StatusOf(status), status.message());
      ++report.sends;
    }
  }

 private:
  struct Running {
    std::shared_ptr<TransferState> state;
    Device* copying_gpu;  // if it is a write from one GPU's memory to what that maps
  };

  Device* GpuThatMaps(const RemoteBuffer* remote) const {
    const auto mapped = mapped_sources_.find(remote);
    return mapped == mapped_sources_.end() ? nullptr : mapped->second->gpu();
  }
  std::shared_ptr<RemoteBuffer> RemoteOf(const QueueRequest& request) const {
    return Find(regions_.remote, CarriedRegions::kFirstRemoteKey, request.remote, request.bytes,
                &RemoteBuffer::size);
  }

  bool CanFollow(const QueueRequest& request) const {
    const Running& write = running_.back();
    if (!IsSignal(request) || write.copying_gpu == nullptr) return false;
    const auto remote = RemoteOf(request);
    if (remote == nullptr || !remote->writable || GpuThatMaps(remote.get()) != write.copying_gpu)
      return false;
    bool launched = false;
    const absl::Status status = session_->Drive([&] {
      const WorkPtr work = write.state->work.lock();
      launched = work != nullptr && work->status.ok() && work->cursor.part() == nullptr;
      return absl::OkStatus();
    });
    return status.ok() && launched;
  }

  void Begin(const QueueRequest& request, queue::Report& report) {
    if (request.op == QueueOp::kSend || request.op == QueueOp::kReceive)
      return report.Fail(QueueStatus::kBadRequest, "an agent's queue has no sends or receives");
    if (request.bytes == 0) {
      ++report.sends;
      return;
    }
    const bool is_inline = request.op == QueueOp::kWriteInline;
    const bool fetches = request.op == QueueOp::kRead || request.is_atomic();
    const auto remote = RemoteOf(request);
    const Part part{is_inline ? InlineSourceFor(remote.get())
                              : Find(regions_.local, CarriedRegions::kFirstLocalKey, request.local,
                                     request.bytes, &Buffer::size),
                    remote,
                    {{is_inline ? 0 : static_cast<int64_t>(request.local.address),
                      static_cast<int64_t>(request.remote.address), request.bytes}}};
    if (part.local == nullptr || part.local->withdrawn() || (fetches && !part.local->writable()))
      return report.Fail(QueueStatus::kLocalAccess, "");
    if (part.remote == nullptr || (request.op != QueueOp::kRead && !part.remote->writable))
      return report.Fail(QueueStatus::kRemoteAccess, "");
    if (!request.is_atomic() && OverlapsItself(part, part.pieces[0]))
      return report.Fail(QueueStatus::kBadRequest, "a request's source and destination overlap");
    if (is_inline) std::memcpy(part.local->data(), &request.operand, request.bytes);
    Run(request, part);
    report.moved = true;
  }

  std::shared_ptr<Buffer> InlineSourceFor(const RemoteBuffer* remote) const {
    const auto mapped = mapped_sources_.find(remote);
    return mapped == mapped_sources_.end() ? inline_bytes_ : mapped->second;
  }

  static std::shared_ptr<Plan> PlanOf(const QueueRequest& request, const Part& part) {
    auto plan = std::make_shared<Plan>();
    plan->op = request.op == QueueOp::kRead ? Op::kRead : Op::kWrite;
    plan->parts = {part};
    plan->bytes = request.bytes;
    plan->signals = IsSignal(request);
    if (!request.is_atomic() && (!plan->signals || part.local->gpu() != nullptr)) return plan;
    plan->op = Op::kAtomic;
    plan->atomic = request.op == QueueOp::kFetchAdd ? AtomicOp::kAdd : AtomicOp::kCompareSwap;
    if (plan->signals) plan->parts[0].local = nullptr;
    plan->operand = request.operand;
    plan->expected = request.expected;
    return plan;
  }

  void Run(const QueueRequest& request, const Part& part) {
    const auto work = std::make_shared<Work>(PlanOf(request, part));
    const auto state = std::make_shared<TransferState>();
    const bool copies =
        request.op == QueueOp::kWrite && part.local->gpu() == GpuThatMaps(part.remote.get());
    running_.push_back({state, copies ? part.local->gpu() : nullptr});
    state->session = session_;
    state->work = work;
    work->finished = [state](Work& done) { state->End(done.status); };
    const absl::Status started = session_->Drive([&] {
      session_->Start(work);
      return absl::OkStatus();
    });
    if (!started.ok()) state->End(started);
  }

  const std::shared_ptr<Initiator> session_;
  const CarriedRegions regions_;
  const absl::Duration timeout_;
  std::shared_ptr<Buffer> inline_bytes_;
  // In its place, for the regions that a GPU maps.
  std::map<const RemoteBuffer*, std::shared_ptr<Buffer>> mapped_sources_;
  std::deque<QueueRequest> waiting_;

  std::mutex mutex_;
  bool aborted_ = false;
  std::deque<Running> running_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<queue::Carrier>> NewCarrier(std::shared_ptr<Initiator> session,
                                                           CarriedRegions regions,
                                                           absl::Duration timeout) {
  auto carrier = std::make_unique<AgentCarrier>(std::move(session), std::move(regions), timeout);
  MORI_RETURN_IF_ERROR(carrier->Prepare());
  return carrier;
}

}  // namespace mori::io
