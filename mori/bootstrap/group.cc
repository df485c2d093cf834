#include "mori/bootstrap/group.h"

#include "mori/base/interrupt.h"
#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"

namespace mori {
namespace {

// A waiting rank reports whom it waits for on every tick. A rank whose last report is this old has
// been stopped.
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
  MORI_ASSIGN_OR_RETURN(group->watcher_,
                        StartThread("mori-watch", [self = group.get()] { self->Watch(); }));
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
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank()) mesh_->Send(peer, payload, kind == Kind::kWaiting);
  }
}

void Group::Fail(const RankError& error) {
  const MutexLock one_at_a_time(failure_mutex_);
  if (failed()) return;
  // The device stops before any caller can see the error. Every rank passes the error on, so that
  // none hears this rank's goodbye first and blames it.
  if (Observer* observer = observer_) observer->OnFailure(error);
  if (!closing_) {
    Tell(Kind::kFailure, {WireWriter().Error(error).Take()});
    Log(LogLevel::kInfo, absl::StrCat("rank ", rank(), " failed: ", error.message));
  }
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

void Group::CatchUp() {
  MutexLock lock(mutex_);
  ++catching_up_;
  // The pass that is under way may have begun too early.
  for (const int64_t wanted = passes_ + 2; passes_ < wanted && !closing_;) {
    mesh_->Interrupt();
    changed_.wait_for(lock, RunningClock::kLookInterval);
  }
  --catching_up_;
}

void Group::TellDrained(int rank) {
  Payload payload{WireWriter().Int(rank).Take()};
  payload.bytes.push_back(static_cast<char>(Kind::kDrained));
  for (const int peer : nodes().RanksOf(nodes().NodeOf(this->rank()))) {
    if (peer != this->rank()) mesh_->Send(peer, payload);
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
  const MutexLock lock(mutex_);
  if (error_) observer->OnFailure(*error_);
  for (int peer = 0; peer < size(); ++peer) {
    if (rounds_.HasLeft(peer)) observer->OnLeft(peer, ended_[peer]);
  }
}

void Group::Close() {
  if (Observer* observer = observer_) observer->Poll();
  if (closing_.exchange(true)) return;
  mesh_->Interrupt();
  if (watcher_.joinable()) watcher_.join();
  Fail({absl::StatusCode::kFailedPrecondition, -1, "the communicator is closed"});
  Tell(Kind::kGoodbye, {});
  observer_ = nullptr;
}

void Group::Watch() {
  Deadline tick(kTick);
  while (!closing_) {
    for (Delivery& delivery : mesh_->Receive(tick)) Handle(std::move(delivery));
    if (const MutexLock lock(mutex_); catching_up_ > 0) {
      ++passes_;
      changed_.notify_all();
    }
    if (!tick.passed()) continue;
    ReportWaiting();
    tick = Deadline(kTick);
  }
}

void Group::ReportWaiting() {
  Observer* observer = observer_;
  std::optional<int> awaited = observer == nullptr ? std::nullopt : observer->Poll();
  if (const MutexLock lock(mutex_); gathering_ && !awaited) awaited = rounds_.Missing();
  if (failed() || (!awaited && reported_waiting_ < 0)) return;
  reported_waiting_ = awaited.value_or(-1);
  Tell(Kind::kWaiting, {WireWriter().Int(reported_waiting_).Take()});
}

void Group::Handle(Delivery delivery) {
  const int from = delivery.from;
  MutexLock lock(mutex_);
  if (rounds_.HasLeft(from)) return;
  if (!delivery.payload.ok() || delivery.payload->bytes.empty()) {
    lock.Unlock();
    const absl::Status& status = delivery.payload.status();
    if (!status.ok() && !absl::IsUnavailable(status)) Fail(ErrorOfRank(rank(), status));
    return HandleLeaving(from, /*ended=*/true);
  }
  Payload& payload = *delivery.payload;
  const auto kind = static_cast<Kind>(payload.bytes.back());
  payload.bytes.pop_back();
  WireReader reader(payload.bytes);
  switch (kind) {
    case Kind::kGather:
      rounds_.Add(from, std::move(payload));
      if (rounds_.Decided()) changed_.notify_all();
      return;
    case Kind::kWaiting:
      waiting_[from] = {reader.Int(-1, size() - 1), Deadline(kStale)};
      return;
    case Kind::kFailure:
      lock.Unlock();
      return Fail(reader.Error());
    case Kind::kRegroup:
      regroup_messages_.push_back({from, false, std::move(payload.bytes)});
      changed_.notify_all();
      return;
    case Kind::kDrained:
      lock.Unlock();
      if (Observer* observer = observer_) observer->OnDrained(reader.Int(0, size() - 1));
      return;
    case Kind::kGoodbye:
      lock.Unlock();
      return HandleLeaving(from, /*ended=*/false);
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
