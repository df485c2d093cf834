#include "mori/proxy/switchboard.h"

#include <sys/eventfd.h>

#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"

namespace mori::proxy {
namespace {

// The ranks have reached each other before, so a call takes one round trip, or one more second for
// each packet that is lost.
constexpr absl::Duration kTimeToDial = absl::Seconds(4);
constexpr int kSpareDescriptors = 8;

}  // namespace

absl::StatusOr<Switchboard> Switchboard::Open(int rank, int lines, const std::string& host,
                                              absl::Duration patience) {
  MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp({host, 0}));
  MORI_ASSIGN_OR_RETURN(const uint16_t port, PortOf(listener));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  Switchboard switchboard(rank, lines, Gate(std::move(listener), token),
                          WireWriter().String(host).Int(port).String(token).Take(), patience);
  for (int i = 0; i < kSpareDescriptors; ++i)
    switchboard.spares_.emplace_back(eventfd(0, EFD_CLOEXEC));
  return switchboard;
}

bool Switchboard::OutlastShortage(const absl::Status& status) {
  if (!absl::IsResourceExhausted(status)) return false;
  if (!shortage_) shortage_ = Deadline(patience_);
  if (!spares_.empty()) spares_.pop_back();
  return !shortage_->passed();
}

absl::Status Switchboard::Introduce(const std::vector<std::string>& cards) {
  for (const std::string& card : cards) {
    WireReader in(card);
    peers_.push_back({{in.String(), in.Int<uint16_t>(1, UINT16_MAX)}, in.String()});
    MORI_RETURN_IF_ERROR(in.Finish("a rank's address"));
  }
  return absl::OkStatus();
}

void Switchboard::Call(Line line) {
  absl::StatusOr<Fd> socket = ConnectTcp(peers_[line.peer].address, Deadline(kTimeToDial));
  if (OutlastShortage(socket.status())) return postponed_.push_back(line);
  if (!socket.ok()) return events_.push_back({Event::Kind::kDialed, line, socket.status()});
  pending_.push_back({MessageSocket(*std::move(socket)), line, Proof({peers_[line.peer].token})});
  if (Advance(pending_.back())) pending_.pop_back();
}

bool Switchboard::Advance(Pending& pending) {
  using enum Event::Kind;
  if (pending.dialed) {
    const Line line = *pending.dialed;
    const absl::StatusOr<bool> proved = pending.proof->Advance(pending.connection);
    if (proved.ok() && !*proved) return false;
    if (proved.ok()) pending.connection.Send({WireWriter().Int(rank_).Int(line.index).Take()});
    if (!proved.ok()) {
      events_.push_back({kDialed, line, absl::UnavailableError("it has refused a connection")});
    } else if (line.peer >= rank_) {
      events_.push_back({kDialed, line, std::move(pending.connection)});
    }
    return true;
  }
  const absl::StatusOr<std::optional<Message>> message = pending.connection.Receive(1024);
  if (!message.ok() || !message->has_value()) return !message.ok();
  WireReader hello((*message)->bytes);
  const Line line{hello.Int(0, static_cast<int>(peers_.size()) - 1), hello.Int(0, lines_ - 1)};
  if (!hello.Finish("a rank's number").ok()) return true;
  if (line.peer > rank_) {
    events_.push_back({kKnock, line});
  } else {
    events_.push_back({kAnswered, line, std::move(pending.connection)});
  }
  return true;
}

std::vector<Switchboard::Event> Switchboard::Progress() {
  for (const Line line : std::exchange(postponed_, {})) Call(line);
  absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate_.Admit();
  if (admitted.ok()) {
    for (Gate::Admitted& client : *admitted) pending_.push_back({std::move(client.socket), {}});
    if (postponed_.empty()) shortage_.reset();
  } else if (!OutlastShortage(admitted.status())) {
    events_.push_back({Event::Kind::kDialed, {rank_, 0}, admitted.status()});
  }
  pending_.remove_if([this](Pending& pending) { return Advance(pending); });
  return std::exchange(events_, {});
}

void Switchboard::AddPollEntries(std::vector<pollfd>& entries) const {
  gate_.AddPollEntries(entries);
  for (const Pending& pending : pending_) entries.push_back(pending.connection.PollEntry());
}

}  // namespace mori::proxy
