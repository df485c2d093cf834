#include "mori/bootstrap/control_plane.h"

#include <linux/sockios.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "mori/base/fork.h"
#include "mori/base/portable.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"

namespace mori {

struct ControlPlane::Member {
  // The way to one peer: by a connection, or to a member of this process.
  struct Channel {
    Connection* connection = nullptr;
    int64_t number = 0;
    Member* local = nullptr;
    bool open = false;
  };

  Client& client;
  Credential credential;
  std::string tag;  // names the group on connections that have proved a secret
  int rank;
  absl::Duration timeout;
  std::vector<Channel> channels;  // by peer
  std::vector<Event> events = {};
  bool ready = false;  // whether it is in `ready_`
};

struct ControlPlane::Connection {
  struct End {
    Member* member;
    int peer;
  };

  // Whether all that was written has left this machine, or is with the peer on it.
  bool Drained() const {
    int unsent = 0;
    if (!local) ioctl(socket.socket().get(), SIOCOUTQNSD, &unsent);
    return socket.flushed() && unsent == 0;
  }

  MessageSocket socket;
  bool local;       // whether it is a Unix socket
  Fd process = {};  // becomes readable when the peer's process ends
  std::map<int64_t, End> channels = {};
  absl::Duration timeout = {};  // the longest of any group that has used it
  bool broken = false;

