#include "mori/io/agent.h"

#include "mori/base/log.h"
#include "mori/io/agent_state.h"
#include "mori/io/attachment.h"
#include "mori/io/descriptor.h"
#include "mori/io/transfer_state.h"

namespace mori {
namespace {

absl::StatusOr<std::shared_ptr<const io::Attachment>> AskFor(
    const std::shared_ptr<io::Initiator>& peer, const io::Pass& pass, absl::Duration timeout) {
  std::shared_ptr<io::RemoteBuffer> buffer;
  MORI_RETURN_IF_ERROR(peer->Drive([&] { buffer = peer->Attach(pass); }));
  auto attachment = std::make_shared<const io::Attachment>(peer, buffer);
  MORI_ASSIGN_OR_RETURN(const bool answered,
                        peer->Await(Deadline(timeout), [&] { return buffer->answered; }));
  if (!answered) return peer->Blame(absl::DeadlineExceededError("it has not answered in time"));
  absl::Status status;
  MORI_RETURN_IF_ERROR(peer->Drive([&] { status = buffer->status; }));
  if (status.ok()) return attachment;
  // A lack of descriptors is this process's own.
  return absl::IsResourceExhausted(status) ? status : peer->Blame(status);
}

}  // namespace

absl::StatusOr<Agent> Agent::Create(const std::string& name, const AgentOptions& options) {
  MORI_ASSIGN_OR_RETURN(auto state, io::AgentState::Create(name, options));
  return Agent(std::move(state));
}

Agent& Agent::operator=(Agent other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

Agent::~Agent() {
  if (state_ == nullptr) return;
  state_->FinishTransfers();
  if (const absl::Status status = Close(); !status.ok()) Log(LogLevel::kWarning, status.message());
}

const std::string& Agent::name() const { return state_->context.identity.name; }
std::string Agent::address() const { return state_->address().ToString(); }
const std::string& Agent::token() const { return state_->context.token; }

absl::StatusOr<LocalRegion> Agent::Register(void* data, int64_t bytes,
                                            const RegionOptions& options) const {
  MORI_RETURN_IF_ERROR(state_->CheckOpen());
  const bool on_gpu = options.device != nullptr && options.device->info().kind != DeviceKind::kCpu;
  MORI_ASSIGN_OR_RETURN(
      auto buffer,
      io::Buffer::Wrap(data, bytes, on_gpu ? options.device : nullptr, options.writable));
  return LocalRegion(state_, std::move(buffer));
}

absl::StatusOr<LocalRegion> Agent::Allocate(int64_t bytes, const RegionOptions& options) const {
  MORI_RETURN_IF_ERROR(state_->CheckOpen());
  MORI_ASSIGN_OR_RETURN(Device* const device,
                        options.device != nullptr ? options.device : Device::Open("cpu"));
  MORI_ASSIGN_OR_RETURN(auto buffer, io::Buffer::Allocate(bytes, *device, options.writable));
  return LocalRegion(state_, std::move(buffer));
}

absl::StatusOr<RemoteRegion> Agent::Attach(absl::string_view descriptor) const {
  MORI_ASSIGN_OR_RETURN(const io::Descriptor parsed, io::Descriptor::Parse(descriptor));
  if (parsed.agent_id.empty()) return InvalidArgument("the descriptor names no agent");
  RemoteRegion region;
  region.agent_ = state_;
  // An existing connection may be ending, as after the peer has revoked this agent. A peer that has
  // been silent gets no second timeout.
  for (const bool last : {false, true}) {
    MORI_ASSIGN_OR_RETURN(
        const io::Dialed dialed,
        state_->Reach(parsed.address, {parsed.pass.secret, parsed.pass.name()}, parsed.agent_id));
    auto asked = AskFor(dialed.session, parsed.pass, state_->context.timeout);
    if (!asked.ok() && !last && dialed.session->closed() &&
        !absl::IsDeadlineExceeded(asked.status()))
      continue;
    MORI_ASSIGN_OR_RETURN(region.attachment_, std::move(asked));
    break;
  }
  return region;
}

absl::StatusOr<std::string> Agent::Connect(absl::string_view address,
                                           const std::string& token) const {
  MORI_ASSIGN_OR_RETURN(const Address parsed, Address::Parse(address));
  if (parsed.port == 0) return InvalidArgument(Quoted(address), " has no port");
  const Credential credential =
      token.empty() ? Credential() : io::TokenCredential(token, parsed.port);
  MORI_ASSIGN_OR_RETURN(const io::Dialed dialed, state_->Reach(parsed, credential, ""));
  return dialed.identity.name;
}

absl::Status Agent::CheckOwn(const LocalRegion* local, const RemoteRegion* remote) const {
  if (local == nullptr || local->agent_ != state_)
    return InvalidArgument("the local region is not this agent's");
  if (remote == nullptr || remote->agent_ != state_)
    return InvalidArgument("this agent has not attached the remote region");
  if (local->buffer_->withdrawn())
    return absl::FailedPreconditionError("the local region has been deregistered");
  return absl::OkStatus();
}

absl::StatusOr<LinkKind> Agent::LinkBetween(const LocalRegion& local,
                                            const RemoteRegion& remote) const {
  MORI_RETURN_IF_ERROR(CheckOwn(&local, &remote));
  return remote.attachment_->session()->LinkBetween({local.buffer_, remote.attachment_->buffer()});
}

absl::StatusOr<Transfer> Agent::Move(Direction direction, const Pieces& pieces,
                                     const PostOptions& options) const {
  MORI_ASSIGN_OR_RETURN(const Batch batch, Prepare(direction, {&pieces, 1}));
  return batch.Post(options);
}

absl::StatusOr<Transfer> Agent::Write(const Pieces& pieces, const PostOptions& options) const {
  return Move(Direction::kWrite, pieces, options);
}

absl::StatusOr<Transfer> Agent::Read(const Pieces& pieces, const PostOptions& options) const {
  return Move(Direction::kRead, pieces, options);
}

absl::Status Agent::Notify(absl::string_view peer, absl::string_view message) const {
  MORI_RETURN_IF_ERROR(io::CheckNotification(message));
  const auto state = std::make_shared<io::TransferState>();
  MORI_ASSIGN_OR_RETURN(state->session, state_->Find(peer));
  MORI_RETURN_IF_ERROR(state->session->Drive([&] { state->EndWithNotification(message); }));
  // The session's timeout ends the wait.
  return Transfer(state).Wait(absl::InfiniteDuration()).status();
}

absl::StatusOr<std::vector<Notification>> Agent::Notifications(absl::Duration timeout) const {
  return state_->notifications.Take(timeout);
}

absl::StatusOr<std::vector<LostPeer>> Agent::LostPeers(absl::Duration timeout) const {
  return state_->losses.Take(timeout);
}

absl::Status Agent::Revoke(absl::string_view peer) const {
  return state_->Revoke(std::string(peer));
}

absl::StatusOr<PeerCounters> Agent::Counters(absl::string_view peer) const {
  return state_->Counters(peer);
}

absl::Status Agent::Close() const { return state_->Close(); }

}  // namespace mori
