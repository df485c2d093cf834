// How the Engine's commands complete and fail. commands.cc has their way from the rings.
#include "mori/proxy/engine.h"

#include <algorithm>

#include "mori/bootstrap/rounds.h"
#include "mori/channel/network.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

// A peer's goodbye or failure comes by another connection, and so may be later than this one's end.
constexpr absl::Duration kGrace = absl::Seconds(1);
// Only a ring's oldest command is blamed on a peer, so only this many of a route's holds are noted.
constexpr size_t kMaxNoted = size_t{4} * kMaxRings;

}  // namespace

Engine::Engine(Runtime& runtime, Options options)
    : runtime_(runtime),
      options_(std::move(options)),
      key_(options_.ranks[options_.context.rank].key),
      route_table_(options_.ranks.size() * options_.connections),
      ended_(options_.ranks.size()) {
  rings_.reserve(options_.slots.size());
  for (queue::ProxySlots& ring : options_.slots) rings_.emplace_back(ring);
}

void Engine::Expose(const KeptRegion& kept) {
  kept.region->signalled = &has_news_;
  memory_.Add(kept);
  for (const RankAddress& rank : options_.ranks) {
    for (int index = 0; index < options_.connections && rank.runtime->unbroken > 0; ++index) {
      const std::shared_ptr<SharedConnection> shared = rank.runtime->connections[index].lock();
      if (shared != nullptr && shared->connection != nullptr)
        shared->connection->Offer(*kept.region);
    }
  }
}

void Engine::Release(Route& route, uint64_t completed) {
  for (; !route.holds.empty() && route.holds.front().op <= completed; route.holds.pop_front()) {
    const auto& [op, ticket, kind] = route.holds.front();
    if (ticket.ring == nullptr) continue;
    kind == Hold::Kind::kAnswer ? ticket.ring->Answer(ticket.number)
                                : ticket.ring->Release(ticket.number);
  }
}

void Engine::GiveUp(Route& route, const absl::Status& problem) {
  if (!route.problem.ok()) return;
  if (net::Connection* const connection = route.shared->connection.get()) {
    const Unwatched unwatched;
    connection->Release(Runtime::TagOf(key_));
    connection->Release(Runtime::TagOf(key_) + 1);
  }
  route.problem = problem;
  route.grace = Deadline(kGrace);
}

void Engine::TakeRefusal(const SharedConnection& from, const net::Refusal& refusal) {
  const auto route =
      std::ranges::find(routes_, &from, [](const Route& r) { return r.shared.get(); });
  if (halted_ || route == routes_.end() || !route->problem.ok()) return;
  const int peer = route->peer;
  const auto fail = [&](const auto&... parts) {
    Fail(ErrorOfRank(options_.context.rank, InvalidArgument(parts...)));
  };
  if (refusal.verdict == net::Verdict::kUnknownKey) {
    // Writes to a peer that has closed end without effect, as they do where it is mapped.
    if (refusal.reads) GiveUp(*route, absl::UnavailableError("it has stopped its communicator"));
  } else if (refusal.verdict == net::Verdict::kMisaligned) {
    fail("a kernel accesses a word which is not aligned in rank ", peer, "'s memory");
  } else if (refusal.verdict != net::Verdict::kOutOfRange) {
    Fail(LostRank(peer, absl::StrCat("has lost a rail from rank ", options_.context.rank,
                                     " in the middle of a write that cannot be repeated")));
  } else if (refusal.tag % 2 == 1) {
    fail("rank ", peer, " has dropped the registration that was accessed");
  } else if (refusal.reads) {
    fail("rank ", peer, " is on another node, and has dropped the memory that was read");
  }
}

bool Engine::Judge(Route& route) {
  const int rank = options_.context.rank;
  const int peer = route.peer;
  SharedConnection& shared = *route.shared;
  const bool closed = CpuLane::LoadAcquire(&options_.context.health->closed[peer]) != 0;
  if (route.problem.ok() && shared.connection != nullptr) {
    if (closed || shared.refused.contains(key_)) {
      GiveUp(route, absl::UnavailableError("it has refused a connection"));
    } else {
      runtime_.manager().Dial(shared, key_, [&] {
        return Credential{Runtime::SecretFor(options_.secret, shared.peer->address.id),
                          absl::StrCat(options_.ranks[peer].key)};
      });
    }
  }
  if (shared.connection == nullptr) GiveUp(route, shared.problem);
  if (route.problem.ok()) return true;
  if (const bool ended = ended_[peer]; ended || closed) {
    if (std::ranges::count(route.holds, Hold::Kind::kWrite, &Hold::kind) < std::ssize(route.holds))
      Fail(DepartedRank(peer, ended));
    if (!halted_) Release(route, UINT64_MAX);
    return false;
  }
  if (!absl::IsUnavailable(route.problem)) {
    Fail(ErrorOfRank(absl::IsInvalidArgument(route.problem) ? peer : rank, route.problem));
  } else if (route.grace->passed()) {
    Fail(LostRank(
        peer, absl::StrCat("cannot be reached from rank ", rank, ": ", route.problem.message())));
  }
  return true;
}

