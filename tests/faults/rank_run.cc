#include "tests/faults/rank_run.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/base/signature.h"
#include "mori/base/status.h"
#include "tests/faults/holdings.h"
#include "tests/faults/injector.h"
#include "tests/faults/workload.h"

namespace mori::testing {
namespace {

#ifdef MORI_SANITIZER
constexpr absl::Duration kDeadline = absl::Seconds(8);
#else
constexpr absl::Duration kDeadline = absl::Seconds(3);
#endif
// The timeout wherever no deadline should pass.
constexpr absl::Duration kPatience = absl::Seconds(60);

class RankRun {
 public:
  RankRun(const Schedule& schedule, int rank, bool verbose)
      : schedule_(schedule), rank_(rank), verbose_(verbose), injector_(schedule, 2 * kDeadline) {}

  absl::Status Run(Communicator comm) {
    // The agent and the groups give up first. Otherwise the communicator would blame a rank that is
    // waiting for the victim in one of them.
    const bool hasty = schedule_.needs_short_deadline();
    MORI_RETURN_IF_ERROR(comm.SetTimeout(hasty ? kDeadline : kPatience));
    Workload first(comm, Options(hasty ? kDeadline / 2 : kPatience));
    const absl::Status error = Work(comm, first, 0);
    injector_.Finish();
    Say(error.ok() ? "all went well" : error.ToString());
    MORI_RETURN_IF_ERROR(Judge(error));
    if (error.ok()) return absl::OkStatus();

    std::vector<int> first_ranks(schedule_.ranks);
    std::iota(first_ranks.begin(), first_ranks.end(), 0);
    if (rank_ == schedule_.second_victim) injector_.SetOffSecond();
    return Recover(comm, first_ranks, 1);
  }

 private:
  bool is_victim() const { return rank_ == schedule_.victim; }
  // Either end of a cut may be the one that is left out.
  bool MayBeLost(int rank) const {
    return schedule_.fault == Fault::kCut || IsLostToSecondFault(rank) ||
           (rank == schedule_.victim &&
            (schedule_.fault == Fault::kKill || schedule_.outlasts_deadline()));
  }
  bool IsLostToSecondFault(int rank) const {
    return rank == schedule_.second_victim &&
           (schedule_.second == SecondFault::kKill || schedule_.second == SecondFault::kLongStop);
  }

  absl::StatusOr<Communicator::Survivors> Shrink(Communicator& failed) {
    absl::StatusOr<Communicator::Survivors> left = failed.Shrink();
    injector_.Finish();
    if (schedule_.second != SecondFault::kNoDescriptor || !absl::IsResourceExhausted(left.status()))
      return left;
    Say(left.status().ToString());
    if (BlamedRank(left.status()) == schedule_.second_victim) return failed.Shrink();
    return absl::InternalError(absl::StrCat("it blames another rank: ", left.status().ToString()));
  }

  // `first_ranks` has the number that each rank of `failed` started with. Every group must have all
  // ranks that cannot be lost, so there is only one group.
  absl::Status Recover(Communicator& failed, const std::vector<int>& first_ranks, int life) {
    absl::StatusOr<Communicator::Survivors> left = Shrink(failed);
    if (!left.ok()) {
      Say(left.status().ToString());
      const bool left_out = absl::StrContains(left.status().message(), "gone on without it");
      return left_out && MayBeLost(rank_) ? absl::OkStatus() : left.status();
    }
    std::vector<int> ranks;
    for (const int rank : left->old_ranks) ranks.push_back(first_ranks[rank]);
    for (int rank = 0; rank < schedule_.ranks; ++rank) {
      if (std::ranges::count(ranks, rank) == 0 && !MayBeLost(rank))
        return absl::InternalError(absl::StrCat("rank ", rank, " was left out"));
    }
    Communicator& comm = left->communicator;
    MORI_RETURN_IF_ERROR(comm.SetTimeout(kPatience));
    Workload workload(comm, Options(kPatience));
    const absl::Status error = Work(comm, workload, life);
    // A rank that is lost in the last moments of a regrouping is still in the new group.
    const bool has_lost = std::ranges::any_of(ranks, [&](int r) { return IsLostToSecondFault(r); });
    if (error.ok() || error.code() == kWrongResult || !has_lost || life > 1)
      return Annotate(error, "after regrouping");
    Say(error.ToString());
    return Recover(comm, ranks, life + 1);
  }

