#include "mori/transport/verbs_link.h"

#include "mori/transport/rails.h"
#include "mori/transport/verbs_target.h"

namespace mori::transport {
namespace {

constexpr int64_t kChunkBytes = 512 << 10;
using enum Rail::State;

struct VerbsAccess : RemoteBuffer::Access {
  absl::Status refusal;
  std::vector<RdmaRemoteRegion> regions;  // a region for each of the peer's NICs
};

absl::StatusOr<std::unique_ptr<VerbsAccess>> ReadOffer(const std::string& bytes, int64_t nics) {
  auto access = std::make_unique<VerbsAccess>();
  WireReader offer(bytes);
  const RankError error = offer.Error();
  access->refusal = Annotate({error.code, Quoted(error.message)}, "at the peer");
  while (access->refusal.ok() && std::ssize(access->regions) < nics) {
    MORI_ASSIGN_OR_RETURN(access->regions.emplace_back(), RdmaRemoteRegion::Parse(offer.String()));
  }
  MORI_RETURN_IF_ERROR(offer.Finish("a peer's offer"));
  return access;
}

}  // namespace

absl::StatusOr<std::unique_ptr<VerbsLink>> VerbsLink::Create(const std::string& greeting,
                                                             const Options& options,
                                                             const ControlSender& send_control) {
  using Port = std::optional<RdmaEndpointHandle>;
  WireReader reader(greeting);
  std::vector<Port> peers(reader.Int(0, kMaxNics));
  for (Port& port : peers) {
    if (auto parsed = RdmaEndpointHandle::Parse(reader.String()); parsed.ok())
      port = *std::move(parsed);
  }
  MORI_RETURN_IF_ERROR(reader.Finish("a peer's greeting"));
  std::vector<Port> own;
  for (const Nic& nic : options.nics) {
    const absl::StatusOr<RdmaEndpoint> endpoint = PassiveEndpoint(nic);
    own.push_back(endpoint.ok() ? Port(endpoint->handle()) : std::nullopt);
  }
  auto link = std::make_unique<VerbsLink>();
  link->options_ = options;
  link->peer_nics_ = std::ssize(peers);
  for (const auto& [i, j] : PairPorts(own, peers)) {
    link->rails_
        .emplace_back(static_cast<int>(link->rails_.size()), options.nics[i], i, j, options.depth,
                      send_control)
        .Revive();
  }
  if (link->rails_.empty())
    return absl::FailedPreconditionError(
        "no active port here has a kind of address that one of the peer's has");
  return link;
}

bool VerbsLink::Any(Rail::State state) const {
  return std::ranges::count(rails_, state, &Rail::state) > 0;
}

absl::StatusOr<bool> VerbsLink::Ready() {
  if (Any(kUp) || Any(kAsking) || Any(kProbing)) return Any(kUp);
  return rails_[0].problem();
}

absl::StatusOr<LinkKind> VerbsLink::Reach(Buffer& local, RemoteBuffer& remote) {
  if (!Any(kUp)) {
    for (Rail& rail : rails_) rail.Revive();
    if (!options_.required) return absl::UnimplementedError("");
  }
  if (remote.access == nullptr) {
    MORI_ASSIGN_OR_RETURN(remote.access, ReadOffer(remote.offer, peer_nics_));
  }
  MORI_RETURN_IF_ERROR(static_cast<VerbsAccess&>(*remote.access).refusal);
  MORI_RETURN_IF_ERROR(local.RegisteredWith(options_.nics).status());
  return LinkKind::kVerbs;
}

absl::Status VerbsLink::Take(WireReader& message) {
  Rail& rail = rails_[message.Int<int64_t>(0, std::ssize(rails_) - 1)];
  const std::string handle = message.String();
  const std::string problem = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("an answer about a rail"));
  return rail.Answer(handle, problem, lost_);
}

Rail* VerbsLink::Freest() {
  Rail* best = nullptr;
  for (Rail& rail : rails_) {
    if ((best == nullptr || rail.bytes_in_flight() < best->bytes_in_flight()) && rail.room() > 0)
      best = &rail;
  }
  return best;
}

