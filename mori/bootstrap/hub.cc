#include "mori/bootstrap/hub.h"

#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <memory>

#include "absl/strings/strip.h"
#include "mori/base/gate.h"
#include "mori/base/interfaces.h"
#include "mori/base/portable.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/rounds.h"

namespace mori {
namespace {

// After an error, ranks that are still starting get this long to come and hear it.
constexpr absl::Duration kTimeToHear = absl::Milliseconds(1500);
constexpr absl::Duration kLongestAbsence = absl::Seconds(2);  // between a visitor's requests
// After an error, how long the ranks of the hub's process wait for a visitor to come and hear it.
constexpr absl::Duration kTimeToFetchAnError = absl::Seconds(10);
// While the hub has this many connections to visitors and to clients that have not asked yet, it
// admits no more.
constexpr int kMostPassing = 128;

absl::Duration RunningTime() { return absl::FromChrono(RunningClock::Now()); }

bool IsTcp(const Fd& socket) {
  int family = AF_UNIX;
  socklen_t size = sizeof(family);
  getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &family, &size);
  return family != AF_UNIX;
}

class Hub {
 public:
  Hub(Fd listener, std::optional<Address> bound, const std::string& token, std::string process)
      : gate_(std::in_place, std::move(listener), token),
        door_address_(std::move(bound)),
        token_(token),
        process_(std::move(process)) {}

  void Serve() {
    while (gate_ || !clients_.empty() || fetching_) {
      Wait();
      Admit(gate_);
      Admit(door_);
      clients_.remove_if([this](Client& client) { return !Read(client); });
      if (!error_) Decide();
      if (error_) StopListeningOnceAllHaveCome();
      Reply();
      clients_.remove_if([](const Client& client) {
        return client.visits && client.unanswered == 0 && client.connection.flushed();
      });
    }
  }

 private:
  struct Client {
    MessageSocket connection;
    bool is_new;  // whether it came by the first listener, and has not asked yet
    int rank = -1;
    bool in_this_process = false;
    bool visits = false;
    int unanswered = 0;
  };
  struct Seat {
    std::string caller;  // empty until the rank has joined
    int64_t rounds = 0;  // that it has asked for
    bool away = false;   // whether it is a visitor that is to come back for an answer
    absl::Duration asked_at;
  };

  bool Crowded() const {
    return std::ranges::count_if(clients_, [](const Client& client) {
             return client.visits || client.rank < 0;
           }) >= kMostPassing;
  }

  void Wait() {
    std::vector<pollfd> entries;
    std::optional<Deadline> next = deadline_ ? deadline_ : fetching_;
    for (const std::optional<Gate>* gate : {&gate_, &door_}) {
      if (!*gate || Crowded()) continue;
      (*gate)->AddPollEntries(entries);
      if (!next) next = (*gate)->deadline();
    }
    for (const Client& client : clients_) entries.push_back(client.connection.PollEntry());
    poll(entries.data(), entries.size(), next ? next->PollMilliseconds() : -1);
  }

  void Admit(std::optional<Gate>& gate) {
    if (!gate || Crowded()) return;
    absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate->Admit();
    if (!admitted.ok()) {
      gate.reset();
      return Fail({admitted.status().code(), -1, std::string(admitted.status().message())});
    }
    for (Gate::Admitted& one : *admitted)
      clients_.push_back({std::move(one.socket), &gate == &gate_});
  }

  // Returns false when the client has gone.
  bool Read(Client& client) {
    client.connection.Flush();
    while (true) {
      const absl::StatusOr<std::optional<Message>> message = client.connection.Receive();
      if (!message.ok()) break;
      if (!message->has_value()) return true;
      ++client.unanswered;
      if (const absl::Status status = Take(client, (*message)->bytes); !status.ok()) {
        Fail({status.code(), -1, std::string(status.message())});
      }
    }
    if (client.rank >= 0 && !client.visits) {
      rounds_->Leave(client.rank);
      if (client.unanswered > 0) Fail(LostRank(client.rank, "left before the ranks met"));
    }
    return false;
  }

