#include "mori/bootstrap/hub.h"

#include <algorithm>
#include <list>
#include <memory>

#include "mori/base/gate.h"
#include "mori/base/portable.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/rounds.h"

namespace mori {
namespace {

// After an error, ranks that are still starting get this long to come and hear it.
constexpr absl::Duration kTimeToHear = absl::Milliseconds(1500);

class Hub {
 public:
  Hub(Fd listener, std::string token, std::string process)
      : gate_(std::in_place, std::move(listener), std::move(token)), process_(std::move(process)) {}

  void Serve() {
    while (gate_ || !clients_.empty()) {
      Wait();
      Admit();
      clients_.remove_if([this](Client& client) { return !Read(client); });
      if (!error_) Decide();
      if (error_) StopListeningOnceAllHaveCome();
      Reply();
    }
  }

 private:
  struct Client {
    MessageSocket connection;
    int rank = -1;
    bool in_this_process = false;
    bool has_asked = false;
    int unanswered = 0;
    std::shared_ptr<const std::string> reply;  // not yet sent
  };

  void Wait() {
    std::vector<pollfd> entries;
    if (gate_) gate_->AddPollEntries(entries);
    for (const Client& client : clients_) entries.push_back(client.connection.PollEntry());
    poll(entries.data(), entries.size(), deadline_ ? deadline_->PollMilliseconds() : -1);
  }

  void Admit() {
    if (!gate_) return;
    absl::StatusOr<std::vector<Gate::Admitted>> admitted = gate_->Admit();
    if (!admitted.ok()) {
      gate_.reset();
      return Fail({admitted.status().code(), -1, std::string(admitted.status().message())});
    }
    for (Gate::Admitted& one : *admitted) clients_.push_back({std::move(one.socket)});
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
    if (client.rank >= 0 && rounds_) {
      rounds_->Leave(client.rank);
      if (client.unanswered > 0) Fail(LostRank(client.rank, "left before the ranks met"));
    }
    return false;
  }

  absl::Status Take(Client& client, const std::string& request) {
    WireReader reader(request);
    const int rank = reader.Int(0, kMaxRanks - 1);
    const int size = reader.Int(rank + 1, kMaxRanks);
    const absl::Duration timeout = absl::Nanoseconds(reader.Int());
    client.in_this_process = reader.String() == process_;
    std::string bytes = reader.String();
    MORI_RETURN_IF_ERROR(reader.Finish("a rank's request"));
    if (!std::exchange(client.has_asked, true)) ++arrivals_;
    expected_ = Max(expected_, size);
    if (!rounds_) rounds_.emplace(size), joined_.resize(size);
    if (size != std::ssize(joined_)) {
      return InvalidArgument("the ranks disagree about the number of ranks: rank ", rank, " has ",
                             size, ", and an earlier one has ", joined_.size());
    }
    if (client.rank != rank) {
      if (client.rank >= 0 || joined_[rank])
        return InvalidArgument("two ranks say they are rank ", rank);
      client.rank = rank;
      joined_[rank] = true;
    }
    rounds_->Add(rank, std::move(bytes));
    if (!deadline_ || Deadline(timeout) < *deadline_) {
      deadline_.emplace(timeout);
      timeout_ = timeout;
    }
    return absl::OkStatus();
  }

  void Decide() {
    if (!deadline_ || !rounds_) return;
    if (const std::optional<int> missing = rounds_->Missing()) {
      if (rounds_->HasLeft(*missing)) return Fail(LostRank(*missing, "left before the ranks met"));
      if (deadline_->passed()) Fail(LateRank(*missing, timeout_));
      return;
    }
    // Stop listening before any rank hears back, so that none can reach this hub for a new meeting.
    gate_.reset();
    deadline_.reset();
    WireWriter writer;
    writer.Error({});
    for (const std::string& bytes : rounds_->Take()) writer.String(bytes);
    const auto reply = std::make_shared<const std::string>(writer.Take());
    for (Client& client : clients_) client.reply = reply;
  }

  void Fail(const RankError& error) {
    if (error_) return;
    error_ = std::make_shared<const std::string>(WireWriter().Error(error).Take());
    if (!deadline_ || Deadline(kTimeToHear) < *deadline_) deadline_.emplace(kTimeToHear);
  }

  void StopListeningOnceAllHaveCome() {
    if (deadline_ && !deadline_->passed() && arrivals_ < expected_) return;
    gate_.reset();
    deadline_.reset();
  }

  // Ranks in this process hear last, since they may end it, and the hub with it.
  void Reply() {
    for (const bool here : {false, true}) {
      for (Client& client : clients_) {
        const auto reply = client.reply ? client.reply : error_;
        if (client.in_this_process != here || client.unanswered == 0 || !reply) continue;
        client.connection.Send({*reply});
        client.reply.reset();
        --client.unanswered;
      }
      if (gate_ || !std::ranges::all_of(clients_, &MessageSocket::flushed, &Client::connection))
        return;
    }
  }

  std::optional<Gate> gate_;
  std::string process_;
  std::list<Client> clients_;
  std::optional<Rounds<std::string>> rounds_;
  std::vector<bool> joined_;
  int arrivals_ = 0;
  int expected_ = 0;
  // The earliest deadline of this round's requests. After an error, when to stop listening.
  std::optional<Deadline> deadline_;
  absl::Duration timeout_;
  std::shared_ptr<const std::string> error_;  // the reply to every request from now on
};

}  // namespace

absl::Status StartHub(Fd listener, std::string token) {
  MORI_ASSIGN_OR_RETURN(std::string process, ProcessId());
  const auto hub = std::make_shared<Hub>(std::move(listener), std::move(token), std::move(process));
  MORI_ASSIGN_OR_RETURN(std::thread thread, StartThread("mori-hub", [hub] { hub->Serve(); }));
  thread.detach();
  return absl::OkStatus();
}

}  // namespace mori
