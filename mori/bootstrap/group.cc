#include "mori/bootstrap/group.h"

#include "mori/base/interrupt.h"
#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"

namespace mori {
namespace {

// A rank whose notices are this much later than two of its intervals has been stopped.
constexpr absl::Duration kStale = absl::Milliseconds(400);

struct Contribution {
  std::vector<std::string> values;  // the operation, then the fields
  RankError error;
};

// Splits the header that AllGather() adds off `payload`.
absl::StatusOr<Contribution> Unwrap(Payload& payload) {
  WireReader reader(payload.bytes);
  Contribution contribution;
  contribution.values.resize(reader.Int(1, 64));
  for (std::string& value : contribution.values) value = reader.String();
  contribution.error = reader.Error();
  std::string contents = reader.String();
  MORI_RETURN_IF_ERROR(reader.Finish("a rank's message"));
  payload.bytes = std::move(contents);
  return contribution;
}

absl::Status Compare(const Contribution& first, const Contribution& other, size_t rank,
                     const std::vector<Group::Field>& fields) {
  if (first.values[0] != other.values[0] || first.values.size() != other.values.size()) {
    return InvalidArgument("the ranks made different calls: rank 0 is ", first.values[0],
                           ", and rank ", rank, " is ", other.values[0]);
  }
  for (size_t i = 1; i < first.values.size() && i <= fields.size(); ++i) {
    if (first.values[i] == other.values[i]) continue;
    return InvalidArgument(first.values[0], ": the ranks disagree about ", fields[i - 1].name,
                           ": rank 0 has ", first.values[i], ", and rank ", rank, " has ",
                           other.values[i]);
  }
  return absl::OkStatus();
}

}  // namespace

Group::Group(std::unique_ptr<Mesh> mesh, absl::Duration timeout)
    : mesh_(std::move(mesh)),
      timeout_(timeout),
      rounds_(size()),
      ended_(size()),
      waiting_(size()) {}

absl::StatusOr<std::unique_ptr<Group>> Group::Connect(Bootstrap& bootstrap, absl::Duration timeout,
                                                      const absl::Status& readiness,
                                                      const RankLocation& location) {
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<Mesh> mesh,
                        Mesh::Connect(bootstrap, timeout, readiness, location));
  std::unique_ptr<Group> group(new Group(std::move(mesh), timeout));
  group->mesh_->SetReceiver(group.get());
  return group;
}

absl::StatusOr<std::vector<Payload>> Group::AllGather(absl::string_view operation,
                                                      const std::vector<Field>& fields,
                                                      const absl::Status& status, Payload mine) {
  WireWriter writer;
  writer.Int(std::ssize(fields) + 1).String(operation);
  for (const Field& field : fields) writer.String(field.value);
  mine.bytes = writer.Error(ErrorOfRank(rank(), status)).String(mine.bytes).Take();
  MORI_ASSIGN_OR_RETURN(std::vector<Payload> payloads, Exchange(operation, std::move(mine)));

  std::vector<Contribution> all;
  for (Payload& payload : payloads) {
    MORI_ASSIGN_OR_RETURN(all.emplace_back(), Unwrap(payload));
  }
  // Every rank checks in the same order, so all report the same error. A difference in the
  // operation is reported before a difference in a field.
  for (const auto& compared : {std::vector<Field>(), fields}) {
    for (size_t r = 1; r < all.size(); ++r)
      MORI_RETURN_IF_ERROR(Compare(all[0], all[r], r, compared));
  }
  for (const Contribution& one : all)
    MORI_RETURN_IF_ERROR(Annotate(one.error.ToStatus(), operation));
  return payloads;
}