  void Say(const std::string& text) const {
    if (verbose_) std::printf("  rank %d: %s\n", rank_, text.c_str());
  }

  WorkloadOptions Options(absl::Duration timeout) {
    return {.link = schedule_.agents_use_tcp ? LinkChoice::kTcp : LinkChoice::kAuto,
            .timeout = timeout,
            .spoils_registration = injector_.spoils_registration()};
  }

  absl::Status Work(Communicator& comm, Workload& workload, int life) {
    for (int step = -1; step < Schedule::kSteps; ++step) {
      if (life == 0 && is_victim() && step == schedule_.step) injector_.SetOff();
      overdue_ = Deadline(schedule_.needs_short_deadline() ? 1.75 * kDeadline : kDeadline);
      const uint64_t seed = SignatureOf(schedule_.seed, life, step);
      MORI_RETURN_IF_ERROR(step < 0 ? workload.SetUp(seed) : workload.Step(seed));
    }
    injector_.Finish();
    return comm.HostBarrier();
  }

  absl::Status Judge(const absl::Status& error) const {
    const auto broken = [&](const char* what) {
      return absl::InternalError(absl::StrCat(what, ": ", error.ToString()));
    };
    const auto says = [&](const std::string& text) {
      return absl::StrContains(error.message(), text);
    };
    if (error.code() == kWrongResult) return broken("a wrong result");
    const bool is_lost = schedule_.fault == Fault::kKill || schedule_.outlasts_deadline();
    // The lost rank's own deadlines have passed too.
    if (is_lost && is_victim()) return absl::OkStatus();
    if (error.ok()) return is_lost ? broken("the fault did not show") : absl::OkStatus();
    if (schedule_.is_harmless()) return broken("a fault within the deadline gave an error");
    if (overdue_.passed()) return broken("the error came late");
    // These errors name a rank that has given up, and that rank's own error is judged instead.
    if (says("is shrinking the communicator") || says("has closed its communicator"))
      return absl::OkStatus();
    const bool names_victim = BlamedRank(error).has_value()
                                  ? BlamedRank(error) == schedule_.victim
                                  : says(absl::StrCat("rank ", schedule_.victim));
    bool names_cause = names_victim;
    if (schedule_.fault == Fault::kCut) names_cause = says("rank ");
    if (FaultInjector::HasRefused()) names_cause |= says("allocate") || says("Too many open files");
    return names_cause ? absl::OkStatus() : broken("the error does not name the cause");
  }

  Schedule schedule_;
  int rank_;
  bool verbose_;
  FaultInjector injector_;
  Deadline overdue_{kPatience};
};

}  // namespace

absl::Status GoThrough(const Schedule& schedule, bool verbose) {
  const std::string before = Holdings();
  {
    MORI_ASSIGN_OR_RETURN(std::unique_ptr<Bootstrap> bootstrap, EnvironmentBootstrap());
    const int rank = bootstrap->rank();
    MORI_ASSIGN_OR_RETURN(
        Communicator comm,
        Communicator::Create(
            *bootstrap, {.timeout = kPatience, .node_id = absl::StrCat(schedule.NodeOf(rank))}));
    MORI_RETURN_IF_ERROR(bootstrap->Barrier(kPatience));
    bootstrap.reset();  // rank 0's hub lives while any rank has a bootstrap, even if stopped
    MORI_RETURN_IF_ERROR(RankRun(schedule, rank, verbose).Run(std::move(comm)));
  }
  // Some threads end by themselves, a little after their objects.
  for (const Deadline deadline(kDeadline); Holdings() != before && !deadline.passed();)
    absl::SleepFor(absl::Milliseconds(2));
  if (Holdings() == before) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("a leak: it had ", before, ", and has ", Holdings()));
}

}  // namespace mori::testing
