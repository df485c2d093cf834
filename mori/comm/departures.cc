#include "mori/comm/departures.h"

namespace mori {

void Departures::Add(int rank, bool relayed) {
  const std::scoped_lock lock(mutex_);
  if (ended_.empty()) idle_ = Deadline(kGrace);
  ended_.push_back({rank, Deadline(relayed ? kGrace / 2 : absl::ZeroDuration())});
}

std::optional<int> Departures::first() const {
  const std::scoped_lock lock(mutex_);
  return ended_.empty() ? std::nullopt : std::optional(ended_[0].rank);
}

std::optional<int> Departures::Poll(Health& health, absl::FunctionRef<bool(int)> may_come) {
  const std::scoped_lock lock(mutex_);
  if (ended_.empty()) return std::nullopt;
  // Only a check tells that an asynchronous call has run.
  if (!asynchronous_ && called_.exchange(false)) idle_ = Deadline(kGrace);
  for (Ended& ended : ended_) {
    if (!ended.marked && ended.relayed.passed() && !may_come(ended.rank)) {
      std::atomic_ref(health.closed[ended.rank]) = static_cast<uint32_t>(Departure::kEnded);
      ended.marked = true;
    }
    if ((one_sided_ || !ended.marked) && ended.grace.passed()) return ended.rank;
  }
  return std::nullopt;
}

std::optional<int> Departures::Report() {
  const bool called = called_.exchange(false);
  const std::scoped_lock lock(mutex_);
  if (ended_.empty()) return std::nullopt;
  if (called) idle_ = Deadline(kGrace);
  return idle_.passed() ? std::optional(ended_[0].rank) : std::nullopt;
}

}  // namespace mori
