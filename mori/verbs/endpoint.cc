#include "mori/verbs/endpoint.h"

#include "mori/base/settings.h"
#include "mori/verbs/internal/endpoint_state.h"

namespace mori {
namespace verbs {

absl::StatusOr<std::shared_ptr<EndpointState>> EndpointState::Create(
    std::shared_ptr<Poller> poller, std::shared_ptr<ReceivePool> pool,
    const RdmaEndpointOptions& options) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  const absl::Duration timeout = options.timeout.value_or(settings.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  QueuePair::SharedReceives shared;
  if (pool != nullptr) shared = {pool->shared_queue(), pool->cq()};
  MORI_ASSIGN_OR_RETURN(QueuePair pair, QueuePair::Create(*poller, options, shared));
  auto state =
      std::make_shared<EndpointState>(std::move(poller), std::move(pool), std::move(pair), timeout);
  {
    const EndpointLock lock(*state);
    MORI_RETURN_IF_ERROR(state->sends.Attach());
    MORI_RETURN_IF_ERROR(state->receives.Attach());
  }
  return state;
}

EndpointState::EndpointState(std::shared_ptr<Poller> own_poller,
                             std::shared_ptr<ReceivePool> own_pool, QueuePair own_pair,
                             absl::Duration timeout)
    : poller(std::move(own_poller)),
      pool(std::move(own_pool)),
      pair(std::move(own_pair)),
      sends(*poller, pair, timeout),
      receives(*poller, pair) {}

EndpointState::~EndpointState() {
  const EndpointLock lock(*this);
  sends.Detach();
  receives.Detach();
  if (pool != nullptr) {
    // Destroying a queue pair discards its completions, and with them the pool's buffers.
    pair.Fail(absl::CancelledError(""));
    pool->Collect();
  }
  const bool has_left_pool = pool != nullptr && pair.connected();
  pair = {};
  if (has_left_pool) pool->AddSpare();
  // On devices that keep the destroyed pair's completions, those must not take the room that it has
  // given up in the completion queue.
  poller->Drain().IgnoreError();
}

absl::Status EndpointState::Connect(const RdmaEndpointHandle& peer) {
  const EndpointLock lock(*this);
  absl::Status status = pair.Connect(
      peer, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(receives.mutex()) { receives.Flush(); });
  receives.Flush();
  return status;
}

absl::Status EndpointState::Admit(std::span<const RdmaRequest> requests) const {
  if (!pair.failure().ok()) return pair.failure();
  for (const RdmaRequest& request : requests) {
    if (!pair.connected() && request.op != RdmaOp::kReceive)
      return absl::FailedPreconditionError("the endpoint is not connected");
    if (FitsFastPath(request, pair.domain())) continue;
    if (absl::Status status = CheckRequest(request, pair); !status.ok()) {
      if (requests.size() == 1) return status;
      return Annotate(status, absl::StrCat("request ", &request - requests.data()));
    }
  }
  return absl::OkStatus();
}

namespace {

[[gnu::noinline]] absl::Status PostAny(EndpointState& state, LightLock& lock,
                                       std::span<const RdmaRequest> requests)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(state.poller->mutex(), state.sends.mutex(),
                                  state.receives.mutex()) {
  const auto receives = [](const RdmaRequest& request) { return request.op == RdmaOp::kReceive; };
  const size_t receive_count = std::ranges::count_if(requests, receives);
  const bool sends = receive_count < requests.size();
  if (sends && state.sends.blocked()) MORI_RETURN_IF_ERROR(state.sends.AwaitTurn(lock));
  MORI_RETURN_IF_ERROR(state.Admit(requests));
  // The receives go first, as the peer may take no send until it has been answered.
  if (receive_count > 0) {
    for (const RdmaRequest& request : requests) {
      if (receives(request)) state.receives.Add(request);
    }
    state.receives.Flush();
  }
  if (sends) state.sends.Post(lock, requests);
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status PostBatch(EndpointState& state,
                                         std::span<const RdmaRequest> requests) {
  bool fast_path = true;
  for (const RdmaRequest& request : requests)
    fast_path &= FitsFastPath(request, state.pair.domain());
  EndpointLock lock(state);
  if (!fast_path || state.sends.blocked() || !state.pair.connected() || !state.pair.failure().ok())
      [[unlikely]]
    return PostAny(state, lock, requests);
  state.sends.Post(lock, requests);
  return absl::OkStatus();
}

}  // namespace
}  // namespace verbs

const RdmaEndpointHandle& RdmaEndpoint::handle() const { return state_->pair.handle(); }

RdmaCompletionQueue RdmaEndpoint::completion_queue() const {
  return RdmaCompletionQueue(state_->poller);
}

int RdmaEndpoint::inline_bytes() const {
  return static_cast<int>(state_->pair.sizes().max_inline_data);
}

absl::Status RdmaEndpoint::Post(std::span<const RdmaRequest> requests) const {
  verbs::EndpointState& state = *state_;
  MORI_RETURN_IF_ERROR(state.pair.domain().CheckOrigin());
  if (requests.size() != 1) return verbs::PostBatch(state, requests);
  const bool fast_path = verbs::FitsFastPath(requests[0], state.pair.domain());
  verbs::EndpointLock lock(state);
  if (fast_path && !state.sends.blocked() && state.pair.connected() &&
      state.sends.PostWhole(lock, requests[0])) [[likely]]
    return absl::OkStatus();
  return verbs::PostAny(state, lock, requests);
}

absl::Status RdmaEndpoint::Execute(const RdmaRequest& request) const {
  if (request.op == RdmaOp::kReceive)
    return InvalidArgument("a receive cannot be executed; post it, and wait on the queue");
  verbs::EndpointState& state = *state_;
  MORI_RETURN_IF_ERROR(state.pair.domain().CheckOrigin());
  verbs::EndpointLock lock(state);
  MORI_RETURN_IF_ERROR(state.sends.AwaitTurn(lock));
  MORI_RETURN_IF_ERROR(state.Admit({&request, 1}));
  return state.sends.Execute(lock, request);
}

int RdmaEndpoint::room() const {
  const verbs::EndpointLock lock(*state_);
  state_->poller->Drain().IgnoreError();  // polling reports it
  return state_->sends.room();
}

absl::Status RdmaEndpoint::status() const {
  const verbs::EndpointLock lock(*state_);
  MORI_RETURN_IF_ERROR(state_->poller->Drain());
  state_->pair.Inspect();
  return state_->pair.failure();
}

void RdmaEndpoint::Abort() const {
  if (state_->pair.domain().origin.inherited()) return;
  const verbs::EndpointLock lock(*state_);
  state_->pair.Fail(absl::AbortedError("the endpoint was aborted"));
  state_->receives.Flush();
}

absl::StatusOr<RdmaEndpointHandle> RdmaEndpoint::HandleOnPort(int port) const {
  return state_->pair.HandleOnPort(port);
}

absl::Status RdmaEndpoint::LoadAlternatePath(int port, const RdmaEndpointHandle& peer) const {
  const verbs::EndpointLock lock(*state_);
  return state_->pair.LoadAlternatePath(port, peer);
}

absl::Status RdmaEndpoint::ArmAlternatePath() const {
  const verbs::EndpointLock lock(*state_);
  return state_->pair.SetMigrationState(IBV_MIG_REARM);
}

absl::Status RdmaEndpoint::MigrateToAlternatePath() const {
  const verbs::EndpointLock lock(*state_);
  return state_->pair.SetMigrationState(IBV_MIG_MIGRATED);
}

absl::StatusOr<RdmaMigrationState> RdmaEndpoint::migration_state() const {
  return state_->pair.QueryMigrationState();
}

}  // namespace mori
