#include "mori/bootstrap/survivors.h"

#include <algorithm>
#include <functional>

#include "mori/base/interrupt.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/renumber.h"

namespace mori {
namespace {

// A rank that has just missed a whole deadline does not get another.
constexpr absl::Duration kSuspectsTime = absl::Seconds(1);
constexpr int kHeartbeatsPerTimeout = 8;

bool IsLostOrLate(const RankError& error) {
  return error.code == absl::StatusCode::kUnavailable ||
         error.code == absl::StatusCode::kDeadlineExceeded;
}

// A set of ranks travels as a bit for each rank.
std::string PackSet(const std::string& set) {
  std::string bits((set.size() + 7) / 8, '\0');
  for (size_t rank = 0; rank < set.size(); ++rank)
    bits[rank / 8] = static_cast<char>(bits[rank / 8] | set[rank] << rank % 8);
  return bits;
}

// Returns an empty set unless `bits` are for `size` ranks.
std::string UnpackSet(const std::string& bits, size_t size) {
  if (bits.size() != (size + 7) / 8) return "";
  std::string set(size, '\0');
  for (size_t first = 0; first < size; first += 8) {
    const auto byte = static_cast<uint8_t>(bits[first / 8]);
    for (size_t i = 0; byte >> i != 0 && first + i < size; ++i)
      set[first + i] = static_cast<char>(byte >> i & 1);
  }
  return set;
}

}  // namespace

class Regrouping::SurvivorBootstrap final : public Bootstrap {
 public:
  SurvivorBootstrap(Regrouping& owner, int rank, int size)
      : Bootstrap(rank, size, owner.group_.secret()), owner_(owner) {}

 private:
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration /*timeout*/) override {
    return owner_.Gather(bytes);
  }

  Regrouping& owner_;
};

// Keeps a rank in touch while it waits inside a set-up, and ends that wait once it is pointless.
class Regrouping::SetUpInterrupt final : public Interrupt {
 public:
  explicit SetUpInterrupt(Regrouping& owner) : owner_(owner) {}

 private:
  bool Check() override {
    OuterAsked();  // an outer interrupt closes the group
    owner_.Listen(absl::ZeroDuration());
    return owner_.outdated();
  }

  Regrouping& owner_;
};

Regrouping::Regrouping(Group& group)
    : group_(group),
      lost_(group.size(), '\0'),
      inboxes_(group.size()),
      gone_(group.size()),
      blamed_(group.size()) {}

std::vector<int> Regrouping::survivors() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (agreed_[rank] == 0) ranks.push_back(rank);
  }
  return ranks;
}

absl::Status Regrouping::Run(Successor& successor) {
  silent_.assign(group_.size(), Deadline(group_.timeout()));
  const absl::Status cause = group_.status();
  const std::optional<int> late =
      absl::IsDeadlineExceeded(cause) ? BlamedRank(cause) : std::nullopt;
  if (!std::exchange(can_retry_, false) && late && *late < group_.size())
    silent_[*late] = Deadline(std::min(group_.timeout(), kSuspectsTime));

  const int own = group_.rank();
  while (!gone_on_) {
    if (lost_[own] != 0)
      return LostRank(own, "was too late, and the others have gone on without it").ToStatus();
    if (group_.closed()) return absl::AbortedError("it was aborted");
    const std::optional<RankError> error = Attempt(successor);
    if (!error) continue;
    if (error->code == absl::StatusCode::kOk) {
      CatchUp();
      gone_on_ |= lost_[own] == 0;
      continue;
    }
    if (!IsLostOrLate(*error) || error->rank < 0) {
      successor.Discard();
      set_up_.clear();
      can_retry_ = true;
      return error->ToStatus();
    }
    // The blamed rank has sent its outcome, so it is running again. It gets one more chance.
    if (blamed_[error->rank]) lost_[error->rank] = 1;
    blamed_[error->rank] = true;
  }
  agreed_ = set_up_;
  Send(group_, Kind::kGoneOn, agreed_);
  return absl::OkStatus();
}

