// The bootstrap through a hub that a unique id or the environment names.
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "mori/base/gate.h"
#include "mori/base/interfaces.h"
#include "mori/base/interrupt.h"
#include "mori/base/settings.h"
#include "mori/base/signature.h"
#include "mori/base/socket.h"
#include "mori/base/system.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/hub.h"
#include "mori/bootstrap/rounds.h"

namespace mori {
namespace {

// An id is mori/VERSION/ADDRESS/TOKEN.
constexpr absl::string_view kIdVersion = "1";
constexpr size_t kIdTokenBytes = 32;

// The hub enforces the deadline, because it knows who is missing. A rank waits this much longer, to
// hear from the hub.
constexpr absl::Duration kHubGrace = absl::Seconds(1);
// The ranks of the hub's process hear only after its visitors have.
constexpr absl::Duration kHubGraceWithVisitors = absl::Seconds(3);
// While a backlog is full, TCP tries ever more rarely. A visitor starts afresh after this long.
constexpr absl::Duration kOneAttempt = absl::Seconds(4);

void Pause(absl::Duration time) {
  for (const Deadline end(time); !end.passed() && !Interrupt::Asked();)
    std::this_thread::sleep_until(end.NextLook());
}

bool IsIpv6(const Address& address) { return absl::StrContains(address.host, ':'); }

struct HubAddress {
  Address address;
  std::string token;
  // Whether rank 0 starts the hub when it joins. Otherwise it is running already.
  bool started_by_rank_0 = false;
  // If not empty, this replaces the address and the token: the hub is on a Unix socket that is
  // named after this job, and each end checks that the other is the same user.
  std::string local_job;

  // Why rank 0 cannot listen on the address itself, or nothing if it can. The other machines may
  // still reach it there: they resolve the name otherwise or later, or a service forwards to it.
  std::string WhyNotOwn() const {
    if (!local_job.empty()) return "";
    const absl::StatusOr<std::vector<std::string>> hosts = Resolve(address.host);
    if (!hosts.ok()) return "does not resolve";
    if (IsLoopbackOnlyHere(address.host)) return "is a loopback address";
    return std::ranges::any_of(*hosts, IsOwn) ? "" : "is no address of the machine";
  }

  std::string Describe() const {
    return local_job.empty() ? absl::StrCat("at ", address.ToString())
                             : absl::StrCat("of the job ", Quoted(local_job));
  }

  absl::StatusOr<Fd> Listen() const {
    return local_job.empty() ? ListenTcp(address) : ListenLocal(SocketName());
  }

  absl::StatusOr<Fd> Connect(Deadline deadline) const {
    if (local_job.empty()) {
      absl::StatusOr<Fd> socket = ConnectTcp(address, deadline);
      // A cluster's name service may learn of rank 0 only after the others have started.
      if (started_by_rank_0 && absl::IsInvalidArgument(socket.status()))
        return absl::NotFoundError(socket.status().message());
      return socket;
    }
    MORI_ASSIGN_OR_RETURN(Fd socket, ConnectLocal(SocketName()));
    if (PeerIsThisUser(socket)) return socket;
    return absl::PermissionDeniedError("another user's process listens in its place");
  }

  // Adds to a timeout the hint on how to run alone. A program that is run by hand inherits the
  // variables of a shell that a launcher started, and then waits for ranks that do not exist.
  absl::Status Explain(const absl::Status& status) const {
    if (local_job.empty() || !absl::IsDeadlineExceeded(status)) return status;
    return Annotate(status, absl::StrCat("meeting the ranks ", Describe(),
                                         ", which the launcher's variables name (to run alone, set "
                                         "MORI_RANK=0 and MORI_WORLD_SIZE=1)"));
  }

  // Hashes the job's name, which may be too long for a socket's name.
  std::string SocketName() const {
    uint64_t hash = 0;
    for (const char c : local_job) hash = SignatureOf(hash, c);
    return absl::StrCat("mori-job-", geteuid(), "-", absl::Hex(hash));
  }
};

class Sockets final : public Bootstrap {
 public:
  using Bootstrap::CheckRank;

  Sockets(int rank, int size, HubAddress hub)
      : Bootstrap(rank, size, hub.token), hub_(std::move(hub)) {}

 private:
  absl::Status StartOwnHub() {
    const std::string why = hub_.WhyNotOwn();
    MORI_ASSIGN_OR_RETURN(Fd listener,
                          why.empty() ? hub_.Listen() : ListenOnAllInterfaces(hub_.address.port));
    if (!why.empty()) {
      doubt_ = absl::StrCat("rank 0 listens on all interfaces of ", Quoted(HostName()),
                            ", where MORI_ADDRESS's host ", Quoted(hub_.address.host), " ", why);
      hub_.address.host = "127.0.0.1";
    }
    return StartHub(std::move(listener), hub_.token);
  }

  absl::Status Connect(absl::Duration timeout) {
    const absl::Duration turn = std::max(rank() - kFirstVisitor, 0) * kVisitorSpacing;
    if (hub_.started_by_rank_0 && rank() == 0) MORI_RETURN_IF_ERROR(StartOwnHub());
    if (!has_door_) Pause(turn);
    const Deadline deadline(timeout);
    while (true) {
      absl::StatusOr<Fd> socket =
          hub_.Connect(has_door_ ? std::min(deadline, Deadline(kOneAttempt)) : deadline);
      const bool accepted = socket.ok();
      absl::Status status = socket.status();
      if (accepted) {
        // A service that forwards connections accepts them before rank 0 listens, and drops them.
        // So can a hub that is crowded.
        status = Prove(connection_.emplace(*std::move(socket)), {hub_.token}, deadline);
        if (status.ok()) return status;
        connection_.reset();
      }
      const bool unresolved = absl::IsNotFound(status);
      const bool absent =
          unresolved || absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
      if (absent && deadline.passed()) return absl::DeadlineExceededError(status.message());
      const bool may_come =
          accepted || absl::IsDeadlineExceeded(status) || (hub_.started_by_rank_0 && !has_door_);
      if (!absent || !may_come || Interrupt::Asked()) return status;
      Pause(absl::Milliseconds(unresolved ? 100 : 5) + turn);
    }
  }