void Engine::Publish() {
  for (RingReader& ring : rings_) has_news_ |= ring.Publish();
  if (!std::exchange(has_news_, false)) return;
  for (const int rank : options_.sleepers) CpuLane::Wake(&options_.context.ControlOf(rank)->waker);
}

net::Pace Engine::Complete(bool has_moved) {
  bool has_timer = false;
  bool dials = false;
  for (Route& route : routes_) {
    if (halted_) return net::Pace::kIdle;
    if (route.problem.ok() && !route.holds.empty()) Release(route, route.shared->completed());
    if (!route.shared->has_socket || route.shared->connection == nullptr || !route.problem.ok())
      has_timer |= Judge(route);
    dials |= route.problem.ok() && !route.shared->has_socket;
    // Several routes hold a quiet or a flush, and the blame goes to one that still does.
    for (size_t i = 0; !has_moved && i < std::min(route.holds.size(), kMaxNoted); ++i) {
      if (const Ticket ticket = route.holds[i].ticket; ticket.ring != nullptr)
        ticket.ring->NoteHolder(ticket.number, route.peer);
    }
  }
  if (const absl::Status& shortage = runtime_.manager().shortage(); shortage.ok() || !dials) {
    shortage_.reset();
  } else if (!shortage_) {
    shortage_ = Deadline(options_.patience);
  } else if (shortage_->passed()) {
    Fail(ErrorOfRank(options_.context.rank, shortage));
  }
  if (halted_) return net::Pace::kIdle;
  Publish();
  memory_.RetireThoseDone();
  // A GPU cannot wake the loop.
  if (options_.sleepers.empty()) return net::Pace::kPolling;
  return has_timer ? net::Pace::kWaiting : net::Pace::kIdle;
}

void Engine::Push() {
  Post();
  for (const Route& route : routes_) {
    if (halted_ || route.connection() == nullptr || !route.connection()->has_unsent()) continue;
    const Unwatched unwatched;
    route.connection()->Push(net::kLongSlice);
  }
  Complete(/*has_moved=*/true);
}

bool Engine::has_unsent() const {
  return has_work() || std::ranges::any_of(routes_, [](const Route& route) {
           return route.connection() != nullptr && route.connection()->has_unsent();
         });
}

bool Engine::Settle() {
  Post();
  if (halted_) return true;
  bool settled = !has_commands();
  for (Route& route : routes_) {
    if (!route.problem.ok()) continue;
    PostBarrier(route, net::OpCode::kQuiet, {});
    settled &= route.holds.empty();
  }
  return settled;
}

void Engine::Halt() {
  if (std::exchange(halted_, true)) return;
  for (Route& route : routes_) GiveUp(route, absl::CancelledError(""));
  memory_.Clear();
}

void Engine::Close() {
  Halt();
  routes_.clear();
}

void Engine::Fail(const RankError& error) {
  if (halted_) return;
  Halt();
  failure_ = error;
  has_failed_ = true;
  CpuLane::StoreRelease(&options_.context.health->stop, 1);
  for (const int rank : options_.sleepers) CpuLane::Wake(&options_.context.ControlOf(rank)->waker);
}

net::Traffic Engine::traffic(std::optional<int> peer) const {
  net::Traffic all;
  for (const Route& route : routes_) {
    if (peer.value_or(route.peer) != route.peer) continue;
    all.bytes += route.sent.wire_bytes;
    if (route.shared->connection == nullptr) continue;
    const net::Traffic& now = route.shared->connection->traffic();
    all.nic_bytes += now.nic_bytes - route.before.nic_bytes;
    all.full_sends += now.full_sends - route.before.full_sends;
    all.replays += now.replays - route.before.replays;
  }
  return all;
}

Sent Engine::CountSent() const {
  Sent sent{std::vector<SentCounts>(options_.ranks.size())};
  for (const Route& route : routes_) sent.to[route.peer].Add(route.sent);
  return sent;
}

bool Engine::has_commands() const {
  return !halted_ && std::ranges::any_of(rings_, &RingReader::has_next);
}

uint64_t Engine::CountCompleted() const {
  uint64_t count = 0;
  for (const Route& route : routes_) {
    // Later ops are other communicators'.
    if (!route.holds.empty()) count += std::min(route.shared->completed(), route.holds.back().op);
  }
  return count;
}

int64_t Engine::CountConnections() const {
  int64_t count = 0;
  for (const RankAddress& rank : options_.ranks) count += rank.runtime->unbroken;
  return count;
}

}  // namespace mori::proxy