  absl::Status Take(Client& client, const std::string& message) {
    MORI_ASSIGN_OR_RETURN(HubRequest request, HubRequest::Read(message));
    const int rank = request.rank;
    client.in_this_process = request.process == process_;
    if (std::exchange(client.is_new, false)) ++arrivals_;
    expected_ = Max(expected_, request.size);
    if (!rounds_) rounds_.emplace(request.size), seats_.resize(request.size);
    if (request.size != std::ssize(seats_)) {
      return InvalidArgument("the ranks disagree about the number of ranks: rank ", rank, " has ",
                             request.size, ", and an earlier one has ", seats_.size());
    }
    Seat& seat = seats_[rank];
    if (seat.caller.empty()) seat.caller = request.caller;
    if (seat.caller != request.caller || (client.rank >= 0 && client.rank != rank))
      return InvalidArgument("two ranks say they are rank ", rank);
    client.rank = rank;
    client.visits = rank >= kFirstVisitor && door_address_ && !client.in_this_process;
    if (client.visits) MORI_RETURN_IF_ERROR(OpenDoor());
    if (request.round < seat.rounds) return absl::OkStatus();
    ++seat.rounds;
    seat.asked_at = RunningTime();
    rounds_->Add(rank, std::move(request.bytes));
    if (!deadline_ || Deadline(request.timeout) < *deadline_) {
      deadline_.emplace(request.timeout);
      timeout_ = request.timeout;
      round_ends_ = seat.asked_at + timeout_;
    }
    return absl::OkStatus();
  }

  // Visitors come back to another port, so that the first is free for a new meeting.
  absl::Status OpenDoor() {
    if (door_) return absl::OkStatus();
    MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp({door_address_->host, 0}));
    MORI_ASSIGN_OR_RETURN(door_address_->port, PortOf(listener));
    door_.emplace(std::move(listener), token_);
    return absl::OkStatus();
  }

  bool HasResult(const Seat& seat) const { return completed_ > 0 && seat.rounds == completed_; }

  void Decide() {
    if (!deadline_ || !rounds_) return;
    if (!rounds_->Decided() && !deadline_->passed()) return;
    if (const std::optional<int> missing = rounds_->Missing()) {
      if (rounds_->HasLeft(*missing)) return Fail(LostRank(*missing, "left before the ranks met"));
      // A visitor that has not fetched the last result may be why this process's ranks are late.
      const auto absent = std::ranges::find_if(
          seats_, [this](const Seat& seat) { return seat.away && HasResult(seat); });
      return Fail(LateRank(absent == seats_.end() ? *missing : absent - seats_.begin(), timeout_));
    }
    // Stop listening before any rank hears back, so that none can reach this hub for a new meeting.
    gate_.reset();
    deadline_.reset();
    result_ = HubReply{rounds_->Take()}.Write();
    ++completed_;
    StartFetching();
  }

  void Fail(const RankError& error) {
    if (error_) return;
    error_ = WireWriter().Error(error).Take();
    if (!deadline_ || Deadline(kTimeToHear) < *deadline_) deadline_.emplace(kTimeToHear);
    StartFetching();
  }

  void StartFetching() {
    const absl::Duration left = round_ends_ + kTimeToHear - RunningTime();
    if (door_) fetching_.emplace(error_ ? std::min(left, kTimeToFetchAnError) : left);
  }

  void StopListeningOnceAllHaveCome() {
    if (deadline_ && !deadline_->passed() && arrivals_ < expected_) return;
    gate_.reset();
    deadline_.reset();
  }

  // A visitor comes more rarely the longer it has waited, but in time to hear of a timeout.
  std::string ComeAgain(const Client& client) const {
    const absl::Duration now = RunningTime();
    const absl::Duration patient = std::clamp((now - seats_[client.rank].asked_at) / 4,
                                              seats_.size() * kVisitorSpacing, kLongestAbsence);
    const absl::Duration latest =
        std::max(round_ends_ - now, absl::ZeroDuration()) + client.rank * kVisitorSpacing;
    // The visitor may have come through a service that forwards only the first port.
    const Address own = BoundAddress(client.connection.socket()).value_or(Address{});
    const std::string host(absl::StripPrefix(own.host, "::ffff:"));
    return HubReply{
        {}, {IsLoopback(host) ? "" : host, door_address_->port}, std::min(patient, latest)}
        .Write();
  }

