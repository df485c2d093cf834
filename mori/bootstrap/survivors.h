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

// One rank's side of the protocol. Not thread-safe, and a group may have only one Regrouping.
class Regrouping {
 public:
  // What the survivors make together.
  class Successor {
   public:
    virtual ~Successor() = default;
    // Makes the successor. Collective among the survivors. Its waits must heed Interrupt.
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

  // The survivors' ranks in the old group, in their new order.
  std::vector<int> survivors() const;

  // Tells the peers in `group`, which was set up and is being discarded, that they are all lost. A
  // rank that has gone on with that group after being given up as lost learns so when it regroups.
  static void Disown(Group& group);

 private:
  class SurvivorBootstrap;
  class SetUpInterrupt;
  enum class Kind : uint8_t { kRound, kHeartbeat, kGoneOn };
  struct RoundMessage {
    std::string lost;  // the sender's set of lost ranks
    std::string bytes;
  };

  // Whether the attempt that is under way has become pointless.
  bool outdated() const { return lost_ != agreed_ || gone_on_ || group_.closed(); }
  // Gives the error that the ranks agree on, which is OK if they all have set up, or nothing if
  // they must start over.
  std::optional<RankError> Attempt(Successor& successor);
  // Runs one round, an allgather among the survivors. Fails at once if the set of lost ranks grows.
  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes);
  // Returns whether `rank` has sent this round.
  bool Hear(int rank);
  // Reads what has come within `time`, and shows the others that this rank is running.
  void Listen(absl::Duration time);
  // Like Listen(), but reads all that has reached this machine, and waits for no more.
  void CatchUp();
  void Read(const Group::RegroupMessage& received);
  static void Send(Group& group, Kind kind, const std::string& lost, absl::string_view bytes = "");

  Group& group_;
  // A set of lost ranks has a character for each rank, which is not zero if that rank is lost.
  std::string lost_;      // this rank's set
  std::string agreed_;    // the set of the current attempt, and in the end the result
  std::string set_up_;    // the set for which the successor has been set up, or empty
  bool gone_on_ = false;  // whether the ranks go on with the successor of `set_up_`
  bool can_retry_ = false;
  std::vector<std::deque<RoundMessage>> inboxes_;  // by sender
  std::vector<bool> gone_;                         // the ranks that have died or closed
  std::vector<Deadline> silent_;  // when each rank will have been silent for too long
  std::vector<bool> blamed_;      // the ranks that a failed attempt has blamed
  Deadline next_heartbeat_{absl::ZeroDuration()};
};

}  // namespace mori
