#include "mori/bootstrap/mesh.h"

#include <algorithm>

#include "mori/base/interfaces.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/rounds.h"

namespace mori {
namespace {

// While channels open, the ranks meet at the bootstrap after these times. It names a rank that has
// died or stopped, so that no rank first spends a timeout on that rank's channel.
constexpr absl::Duration kFirstLook = absl::Milliseconds(100);
constexpr absl::Duration kLongestLook = absl::Seconds(1);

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

// What a rank tells the others about itself.
absl::StatusOr<std::string> Greeting(int rank, const RankLocation& location,
                                     const ControlPlane& plane) {
  MORI_RETURN_IF_ERROR(
      CheckRange("the length of the node's id", std::ssize(location.node_id), 0, 64));
  MORI_ASSIGN_OR_RETURN(const std::string nonce, RandomToken());
  WireWriter writer;
  writer.String(NetworkId()).String(location.node_id + location.island).String(plane.id());
  return writer.String(rank == 0 ? nonce : "").Take();
}

}  // namespace

Mesh::Mesh(int rank, Overlay overlay, std::string secret, std::shared_ptr<ControlPlane> plane)
    : rank_(rank),
      overlay_(std::move(overlay)),
      secret_(std::move(secret)),
      plane_(std::move(plane)),
      relay_(overlay_, rank, *this) {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank && overlay_.AreNeighbours(rank, peer)) unopened_[peer] = absl::OkStatus();
  }
}

absl::StatusOr<std::unique_ptr<Mesh>> Mesh::Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                    const absl::Status& readiness,
                                                    const RankLocation& location) {
  const absl::StatusOr<std::shared_ptr<ControlPlane>> plane =
      readiness.ok() ? ControlPlane::Get() : readiness;
  const absl::StatusOr<std::string> own =
      plane.ok() ? Greeting(bootstrap.rank(), location, **plane) : plane.status();
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> greetings,
                        GatherIfAllOk(bootstrap, own.status(), own.value_or(""), timeout));
  MORI_RETURN_IF_ERROR(own.status());
  std::vector<std::string> networks;
  std::vector<std::string> nodes;
  std::vector<std::string> planes;
  std::string nonce;
  for (const std::string& greeting : greetings) {
    WireReader reader(greeting);
    networks.push_back(reader.String());
    nodes.push_back(absl::StrCat(networks.back(), "/", reader.String()));
    planes.push_back(reader.String());
    nonce += reader.String();
    MORI_RETURN_IF_ERROR(reader.Finish("a rank's address"));
  }
  std::string secret =
      bootstrap.secret().empty() ? nonce : DeriveSecret(bootstrap.secret(), "group " + nonce);
  std::unique_ptr<Mesh> mesh(
      new Mesh(bootstrap.rank(), Overlay(Nodes(nodes), planes), std::move(secret), *plane));

  const bool one_machine = std::ranges::count(networks, networks[0]) == mesh->size();
  const absl::StatusOr<std::string> address =
      mesh->Attach(one_machine, location.interfaces, timeout);
  MORI_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                        GatherIfAllOk(bootstrap, address.status(), address.value_or(""), timeout));
  MORI_RETURN_IF_ERROR(address.status());
  std::vector<ControlPlane::Place> places(mesh->size());
  for (int rank = 0; rank < mesh->size(); ++rank)
    places[rank] = {std::move(planes[rank]), mesh->OnThisNode(rank) ? "" : addresses[rank]};
  MORI_RETURN_IF_ERROR(mesh->OpenChannels(bootstrap, std::move(places), timeout));
  (*plane)->StartTicking();
  return mesh;
}

absl::StatusOr<std::string> Mesh::Attach(bool one_machine, const std::string& interfaces,
                                         absl::Duration timeout) {
  if (nodes().count() > 1) host_ = "127.0.0.1";
  if (!one_machine) {
    MORI_ASSIGN_OR_RETURN(host_, HostForMachines(interfaces));
    if (IsLoopback(host_)) {
      return absl::FailedPreconditionError(
          absl::StrCat("the ranks are on several machines, but ", Quoted(HostName()),
                       " has only its loopback interface to offer; see MORI_SOCKET_IFNAME"));
    }
  }
  const MutexLock lock(mutex_);
  MORI_ASSIGN_OR_RETURN(member_, plane_->Add(*this, secret_, rank_, size(), timeout));
  return host_.empty() ? std::string() : plane_->ListenOn(host_);
}

void Mesh::Detach() {
  MutexLock lock(mutex_);
  const std::shared_ptr<ControlPlane> plane = std::exchange(plane_, nullptr);
  ControlPlane::Member* const member = std::exchange(member_, nullptr);
  lock.Unlock();
  if (member != nullptr) plane->Remove(*member);
}

absl::Status Mesh::OpenChannels(Bootstrap& bootstrap, std::vector<ControlPlane::Place> places,
                                absl::Duration timeout) {
  MutexLock lock(mutex_);
  places_ = std::move(places);
  lock.Unlock();
  const Deadline deadline(timeout);
  for (absl::Duration time = kFirstLook;; time = std::min(2 * time, kLongestLook)) {
    const absl::StatusOr<bool> open = AwaitChannels(time, deadline.passed());
    MORI_ASSIGN_OR_RETURN(
        const std::vector<std::string> all,
        GatherIfAllOk(bootstrap, open.status(), open.value_or(false) ? "" : "not yet", timeout));
    if (std::ranges::all_of(all, &std::string::empty)) return absl::OkStatus();
  }
}

