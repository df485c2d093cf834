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

using transport::Buffer;
using transport::Initiator;
using transport::Op;
using transport::Session;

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
// the word writes it so. Otherwise it goes as an atomic, which its owner carries out.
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
  AgentCarrier(std::shared_ptr<Peer> peer, CarriedRegions regions, absl::Duration timeout)
      : peer_(std::move(peer)), regions_(std::move(regions)), timeout_(timeout) {}

  // Does now what could later wait for the kernel that is waiting for it, such as mapping.
  absl::Status Prepare() {
    MORI_ASSIGN_OR_RETURN(Device* const cpu, Device::Open("cpu"));
    MORI_ASSIGN_OR_RETURN(inline_bytes_, Buffer::Allocate(kMaxInlineBytes, *cpu, false));
    std::map<Device*, std::shared_ptr<Buffer>> pages;
    for (const auto& local : regions_.local) {
      if (local->gpu() == nullptr || streams_.contains(local->gpu())) continue;
      MORI_ASSIGN_OR_RETURN(streams_[local->gpu()], local->gpu()->NewStream());
      MORI_ASSIGN_OR_RETURN(pages[local->gpu()], Buffer::HostPageFor(*local->gpu()));
    }
    return peer_->Drive([&](Session& session) -> absl::Status {
      for (const auto& local : regions_.local) {
        if (local->withdrawn())
          return absl::FailedPreconditionError("a local region has been deregistered");
        for (const auto& remote : regions_.remote) {
          MORI_ASSIGN_OR_RETURN(const LinkKind kind,
                                static_cast<Initiator&>(session).KindFor(*local, *remote));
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
  std::string peer() const override { return "agent " + Quoted(peer_->identity().name); }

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
      peer_->Help();
    } else if (peer_->closed()) {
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

  Device* GpuThatMaps(const transport::RemoteBuffer* remote) const {
    const auto mapped = mapped_sources_.find(remote);
    return mapped == mapped_sources_.end() ? nullptr : mapped->second->gpu();
  }
  std::shared_ptr<transport::RemoteBuffer> RemoteOf(const QueueRequest& request) const {
    return Find(regions_.remote, CarriedRegions::kFirstRemoteKey, request.remote, request.bytes,
                &transport::RemoteBuffer::size);
  }

  bool CanFollow(const QueueRequest& request) const {
    const Running& write = running_.back();
    if (!IsSignal(request) || write.copying_gpu == nullptr) return false;
    const auto remote = RemoteOf(request);
    if (remote == nullptr || !remote->writable || GpuThatMaps(remote.get()) != write.copying_gpu)
      return false;
    bool launched = false;
    const absl::Status status = peer_->Drive([&](Session& /*session*/) {
      const transport::WorkPtr work = write.state->work.lock();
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
    const transport::Part part{is_inline ? InlineSourceFor(remote.get())
                                         : Find(regions_.local, CarriedRegions::kFirstLocalKey,
                                                request.local, request.bytes, &Buffer::size),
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

  std::shared_ptr<Buffer> InlineSourceFor(const transport::RemoteBuffer* remote) const {
    const auto mapped = mapped_sources_.find(remote);
    return mapped == mapped_sources_.end() ? inline_bytes_ : mapped->second;
  }

  static std::shared_ptr<transport::Plan> PlanOf(const QueueRequest& request,
                                                 const transport::Part& part) {
    auto plan = std::make_shared<transport::Plan>();
    plan->op = request.op == QueueOp::kRead ? Op::kRead : Op::kWrite;
    plan->parts = {part};
    plan->bytes = request.bytes;
    plan->signals = IsSignal(request);
    if (!request.is_atomic() && (!plan->signals || part.local->gpu() != nullptr)) return plan;
    plan->op = Op::kAtomic;
    plan->parts[0].local = nullptr;
    plan->atomic = request.op == QueueOp::kFetchAdd      ? AtomicOp::kAdd
                   : request.op == QueueOp::kCompareSwap ? AtomicOp::kCompareSwap
                                                         : AtomicOp::kSwap;
    plan->operand = request.operand;
    plan->expected = request.expected;
    return plan;
  }

  void Run(const QueueRequest& request, const transport::Part& part) {
    const auto work = std::make_shared<transport::Work>(PlanOf(request, part));
    const auto state = std::make_shared<TransferState>();
    const bool copies =
        request.op == QueueOp::kWrite && part.local->gpu() == GpuThatMaps(part.remote.get());
    running_.push_back({state, copies ? part.local->gpu() : nullptr});
    state->peer = peer_;
    state->work = work;
    // It runs under the session's lock, which a deregistration takes after it has withdrawn.
    work->finished = [state, fetches = request.is_atomic(), local = part.local,
                      offset = part.pieces[0].local,
                      stream = streams_[part.local->gpu()]](transport::Work& done) {
      state->End(done.status.ok() && fetches ? Store(*local, offset, done.fetched, stream.get())
                                             : done.status);
    };
    const absl::Status started = peer_->Drive([&](Session& session) {
      static_cast<Initiator&>(session).Start(work);
      return absl::OkStatus();
    });
    if (!started.ok()) state->End(started);
  }

  static absl::Status Store(const Buffer& local, int64_t offset, uint64_t word,
                            StreamHandle stream) {
    if (local.withdrawn()) return absl::CancelledError("the local region has been deregistered");
    if (local.gpu() == nullptr) {
      std::memcpy(local.data() + offset, &word, sizeof(word));
      return absl::OkStatus();
    }
    MORI_RETURN_IF_ERROR(local.gpu()->Copy(local.data() + offset, &word, sizeof(word), stream));
    return local.gpu()->Synchronize(stream);
  }

  const std::shared_ptr<Peer> peer_;
  const CarriedRegions regions_;
  const absl::Duration timeout_;
  std::shared_ptr<Buffer> inline_bytes_;
  // In its place, for the regions that a GPU maps.
  std::map<const transport::RemoteBuffer*, std::shared_ptr<Buffer>> mapped_sources_;
  std::map<Device*, Stream> streams_;  // that no kernel holds up
  std::deque<QueueRequest> waiting_;

  std::mutex mutex_;
  bool aborted_ = false;
  std::deque<Running> running_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<queue::Carrier>> NewCarrier(std::shared_ptr<Peer> peer,
                                                           CarriedRegions regions,
                                                           absl::Duration timeout) {
  auto carrier = std::make_unique<AgentCarrier>(std::move(peer), std::move(regions), timeout);
  MORI_RETURN_IF_ERROR(carrier->Prepare());
  return carrier;
}

}  // namespace mori::io