absl::StatusOr<int64_t> VerbsLink::Post(Rail& rail, const WorkPtr& work, Cursor& cursor,
                                        int64_t most) {
  const Part* const part = cursor.part();
  MORI_ASSIGN_OR_RETURN(const auto regions, part->local->RegisteredWith(options_.nics));
  const RdmaMemoryRegion& local = regions[rail.own_nic()];
  const RdmaRemoteRegion& remote =
      static_cast<VerbsAccess&>(*part->remote->access).regions[rail.peer_nic()];
  Chunk chunk{work, cursor};
  requests_.clear();
  const int pieces = std::max(rail.room(), 1);
  while (cursor.part() == part && chunk.bytes < most && std::ssize(requests_) < pieces) {
    const Piece piece = cursor.Take(most - chunk.bytes);
    requests_.push_back({.op = work->plan->op == Op::kWrite ? RdmaOp::kWrite : RdmaOp::kRead,
                         .local = local.At(piece.local),
                         .remote = remote.At(piece.remote),
                         .bytes = piece.bytes,
                         .signaled = false});
    chunk.bytes += piece.bytes;
  }
  const int64_t bytes = chunk.bytes;
  Hold(*work);
  MORI_RETURN_IF_ERROR(rail.Post(std::move(chunk), requests_));
  return bytes;
}

absl::Status VerbsLink::PostAll() {
  while (!lost_.empty()) {
    Chunk& chunk = lost_.front();
    if (chunk.work != nullptr && chunk.work->status.ok()) {
      Rail* const rail = Freest();
      if (rail == nullptr) return absl::OkStatus();
      MORI_ASSIGN_OR_RETURN(const int64_t bytes, Post(*rail, chunk.work, chunk.start, chunk.bytes));
      ++chunk.work->retries;
      chunk.bytes -= bytes;
      if (chunk.bytes > 0) continue;
    }
    if (chunk.work != nullptr) Release(chunk.work);
    lost_.pop_front();
  }
  while (const WorkPtr work = Next()) {
    Rail* const rail = Freest();
    if (rail == nullptr) break;
    MORI_RETURN_IF_ERROR(Post(*rail, work, work->cursor, kChunkBytes).status());
  }
  return absl::OkStatus();
}

void VerbsLink::GiveAllBack() {
  for (const Chunk& chunk : std::exchange(lost_, {})) {
    if (chunk.work == nullptr) continue;
    GiveBack(chunk.work);
    Release(chunk.work);
  }
  while (const WorkPtr work = Next()) GiveBack(work);
}

absl::StatusOr<Pace> VerbsLink::Progress(int64_t /*slice*/) {
  std::vector<Chunk> done;
  absl::Status status;
  for (Rail& rail : rails_) status.Update(rail.Collect(done));
  for (const Chunk& chunk : done) {
    if (chunk.work != nullptr) Release(chunk.work);
  }
  MORI_RETURN_IF_ERROR(status);
  for (Rail& rail : rails_) {
    for (size_t i = 0; rail.state() == kAsking && i < rail.chunks().size(); ++i) {
      const WorkPtr work = rail.chunks()[i].work;
      if (work != nullptr && !work->status.ok()) Abandon(work);
    }
  }
  if (lost_.empty() && Next() == nullptr) return Pace::kIdle;
  // A rail is tried again only while there is work for it.
  for (Rail& rail : rails_) rail.Revive();
  if (!options_.required && !Any(kUp)) GiveAllBack();
  MORI_RETURN_IF_ERROR(PostAll());
  return Pace::kWaiting;
}

void VerbsLink::AddPollEntries(std::vector<pollfd>& entries) {
  for (const Rail& rail : rails_) rail.AddPollEntry(entries);
}

void VerbsLink::Drop(std::deque<Chunk>& chunks, const WorkPtr& work) {
  for (Chunk& chunk : chunks) {
    if (chunk.work != nullptr && (work == nullptr || chunk.work == work))
      Release(std::exchange(chunk.work, nullptr));
  }
}

// Chunks that a NIC has cannot be cancelled, so they stay. They end within its retry timeout.
void VerbsLink::Abandon(const WorkPtr& work) {
  Drop(lost_, work);
  for (Rail& rail : rails_) {
    if (rail.state() == kAsking) Drop(rail.chunks(), work);
  }
}

void VerbsLink::Close() {
  for (Rail& rail : rails_) {
    rail.Close();
    Drop(rail.chunks(), nullptr);
  }
  Drop(lost_, nullptr);
}

}  // namespace mori::transport
