#include "mori/bootstrap/relay.h"

#include <algorithm>
#include <cstring>

#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori {
namespace {

static_assert(kMaxRanks <= UINT16_MAX);

// No rank is more than two allgathers ahead of another, so older messages have reached all. After
// an alarm that does not hold, and all are kept.
constexpr size_t kRemembered = 3;
constexpr size_t kBatchBytes = 64 << 10;
// A rank that takes this long to accept a channel may be stopped, so further ones are tried.
constexpr absl::Duration kSlowToOpen = absl::Milliseconds(250);
// A rank that refuses a channel may have closed. Its last records get this long to come.
constexpr absl::Duration kTimeForLastRecords = absl::Milliseconds(500);

void AddToBatch(std::list<std::string>& batches, absl::string_view record) {
  if (batches.empty() || batches.back().size() + record.size() > kBatchBytes)
    batches.emplace_back();
  batches.back().append(record.data(), record.size());
}

}  // namespace

Relay::Relay(const Overlay& overlay, int rank, Channels& channels)
    : overlay_(overlay), rank_(rank), channels_(channels), peers_(overlay.size()) {
  for (int peer = 0; peer < overlay.size(); ++peer)
    peers_[peer].is_neighbour = peer != rank && overlay.AreNeighbours(rank, peer);
}

std::string Relay::Record(Type type, int origin, uint64_t number, absl::string_view bytes) {
  const Header header{type, static_cast<uint16_t>(origin), static_cast<uint32_t>(bytes.size()),
                      number};
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&header), sizeof(header)),
                      bytes);
}

void Relay::Remember(Peer& origin, absl::string_view record) const {
  if (alarm_.empty() && origin.latest.size() == kRemembered)
    origin.latest.erase(origin.latest.begin());
  origin.latest.emplace_back(record);
}

void Relay::SendOwn(const Payload& payload, bool droppable) {
  const Payload bare{payload.bytes};
  for (const int peer : open_)
    channels_.Send(peer, overlay_.ShareNode(rank_, peer) ? payload : bare, droppable);
}

void Relay::Broadcast(const Payload& payload) {
  Peer& own = peers_[rank_];
  std::string record = Record(Type::kMessage, rank_, own.messages++, payload.bytes);
  if (overlay_.relays()) Remember(own, record);
  SendOwn({std::move(record), payload.fd, payload.object}, /*droppable=*/false);
}

void Relay::SendOnNode(int to, absl::string_view bytes) {
  channels_.Send(to, {Record(Type::kOnNode, rank_, 0, bytes)}, /*droppable=*/false);
}

void Relay::Notify(absl::string_view bytes) {
  SendOwn({Record(Type::kNotice, rank_, ++peers_[rank_].notices, bytes)}, /*droppable=*/true);
}

void Relay::Alarm(absl::string_view bytes) {
  if (!alarm_.empty()) return;
  alarm_ = Record(Type::kAlarm, rank_, 0, bytes);
  SendOwn({alarm_}, /*droppable=*/false);
}

void Relay::Leave() {
  peers_[rank_].gone = Type::kClosed;  // for a channel that opens after this
  for (const int peer : open_) SendBacklog(peer, /*now=*/true);
  SendOwn({Record(Type::kClosed, rank_)}, /*droppable=*/false);
}

void Relay::OnOpened(int peer) {
  Peer& state = peers_[peer];
  if (state.link == Link::kOpen || state.link == Link::kBroken || state.is_relay) return;
  // A peer that is no neighbour can leave before it knows of this channel, and then sends none of
  // its records by it. So the link is still opening until the peer's first message.
  state.link = state.is_neighbour ? Link::kOpen : Link::kOpening;
  state.due.emplace(kSlowToOpen);
  open_.push_back(peer);
  if (!state.is_neighbour || overlay_.AreRelays(rank_, peer)) MakeRelay(peer);
}