std::optional<RankError> Regrouping::Attempt(Successor& successor) {
  agreed_ = lost_;
  if (!Gather("").ok()) return std::nullopt;
  successor.Discard();
  set_up_.clear();

  const std::vector<int> ranks = survivors();
  SurvivorBootstrap bootstrap(
      *this, static_cast<int>(std::ranges::find(ranks, group_.rank()) - ranks.begin()),
      static_cast<int>(ranks.size()));
  const absl::Status status = [&] {
    const SetUpInterrupt interrupt(*this);
    return successor.SetUp(bootstrap);
  }();
  if (status.ok()) set_up_ = agreed_;
  const RankError own = Renumber(ErrorOfRank(bootstrap.rank(), status), ranks);
  const absl::StatusOr<std::vector<std::string>> outcomes = Gather(WireWriter().Error(own).Take());
  if (!outcomes.ok()) return std::nullopt;

  // A rank that fails by itself leaves, and the others then report only its loss.
  RankError cause;
  for (const std::string& outcome : *outcomes) {
    RankError error = WireReader(outcome).Error();
    if (error.rank >= group_.size()) error.rank = -1;
    const bool explains = IsLostOrLate(cause) && !IsLostOrLate(error);
    if (error.code != absl::StatusCode::kOk && (cause.code == absl::StatusCode::kOk || explains))
      cause = std::move(error);
  }
  return cause;
}

absl::StatusOr<std::vector<std::string>> Regrouping::Gather(absl::string_view bytes) {
  // Lost ranks get the message too, so that a rank that was only stopped finds out when it wakes.
  if (!outdated()) Send(group_, Kind::kRound, lost_, bytes);
  inboxes_[group_.rank()] = {{lost_, std::string(bytes)}};
  const std::vector<int> ranks = survivors();
  for (Listen(absl::ZeroDuration()); !outdated();) {
    std::vector<int> overdue;
    std::ranges::copy_if(ranks, std::back_inserter(overdue),
                         [&](int rank) { return !Hear(rank) && silent_[rank].passed(); });
    if (!overdue.empty()) CatchUp();
    if (outdated()) break;
    int heard = 0;
    for (const int rank : ranks) {
      if (Hear(rank)) {
        ++heard;
      } else if (gone_[rank] ||
                 (std::ranges::binary_search(overdue, rank) && silent_[rank].passed())) {
        lost_[rank] = 1;
      }
    }
    if (heard == std::ssize(ranks)) {
      std::vector<std::string> all;
      for (const int rank : ranks) {
        all.push_back(std::move(inboxes_[rank].front().bytes));
        inboxes_[rank].pop_front();
      }
      return all;
    }
    if (outdated()) break;
    Listen(absl::FromChrono(RunningClock::kLookInterval));
    Interrupt::Asked();
  }
  return absl::UnavailableError("another rank was lost while the ranks were regrouping");
}

bool Regrouping::Hear(int rank) {
  // Sets only grow, and this rank's set includes every set that it has read, so a message with
  // another set is out of date.
  std::deque<RoundMessage>& inbox = inboxes_[rank];
  while (!inbox.empty() && inbox.front().lost != agreed_) inbox.pop_front();
  return !inbox.empty();
}

void Regrouping::Listen(absl::Duration time) {
  if (next_heartbeat_.passed()) {
    Send(group_, Kind::kHeartbeat, lost_);
    next_heartbeat_ = Deadline(group_.timeout() / kHeartbeatsPerTimeout);
  }
  for (const Group::RegroupMessage& received : group_.AwaitRegroupMessages(time)) Read(received);
}

void Regrouping::CatchUp() {
  group_.CatchUp();
  Listen(absl::ZeroDuration());
}

void Regrouping::Read(const Group::RegroupMessage& received) {
  if (gone_on_) return;
  WireReader reader(received.bytes);
  const auto kind = static_cast<Kind>(reader.Int(0, static_cast<int>(Kind::kGoneOn)));
  RoundMessage message{UnpackSet(reader.String(), lost_.size()), reader.String()};
  if (received.gone || !reader.Finish("").ok() || message.lost.size() != lost_.size()) {
    gone_[received.from] = true;
    return;
  }
  if (lost_[received.from] != 0) {
    // This rank and the sender have given each other up. This rank yields if the sender has gone on
    // first, and with at least as many survivors.
    if (kind == Kind::kGoneOn && message.lost[group_.rank()] != 0 &&
        std::ranges::count(message.lost, 0) >= std::ranges::count(lost_, 0))
      lost_[group_.rank()] = 1;
    return;
  }
  silent_[received.from] = Deadline(group_.timeout());
  gone_on_ = kind == Kind::kGoneOn && message.lost == set_up_ && lost_[group_.rank()] == 0;
  if (message.lost != lost_)
    std::ranges::transform(lost_, message.lost, lost_.begin(), std::bit_or<char>());
  if (kind == Kind::kRound) inboxes_[received.from].push_back(std::move(message));
}

void Regrouping::Send(Group& group, Kind kind, const std::string& lost, absl::string_view bytes) {
  group.SendRegroupMessage(
      WireWriter().Int(static_cast<int>(kind)).String(PackSet(lost)).String(bytes).Take());
}

void Regrouping::Disown(Group& group) {
  Send(group, Kind::kHeartbeat, std::string(group.size(), 1));
}

}  // namespace mori