absl::StatusOr<bool> Mesh::AwaitChannels(absl::Duration time, bool last_chance) {
  MutexLock lock(mutex_);
  for (const auto& [peer, why] : unopened_) {
    if (overlay_.Opens(rank_, peer)) Open(peer);
  }
  for (const Deadline deadline(time); !unopened_.empty() && set_up_error_.ok();) {
    if (deadline.passed()) break;
    changed_.wait_until(lock, deadline.NextLook());
    lock.Unlock();
    if (Interrupt::Asked()) return absl::AbortedError("it was interrupted");
    lock.Lock();
  }
  if (unopened_.empty()) return true;
  MORI_RETURN_IF_ERROR(set_up_error_);
  for (const auto& [peer, why] : unopened_) {
    if (last_chance && overlay_.Opens(rank_, peer))
      return Unreachable(peer, why.ok() ? absl::DeadlineExceededError("it does not answer") : why);
  }
  return false;
}

absl::Status Mesh::Unreachable(int peer, const absl::Status& why) const {
  if (absl::IsResourceExhausted(why)) return why;
  const char* const hint = OnThisNode(peer)
                               ? "they count as one node, unless MORI_NODE_ID tells them apart"
                               : "MORI_SOCKET_IFNAME chooses its interface";
  return LostRank(peer, absl::StrCat("cannot be reached from rank ", rank_, " (", hint,
                                     "): ", why.message()))
      .ToStatus();
}

void Mesh::Take(const ControlPlane::Event& event) {
  using Kind = ControlPlane::Event::Kind;
  switch (event.kind) {
    case Kind::kMessage:
      return relay_.OnMessage(event.peer, event.payload);
    case Kind::kOpened:
      if (unopened_.erase(event.peer) > 0 && unopened_.empty()) changed_.notify_all();
      return relay_.OnOpened(event.peer);
    case Kind::kClosed:
      if (!unopened_.contains(event.peer)) return relay_.OnClosed(event.peer, event.why);
      unopened_[event.peer] = event.why;
      // A Unix socket whose backlog is full refuses, so it is tried again.
      if (OnThisNode(event.peer) && absl::IsUnavailable(event.why)) return;
      set_up_error_.Update(Unreachable(event.peer, event.why));
      return changed_.notify_all();
    case Kind::kCannotAccept:
      set_up_error_.Update(event.why);
      return changed_.notify_all();
  }
}

void Mesh::Serve(std::vector<ControlPlane::Event> events, bool tick) {
  const MutexLock one_at_a_time(receiver_mutex_);
  MutexLock lock(mutex_);
  if (member_ == nullptr) return;
  for (const ControlPlane::Event& event : events) Take(event);
  if (tick && unopened_.empty()) relay_.MendRing();
  std::vector<Delivery> deliveries = relay_.Flush();
  lock.Unlock();
  events.clear();  // first, so that the receiver can close the descriptors that have come
  for (Delivery& delivery : deliveries) {
    receiver_ == nullptr ? held_.push_back(std::move(delivery))
                         : receiver_->Receive(std::move(delivery));
  }
  if (tick && receiver_ != nullptr) receiver_->Tick();
}

void Mesh::SetReceiver(Receiver* receiver) {
  const MutexLock lock(receiver_mutex_);
  receiver_ = receiver;
  if (receiver == nullptr) return;
  for (Delivery& delivery : std::exchange(held_, {})) receiver->Receive(std::move(delivery));
}

bool Mesh::Send(int peer, const Payload& payload, bool droppable) {
  mutex_.AssumeHeld();
  return member_ == nullptr || plane_->Send(*member_, peer, payload, droppable);
}

void Mesh::Open(int peer) {
  mutex_.AssumeHeld();
  if (member_ != nullptr && !places_.empty()) plane_->Open(*member_, peer, places_[peer]);
}

void Mesh::Broadcast(const Payload& payload) {
  const MutexLock lock(mutex_);
  relay_.Broadcast(payload);
}

void Mesh::SendOnNode(int to, absl::string_view bytes) {
  const MutexLock lock(mutex_);
  relay_.SendOnNode(to, bytes);
}

void Mesh::Notify(absl::string_view bytes) {
  const MutexLock lock(mutex_);
  relay_.Notify(bytes);
}

void Mesh::PassNoticesOn() {
  const MutexLock lock(mutex_);
  relay_.PassNoticesOn();
}

void Mesh::Alarm(absl::string_view bytes) {
  const MutexLock lock(mutex_);
  relay_.Alarm(bytes);
}

void Mesh::CatchUp() {
  MutexLock lock(mutex_);
  const std::shared_ptr<ControlPlane> plane = plane_;
  lock.Unlock();
  if (plane != nullptr) plane->CatchUp();
}

void Mesh::Close() {
  MutexLock lock(mutex_);
  relay_.Leave();
  lock.Unlock();
  Detach();
}

}  // namespace mori
