#include "mori/io/agent_queue.h"

#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "mori/io/agent_state.h"
#include "mori/io/attachment.h"
#include "mori/io/overlap.h"
#include "mori/io/transfer_state.h"
#include "mori/queue/proxy/proxy.h"

namespace mori {
namespace io {
namespace {

// A request's keys count the regions, and its addresses are offsets. The first keys are far apart,
// so that a key of the wrong side is refused.
constexpr uint32_t kFirstLocalKey = 1;
constexpr uint32_t kFirstRemoteKey = uint32_t{1} << 31;

using Buffers = std::vector<std::shared_ptr<Buffer>>;
using Attachments = std::vector<std::shared_ptr<const Attachment>>;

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
  // An abort waits up to `timeout` for the transfer that it has cancelled.
  AgentCarrier(Buffers local, Attachments remote, absl::Duration timeout)
      : local_(std::move(local)), remote_(std::move(remote)), timeout_(timeout) {}

  // Does now what could later wait for the kernel that is waiting for it, such as mapping.
  absl::Status Prepare() {
    MORI_ASSIGN_OR_RETURN(Device* const cpu, Device::Open("cpu"));
    MORI_ASSIGN_OR_RETURN(inline_bytes_, Buffer::Allocate(kMaxInlineBytes, *cpu, false));
    std::map<Device*, std::shared_ptr<Buffer>> pages;
    for (const auto& local : local_) {
      if (local->withdrawn())
        return absl::FailedPreconditionError("a local region has been deregistered");
      Device* const gpu = local->gpu();
      if (gpu != nullptr && !pages.contains(gpu)) {
        MORI_RETURN_IF_ERROR(session_->PrepareStaging(*gpu));  // for what atomics fetch
        MORI_ASSIGN_OR_RETURN(pages[gpu], Buffer::HostPageFor(*gpu));
      }
      for (const auto& remote : remote_) {
        MORI_ASSIGN_OR_RETURN(const LinkKind kind,
                              session_->LinkBetween({local, remote->buffer()}));
        if (kind == LinkKind::kMapped && gpu != nullptr)
          mapped_sources_[remote->buffer().get()] = pages[gpu];
      }
    }
    return session_->Drive([] {});  // which fails if the session has ended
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
  // These are null unless the request's bytes are all in one region.
  std::shared_ptr<Buffer> LocalOf(const QueueRequest& request) const {
    const uint32_t index = request.local.key - kFirstLocalKey;
    if (index >= local_.size()) return nullptr;
    return net::Fits(request.local.address, request.bytes, local_[index]->size()) ? local_[index]
                                                                                  : nullptr;
  }
  std::shared_ptr<RemoteBuffer> RemoteOf(const QueueRequest& request) const {
    const uint32_t index = request.remote.key - kFirstRemoteKey;
    if (index >= remote_.size()) return nullptr;
    const std::shared_ptr<RemoteBuffer>& buffer = remote_[index]->buffer();
    return net::Fits(request.remote.address, request.bytes, buffer->size) ? buffer : nullptr;
  }

  bool CanFollow(const QueueRequest& request) const {
    const Running& write = running_.back();
    if (!IsSignal(request) || write.copying_gpu == nullptr) return false;
    const auto remote = RemoteOf(request);
    if (remote == nullptr || !remote->writable || GpuThatMaps(remote.get()) != write.copying_gpu)
      return false;
    bool launched = false;
    session_->DriveIfRunning([&] {
      const WorkPtr work = write.state->work.lock();
      launched = work != nullptr && work->status.ok() && work->cursor.part() == nullptr;
    });
    return launched;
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
    const Part part{is_inline ? InlineSourceFor(remote.get()) : LocalOf(request),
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
    const absl::Status started = session_->Drive([&] { session_->Start(work); });
    if (!started.ok()) state->End(started);
  }

  const Buffers local_;
  const Attachments remote_;  // all of one session
  const std::shared_ptr<Initiator> session_ = remote_[0]->session();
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
}  // namespace io

absl::StatusOr<AgentQueue> AgentQueue::Create(const std::vector<const LocalRegion*>& local,
                                              const std::vector<const RemoteRegion*>& remote,
                                              const AgentQueueOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("depth", options.depth, 1, queue::kMaxDepth));
  if (remote.empty()) return InvalidArgument("a queue needs a remote region, which names its peer");
  io::Attachments attachments;
  for (const RemoteRegion* region : remote) {
    if (region == nullptr || region->attachment_ == nullptr ||
        region->attachment_->session() != remote[0]->attachment_->session()) {
      return InvalidArgument("remote region ", attachments.size(),
                             " is null, or of another peer or connection than the first");
    }
    attachments.push_back(region->attachment_);
  }
  const io::AgentState& agent = *remote[0]->agent_;
  io::Buffers buffers;
  for (const LocalRegion* region : local) {
    if (region == nullptr || region->agent_.get() != &agent)
      return InvalidArgument("local region ", buffers.size(), " is not this agent's");
    buffers.push_back(region->buffer_);
  }
  MORI_RETURN_IF_ERROR(agent.CheckOpen());
  const absl::Duration timeout = options.timeout.value_or(agent.context.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  MORI_ASSIGN_OR_RETURN(Device* const device,
                        options.on_gpu != nullptr ? options.on_gpu : Device::Open("cpu"));
  auto carrier = std::make_unique<io::AgentCarrier>(std::move(buffers), std::move(attachments),
                                                    agent.context.timeout);
  MORI_RETURN_IF_ERROR(carrier->Prepare());
  MORI_ASSIGN_OR_RETURN(
      auto proxy,
      queue::StartProxy(*device, std::move(carrier),
                        {.send_depth = options.depth, .receive_depth = 1, .timeout = timeout}));
  return AgentQueue(QueueEndpoint(std::move(proxy)));
}

QueueAddress AgentQueue::Local(int index) { return {.key = io::kFirstLocalKey + index}; }

QueueAddress AgentQueue::Remote(int index) { return {.key = io::kFirstRemoteKey + index}; }

}  // namespace mori
