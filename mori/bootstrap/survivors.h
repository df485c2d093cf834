// The bootstrap by which the ranks that are left of a failed group agree on who they are.
//
// Each rank keeps a set of lost ranks, which only grows: by those that have died or closed, those
// that stay silent for too long, and those in the set of any rank that is not lost. Every message
// carries its sender's set, and a round is complete when all ranks outside a set have sent it with
// that very set. So ranks that complete a round agree, and one that finds itself in a set is out.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/group.h"

namespace mori {

// For one thread, and only one for a group.
class Regrouping {
 public:
  explicit Regrouping(Group& group);

  // Waits until the ranks that are left agree, and has each call `set_up` with a bootstrap among
  // them. If another is lost before all have finished, they agree and call it again.
  absl::Status Run(absl::FunctionRef<absl::Status(Bootstrap&)> set_up);

  // Their ranks in the group, in their new order.
  std::vector<int> survivors() const;

 private:
  class Among;
  struct Letter {
    std::string lost;
    std::string bytes;
  };

  bool outdated() const { return lost_ != agreed_ || group_.closed(); }
  // Fails at once if the set grows.
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes);
  // Returns whether `rank` has sent this round.
  bool Hear(int rank);
  void Read(const Group::Note& note);

  Group& group_;
  // A character for each rank, which is not zero if that is lost.
  std::string lost_;
  std::string agreed_;
  std::vector<std::deque<Letter>> letters_;
  std::vector<bool> gone_;
  // The rank that the group's error blames for being late, until it is heard from.
  int suspect_ = -1;
};

}  // namespace mori