void Relay::OnMessage(int peer, const Payload& payload) {
  if (peers_[peer].link == Link::kOpening && peers_[peer].is_relay) peers_[peer].link = Link::kOpen;
  for (absl::string_view rest = payload.bytes; !rest.empty() && peers_[peer].link == Link::kOpen;) {
    Header header{};
    std::memcpy(&header, rest.data(), std::min(rest.size(), sizeof(header)));
    const size_t size = sizeof(header) + header.size;
    if (size > rest.size() || header.type > Type::kBeMyRelay || header.origin >= peers_.size())
      return OnClosed(peer, InvalidArgument("a message from rank ", peer, " is malformed"));
    if (header.origin != rank_) Take(peer, header, rest.substr(0, size), payload);
    rest.remove_prefix(size);
  }
}

void Relay::Take(int from, const Header& header, absl::string_view record, const Payload& carrier) {
  const int rank = header.origin;
  Peer& origin = peers_[rank];
  const auto bytes = [&] { return std::string(record.substr(sizeof(Header))); };
  const auto counts = [&](bool is_new) {
    return !origin.has_left && (origin.is_neighbour ? from == rank : is_new);
  };
  const bool floods = overlay_.relays() && !origin.gone;
  switch (header.type) {
    case Type::kMessage: {
      const bool is_new = floods && header.number == origin.messages;
      if (is_new) {
        ++origin.messages;
        Remember(origin, record);
        pending_.push_back({from, rank, std::string(record)});
      }
      if (!counts(is_new)) return;
      deliveries_.push_back(
          {Delivery::Kind::kMessage, rank, {bytes(), carrier.fd, carrier.object}});
      return;
    }
    case Type::kOnNode:
      if (counts(false)) deliveries_.push_back({Delivery::Kind::kMessage, rank, {bytes()}});
      return;
    case Type::kNotice: {
      const bool is_new = floods && header.number > origin.notices;
      if (is_new) {
        origin.notices = header.number;
        pending_notices_.push_back({from, rank, std::string(record)});
      }
      if (counts(is_new)) deliveries_.push_back({Delivery::Kind::kNotice, rank, {bytes()}});
      return;
    }
    case Type::kAlarm:
      if (!alarm_.empty()) return;
      alarm_ = std::string(record);
      pending_.push_back({from, rank, alarm_, /*to_all=*/true});
      deliveries_.push_back({Delivery::Kind::kAlarm, rank, {bytes()}});
      return;
    case Type::kClosed:
    case Type::kEnded:
      MarkGone(from, rank, header.type);
      if (counts(true)) DeliverLeaving(rank, header.type);
      return;
    case Type::kBeMyRelay:
      return MakeRelay(from);
  }
}

void Relay::OnClosed(int peer, const absl::Status& why) {
  Peer& state = peers_[peer];
  state.is_relay = false;
  state.backlog.clear();
  std::erase(open_, peer);
  if (state.link == Link::kOpening) {
    // This process's lack of descriptors says nothing about the peer.
    state.link = absl::IsResourceExhausted(why) ? Link::kNone : Link::kRefused;
    state.due.emplace(kTimeForLastRecords);
  }
  if (state.link != Link::kOpen) return;
  state.link = Link::kBroken;
  MarkGone(rank_, peer, Type::kEnded);
  DeliverLeaving(peer, *state.gone, absl::IsUnavailable(why) ? absl::OkStatus() : why);
}

void Relay::MarkGone(int from, int rank, Type how) {
  if (peers_[rank].gone) return;
  peers_[rank].gone = how;
  if (overlay_.relays()) pending_.push_back({from, rank, Record(how, rank)});
}

void Relay::DeliverLeaving(int rank, Type how, const absl::Status& problem) {
  if (std::exchange(peers_[rank].has_left, true)) return;
  const bool closed = how == Type::kClosed;
  deliveries_.push_back(
      {closed ? Delivery::Kind::kClosed : Delivery::Kind::kEnded, rank, {}, problem});
}

