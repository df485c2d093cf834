// Collects one entry from each rank, round after round, and knows which rank a round still lacks.
#pragma once

#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "mori/base/status.h"

namespace mori {

inline RankError LateRank(int rank, absl::Duration timeout) {
  return {absl::StatusCode::kDeadlineExceeded, rank,
          absl::StrCat("rank ", rank, " did not take part within ", absl::FormatDuration(timeout))};
}

// Lists `ranks` for a message, such as "rank 2" or "ranks 2, 3 and 5".
inline std::string RanksText(const std::vector<int>& ranks) {
  constexpr size_t kMost = 32;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size() && i < kMost; ++i)
    absl::StrAppend(&text, i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  if (ranks.size() > kMost) absl::StrAppend(&text, " and ", ranks.size() - kMost, " more");
  return text;
}

inline RankError LostRank(int rank, absl::string_view how) {
  return {absl::StatusCode::kUnavailable, rank, absl::StrCat("rank ", rank, " ", how)};
}

// The error of a wait for a rank that has left: it has `ended` without closing, or else has closed.
inline RankError DepartedRank(int rank, bool ended) {
  return LostRank(rank, ended ? "ended without closing its communicator, or cannot be reached"
                              : "has closed its communicator");
}

// Turns `rank`'s own `status` into an error to pass to the other ranks. A status that blames a rank
// already keeps that rank and its wording.
inline RankError ErrorOfRank(int rank, const absl::Status& status) {
  if (status.ok()) return {};
  const std::string message(status.message().substr(0, 2048));
  if (const std::optional<int> blamed = BlamedRank(status))
    return {status.code(), *blamed, message};
  return {status.code(), rank, absl::StrCat("rank ", rank, ": ", message)};
}

// A queue of entries for each rank. A round is the first entry of every queue. Not thread-safe.
template <class Entry>
class Rounds {
 public:
  explicit Rounds(int size) : queues_(size), left_(size), missing_(size) {}

  void Add(int rank, Entry entry) {
    Count(rank, -1);
    queues_[rank].push_back(std::move(entry));
  }

  // Records that `rank` will add no more entries.
  void Leave(int rank) {
    Count(rank, -1);
    left_[rank] = true;
    Count(rank, 1);
  }
  bool HasLeft(int rank) const { return left_[rank]; }

  // A rank that has no entry for this round, if there is any. A rank that has left is preferred.
  std::optional<int> Missing() const {
    std::optional<int> missing;
    for (int rank = static_cast<int>(queues_.size()) - 1; rank >= 0; --rank) {
      if (queues_[rank].empty() && (left_[rank] || !missing || !left_[*missing])) missing = rank;
    }
    return missing;
  }

  std::vector<int> AllMissing() const {
    std::vector<int> missing;
    for (int rank = 0; rank < std::ssize(queues_); ++rank) {
      if (queues_[rank].empty()) missing.push_back(rank);
    }
    return missing;
  }

  // Whether the round is complete, or never can be.
  bool Decided() const { return missing_ == 0 || missing_for_good_ > 0; }

  // Ends a complete round, and returns its entries in rank order.
  std::vector<Entry> Take() {
    std::vector<Entry> entries;
    for (int rank = 0; rank < std::ssize(queues_); ++rank) {
      entries.push_back(std::move(queues_[rank].front()));
      queues_[rank].pop_front();
      Count(rank, 1);
    }
    return entries;
  }

 private:
  // Adds `rank` to the counts of missing ranks, or takes it out, if it has no entry.
  void Count(int rank, int change) {
    if (!queues_[rank].empty()) return;
    missing_ += change;
    if (left_[rank]) missing_for_good_ += change;
  }

  std::vector<std::deque<Entry>> queues_;
  std::vector<bool> left_;
  int missing_;
  int missing_for_good_ = 0;  // those that have also left
};

}  // namespace mori
