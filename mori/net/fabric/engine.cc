#include "mori/net/fabric/engine.h"

#include <rdma/fi_rma.h>
#include <sys/timerfd.h>

#include <array>
#include <thread>

namespace mori::net::fabric {
namespace {

// How long abandoned requests have to end by themselves, and how long the other rails' then have.
constexpr absl::Duration kGraceOfAbandoned = absl::Milliseconds(100);
constexpr absl::Duration kGraceOfOthers = absl::Seconds(2);

// How long a loop sleeps without a descriptor. A NIC's RDMA needs the processor only to greet a new
// peer.
constexpr absl::Duration kTickOfEmulation = absl::Microseconds(250);
constexpr absl::Duration kTickOfRdma = absl::Milliseconds(10);

// A provider refuses requests while it connects, and tries again at each one.
constexpr int kEagerTries = 64;
constexpr absl::Duration kPauseOfTries = absl::Milliseconds(1);

static_assert(std::is_standard_layout_v<Request> && offsetof(Request, context) == 0);

}  // namespace

absl::StatusOr<std::shared_ptr<Engine>> Engine::Open(Port port, absl::Duration patience) {
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<SharedDomain> domain, SharedDomain::Open(std::move(port)));
  std::shared_ptr<Engine> engine(new Engine(std::move(domain), patience));
  if (engine->domain().wait_fd() >= 0) return engine;
  engine->timer_ = Fd(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
  if (!engine->timer_.valid()) return SystemError("making a timer");
  return engine;
}

absl::StatusOr<Handle> Engine::Add(Flow& flow) {
  const MutexLock lock(mutex_);
  if (initiator_ == nullptr) {
    MORI_ASSIGN_OR_RETURN(initiator_, domain_->NewEndpoint());
  }
  flows_[flow.ring.data()] = &flow;
  return initiator_->handle();
}

absl::Status Engine::Address(Flow& flow, const std::string& peer) {
  MORI_RETURN_IF_ERROR(flow.status);
  MORI_ASSIGN_OR_RETURN(flow.address, initiator_->Meet(peer));
  flow.peer = peer;
  return absl::OkStatus();
}

absl::Status Engine::Connect(Flow& flow, const Handle& peer) {
  const MutexLock lock(mutex_);
  flow.salt = peer.salt;
  flow.shares_peer = peer.is_shared;
  return Address(flow, peer.name);
}

void Engine::Post(Flow& flow, std::span<const RailRequest> requests) {
  const MutexLock lock(mutex_);
  for (const RailRequest& request : requests) {
    const auto& local = static_cast<const Pinned&>(*request.local);
    const auto& remote = static_cast<const Key&>(*request.remote);
    flow.At(flow.posted++) = {
        .context = {},
        .local = &local,
        .bytes = {local.data + request.local_offset, static_cast<size_t>(request.bytes)},
        .remote_address = remote.start + request.remote_offset,
        .remote_key = remote.key ^ flow.salt,
        .reads = request.reads,
        .is_in_flight = false,
        .is_done = false};
  }
  Issue(flow);
}

// FI_INJECT would only free the memory sooner. FI_MORE can leave requests unsent when the next one
// is refused.
void Engine::Issue(Flow& flow) {
  if (flow.refusals >= kEagerTries && !flow.next_try.passed()) return;
  for (; flow.issued != flow.posted && flow.status.ok(); ++flow.issued) {
    Request& request = flow.At(flow.issued);
    void* descriptor = fi_mr_desc(request.local->registration.get());
    const fi_rma_iov remote{request.remote_address, request.bytes.iov_len, request.remote_key};
    const fi_msg_rma message{&request.bytes, &descriptor, 1, flow.address, &remote, 1, &request, 0};
    fid_ep* const endpoint = initiator_->get();
    const ssize_t result =
        request.reads ? fi_readmsg(endpoint, &message, FI_COMPLETION)
                      : fi_writemsg(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    if (result == -FI_EAGAIN) {
      if (in_flight_ == 0 && ++flow.refusals >= kEagerTries)
        flow.next_try = Deadline(kPauseOfTries);
      return;
    }
    if (result != 0) {
      flow.status = absl::UnavailableError(domain_->library().Check(result, "posting").message());
      return;
    }
    request.is_in_flight = true;
    flow.refusals = 0;
    ++flow.in_flight;
    ++in_flight_;
  }
}

// When a packet of its own fails, EFA's provider can give any context, also an earlier request's.
void Engine::End(void* context, absl::Status status) {
  const auto after = flows_.upper_bound(context);
  if (after == flows_.begin()) return;
  Flow& flow = *std::prev(after)->second;
  const size_t index =
      (reinterpret_cast<uintptr_t>(context) - reinterpret_cast<uintptr_t>(flow.ring.data())) /
      sizeof(Request);
  if (index >= flow.ring.size() || &flow.ring[index] != context) return;
  Request& request = flow.ring[index];
  if (!std::exchange(request.is_in_flight, false)) return;
  request.is_done = status.ok();
  flow.status.Update(std::move(status));
  flow.patience.reset();
  --flow.in_flight;
  --in_flight_;
}

bool Engine::Read() {
  reads_.fetch_add(1, std::memory_order_relaxed);
  fid_cq* const queue = domain_->queue();
  for (bool any = false;; any = true) {
    std::array<fi_cq_entry, 64> entries;
    const ssize_t count = fi_cq_read(queue, entries.data(), entries.size());
    for (ssize_t i = 0; i < count; ++i) End(entries[i].op_context, absl::OkStatus());
    if (count > 0 && in_flight_ == 0) return true;
    if (count > 0) continue;
    // With any other error, the rails' patience ends.
    fi_cq_err_entry error{};
    if (count != -FI_EAVAIL || fi_cq_readerr(queue, &error, 0) <= 0) return any;
    std::array<char, 256> text{};
    const char* const details =
        fi_cq_strerror(queue, error.prov_errno, error.err_data, text.data(), text.size());
    const int code = std::abs(error.err);
    End(error.op_context,
        {code == FI_EACCES ? absl::StatusCode::kPermissionDenied : absl::StatusCode::kUnavailable,
         absl::StrCat(domain_->library().strerror(code), ", and the provider says ",
                      Quoted(details == nullptr ? "" : details))});
  }
}

absl::Status Engine::Poll(Flow& flow, uint64_t& completed) {
  Progress(flow.reads_seen);
  const MutexLock lock(mutex_);
  Issue(flow);
  for (; flow.completed != flow.issued && flow.At(flow.completed).is_done; ++flow.completed)
    ++completed;
  if (flow.completed == flow.posted) return flow.status;
  if (!flow.patience) {
    flow.patience = Deadline(patience_);
  } else if (flow.patience->passed()) {
    flow.status.Update(absl::UnavailableError(
        absl::StrCat("the peer's NIC has not answered for ", absl::FormatDuration(patience_))));
  }
  return flow.status;
}

// It keeps the lock, so no rail gives the initiator more meanwhile.
void Engine::Abandon(Flow& flow, absl::string_view why) {
  flow.status.Update(absl::CancelledError(why));
  const Deadline own(kGraceOfAbandoned);
  const Deadline others(kGraceOfOthers);
  while (flow.in_flight > 0) {
    if (in_flight_ == flow.in_flight ? own.passed() : others.passed()) return Restart();
    if (!Read()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void Engine::Restart() {
  initiator_.reset();
  while (Read()) {
  }
  in_flight_ = 0;
  absl::StatusOr<std::unique_ptr<Endpoint>> opened = domain_->NewEndpoint();
  if (opened.ok()) initiator_.swap(*opened);
  for (const auto& [start, flow] : flows_) {
    for (Request& request : flow->ring) request.is_in_flight = false;
    if (std::exchange(flow->in_flight, 0) > 0)
      flow->status.Update(absl::UnavailableError("the peer's NIC does not answer"));
    flow->status.Update(opened.status());
    if (const std::string peer = std::exchange(flow->peer, {}); !peer.empty())
      flow->status.Update(Address(*flow, peer));
  }
}

void Engine::Remove(Flow& flow) {
  if (origin_.inherited()) return;
  const MutexLock lock(mutex_);
  Abandon(flow, "the rail is closed");
  // On EFA, an initiator that forgets an endpoint waits for a second handshake, which never comes.
  if (!flow.peer.empty() && !flow.shares_peer) initiator_->Forget(flow.peer);
  flows_.erase(flow.ring.data());
}

void Engine::Release(const Pinned& memory) {
  if (origin_.inherited()) return;
  const MutexLock lock(mutex_);
  for (const auto& [start, flow] : flows_) {
    for (uint64_t i = flow->completed; i != flow->posted; ++i) {
      if (flow->At(i).local != &memory || flow->At(i).is_done) continue;
      Abandon(*flow, "memory that it used has been deregistered");
      break;
    }
  }
}

absl::StatusOr<std::unique_ptr<Endpoint>> Engine::NewEndpoint() {
  const MutexLock lock(mutex_);
  return domain_->NewEndpoint();
}

absl::Status Engine::Meet(Endpoint& endpoint, const std::string& peer) {
  const MutexLock lock(mutex_);
  return endpoint.Meet(peer).status();
}

void Engine::Leave(Endpoint& endpoint, const std::string& peer, std::unique_ptr<Endpoint> own) {
  if (origin_.inherited()) return;
  const MutexLock lock(mutex_);
  own != nullptr ? own.reset() : endpoint.Forget(peer);
}

void Engine::Progress(uint64_t& reads_seen) {
  if (reads_seen == reads_.load(std::memory_order_relaxed)) {
    const MutexLock lock(mutex_);
    Read();
  }
  reads_seen = reads_.load(std::memory_order_relaxed);
}

void Engine::Watch(Poller& poller) {
  const int fd = timer_.valid() ? timer_.get() : domain_->wait_fd();
  if (poller.Has(fd)) return;
  poller.Add({.fd = fd, .events = POLLIN});
  const MutexLock lock(mutex_);
  domain_->LogEvents();
  if (Read() || (!timer_.valid() && !domain_->MaySleep())) poller.StayAwake();
  if (!timer_.valid()) return;
  const itimerspec once{{},
                        absl::ToTimespec(domain_->is_emulated() ? kTickOfEmulation : kTickOfRdma)};
  timerfd_settime(fd, 0, &once, nullptr);
}

}  // namespace mori::net::fabric