void Relay::MakeRelay(int peer) {
  if (std::exchange(peers_[peer].is_relay, true)) return;
  std::list<std::string>& backlog = peers_[peer].backlog;
  if (!alarm_.empty()) AddToBatch(backlog, alarm_);  // first, so that the peer keeps all the rest
  // This rank's own records lead, in case it ends before the last batch has gone.
  for (int i = 0; i < overlay_.size(); ++i) {
    const int rank = (rank_ + i) % overlay_.size();
    if (rank == peer || (rank == rank_ && peers_[peer].is_neighbour)) continue;
    for (const std::string& record : peers_[rank].latest) AddToBatch(backlog, record);
  }
  for (int rank = 0; rank < overlay_.size(); ++rank) {
    if (const std::optional<Type> gone = peers_[rank].gone)
      AddToBatch(backlog, Record(*gone, rank));
  }
  if (!peers_[peer].is_neighbour) AddToBatch(backlog, Record(Type::kBeMyRelay, rank_));
  SendBacklog(peer, /*now=*/true);
}

void Relay::PassNoticesOn() {
  if (pending_notices_.empty()) return;
  for (const int peer : open_) {
    std::list<std::string> batches;
    AddToBatches(pending_notices_, peer, batches);
    for (std::string& batch : batches) channels_.Send(peer, {std::move(batch)}, /*droppable=*/true);
  }
  pending_notices_.clear();
}

void Relay::MendRing() {
  if (!overlay_.relays()) return;
  int found = 0;
  int opening = 0;
  int slow = 0;
  int refused = 0;
  for (int rank = overlay_.Next(rank_); rank != rank_; rank = overlay_.Next(rank)) {
    if (found == kSuccessors || opening + slow == kMostAttempts ||
        found + opening >= kSuccessors + refused)
      return;
    Peer& peer = peers_[rank];
    if (peer.gone) continue;
    if (peer.is_neighbour || peer.link == Link::kOpen) {
      ++found;
      if (peer.is_relay || peer.link != Link::kOpen) continue;
      channels_.Send(rank, {Record(Type::kBeMyRelay, rank_)}, /*droppable=*/false);
      MakeRelay(rank);
    } else if (peer.link == Link::kRefused) {
      ++refused;
      if (!peer.due->passed()) continue;
      // Its word was lost with its relays. Ranks that all close at once must not seem to have died.
      const auto has_ended = [](const Peer& one) { return one.gone == Type::kEnded; };
      const Type how = std::ranges::any_of(peers_, has_ended) ? Type::kEnded : Type::kClosed;
      MarkGone(rank_, rank, how);
      DeliverLeaving(rank, how);
    } else if (peer.link == Link::kOpening) {
      ++(peer.due->passed() ? slow : opening);
    } else {
      ++opening;
      peer.link = Link::kOpening;
      peer.due.emplace(kSlowToOpen);
      channels_.Open(rank);
    }
  }
}

void Relay::AddToBatches(const std::vector<Pending>& records, int peer,
                         std::list<std::string>& batches) const {
  for (const Pending& one : records) {
    if ((one.to_all || peers_[peer].is_relay) && peer != one.from && peer != one.origin)
      AddToBatch(batches, one.record);
  }
}

void Relay::SendBacklog(int peer, bool now) {
  std::list<std::string>& backlog = peers_[peer].backlog;
  while (!backlog.empty() && channels_.Send(peer, {backlog.front()}, /*droppable=*/!now))
    backlog.pop_front();
}

std::vector<Delivery> Relay::Flush() {
  const bool has_alarm = std::ranges::any_of(pending_, &Pending::to_all);
  for (const int peer : open_) {
    if (!has_alarm && !peers_[peer].is_relay) continue;
    AddToBatches(pending_, peer, peers_[peer].backlog);
    SendBacklog(peer, /*now=*/has_alarm);
  }
  pending_.clear();
  return std::exchange(deliveries_, {});
}

}  // namespace mori