  void Answer(Client& client) {
    Seat* const seat = client.rank < 0 ? nullptr : &seats_[client.rank];
    const bool has_result = seat != nullptr && HasResult(*seat);
    if (!has_result && !error_ && !client.visits) return;
    // A visitor's first reply must tell it of the door.
    const bool later =
        client.visits && !error_ && (!has_result || (completed_ == 1 && !seat->away));
    client.connection.Send({later ? ComeAgain(client) : has_result ? result_ : *error_});
    --client.unanswered;
    if (seat != nullptr) seat->away = later;
  }

  // Ranks in this process hear last, since they may end it, and the hub with it.
  void Reply() {
    for (Client& client : clients_) {
      if (!client.in_this_process && client.unanswered > 0) Answer(client);
    }
    const auto owed = [this](const Seat& seat) { return seat.away && (error_ || HasResult(seat)); };
    if (fetching_ && (fetching_->passed() || std::ranges::none_of(seats_, owed))) fetching_.reset();
    if (gate_ || fetching_ ||
        !std::ranges::all_of(clients_, &MessageSocket::flushed, &Client::connection))
      return;
    for (Client& client : clients_) {
      if (client.in_this_process && client.unanswered > 0) Answer(client);
    }
  }

  std::optional<Gate> gate_;
  std::optional<Gate> door_;             // where visitors come back
  std::optional<Address> door_address_;  // nothing on a Unix socket, which has no visitors
  std::string token_;
  std::string process_;
  std::list<Client> clients_;
  std::optional<Rounds<std::string>> rounds_;
  std::vector<Seat> seats_;  // by rank
  int arrivals_ = 0;
  int expected_ = 0;
  // The earliest deadline of this round's requests. After an error, when to stop listening.
  std::optional<Deadline> deadline_;
  absl::Duration timeout_;
  absl::Duration round_ends_;  // that deadline, as a RunningTime()
  int64_t completed_ = 0;
  std::string result_;                // the reply of the last complete round
  std::optional<std::string> error_;  // the reply to every later request
  std::optional<Deadline> fetching_;  // while visitors are yet to come for a result or an error
};

}  // namespace

absl::StatusOr<HubRequest> HubRequest::Read(absl::string_view message) {
  WireReader reader(message);
  const int rank = reader.Int(0, kMaxRanks - 1);
  HubRequest request{rank,
                     reader.Int(rank + 1, kMaxRanks),
                     reader.Int<int64_t>(0, INT64_MAX),
                     absl::Nanoseconds(reader.Int<int64_t>(1, INT64_MAX)),
                     reader.String(),
                     reader.String(),
                     reader.String()};
  MORI_RETURN_IF_ERROR(reader.Finish("a rank's request"));
  return request;
}

std::string HubRequest::Write() const {
  WireWriter writer;
  writer.Int(rank).Int(size).Int(round).Int(absl::ToInt64Nanoseconds(timeout));
  return writer.String(process).String(caller).String(bytes).Take();
}

absl::StatusOr<HubReply> HubReply::Read(absl::string_view message, int size) {
  WireReader reader(message);
  MORI_RETURN_IF_ERROR(reader.Error().ToStatus());
  HubReply reply;
  reply.all.resize(reader.Int(0, 1) == 1 ? size : 0);
  for (std::string& part : reply.all) part = reader.String();
  reply.door = {reader.String(), reader.Int<uint16_t>(0, UINT16_MAX)};
  reply.wait = absl::Microseconds(reader.Int<int64_t>(0, kLongestAbsence / absl::Microseconds(1)));
  MORI_RETURN_IF_ERROR(reader.Finish("the hub's reply"));
  return reply;
}

std::string HubReply::Write() const {
  WireWriter writer;
  writer.Error({}).Int(all.empty() ? 0 : 1);
  for (const std::string& part : all) writer.String(part);
  return writer.String(door.host).Int(door.port).Int(absl::ToInt64Microseconds(wait)).Take();
}

absl::Status StartHub(Fd listener, const std::string& token) {
  MORI_ASSIGN_OR_RETURN(std::string process, ProcessId());
  std::optional<Address> bound;
  if (IsTcp(listener)) {
    MORI_ASSIGN_OR_RETURN(bound, BoundAddress(listener));
  }
  const auto hub =
      std::make_shared<Hub>(std::move(listener), std::move(bound), token, std::move(process));
  MORI_ASSIGN_OR_RETURN(std::thread thread, StartThread("mori-hub", [hub] { hub->Serve(); }));
  thread.detach();
  return absl::OkStatus();
}

}  // namespace mori