absl::StatusOr<std::vector<Payload>> Group::Exchange(absl::string_view operation, Payload mine) {
  const MutexLock one_at_a_time(collective_mutex_);
  MORI_RETURN_IF_ERROR(status());
  Tell(Kind::kGather, mine);
  MutexLock lock(mutex_);
  rounds_.Add(rank(), std::move(mine));
  gathering_ = true;
  // The timeout is read anew, since another thread may change it.
  const auto left = [&, start = RunningClock::Now()]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return start + absl::ToChronoNanoseconds(timeout_) - RunningClock::Now();
  };
  const auto over = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return error_ || rounds_.Decided() || left().count() <= 0;
  };
  while (!changed_.wait_for(
      lock, std::min<std::chrono::nanoseconds>(left(), RunningClock::kLookInterval), over)) {
    lock.Unlock();
    if (Interrupt::Asked())
      Fail({absl::StatusCode::kAborted, rank(), absl::StrCat("rank ", rank(), " was interrupted")});
    lock.Lock();
  }
  gathering_ = false;
  const std::optional<int> missing = rounds_.Missing();
  if (!missing) return rounds_.Take();
  // A rank that has closed may have done so because another had ended.
  const std::vector<int> lacking = rounds_.AllMissing();
  const auto first_ended = std::ranges::find_if(
      lacking, [&](int peer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return ended_[peer]; });
  const bool ended = first_ended != lacking.end();
  const int blamed = ended ? *first_ended : *missing;
  const bool has_left = rounds_.HasLeft(blamed);
  const std::string wait =
      absl::StrCat("was ", operation, ", and ", RanksText(lacking), " had not begun that");
  lock.Unlock();
  has_left ? Fail(DepartedRank(blamed, ended)) : FailLate(blamed, wait);
  return status();
}

void Group::Tell(Kind kind, Payload payload) {
  payload.bytes.push_back(static_cast<char>(kind));
  mesh_->Broadcast(payload);
}

void Group::Fail(const RankError& error) {
  if (ControlPlane::OnWatcher()) return FailSoon(error);
  MutexLock lock(mutex_);
  if (!Claim(error)) return changed_.wait(lock, [this] { return failed(); });
  lock.Unlock();
  Stop(error);
}

void Group::FailSoon(const RankError& error) {
  MutexLock lock(mutex_);
  if (!Claim(error)) return;
  absl::StatusOr<std::thread> thread = StartThread("mori-fail", [this, error] { Stop(error); });
  if (thread.ok()) return stopper_.swap(*thread);
  lock.Unlock();
  Stop(error);
}

bool Group::Claim(const RankError& error) {
  if (std::exchange(claimed_, true)) return false;
  if (!closing_) mesh_->Alarm(WireWriter().Error(error).Take());
  return true;
}

void Group::Stop(const RankError& error) {
  const MutexLock no_new_observer(failure_mutex_);
  // The device stops before any caller can see the error.
  if (Observer* observer = observer_) observer->OnFailure(error);
  if (!closing_) Log(LogLevel::kInfo, absl::StrCat("rank ", rank(), " failed: ", error.message));
  const MutexLock lock(mutex_);
  error_ = error;
  failed_ = true;
  changed_.notify_all();
}

void Group::FailLate(int rank, absl::string_view wait) {
  MutexLock lock(mutex_);
  int late = rank;
  std::string chain;
  std::vector<bool> seen(size());
  seen[this->rank()] = true;
  while (!seen[late] && waiting_[late].rank >= 0 && !waiting_[late].stale.passed()) {
    seen[late] = true;
    if (chain.size() < 512)
      absl::StrAppend(&chain, "; rank ", late, " was waiting for rank ", waiting_[late].rank);
    late = waiting_[late].rank;
  }
  const bool circle = seen[late] && late != rank;
  RankError error = LateRank(circle ? rank : late, timeout_);
  if (circle)
    absl::StrAppend(&error.message, ": the ranks wait for each other, in different calls");
  absl::StrAppend(&error.message, ". Rank ", this->rank(), " ", wait, chain);
  lock.Unlock();
  Fail(error);
}

std::vector<Group::RegroupMessage> Group::AwaitRegroupMessages(absl::Duration time) {
  MutexLock lock(mutex_);
  const auto any_has_come = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !regroup_messages_.empty();
  };
  changed_.wait_for(lock, absl::ToChronoNanoseconds(time), any_has_come);
  return std::exchange(regroup_messages_, {});
}

void Group::TellDrained(int rank) {
  const std::string bytes = WireWriter().Int(rank).Take() + static_cast<char>(Kind::kDrained);
  for (const int peer : nodes().RanksOf(nodes().NodeOf(this->rank()))) {
    if (peer != this->rank()) mesh_->SendOnNode(peer, bytes);
  }
}

absl::Status Group::status() const {
  if (!failed()) return absl::OkStatus();
  const MutexLock lock(mutex_);
  return error_.value_or(RankError{}).ToStatus();
}

absl::Duration Group::timeout() const {
  const MutexLock lock(mutex_);
  return timeout_;
}

