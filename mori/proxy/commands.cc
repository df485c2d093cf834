// The Engine's way from a ring's commands to ops. engine.cc has their completion and failure.
#include "mori/channel/network.h"
#include "mori/proxy/engine.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

using net::OpCode;
using queue::ProxyCommand;
using queue::ProxyOp;

static_assert(ProxyCommand::kInlineBytes == net::kMaxInlineBytes);

// Slots go back to the lanes this often, so that the lanes can fill a ring while it is being
// emptied.
constexpr uint64_t kFreedTogether = 128;

bool IsBarePut(queue::ProxyHeader header) {
  return header.op == ProxyOp::kPutInline && header.atomic == AtomicOp{};
}

}  // namespace

[[gnu::noinline]] Engine::Route& Engine::AddRoute(int peer, int index) {
  const auto shared = runtime_.manager().ConnectionTo(options_.ranks[peer].runtime, index);
  return routes_.emplace_back(peer, index, options_.ranks[peer].key, shared,
                              shared->connection->traffic());
}

inline Engine::Route& Engine::RouteTo(int peer, int index) {
  Route*& route = route_table_[peer * options_.connections + index];
  if (route == nullptr) [[unlikely]]
    route = &AddRoute(peer, index);
  return *route;
}

// The tag's low bit says that the memory is a registration, whose loss is an error.
inline void Engine::Aim(net::Op& op, const Route& route, uint64_t address) const {
  op.remote.key = route.key;
  op.remote.address = address & ~Network::kRegistered;
  op.tag = Runtime::TagOf(key_) + ((address & Network::kRegistered) != 0 ? 1 : 0);
}

net::Op Engine::OpFor(const Route& route, uint64_t address) const {
  net::Op op;
  Aim(op, route, address);
  return op;
}

// Gives the op's number. On a route with a problem, the op goes nowhere and never completes.
inline uint64_t Engine::Send(Route& route, const net::Op& op) {
  net::Connection* const connection = route.connection();
  if (connection == nullptr) return UINT64_MAX;
  const int64_t before = connection->traffic().bytes;
  connection->Post(op);
  route.sent.wire_bytes += connection->traffic().bytes - before;
  return connection->posted();
}

void Engine::AddHold(Route& route, Hold hold) {
  if (hold.ticket.ring != nullptr) hold.ticket.ring->Hold(hold.ticket.number, route.peer);
  route.holds.push_back(hold);
}

void Engine::PostWord(Route& route, net::Op op) {
  op.is_flag = op.code == OpCode::kStore && memory_.HasOnlyFlags(op.remote.address);
  Send(route, op);
  ++route.sent.flag_words;
}

// A long transfer may take several turns. Returns whether all of it has been posted.
bool Engine::PostTransfer(RingReader& ring, queue::ProxyHeader header, Route& route, net::Op& op) {
  const ProxyCommand& command = ring.next();
  char* const local = reinterpret_cast<char*>(command.words[0]);
  const auto bytes = static_cast<int64_t>(command.words[1]);
  const net::RemoteAddress remote = op.remote;
  op.code = header.op == ProxyOp::kPut ? OpCode::kPut : OpCode::kGet;
  op.gpu = header.on_host ? nullptr : runtime_.gpu();
  op.region = memory_.Holding(local, bytes);
  const Unwatched unwatched;
  uint64_t last = 0;
  for (int64_t& done = ring.posted_bytes(); done < bytes; done += op.bytes) {
    if (route.is_full()) return false;
    op.local = local + done;
    op.remote = remote + done;
    op.bytes = std::min(bytes - done, net::kMaxOpBytes);
    last = Send(route, op);
    if (op.code == OpCode::kPut) route.quiet.is_due = route.flush.is_due = true;
  }
  ++(op.code == OpCode::kPut ? route.sent.puts : route.sent.gets);
  (op.code == OpCode::kPut ? route.sent.put_bytes : route.sent.get_bytes) += bytes;
  AddHold(route,
          {last, ring.Take(), op.code == OpCode::kPut ? Hold::Kind::kWrite : Hold::Kind::kRead});
  return true;
}

// Posts the next command, an inline put, and if it has no signal those like it that follow it to
// the same peer. Gives their number, which is at most `most`.
inline uint64_t Engine::PostInline(RingReader& ring, const queue::ProxyHeader first, Route& route,
                                   uint64_t most) {
  route.quiet.is_due = route.flush.is_due = true;
  net::Connection* const connection = route.connection();
  if (connection == nullptr) {
    ring.Take();
    return 1;
  }
  const int64_t before = connection->traffic().bytes;
  net::Op put{OpCode::kPutInline};
  uint64_t count = 0;
  int64_t bytes = 0;
  queue::ProxyHeader header = first;
  do {
    ProxyCommand& command = ring.next();
    Aim(put, route, command.address);
    put.local = reinterpret_cast<char*>(command.words);
    put.bytes = header.bytes;
    bytes += header.bytes;
    connection->Post(put);
    ring.Take();
  } while (++count < most && !connection->full() && ring.Peek(header) && IsBarePut(header) &&
           header.peer == first.peer);
  route.sent.puts += static_cast<int64_t>(count);
  route.sent.put_bytes += bytes;
  route.sent.wire_bytes += connection->traffic().bytes - before;
  return count;
}

