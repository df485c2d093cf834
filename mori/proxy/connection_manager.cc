#include "mori/proxy/connection_manager.h"

#include <sys/eventfd.h>

#include "mori/base/log.h"
#include "mori/base/socket.h"
#include "mori/base/wire.h"

namespace mori::proxy {
namespace {

constexpr int kSpareDescriptors = 8;
// How long a call that was refused waits for the peer's, or one that failed for a descriptor.
constexpr absl::Duration kRedialPause = absl::Milliseconds(50);
constexpr size_t kMaxNameBytes = 1024;
constexpr absl::string_view kBusy = "busy";

}  // namespace

ConnectionManager::ConnectionManager(net::Loop& loop, RuntimeAddress own, Gate gate,
                                     net::ConnectionOptions options, Wrap wrap)
    : loop_(loop),
      own_(std::move(own)),
      gate_(std::move(gate)),
      options_(std::move(options)),
      wrap_(std::move(wrap)) {
  for (int i = 0; i < kSpareDescriptors; ++i) spares_.emplace_back(eventfd(0, EFD_CLOEXEC));
}

std::shared_ptr<RemoteRuntime> ConnectionManager::Know(const RuntimeAddress& address,
                                                       const std::string& name) {
  // Each sweep takes as long as the additions since the last one did.
  if (std::has_single_bit(known_.size()))
    std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<RemoteRuntime>& entry = known_[address.id];
  std::shared_ptr<RemoteRuntime> peer = entry.lock();
  if (peer == nullptr) entry = peer = std::make_shared<RemoteRuntime>(address, name);
  return peer;
}

std::shared_ptr<SharedConnection> ConnectionManager::NewConnection(
    const std::shared_ptr<RemoteRuntime>& peer, int index) {
  net::ConnectionOptions options = options_;
  options.peer_name = peer->name;
  if (peer->address.transport != own_.transport || peer->address.id == own_.id)
    options.nics.clear();
  ++peer->unbroken;
  return connections_.emplace_back(
      std::make_shared<SharedConnection>(peer, index, net::Connection::Create(loop_, options)));
}

std::shared_ptr<SharedConnection> ConnectionManager::ConnectionTo(
    const std::shared_ptr<RemoteRuntime>& peer, int index) {
  std::shared_ptr<SharedConnection> shared = peer->connections[index].lock();
  if (shared == nullptr || shared->connection == nullptr)
    peer->connections[index] = shared = NewConnection(peer, index);
  return shared;
}

void ConnectionManager::Break(SharedConnection& shared, const absl::Status& problem) {
  shared.finally_completed = shared.connection->completed();
  shared.connection = nullptr;
  shared.dial.reset();
  shared.problem = problem;
  --shared.peer->unbroken;
}

void ConnectionManager::Start(SharedConnection& shared, MessageSocket socket) {
  Fd fd = std::move(socket).TakeSocket();
  KeepAlive(fd, kDefaultTimeout);
  shared.connection->Start(wrap_ ? wrap_(std::move(fd))
                                 : std::make_unique<net::Socket>(std::move(fd)));
  shared.has_socket = true;
  shared.dial.reset();
  const Transport transport = shared.peer->address.transport;
  Log(LogLevel::kInfo,
      absl::StrCat("connected to ", shared.peer->name, " by ",
                   net::TransportName(transport == own_.transport ? transport : Transport::kTcp)));
}

bool ConnectionManager::IsShortage(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return false;
  if (!spares_.empty()) spares_.pop_back();
  shortage_ = status;
  shortage_ends_ = Deadline(4 * kRedialPause);
  return true;
}

void ConnectionManager::Dial(SharedConnection& shared, uint32_t by,
                             absl::FunctionRef<Credential()> credential) {
  if (shared.dial || !shared.next_dial.passed()) return;
  shared.next_dial = Deadline(kRedialPause);
  absl::StatusOr<Fd> socket = StartConnectingTcp(shared.peer->address.listener);
  if (IsShortage(socket.status())) return;
  if (!socket.ok()) return Break(shared, absl::UnavailableError(socket.status().message()));
  shared.dial.emplace(MessageSocket(*std::move(socket)), Proof(credential()), by);
  has_news_ = true;
}

absl::Status ConnectionManager::AdvanceDial(SharedConnection& shared) {
  SharedConnection::Dial& dial = *shared.dial;
  if (!dial.has_proved) {
    MORI_ASSIGN_OR_RETURN(dial.has_proved, dial.proof.Advance(dial.socket));
    if (!dial.has_proved) return absl::OkStatus();
    dial.socket.Send({WireWriter().String(own_.id).Int(shared.index).Take()});
  }
  dial.socket.Flush();
  MORI_ASSIGN_OR_RETURN(const std::optional<Message> answer, dial.socket.Receive(kMaxNameBytes));
  if (!answer) return absl::OkStatus();
  answer->bytes.empty() ? Start(shared, std::move(dial.socket)) : shared.dial.reset();
  return absl::OkStatus();
}

bool ConnectionManager::Answer(MessageSocket& caller) {
  const absl::StatusOr<std::optional<Message>> message = caller.Receive(kMaxNameBytes);
  if (!message.ok() || !*message) return !message.ok();
  WireReader hello((*message)->bytes);
  const auto found = known_.find(hello.String());
  const int index = hello.Int(0, kMaxConnections - 1);
  const std::shared_ptr<RemoteRuntime> peer =
      found == known_.end() ? nullptr : found->second.lock();
  if (!hello.Finish("a caller's name").ok() || peer == nullptr) return true;
  // A runtime that calls itself gets both ends.
  const std::shared_ptr<SharedConnection> shared =
      peer->address.id == own_.id ? NewConnection(peer, index) : ConnectionTo(peer, index);
  const bool busy = shared->has_socket || (shared->dial && own_.id < peer->address.id);
  caller.Send({std::string(busy ? kBusy : "")});
  if (!busy) Start(*shared, std::move(caller));
  return true;
}

void ConnectionManager::Watch(net::Poller& poller) {
  if (!poller.thorough()) return;
  if (has_news_) poller.StayAwake();
  entries_.clear();
  // A listener that cannot accept stays readable.
  if (shortage_.ok()) gate_.AddPollEntries(entries_);
  for (const MessageSocket& caller : callers_) entries_.push_back(caller.PollEntry());
  for (const auto& shared : connections_) {
    if (shared->dial) entries_.push_back(shared->dial->socket.PollEntry());
  }
  for (const pollfd& entry : entries_) poller.Add(entry, &has_news_);
}

net::Pace ConnectionManager::Progress() {
  std::erase_if(connections_, [](const std::shared_ptr<SharedConnection>& shared) {
    // A peer that has been told this side's name may already count on the connection.
    const bool is_promised = shared->has_socket || (shared->dial && shared->dial->has_proved);
    if (shared->connection != nullptr && !is_promised && shared.use_count() == 1)
      Break(*shared, absl::CancelledError("nobody needs the connection"));
    return shared->connection == nullptr;
  });
  const std::optional<Deadline> deadline = gate_.deadline();
  const net::Pace pace = deadline || !shortage_.ok() ? net::Pace::kWaiting : net::Pace::kIdle;
  if (!std::exchange(has_news_, false) && shortage_.ok() && !(deadline && deadline->passed()))
    return pace;
  if (shortage_ends_.passed()) shortage_ = absl::OkStatus();
  const size_t callers = callers_.size();
  absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate_.Admit();
  if (IsShortage(admitted.status()) && spares_.empty())
    WarnOnce(absl::StrCat("a peer's connection has to wait: ", admitted.status().message()));
  if (admitted.ok()) {
    for (Gate::Admitted& caller : *admitted) callers_.push_back(std::move(caller.socket));
  }
  bool moved = callers_.size() != callers;
  moved |= callers_.remove_if([this](MessageSocket& caller) { return Answer(caller); }) > 0;
  for (const std::shared_ptr<SharedConnection>& shared : connections_) {
    if (!shared->dial) continue;
    const absl::Status status = AdvanceDial(*shared);
    if (absl::IsPermissionDenied(status)) {
      shared->refused.insert(shared->dial->by);
      shared->dial.reset();
    } else if (!status.ok()) {
      Break(*shared, absl::UnavailableError(status.message()));
    }
    moved |= !shared->dial;
  }
  return moved ? net::Pace::kMoving : gate_.deadline() ? net::Pace::kWaiting : pace;
}

}  // namespace mori::proxy
