#include "mori/bootstrap/mesh.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <map>

#include "mori/base/fork.h"
#include "mori/base/gate.h"
#include "mori/base/interfaces.h"
#include "mori/base/interrupt.h"
#include "mori/base/mutex.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/rounds.h"

namespace mori {

struct Mesh::Inbox {
  Fd wake_fd{eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  Mutex mutex;
  std::vector<Delivery> deliveries ABSL_GUARDED_BY(mutex);
};

// What a rank tells the others about itself.
struct Mesh::RankInfo {
  std::string network;
  std::string node_id;
  std::string process;
  std::string name;          // the name of its Unix socket and of its inbox
  std::string nonce;         // rank 0's makes the mesh's secret
  std::string address = {};  // where other nodes reach it
};

namespace {

// The inboxes of this process's ranks, by name.
struct InboxRegistry {
  Mutex mutex;
  std::map<std::string, std::shared_ptr<void>> by_name ABSL_GUARDED_BY(mutex);
};

InboxRegistry& Inboxes() { return PerProcess<InboxRegistry>(); }

// An allgather that fails on every rank if `status` is an error on any.
absl::StatusOr<std::vector<std::string>> GatherIfAllOk(Bootstrap& bootstrap,
                                                       const absl::Status& status,
                                                       absl::string_view bytes,
                                                       absl::Duration timeout) {
  WireWriter writer;
  writer.Int(kWireVersion).Error(ErrorOfRank(bootstrap.rank(), status)).String(bytes);
  absl::StatusOr<std::vector<std::string>> all = bootstrap.AllGather(writer.Take(), timeout);
  if (!all.ok()) return status.ok() ? all.status() : status;
  absl::Status second_hand;
  for (int rank = 0; rank < bootstrap.size(); ++rank) {
    std::string& part = (*all)[rank];
    WireReader reader(part);
    if (reader.Int() != kWireVersion) {
      return absl::FailedPreconditionError("the ranks run different versions of mori's protocol");
    }
    // A rank's own error is reported in preference to what its peers have seen of it.
    const RankError error = reader.Error();
    if (error.rank == rank) return rank == bootstrap.rank() ? status : error.ToStatus();
    second_hand.Update(error.ToStatus());
    std::string contents = reader.String();
    MORI_RETURN_IF_ERROR(reader.Finish("a rank's greeting"));
    part = std::move(contents);
  }
  MORI_RETURN_IF_ERROR(second_hand);
  return all;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Mesh>> Mesh::Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                    const absl::Status& readiness,
                                                    const RankLocation& location) {
  std::unique_ptr<Mesh> mesh(new Mesh(bootstrap.rank(), bootstrap.size()));
  Fd intranode;
  const absl::StatusOr<RankInfo> opened =
      readiness.ok() ? mesh->Open(location, intranode) : readiness;
  const RankInfo mine = opened.value_or(RankInfo{});
  WireWriter writer;
  writer.String(mine.network).String(mine.node_id).String(mine.process);
  writer.String(mine.name).String(mine.nonce);
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                        GatherIfAllOk(bootstrap, opened.status(), writer.Take(), timeout));
  std::vector<RankInfo> infos;
  std::vector<std::string> node_names;
  for (const std::string& bytes : all) {
    WireReader in(bytes);
    infos.push_back({in.String(), in.String(), in.String(), in.String(), in.String()});
    MORI_RETURN_IF_ERROR(in.Finish("a rank's address"));
    node_names.push_back(absl::StrCat(infos.back().network, "/", infos.back().node_id));
  }
  mesh->nodes_ = Nodes(node_names);
  mesh->secret_ = bootstrap.secret().empty()
                      ? infos[0].nonce
                      : DeriveSecret(bootstrap.secret(), absl::StrCat("group ", infos[0].nonce));
  Fd internode;
  if (mesh->nodes_.count() > 1) {
    const absl::StatusOr<std::string> own =
        mesh->OpenToNodes(infos, location.interfaces, internode);
    MORI_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                          GatherIfAllOk(bootstrap, own.status(), own.value_or(""), timeout));
    for (int rank = 0; rank < mesh->size(); ++rank) infos[rank].address = addresses[rank];
  }
  // After this round, every connection has been dialled and only waits to be accepted, so a rank
  // that dies holds up no other.
  MORI_RETURN_IF_ERROR(GatherIfAllOk(bootstrap, mesh->Dial(infos, timeout), "", timeout).status());
  const absl::Status answered = mesh->Answer(std::move(intranode), std::move(internode), timeout);
  MORI_RETURN_IF_ERROR(GatherIfAllOk(bootstrap, answered, "", timeout).status());
  return mesh;
}

absl::StatusOr<Mesh::RankInfo> Mesh::Open(const RankLocation& location, Fd& listener) {
  MORI_RETURN_IF_ERROR(
      CheckRange("the length of the node's id", std::ssize(location.node_id), 0, 64));
  RankInfo info{NetworkId(), location.node_id + location.island};
  MORI_ASSIGN_OR_RETURN(info.process, ProcessId());
  MORI_ASSIGN_OR_RETURN(info.nonce, RandomToken());
  MORI_ASSIGN_OR_RETURN(const std::string random, RandomToken());
  info.name = name_ = absl::StrCat("mori-", random);
  MORI_ASSIGN_OR_RETURN(listener, ListenLocal(name_));
  peers_[rank_].inbox = std::make_shared<Inbox>();
  if (!peers_[rank_].inbox->wake_fd.valid()) return SystemError("eventfd");
  const MutexLock lock(Inboxes().mutex);
  Inboxes().by_name[name_] = peers_[rank_].inbox;
  return info;
}

absl::StatusOr<std::string> Mesh::OpenToNodes(const std::vector<RankInfo>& infos,
                                              const std::string& interfaces, Fd& listener) {
  host_ = "127.0.0.1";
  if (std::ranges::count(infos, infos[0].network, &RankInfo::network) < size()) {
    MORI_ASSIGN_OR_RETURN(host_, HostForMachines(interfaces));
    if (IsLoopback(host_)) {
      return absl::FailedPreconditionError(
          absl::StrCat("the ranks are on several machines, but ", Quoted(HostName()),
                       " has only its loopback interface to offer; see MORI_SOCKET_IFNAME"));
    }
  }
  MORI_ASSIGN_OR_RETURN(listener, ListenTcp({host_, 0}));
  MORI_ASSIGN_OR_RETURN(const uint16_t port, PortOf(listener));
  return Address{host_, port}.ToString();
}

absl::StatusOr<Fd> Mesh::Reach(int peer, const RankInfo& info, absl::Duration timeout) const {
  if (OnThisNode(peer)) {
    absl::StatusOr<Fd> socket = ConnectLocal(info.name);
    if (absl::IsUnavailable(socket.status())) return LostRank(peer, "has ended").ToStatus();
    return socket;
  }
  MORI_ASSIGN_OR_RETURN(const Address address, Address::Parse(info.address));
  absl::StatusOr<Fd> socket = ConnectTcp(address, Deadline(timeout));
  if (socket.ok() || absl::IsResourceExhausted(socket.status())) return socket;
  return LostRank(peer, absl::StrCat("cannot be reached from rank ", rank_,
                                     " (MORI_SOCKET_IFNAME chooses its interface): ",
                                     socket.status().message()))
      .ToStatus();
}

absl::Status Mesh::Dial(const std::vector<RankInfo>& infos, absl::Duration timeout) {
  for (int peer = 0; peer < size(); ++peer) {
    if (infos[peer].process == infos[rank_].process) {
      const MutexLock lock(Inboxes().mutex);
      const auto found = Inboxes().by_name.find(infos[peer].name);
      if (found == Inboxes().by_name.end()) return LostRank(peer, "left").ToStatus();
      peers_[peer].inbox = std::static_pointer_cast<Inbox>(found->second);
    } else if (peer < rank_) {
      MORI_ASSIGN_OR_RETURN(Fd socket, Reach(peer, infos[peer], timeout));
      Attach(peer, MessageSocket(std::move(socket)), timeout);
    }
  }
  return absl::OkStatus();
}

absl::Status Mesh::Answer(Fd intranode, Fd internode, absl::Duration timeout) {
  const Deadline deadline(timeout);
  const std::string secret = DeriveSecret(secret_, "control");
  for (int peer = 0; peer < rank_; ++peer) {
    std::optional<MessageSocket>& connection = peers_[peer].connection;
    if (!connection) continue;
    if (const absl::Status proved = Prove(*connection, {secret}, deadline); !proved.ok()) {
      return absl::IsUnavailable(proved) ? LostRank(peer, "has ended").ToStatus()
                                         : ErrorOfRank(peer, proved).ToStatus();
    }
    connection->Send({WireWriter().Int(rank_).Take()});
  }
  std::list<Gate> gates;
  gates.emplace_back(std::move(intranode), secret);
  if (internode.valid()) gates.emplace_back(std::move(internode), secret);
  for (int peer = rank_ + 1; peer < size(); ++peer) {
    while (!peers_[peer].inbox && !peers_[peer].connection) {
      if (deadline.passed() || Interrupt::Asked())
        return LostRank(peer, "did not connect").ToStatus();
      std::vector<pollfd> entries;
      for (const Gate& gate : gates) gate.AddPollEntries(entries);
      poll(entries.data(), entries.size(), deadline.PollMilliseconds());
      for (Gate& gate : gates) {
        MORI_ASSIGN_OR_RETURN(std::vector<Gate::Admitted> admitted, gate.Admit());
        for (Gate::Admitted& one : admitted) {
          MORI_ASSIGN_OR_RETURN(const Message hello, one.socket.Await(deadline));
          WireReader reader(hello.bytes);
          const int caller = reader.Int(rank_ + 1, size() - 1);
          MORI_RETURN_IF_ERROR(reader.Finish("a rank's number"));
          Attach(caller, std::move(one.socket), timeout);
        }
      }
    }
  }
  return absl::OkStatus();
}

void Mesh::Attach(int rank, MessageSocket connection, absl::Duration timeout) {
  if (OnThisNode(rank)) {
    peers_[rank].process = WatchPeerProcess(connection.socket());
  } else {
    KeepAlive(connection.socket(), timeout);
  }
  peers_[rank].connection = std::move(connection);
}

Mesh::~Mesh() {
  const MutexLock lock(Inboxes().mutex);
  Inboxes().by_name.erase(name_);
}

void Mesh::Send(int to, const Payload& payload, bool droppable) {
  PeerLink& peer = peers_[to];
  if (peer.inbox != nullptr) {
    const MutexLock lock(peer.inbox->mutex);
    if (droppable && std::ssize(peer.inbox->deliveries) > int64_t{4} * size()) return;
    peer.inbox->deliveries.push_back({rank_, OnThisNode(to) ? payload : Payload{payload.bytes}});
    if (peer.inbox->deliveries.size() == 1) eventfd_write(peer.inbox->wake_fd.get(), 1);
    return;
  }
  const MutexLock lock(connections_mutex_);
  if (!peer.connection) return;
  // A Unix socket stops being writable when a quarter full. The rest is kept for what must arrive,
  // even if the peer has been stopped and reads it only after this process has ended.
  if (droppable && !WaitFor(peer.connection->socket(), POLLOUT, Deadline(absl::ZeroDuration())))
    return;
  peer.connection->Send({payload.bytes, OnThisNode(to) ? payload.fd : nullptr});
  if (!peer.connection->flushed()) Interrupt();
}

void Mesh::Interrupt() { eventfd_write(peers_[rank_].inbox->wake_fd.get(), 1); }

std::vector<Delivery> Mesh::Receive(Deadline deadline) {
  Inbox& inbox = *peers_[rank_].inbox;
  std::vector<pollfd> entries = {{.fd = inbox.wake_fd.get(), .events = POLLIN}};
  std::vector<int> connected;
  MutexLock lock(connections_mutex_);
  for (int rank = 0; rank < size(); ++rank) {
    const PeerLink& peer = peers_[rank];
    if (!peer.connection) continue;
    connected.push_back(rank);
    entries.push_back(peer.connection->PollEntry());
    entries.push_back({.fd = peer.process.get(), .events = POLLIN});
  }
  lock.Unlock();
  poll(entries.data(), entries.size(), deadline.PollMilliseconds());

  std::vector<Delivery> deliveries;
  {
    const MutexLock inbox_lock(inbox.mutex);
    eventfd_t wakes = 0;
    eventfd_read(inbox.wake_fd.get(), &wakes);
    deliveries.swap(inbox.deliveries);
  }
  lock.Lock();
  for (size_t i = 0; i < connected.size(); ++i) {
    const bool ended = entries[2 + 2 * i].revents != 0;
    if (ended || entries[1 + 2 * i].revents != 0) Drain(connected[i], ended, deliveries);
  }
  return deliveries;
}

void Mesh::Drain(int rank, bool process_ended, std::vector<Delivery>& deliveries) {
  std::optional<MessageSocket>& connection = peers_[rank].connection;
  while (connection) {
    connection->Flush();
    absl::StatusOr<std::optional<Message>> message = connection->Receive();
    if (message.ok() && message->has_value()) {
      deliveries.push_back({rank, Payload{std::move((*message)->bytes), (*message)->fd}});
      continue;
    }
    if (message.ok() && !process_ended) return;
    const bool lost = message.ok() || !OnThisNode(rank);
    deliveries.push_back({rank, lost ? absl::UnavailableError("") : message.status()});
    connection.reset();
  }
}

}  // namespace mori