  // Only the side that has dialled opens channels, and closes the connection when it has none.
  std::optional<Place> dialled = {};
  std::string dialled_for = {};  // a group's tag
  bool connecting = false;
  std::optional<Proof> proof = {};  // until it is complete
  int64_t next_channel = 0;
};

namespace {

// How long the last owner waits for its last messages to leave, as when a peer is stopped.
constexpr absl::Duration kLinger = absl::Milliseconds(200);
// A frame ends with its channel's number and its kind.
constexpr size_t kTrailerBytes = 2 * sizeof(int64_t);

thread_local bool on_watcher = false;

struct CurrentPlane {
  Mutex mutex;
  std::weak_ptr<ControlPlane> plane ABSL_GUARDED_BY(mutex);
};

std::string SocketNameOf(const std::string& id) { return absl::StrCat("mori-", id); }

absl::Status ChannelClosed() { return absl::UnavailableError("it has left the group, or ended"); }

absl::Status ConnectResult(const Fd& socket, const std::string& address) {
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  errno = error;
  return error == 0 ? absl::OkStatus() : SystemError(absl::StrCat("connecting to ", address));
}

}  // namespace

ControlPlane::ControlPlane() = default;

absl::StatusOr<std::shared_ptr<ControlPlane>> ControlPlane::Get() {
  auto& current = PerProcess<CurrentPlane>();
  const MutexLock lock(current.mutex);
  std::shared_ptr<ControlPlane> plane = current.plane.lock();
  if (plane != nullptr) return plane;
  plane.reset(new ControlPlane);
  MORI_RETURN_IF_ERROR(plane->Start());
  current.plane = plane;
  return plane;
}

bool ControlPlane::OnWatcher() { return on_watcher; }

absl::Status ControlPlane::Start() {
  MORI_ASSIGN_OR_RETURN(id_, RandomToken());
  MORI_ASSIGN_OR_RETURN(Fd socket, ListenLocal(SocketNameOf(id_)));
  {
    const ForkGuard guard;
    wake_fd_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  }
  if (!wake_fd_.valid()) return SystemError("eventfd");
  const MutexLock lock(mutex_);
  AddListener("", std::move(socket), "");
  MORI_ASSIGN_OR_RETURN(watcher_, StartThread("mori-watch", [this] { Watch(); }));
  return absl::OkStatus();
}

ControlPlane::~ControlPlane() {
  if (!watcher_.joinable()) return;
  MutexLock lock(mutex_);
  const auto done = [](const Connection& one) { return one.broken || one.proof || one.Drained(); };
  for (const Deadline deadline(kLinger);
       !std::ranges::all_of(connections_, done) && !deadline.passed();)
    changed_.wait_for(lock, std::chrono::milliseconds(1));
  stopping_ = true;
  lock.Unlock();
  Wake();
  watcher_.join();
}

void ControlPlane::Wake() const { eventfd_write(wake_fd_.get(), 1); }

void ControlPlane::AddListener(const std::string& host, Fd socket, std::string address) {
  const auto secret_of = [this](const std::string& name) -> std::optional<std::string> {
    const MutexLock lock(mutex_);
    for (const auto& [key, member] : members_) {
      if (member->credential.name == name) return member->credential.secret;
    }
    return std::nullopt;
  };
  listeners_.emplace(
      host, Listener{Gate(std::move(socket), secret_of, kDefaultTimeout), std::move(address)});
}

absl::StatusOr<std::string> ControlPlane::ListenOn(const std::string& host) {
  const MutexLock lock(mutex_);
  if (!listeners_.contains(host)) {
    MORI_ASSIGN_OR_RETURN(Fd socket, ListenTcp({host, 0}));
    MORI_ASSIGN_OR_RETURN(const uint16_t port, PortOf(socket));
    AddListener(host, std::move(socket), Address{host, port}.ToString());
    Wake();
  }
  return listeners_.at(host).address;
}

absl::StatusOr<ControlPlane::Member*> ControlPlane::Add(Client& client, const std::string& secret,
                                                        int rank, int size,
                                                        absl::Duration timeout) {
  auto member = std::make_unique<Member>(
      Member{client,
             {DeriveSecret(secret, "control"), DeriveSecret(secret, "control's name")},
             DeriveSecret(secret, "control's tag"),
             rank,
             timeout,
             std::vector<Member::Channel>(size)});
  const MutexLock lock(mutex_);
  std::unique_ptr<Member>& entry = members_[{member->tag, rank}];
  if (entry != nullptr) return InvalidArgument("two ranks say they are rank ", rank);
  entry = std::move(member);
  return entry.get();
}

void ControlPlane::StartTicking() {
  const MutexLock lock(mutex_);
  if (!std::exchange(ticking_, true)) Wake();
}

void ControlPlane::Remove(Member& member) {
  MutexLock lock(mutex_);
  while (serving_ == &member) changed_.wait(lock);
  for (int peer = 0; peer < std::ssize(member.channels); ++peer) {
    const Member::Channel channel = member.channels[peer];
    Unbind(member, peer);
    if (channel.connection != nullptr && !channel.connection->proof)
      Write(*channel.connection, Frame::kClose, channel.number);
    if (channel.local == nullptr) continue;
    Unbind(*channel.local, member.rank);
    Post(*channel.local, {Event::Kind::kClosed, member.rank, {}, ChannelClosed()});
  }
  ready_.remove(&member);
  members_.erase({member.tag, member.rank});
  Wake();
}

void ControlPlane::Open(Member& member, int peer, const Place& place) {
  const MutexLock lock(mutex_);
  OpenLocked(member, peer, place);
}

void ControlPlane::OpenLocked(Member& member, int peer, const Place& place) {
  if (member.channels[peer].open || member.channels[peer].connection != nullptr) return;
  if (place.id == id_) {
    const auto found = members_.find({member.tag, peer});
    if (found == members_.end())
      return Post(member, {Event::Kind::kClosed, peer, {}, ChannelClosed()});
    Member& other = *found->second;
    member.channels[peer] = {.local = &other, .open = true};
    other.channels[member.rank] = {.local = &member, .open = true};
    Post(member, {Event::Kind::kOpened, peer});
    return Post(other, {Event::Kind::kOpened, member.rank});
  }
  const absl::StatusOr<Connection*> dialled = Dial(member, place);
  if (!dialled.ok()) return Post(member, {Event::Kind::kClosed, peer, {}, dialled.status()});
  Connection& connection = **dialled;
  const int64_t channel = connection.next_channel++;
  Bind(member, peer, connection, channel);
  if (!connection.proof) Request(connection, channel);
}

absl::StatusOr<ControlPlane::Connection*> ControlPlane::Dial(const Member& member,
                                                             const Place& place) {
  for (Connection& one : connections_) {
    if (!one.broken && one.dialled && one.dialled->id == place.id &&
        one.dialled->address == place.address)
      return &one;
  }
  const bool local = place.address.empty();
  Fd socket;
  if (local) {
    MORI_ASSIGN_OR_RETURN(socket, ConnectLocal(SocketNameOf(place.id)));
  } else {
    MORI_ASSIGN_OR_RETURN(const Address address, Address::Parse(place.address));
    MORI_ASSIGN_OR_RETURN(socket, StartConnectingTcp(address));
  }
  Fd process = local ? WatchPeerProcess(socket) : Fd();
  connections_.push_back({.socket = MessageSocket(std::move(socket)),
                          .local = local,
                          .process = std::move(process),
                          .dialled = place,
                          .dialled_for = member.tag,
                          .connecting = true,
                          .proof = Proof(member.credential)});
  Wake();
  return &connections_.back();
}

void ControlPlane::Bind(Member& member, int peer, Connection& connection, int64_t channel) {
  member.channels[peer] = {&connection, channel};
  connection.channels[channel] = {&member, peer};
  if (connection.local || member.timeout <= connection.timeout) return;
  connection.timeout = member.timeout;
  KeepAlive(connection.socket.socket(), member.timeout);
}

void ControlPlane::Unbind(Member& member, int peer) {
  const Member::Channel channel = std::exchange(member.channels[peer], {});
  if (channel.connection != nullptr) channel.connection->channels.erase(channel.number);
}

void ControlPlane::Request(Connection& connection, int64_t channel) {
  const auto [member, peer] = connection.channels.at(channel);
  Write(connection, Frame::kOpen, channel,
        {WireWriter().String(member->tag).Int(member->rank).Int(peer).Take()});
}

bool ControlPlane::Send(Member& member, int peer, const Payload& payload, bool droppable) {
  const MutexLock lock(mutex_);
  const Member::Channel& channel = member.channels[peer];
  if (!channel.open) return true;
  if (channel.local != nullptr) {
    Post(*channel.local, {Event::Kind::kMessage, member.rank, payload});
    return true;
  }
  // A Unix socket stops being writable when a quarter full. The rest is kept for what must arrive,
  // even if the peer has been stopped and reads it only after this process has ended.
  const MessageSocket& socket = channel.connection->socket;
  pollfd room{.fd = socket.socket().get(), .events = POLLOUT};
  if (droppable && (!socket.flushed() || poll(&room, 1, 0) != 1)) return false;
  Write(*channel.connection, Frame::kData, channel.number, payload);
  return true;
}

void ControlPlane::Write(Connection& connection, Frame frame, int64_t channel,
                         const Payload& payload) {
  const bool was_flushed = connection.socket.flushed();
  connection.socket.Send(
      {absl::StrCat(payload.bytes, WireWriter().Int(channel).Int(static_cast<int>(frame)).Take()),
       connection.local ? payload.fd : nullptr});
  if (was_flushed && !connection.socket.flushed()) Wake();
}

void ControlPlane::Post(Member& member, Event event) {
  member.events.push_back(std::move(event));
  if (std::exchange(member.ready, true)) return;
  ready_.push_back(&member);
  if (ready_.size() == 1 && !on_watcher) Wake();
}

void ControlPlane::CatchUp() {
  MutexLock lock(mutex_);
  // The pass that is under way may have begun too early.
  for (const int64_t wanted = passes_ + 2; passes_ < wanted;) {
    Wake();
    changed_.wait_for(lock, RunningClock::kLookInterval);
  }
}

void ControlPlane::Watch() {
  on_watcher = true;
  for (Deadline tick(kTick);;) {
    WaitAndRead(tick);
    const bool ticks = tick.passed();
    if (ticks) tick = Deadline(kTick);
    ServeClients(ticks);
    const MutexLock lock(mutex_);
    if (stopping_) return;
    connections_.remove_if([](const Connection& one) {
      return one.broken || (one.dialled && one.channels.empty() && (one.proof || one.Drained()));
    });
    ++passes_;
    changed_.notify_all();
  }
}

void ControlPlane::WaitAndRead(Deadline tick) {
  std::vector<pollfd> entries = {{.fd = wake_fd_.get(), .events = POLLIN}};
  // Each with the end of its entries.
  std::vector<std::pair<Listener*, size_t>> listeners;
  std::vector<std::pair<Connection*, size_t>> connections;
  MutexLock lock(mutex_);
  bool timed = ticking_;
  for (auto& [host, listener] : listeners_) {
    timed |= listener.waits_for_tick || listener.gate.deadline().has_value();
    if (!listener.waits_for_tick) listener.gate.AddPollEntries(entries);
    listeners.emplace_back(&listener, entries.size());
  }
  for (Connection& connection : connections_) {
    entries.push_back(connection.socket.PollEntry());
    if (connection.connecting) entries.back().events = POLLOUT;
    if (connection.process.valid())
      entries.push_back({.fd = connection.process.get(), .events = POLLIN});
    connections.emplace_back(&connection, entries.size());
  }
  const int wait = !ready_.empty() ? 0 : timed ? tick.PollMilliseconds() : -1;
  lock.Unlock();
  // poll() refuses more entries than RLIMIT_NOFILE, which a program can lower at any time.
  if (poll(entries.data(), entries.size(), wait) < 0 && errno != EINTR) {
    poll(entries.data(), 1, 1);
    for (pollfd& entry : entries) poll(&entry, 1, 0);
  }
  eventfd_t wakes = 0;
  if (entries[0].revents != 0) eventfd_read(wake_fd_.get(), &wakes);

  size_t next = 1;
  const auto any_ready_up_to = [&](size_t end) {
    return std::any_of(entries.data() + std::exchange(next, end), entries.data() + end,
                       [](const pollfd& entry) { return entry.revents != 0; });
  };
  for (const auto& [listener, end] : listeners) {
    const std::optional<Deadline> due = listener->gate.deadline();
    const bool ready = any_ready_up_to(end);
    if (listener->waits_for_tick ? tick.passed() : ready || (due && due->passed()))
      Admit(*listener);
  }
  lock.Lock();
  for (const auto& [connection, end] : connections) {
    if (!any_ready_up_to(end)) continue;
    absl::Status status = Read(*connection);
    if (connection->process.valid() && entries[end - 1].revents != 0)
      status.Update(ChannelClosed());
    if (!status.ok()) Break(*connection, status);
  }
}

void ControlPlane::Admit(Listener& listener) {
  absl::StatusOr<std::vector<Gate::Admitted>> admitted = listener.gate.Admit();
  listener.waits_for_tick = !admitted.ok();
  const MutexLock lock(mutex_);
  if (!admitted.ok()) {
    for (const auto& [key, member] : members_)
      Post(*member, {Event::Kind::kCannotAccept, -1, {}, admitted.status()});
    return;
  }
  const bool local = listener.address.empty();
  for (Gate::Admitted& one : *admitted) {
    Fd process = local ? WatchPeerProcess(one.socket.socket()) : Fd();
    connections_.push_back({std::move(one.socket), local, std::move(process)});
  }
}

absl::Status ControlPlane::Read(Connection& connection) {
  if (std::exchange(connection.connecting, false) && !connection.local)
    MORI_RETURN_IF_ERROR(ConnectResult(connection.socket.socket(), connection.dialled->address));
  connection.socket.Flush();
  if (connection.proof) {
    MORI_ASSIGN_OR_RETURN(const bool proved, connection.proof->Advance(connection.socket));
    if (!proved) return absl::OkStatus();
    connection.proof.reset();
    for (const auto& [channel, end] : connection.channels) Request(connection, channel);
  }
  while (true) {
    MORI_ASSIGN_OR_RETURN(std::optional<Message> message, connection.socket.Receive());
    if (!message) return absl::OkStatus();
    MORI_RETURN_IF_ERROR(Take(connection, *std::move(message)));
  }
}

absl::Status ControlPlane::Take(Connection& connection, Message message) {
  const size_t size = message.bytes.size() - std::min(message.bytes.size(), kTrailerBytes);
  WireReader trailer(absl::string_view(message.bytes).substr(size));
  const int64_t number = trailer.Int();
  const auto frame = static_cast<Frame>(trailer.Int(0, static_cast<int>(Frame::kClose)));
  MORI_RETURN_IF_ERROR(trailer.Finish("a control message"));
  message.bytes.resize(size);
  if (frame == Frame::kOpen) return Answer(connection, number, message.bytes);
  const auto found = connection.channels.find(number);
  if (found == connection.channels.end()) return absl::OkStatus();  // this side has closed it
  const auto [member, peer] = found->second;
  if (frame == Frame::kClose) {
    Unbind(*member, peer);
    Post(*member, {Event::Kind::kClosed, peer, {}, ChannelClosed()});
  } else if (frame == Frame::kData) {
    Post(*member, {Event::Kind::kMessage, peer, {std::move(message.bytes), std::move(message.fd)}});
  } else if (!std::exchange(member->channels[peer].open, true)) {
    Post(*member, {Event::Kind::kOpened, peer});
  }
  return absl::OkStatus();
}

absl::Status ControlPlane::Answer(Connection& connection, int64_t channel,
                                  absl::string_view request) {
  WireReader reader(request);
  std::string tag = reader.String();
  const int peer = reader.Int(0, kMaxRanks - 1);
  const int rank = reader.Int(0, kMaxRanks - 1);
  MORI_RETURN_IF_ERROR(reader.Finish("a request for a channel"));
  if (connection.dialled || connection.channels.contains(channel))
    return InvalidArgument("a request for a channel is out of turn");
  const auto found = members_.find({std::move(tag), rank});
  if (found == members_.end() || peer == rank || peer >= std::ssize(found->second->channels)) {
    Write(connection, Frame::kClose, channel);
    return absl::OkStatus();
  }
  Member& member = *found->second;
  // Of two ranks that open a channel to each other at once, the lower has its way.
  const Member::Channel& own = member.channels[peer];
  if (own.open || (own.connection != nullptr && rank < peer)) return absl::OkStatus();
  Unbind(member, peer);
  Bind(member, peer, connection, channel);
  member.channels[peer].open = true;
  Write(connection, Frame::kAccept, channel);
  Post(member, {Event::Kind::kOpened, peer});
  return absl::OkStatus();
}

void ControlPlane::Break(Connection& connection, const absl::Status& why) {
  connection.broken = true;
  for (const auto& [number, end] : std::exchange(connection.channels, {})) {
    const bool was_open = std::exchange(end.member->channels[end.peer], {}).open;
    // The connection may have failed for another group's sake, so this one tries its own.
    if (!was_open && end.member->tag != connection.dialled_for) {
      OpenLocked(*end.member, end.peer, *connection.dialled);
    } else {
      Post(*end.member, {Event::Kind::kClosed, end.peer, {}, why});
    }
  }
}

void ControlPlane::ServeClients(bool tick) {
  MutexLock lock(mutex_);
  if (tick) {
    for (const auto& [key, member] : members_) {
      if (!std::exchange(member->ready, true)) ready_.push_back(member.get());
    }
  }
  // Members that become ready meanwhile wait for the next pass, so that the sockets get their turn.
  for (size_t left = ready_.size(); left > 0 && !ready_.empty(); --left) {
    Member& member = *ready_.front();
    ready_.pop_front();
    member.ready = false;
    serving_ = &member;
    std::vector<Event> events = std::exchange(member.events, {});
    lock.Unlock();
    member.client.Serve(std::move(events), tick);
    lock.Lock();
    serving_ = nullptr;
    changed_.notify_all();
  }
}

}  // namespace mori