void Group::SetTimeout(absl::Duration timeout) {
  const MutexLock lock(mutex_);
  timeout_ = timeout;
  changed_.notify_all();
}

void Group::Observe(Observer* observer) {
  observer_ = observer;
  // Reports what happened before now. Telling the observer of something twice does no harm.
  const MutexLock no_failure_meanwhile(failure_mutex_);
  MutexLock lock(mutex_);
  const std::optional<RankError> error = error_;
  std::vector<std::pair<int, bool>> left;
  for (int peer = 0; peer < size(); ++peer) {
    if (rounds_.HasLeft(peer)) left.emplace_back(peer, ended_[peer]);
  }
  lock.Unlock();
  if (error) observer->OnFailure(*error);
  for (const auto& [peer, ended] : left) observer->OnLeft(peer, ended);
}

void Group::Close() {
  if (Observer* observer = observer_) observer->Poll();
  if (closing_.exchange(true)) return;
  mesh_->SetReceiver(nullptr);
  Fail({absl::StatusCode::kFailedPrecondition, -1, "the communicator is closed"});
  MutexLock lock(mutex_);
  std::thread stopper = std::move(stopper_);
  lock.Unlock();
  if (stopper.joinable()) stopper.join();
  mesh_->Close();
  observer_ = nullptr;
}

void Group::Tick() {
  Observer* observer = observer_;
  std::optional<int> awaited = observer == nullptr ? std::nullopt : observer->Poll();
  MutexLock lock(mutex_);
  if (gathering_ && !awaited) awaited = rounds_.Missing();
  const absl::Duration interval = NoticeInterval(size(), timeout_);
  const std::chrono::nanoseconds now = RunningClock::Now();
  if (claimed_ || (!awaited && reported_waiting_ < 0)) quiet_since_ = now;
  lock.Unlock();
  if (absl::FromChrono(now - passed_on_at_) >= interval / kPassesPerInterval) {
    passed_on_at_ = now;
    mesh_->PassNoticesOn();
  }
  if (absl::FromChrono(now - quiet_since_) <= interval) return;
  quiet_since_ = now;
  reported_waiting_ = awaited.value_or(-1);
  const int64_t lasts = absl::ToInt64Milliseconds(2 * interval + kStale);
  mesh_->Notify(WireWriter().Int(reported_waiting_).Int(lasts).Take());
}

void Group::Receive(Delivery delivery) {
  WireReader reader(delivery.payload.bytes);
  switch (delivery.kind) {
    case Delivery::Kind::kMessage:
      return HandleMessage(delivery.from, std::move(delivery.payload));
    case Delivery::Kind::kNotice: {
      const MutexLock lock(mutex_);
      waiting_[delivery.from] = {reader.Int(-1, size() - 1),
                                 Deadline(absl::Milliseconds(reader.Int(0, INT32_MAX)))};
      return;
    }
    case Delivery::Kind::kAlarm:
      return Fail(reader.Error());
    case Delivery::Kind::kClosed:
    case Delivery::Kind::kEnded:
      if (!delivery.problem.ok()) Fail(ErrorOfRank(rank(), delivery.problem));
      return HandleLeaving(delivery.from, delivery.kind == Delivery::Kind::kEnded);
  }
}

void Group::HandleMessage(int from, Payload payload) {
  if (payload.bytes.empty()) return;
  const auto kind = static_cast<Kind>(payload.bytes.back());
  payload.bytes.pop_back();
  MutexLock lock(mutex_);
  switch (kind) {
    case Kind::kGather:
      rounds_.Add(from, std::move(payload));
      if (rounds_.Decided()) changed_.notify_all();
      return;
    case Kind::kRegroup:
      regroup_messages_.push_back({from, false, std::move(payload.bytes)});
      changed_.notify_all();
      return;
    case Kind::kDrained:
      lock.Unlock();
      if (Observer* observer = observer_)
        observer->OnDrained(WireReader(payload.bytes).Int(0, size() - 1));
      return;
  }
}

void Group::HandleLeaving(int rank, bool ended) {
  {
    const MutexLock lock(mutex_);
    regroup_messages_.push_back({rank, true});
    rounds_.Leave(rank);
    ended_[rank] = ended;
    changed_.notify_all();
  }
  if (Observer* observer = observer_) observer->OnLeft(rank, ended);
}

}  // namespace mori