// Returns false if the command has to wait for room.
[[gnu::noinline]] bool Engine::PostCommand(RingReader& ring, queue::ProxyHeader header,
                                           Route& route) {
  ProxyCommand& command = ring.next();
  net::Op op = OpFor(route, command.address);
  op.local = reinterpret_cast<char*>(command.words);
  op.bytes = header.bytes;
  if (header.op == ProxyOp::kPutInline) {
    PostInline(ring, header, route, 1);
  } else if (header.op == ProxyOp::kPut || header.op == ProxyOp::kGet) {
    if (!PostTransfer(ring, header, route, op)) return false;
    if (header.op == ProxyOp::kGet) return true;
  } else {
    op.atomic = header.atomic;
    op.operand = command.words[0];
    op.expected = command.words[1];
    if (header.op == ProxyOp::kFetch || header.op == ProxyOp::kGetInline) {
      op.code = header.op == ProxyOp::kFetch ? OpCode::kFetch : OpCode::kGet;
      AddHold(route, {Send(route, op), ring.Take(), Hold::Kind::kAnswer});
      ++route.sent.gets;
      route.sent.get_bytes += header.bytes;
      return true;
    }
    op.code = header.op == ProxyOp::kStore ? OpCode::kStore : OpCode::kAtomic;
    PostWord(route, op);
    ring.Take();
  }
  if (header.op <= ProxyOp::kPutInline && header.atomic != AtomicOp{}) {
    net::Op signal = OpFor(route, command.words[ProxyCommand::kSignalAddress]);
    signal.code = header.atomic == AtomicOp::kSwap ? OpCode::kStore : OpCode::kAtomic;
    signal.atomic = header.atomic;
    signal.bytes = sizeof(uint64_t);
    signal.operand = command.words[ProxyCommand::kSignalValue];
    PostWord(route, signal);
  }
  route.quiet.is_due = route.flush.is_due = true;
  return true;
}

// Holds `ticket` until a kQuiet or a kFlush behind the route's writes has completed.
void Engine::PostBarrier(Route& route, OpCode code, Ticket ticket) {
  Barrier& barrier = code == OpCode::kQuiet ? route.quiet : route.flush;
  if (std::exchange(barrier.is_due, false)) {
    barrier.op = Send(route, {.code = code, .tag = Runtime::TagOf(key_)});
    if (code == OpCode::kQuiet) ++route.sent.quiets;
  }
  if (barrier.op > route.shared->completed() && (ticket.ring != nullptr || route.holds.empty()))
    AddHold(route, {barrier.op, ticket, Hold::Kind::kWrite});
}

bool Engine::PostFrom(RingReader& ring, int index) {
  uint64_t taken = 0;
  for (queue::ProxyHeader header{}; taken < queue::ProxySlots::kDepth && ring.Peek(header);) {
    if (header.op == ProxyOp::kQuiet || header.op == ProxyOp::kFlush) {
      const Ticket ticket = ring.Take();
      for (Route& route : routes_) {
        if (route.index == index)
          PostBarrier(route, header.op == ProxyOp::kQuiet ? OpCode::kQuiet : OpCode::kFlush,
                      ticket);
      }
    } else if (Route& route = RouteTo(header.peer, index); IsBarePut(header) && !route.is_full()) {
      taken += PostInline(ring, header, route, kFreedTogether - taken % kFreedTogether) - 1;
    } else if (route.is_full() || !PostCommand(ring, header, route)) {
      ring.Blame(header.peer);
      break;
    }
    if (++taken % kFreedTogether == 0) has_news_ |= ring.Publish();
  }
  return taken > 0;
}

bool Engine::Post() {
  // After `stop`, a rank may have left a wait, and its caller may be taking memory back.
  if (CpuLane::LoadAcquire(&options_.context.health->stop) != 0) Halt();
  if (halted_) return false;
  bool took = false;
  for (int i = 0; i < std::ssize(rings_); ++i)
    took |= PostFrom(rings_[i], i % options_.connections);
  return took;
}

bool Engine::has_work() const {
  return !halted_ && std::ranges::any_of(rings_, [&](const RingReader& ring) {
    queue::ProxyHeader header{};
    if (!ring.Peek(header)) return ring.has_released();
    const int index = static_cast<int>(&ring - rings_.data()) % options_.connections;
    const Route* const route = route_table_[header.peer * options_.connections + index];
    return route == nullptr || !route->is_full() || ring.has_released();
  });
}

void Engine::FlushAnswers() {
  for (int peer = 0; peer < std::ssize(options_.ranks) && !halted_; ++peer) {
    for (int index = 0; index < options_.connections; ++index) {
      const std::shared_ptr<SharedConnection> shared =
          options_.ranks[peer].runtime->connections[index].lock();
      if (shared == nullptr || shared->connection == nullptr || !shared->has_socket ||
          !shared->connection->has_unsent()) {
        continue;
      }
      Route& route = RouteTo(peer, index);
      AddHold(route, {Send(route, {.code = net::OpCode::kFlush}), {}, Hold::Kind::kWrite});
    }
  }
}

void Engine::Probe(int peer) {
  for (int index = 0; index < options_.connections; ++index) {
    Route& route = RouteTo(peer, index);
    net::Op get = OpFor(route, kProbeAddress);
    get.code = OpCode::kGet;
    get.local = reinterpret_cast<char*>(&probed_);
    get.bytes = sizeof(probed_);
    AddHold(route, {Send(route, get), {}, Hold::Kind::kRead});
    route.sent.wire_bytes = 0;
  }
}

}  // namespace mori::proxy
