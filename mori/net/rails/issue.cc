// How a MultiRail's ops get to its rails and its socket, in an order that keeps signals behind
// data.
#include <cstring>

#include "mori/base/log.h"
#include "mori/net/rails/multi_rail.h"

namespace mori::net {
namespace {

// An op can need a marker that ends a run, a flush, a marker that opens one, itself, and a marker
// at the end of the chain.
constexpr int kMostRequestsOfAnOp = 5;
static_assert(kMostRequestsOfAnOp <= Rail::kLeastDepth);
constexpr int kMaxBouncedSlots = 8;
// Shorter ops are not worth a warning that they are staged.
constexpr int64_t kLongOpBytes = 64 << 10;

bool Writes(const Op& op) { return op.code != OpCode::kGet; }

}  // namespace

MultiRail::Order& MultiRail::OrderOf(const ActiveRail& rail) {
  if (std::ssize(orders_) <= rail.number()) orders_.resize(kMaxRails);
  return orders_[rail.number()];
}

void MultiRail::Admit(Entry entry) {
  entry.serial = next_serial_++;
  issued_.Push(entry);
  has_moved_ = true;
}

// The entry's region must be registered with the rail's NIC.
void MultiRail::Request(Entry entry, ActiveRail& rail, const RemoteKey& key, int64_t offset) {
  const Op& op = entry.op;
  const absl::StatusOr<const Registration*> local = op.region->RegisteredWith(rail.nic());
  if (!local.ok()) return status_.Update(local.status());
  entry.rail = &rail;
  entry.on_rail = rail.Add({.reads = !Writes(op),
                            .is_word = op.code == OpCode::kStore,
                            .local = *local,
                            .local_offset = op.local - op.region->data(),
                            .host_bytes = op.gpu == nullptr ? op.local : nullptr,
                            .remote = &key,
                            .remote_offset = offset,
                            .bytes = op.bytes});
  if (!Writes(op)) OrderOf(rail).last_get = entry.on_rail;
  Admit(entry);
}

// Opens a run of stores that are more than flags, or ends a run. A marker has twice its own serial,
// plus one if it opens a run.
void MultiRail::Mark(ActiveRail& rail, bool opens_run) {
  Order& order = OrderOf(rail);
  if (!rail.nic()->info().ordered || (opens_run ? order.is_in_doubt : !order.is_in_run)) return;
  order.is_in_run = order.is_in_doubt = opens_run;
  const uint64_t marker = 2 * next_serial_ + (opens_run ? 1 : 0);
  std::memcpy(NextCell(), &marker, sizeof(marker));
  Request({{.code = OpCode::kStore, .local = NextCell(), .bytes = 8, .region = &cells_.region()},
           Entry::Role::kMarker},
          rail, rail.markers(), int64_t{8} * rail.number());
}

// Puts a get behind the rail's writes, which is answered only when they are in the peer's memory.
bool MultiRail::Flush(ActiveRail& rail) {
  Order& order = OrderOf(rail);
  // The peer's answer about a failed rail does what a flush would.
  if (order.unflushed == nullptr || rail.state() != ActiveRail::State::kUp) return true;
  if (rail.room() < 2 || issued_.size() + kMostRequestsOfAnOp + kMaxNics > kCells ||
      (!rail.nic()->info().ordered && rail.completed() != rail.added())) {
    return false;
  }
  Mark(rail, /*opens_run=*/false);
  Request({{.code = OpCode::kGet, .local = NextCell(), .bytes = 1, .region = &cells_.region()},
           Entry::Role::kFlush},
          rail, **order.unflushed->keys.at(rail.peer_nic()), order.unflushed_offset);
  rail.PostChain();  // while the key is there
  order.unflushed = nullptr;
  order.has_data = false;
  return true;
}

bool MultiRail::FlushAll() {
  bool all = true;
  for (ActiveRail& rail : rails_.active()) all &= Flush(rail);
  return all;
}

// Whether all that the rails have been given, `except` for one, is in the peer's memory.
bool MultiRail::SettleRails(const ActiveRail* except) {
  bool all = true;
  for (ActiveRail& rail : rails_.active()) {
    if (&rail == except || rail.state() == ActiveRail::State::kProbing) continue;
    all &= Flush(rail) && rail.completed() == rail.added();
  }
  return all;
}

// Gives the socket's op that is complete once its earlier ones have taken effect.
uint64_t MultiRail::QuietSocket() {
  if (last_quiet_ < last_on_socket_) {
    context_.socket.Post({.code = OpCode::kQuiet});
    last_quiet_ = context_.socket.posted();
  }
  return last_quiet_;
}

// Moves the puts before the stores, in the run of both that is next.
void MultiRail::PutDataFirst() {
  group_.clear();
  for (size_t i = 0; i < waiting_.size(); ++i) {
    const OpCode code = waiting_[i].op.code;
    if (code != OpCode::kStore && code != OpCode::kPut && code != OpCode::kPutInline) break;
    group_.push_back(waiting_[i]);
  }
  size_t next = 0;
  for (const bool stores : {false, true}) {
    for (Entry& entry : group_) {
      if ((entry.op.code == OpCode::kStore) != stores) continue;
      entry.is_grouped = true;
      entry.counts = next + 1 == group_.size() ? group_.size() : 0;
      waiting_[next++] = entry;
    }
  }
}

bool MultiRail::MayStore(const Op& store, ActiveRail& rail, const OfferedRegion& region) {
  const uint64_t quiet = QuietSocket();
  const bool elsewhere = SettleRails(&rail) && context_.socket.completed() >= quiet;
  const Order& order = OrderOf(rail);
  const OfferedRegion* const unflushed = order.unflushed.get();
  if (unflushed != nullptr && order.has_data &&
      (unflushed->memory != region.memory || unflushed->needs_flush) && !Flush(rail)) {
    return false;
  }
  // The socket's refusals must have been heeded.
  if (!elsewhere || context_.socket.has_refusals() || rail.completed() < order.last_get)
    return false;
  if (rail.nic()->info().ordered) return true;
  for (size_t i = 0; i < issued_.size(); ++i) {
    const Entry& entry = issued_[i];
    const bool overlaps = entry.op.remote.key == store.remote.key &&
                          entry.op.remote.address / 8 == store.remote.address / 8;
    if (entry.rail == &rail && entry.on_rail > rail.completed() && overlaps) return false;
  }
  return rail.completed() >= order.last_data;
}

MultiRail::Route MultiRail::ChooseRail(const Op& op, std::shared_ptr<const OfferedRegion> region) {
  // A store follows its data, whatever memory that came from.
  const bool stays = current_ != nullptr && current_->state() == ActiveRail::State::kUp &&
                     current_nearest_ == region->nearest &&
                     (op.code == OpCode::kStore ||
                      (current_bytes_ > 0 && (op.gpu == current_gpu_ || op.bytes <= kCellBytes)));
  if (!stays) {
    // The few bytes of a cell say nothing about where the client's traffic comes from.
    if (op.bytes > kCellBytes || op.gpu != nullptr) current_gpu_ = op.gpu;
    const RailSet::Choice choice =
        rails_.Choose(Nearest(context_.options.nics, current_gpu_), region->nearest);
    current_ = choice.rail;
    current_nearest_ = region->nearest;
    current_bytes_ = kMaxOpBytes;
    const std::optional<absl::Duration> patience = context_.options.patience_for_rails;
    if (current_ == nullptr && patience && !without_rails_) without_rails_ = Deadline(*patience);
    if (current_ == nullptr && (choice.is_coming || patience)) return {};
    if (current_ == nullptr) {
      if (!std::exchange(has_warned_, true)) {
        WarnOnce(absl::StrCat("a peer is reached by TCP for now: ", rails_.problem().message()));
      }
      return {Route::Kind::kSocket};
    }
    without_rails_.reset();
  }
  return {Route::Kind::kRail, current_, std::move(region)};
}

// What the NICs cannot do takes the socket, and so does what the peer will refuse.
MultiRail::Route MultiRail::RouteOf(const Op& op) {
  const auto ask = [&](int nic) {
    return Route{keys_.Ask(op.remote, op.bytes, nic) ? Route::Kind::kWait : Route::Kind::kSocket};
  };
  if (op.code == OpCode::kStore && !context_.options.nics[0]->info().keeps_words_whole)
    return {Route::Kind::kSocket};
  std::shared_ptr<const OfferedRegion> region = keys_.Find(op.remote, op.bytes);
  if (region == nullptr) return ask(-1);
  const uint64_t place = op.remote.address - region->start.address + region->misalignment;
  if ((Writes(op) && !region->writable) || (op.code == OpCode::kStore && place % op.bytes != 0))
    return {Route::Kind::kSocket};
  Route route = ChooseRail(op, std::move(region));
  if (route.kind != Route::Kind::kRail) return route;
  const auto key = route.region->keys.find(route.rail->peer_nic());
  if (key == route.region->keys.end()) return ask(route.rail->peer_nic());
  if (key->second.ok()) return route;
  if (!std::exchange(has_warned_, true))
    WarnOnce(absl::StrCat("a region is reached by TCP: ", key->second.status().message()));
  return {Route::Kind::kSocket};
}

// Gives a put or a get a slot, unless the rail's NIC can reach its memory or a cell will do.
bool MultiRail::Bounce(Entry& entry, ActiveRail& rail) {
  Op& op = entry.op;
  if (entry.slot != nullptr) return entry.staging->IsDone(entry.ticket);
  if (op.gpu == nullptr && op.bytes <= kCellBytes) return true;
  const absl::Status refusal = op.region == nullptr
                                   ? absl::NotFoundError("it is not symmetric or registered")
                                   : op.region->RegisteredWith(rail.nic()).status();
  if (refusal.ok()) return true;
  const absl::StatusOr<Staging*> staging = loop_.StagingFor(op.gpu);
  status_.Update(staging.ok() ? (*staging)->status() : staging.status());
  if (!status_.ok() || slots_ == kMaxBouncedSlots || (*staging)->room() == 0) return false;
  entry.slot = (*staging)->Take();
  if (entry.slot == nullptr) return false;
  if (op.gpu != nullptr && op.bytes >= kLongOpBytes)
    WarnOnce(absl::StrCat("GPU memory goes to the NIC through host memory: ", refusal.message()));
  ++slots_;
  entry.staging = *staging;
  entry.is_bounced = true;
  char* const place = Staging::PlaceFor(entry.slot, op.local);
  if (Writes(op)) {
    entry.staging->Copy(place, op.local, op.bytes);
    entry.ticket = entry.staging->ticket();
  } else {
    entry.destination = op.local;
  }
  op.local = place;
  op.region = &entry.staging->RegionOf(entry.slot);
  return entry.staging->IsDone(entry.ticket);
}

bool MultiRail::IssueToRail(Entry& entry, const Route& route) {
  ActiveRail& rail = *route.rail;
  const OfferedRegion& region = *route.region;
  Order& order = OrderOf(rail);
  const bool stores = entry.op.code == OpCode::kStore;
  if (rail.room() < kMostRequestsOfAnOp ||
      (!stores && rail.bytes_in_flight() >= context_.options.rdma.bytes_in_flight)) {
    current_bytes_ = 0;  // another rail may have room
    return false;
  }
  if (stores ? !MayStore(entry.op, rail, region) : !Bounce(entry, rail)) {
    stores_wait_ |= stores;
    return false;
  }
  // A get flushes only the memory that it reads.
  if (Writes(entry.op) && order.unflushed != nullptr && order.unflushed->memory != region.memory &&
      !Flush(rail)) {
    return false;
  }
  const bool is_flag = stores && entry.op.is_flag;
  // Once the peer has seen a flag it may use its data's memory again, so that data is marked first.
  if (!is_flag || (order.has_data && !std::exchange(order.is_in_run, true)))
    Mark(rail, /*opens_run=*/stores && !is_flag);
  order.is_in_run = stores;

  Entry issued = entry;
  Op& op = issued.op;
  if (issued.slot != nullptr) {
    op.gpu = nullptr;
  } else if (op.gpu == nullptr && op.bytes <= kCellBytes) {
    if (Writes(op)) {
      std::memcpy(NextCell(), stores ? reinterpret_cast<char*>(&op.operand) : entry.op.local,
                  op.bytes);
    } else {
      issued.destination = op.local;
    }
    op.local = NextCell();
    op.region = &cells_.region();
    issued.is_bounced = true;
  }
  const auto offset = static_cast<int64_t>(op.remote.address - region.start.address);
  Request(issued, rail, **region.keys.at(rail.peer_nic()), offset);
  const bool is_data = Writes(op) && (!stores || context_.options.strictness != Strictness::kNone);
  if (is_data) order.last_data = rail.added();
  if (Writes(op) && (rail.nic()->info().ordered || region.needs_flush)) {
    order.unflushed = route.region;
    order.unflushed_offset = offset;
    order.has_data |= is_data;
  }
  current_bytes_ -= op.bytes;
  traffic_.nic_bytes += op.bytes;
  return true;
}

bool MultiRail::IssueToSocket(Entry& entry) {
  if (context_.socket.full() || (IsSignal(entry.op.code) && !SettleRails(nullptr)) ||
      (entry.slot != nullptr && !entry.staging->IsDone(entry.ticket))) {
    return false;
  }
  if (entry.slot != nullptr) entry.op.gpu = nullptr;
  context_.socket.Post(entry.op);
  entry.on_socket = last_on_socket_ = context_.socket.posted();
  Admit(entry);
  return true;
}

bool MultiRail::Issue(Entry& entry) {
  Op& op = entry.op;
  if (op.code == OpCode::kPutInline) op.local = entry.inline_bytes.data();
  if (!entry.is_settled && IsSignal(op.code) && has_refused_) Refuse(entry, Verdict::kAfterRefusal);
  if (op.code == OpCode::kQuiet) {
    if (!FlushAll()) return false;
    entry.on_socket = QuietSocket();
  } else if (op.code == OpCode::kFlush) {
    // What a rail has completed has left the machine.
    if (context_.socket.completed() < last_on_socket_ || last_quiet_ < last_on_socket_) {
      context_.socket.Post(op);
      entry.on_socket = context_.socket.posted();
    }
  } else if (!entry.is_settled) {
    const Route route = op.code > OpCode::kStore ? Route{Route::Kind::kSocket} : RouteOf(op);
    if (route.kind == Route::Kind::kWait) return false;
    return route.kind == Route::Kind::kSocket ? IssueToSocket(entry) : IssueToRail(entry, route);
  }
  Admit(entry);
  return true;
}

void MultiRail::IssueAll() {
  const auto has_cells = [&] {
    return status_.ok() && issued_.size() + kMostRequestsOfAnOp + kMaxNics <= kCells;
  };
  for (auto& recalled = keys_.to_return(); !recalled.empty() && has_cells() && FlushAll();) {
    Admit({{.remote = recalled.front()}, Entry::Role::kReturn});
    recalled.pop_front();
  }
  const bool groups = stores_wait_ && context_.options.strictness == Strictness::kNone;
  while (!waiting_.empty() && has_cells()) {
    if (groups && waiting_[0].op.code == OpCode::kStore && !waiting_[0].is_grouped) PutDataFirst();
    if (!Issue(waiting_[0])) break;
    waiting_bytes_ -= waiting_[0].op.bytes;
    waiting_.Drop(1);
  }
  for (ActiveRail& rail : rails_.active()) {
    if (!rail.has_chain()) continue;
    Mark(rail, /*opens_run=*/false);
    rail.PostChain();
  }
}

}  // namespace mori::net