  absl::StatusOr<Message> Ask(const HubRequest& request) {
    if (!connection_) MORI_RETURN_IF_ERROR(Connect(request.timeout));
    connection_->Send({request.Write()});
    const absl::Duration grace = size() > kFirstVisitor ? kHubGraceWithVisitors : kHubGrace;
    absl::StatusOr<Message> reply = connection_->Await(Deadline(request.timeout + grace));
    if (has_door_) connection_.reset();
    return reply;
  }

  absl::Status BlameHub(const absl::Status& status) const {
    const bool absent = absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
    const char* who = hub_.started_by_rank_0 ? "rank 0" : "the process that made the unique id";
    return RankError{status.code(), absent && hub_.started_by_rank_0 ? 0 : -1,
                     absl::StrCat("meeting ", who, " ", hub_.Describe(), ": ", status.message(),
                                  absent && !hub_.started_by_rank_0 ? " (an id serves once)" : "")}
        .ToStatus();
  }

  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration timeout) override {
    if (caller_.empty()) {
      MORI_ASSIGN_OR_RETURN(caller_, RandomToken());
    }
    MORI_ASSIGN_OR_RETURN(std::string process, ProcessId());
    const HubRequest request{
        rank(), size(), round_++, timeout, std::move(process), caller_, std::string(bytes)};
    while (true) {
      const absl::StatusOr<Message> message = Ask(request);
      if (!message.ok()) return BlameHub(message.status());
      absl::StatusOr<HubReply> reply = HubReply::Read(message->bytes, size());
      if (absl::IsDeadlineExceeded(reply.status()) && !doubt_.empty())
        return Annotate(reply.status(), doubt_);
      MORI_RETURN_IF_ERROR(hub_.Explain(reply.status()));
      if (!reply->all.empty()) return std::move(reply->all);
      connection_.reset();
      has_door_ = true;
      hub_.address.port = reply->door.port;
      if (!reply->door.host.empty()) hub_.address.host = reply->door.host;
      Pause(reply->wait);
      if (Interrupt::Asked())
        return LostRank(rank(), "was interrupted before the ranks met").ToStatus();
    }
  }

  HubAddress hub_;
  std::string doubt_;  // why the other ranks may not find rank 0
  std::optional<MessageSocket> connection_;
  std::string caller_;
  int64_t round_ = 0;
  bool has_door_ = false;  // whether this rank is a visitor, and `hub_` says where to come back
};

}  // namespace

absl::StatusOr<std::string> NewUniqueId() {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  Address address;
  MORI_ASSIGN_OR_RETURN(address.host, HostForMachines(settings.socket_interfaces));
  MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp({IsLoopback(address.host) ? address.host
                                                : IsIpv6(address)        ? "::"
                                                                         : "0.0.0.0"}));
  MORI_ASSIGN_OR_RETURN(address.port, PortOf(listener));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  MORI_RETURN_IF_ERROR(StartHub(std::move(listener), token));
  return absl::StrCat("mori/", kIdVersion, "/", address.ToString(), "/", token);
}

absl::StatusOr<std::unique_ptr<Bootstrap>> UniqueIdBootstrap(absl::string_view id, int rank,
                                                             int size) {
  MORI_RETURN_IF_ERROR(Sockets::CheckRank(rank, size));
  // The id is a secret, so no message quotes it.
  const std::vector<std::string> parts = absl::StrSplit(absl::StripAsciiWhitespace(id), '/');
  if (parts.size() < 2 || parts[0] != "mori")
    return InvalidArgument("this is not a mori unique id");
  if (parts[1] != kIdVersion) {
    return InvalidArgument("the unique id has version ", Quoted(parts[1].substr(0, 8)),
                           ", but this mori reads version ", kIdVersion);
  }
  if (parts.size() != 4 || parts[3].size() != kIdTokenBytes) {
    return InvalidArgument("the unique id is cut short or has something added");
  }
  MORI_ASSIGN_OR_RETURN(Address address, Address::Parse(parts[2]));
  // On its own machine, the hub is within reach whatever a firewall says.
  if (!IsLoopback(address.host) && IsOwn(address.host))
    address.host = IsIpv6(address) ? "::1" : "127.0.0.1";
  return std::make_unique<Sockets>(rank, size, HubAddress{std::move(address), parts[3]});
}

absl::StatusOr<std::unique_ptr<Bootstrap>> EnvironmentBootstrap() {
  MORI_ASSIGN_OR_RETURN(const std::optional<JobSettings> launched, ReadJobSettings());
  const JobSettings job = launched.value_or(JobSettings{});
  MORI_RETURN_IF_ERROR(
      CheckRange("the length of MORI_TOKEN", std::ssize(job.token), 0, kMaxTokenBytes));
  return std::make_unique<Sockets>(job.rank, job.size,
                                   HubAddress{job.address, job.token, true, job.local_job});
}

}  // namespace mori
