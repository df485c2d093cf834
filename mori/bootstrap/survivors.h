// The bootstrap by which the ranks that are left of a failed group agree on who they are.
//
// Each rank keeps a set of lost ranks, which only grows: by those that have died or closed, those
// that stay silent for too long, and those in the set of any rank that is not lost. Every message
// carries its sender's set, and a round is complete when all ranks outside a set have sent it with
// that very set. So ranks that complete a round agree, and one that finds itself in a set is out.
//
// An attempt is a first round, the rounds of the set-up, and a round of outcomes. A rank that is
// lost halfway through sending its outcome lets some ranks complete the attempt and others not. So
// a rank that goes on with an attempt first tells all, and whoever hears that goes on with it too.
// A rank keeps what it has set up until it completes a later first round, which shows that none of
// the ranks in that round has gone on.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "mori/bootstrap/bootstrap.h"
#include "mori/bootstrap/group.h"

namespace mori {

// For one thread, and only one for a group.
class Regrouping {
 public:
  // What the survivors make together.
  class Successor {
   public:
    virtual ~Successor() = default;
    // Collective among them. Its waits must heed Interrupt.
    virtual absl::Status SetUp(Bootstrap& bootstrap) = 0;
    // Drops what SetUp() has made, which no survivor will use.
    virtual void Discard() = 0;
  };

  explicit Regrouping(Group& group);

  // Waits until the ranks that are left agree, and has them set up `successor`. If another is lost
  // or late before all have finished, they start over. Errors number the ranks as the group does.
  absl::Status Run(Successor& successor);

  // Whether all survivors have got the same error from Run(), and so can call it again.
  bool can_retry() const { return can_retry_; }

  // Their ranks in the group, in their new order.
  std::vector<int> survivors() const;

  // For a group that was set up and is being discarded. A rank that has gone on with it after being
  // given up as lost learns that when it regroups.
  static void Disown(Group& group);

 private:
  class Among;
  class Watch;
  enum class Kind : uint8_t { kRound, kHeartbeat, kGoneOn };
  struct Letter {
    std::string lost;
    std::string bytes;
  };

  bool outdated() const { return lost_ != agreed_ || gone_on_ || group_.closed(); }
  // Gives the error that the ranks agree on, which is OK if they all have set up, or nothing if
  // they must start over.
  std::optional<RankError> Attempt(Successor& successor);
  // Fails at once if the set grows.
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes);
  // Returns whether `rank` has sent this round.
  bool Hear(int rank);
  // Reads what has come within `time`, and shows the others that this rank is running.
  void Listen(absl::Duration time);
  // The same, for all that has reached this machine.
  void CatchUp();
  void Read(const Group::Note& note);
  static void Send(Group& group, Kind kind, const std::string& lost, absl::string_view bytes = "");

  Group& group_;
  // A character for each rank, which is not zero if that is lost.
  std::string lost_;
  std::string agreed_;
  std::string set_up_;    // the set for which the successor stands, or empty
  bool gone_on_ = false;  // with that
  bool can_retry_ = false;
  std::vector<std::deque<Letter>> letters_;
  std::vector<bool> gone_;
  std::vector<Deadline> silent_;  // when each rank will have been so for too long
  std::vector<bool> blamed_;      // for an attempt that has failed
  Deadline next_heartbeat_{absl::ZeroDuration()};
};

}  // namespace mori
