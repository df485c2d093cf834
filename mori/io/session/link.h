// What carries out an initiator's works: the link within a node, or the session's connection.
// Neither has a thread or a lock, and neither blocks.
#pragma once

#include <deque>

#include "mori/base/deadline.h"
#include "mori/io/link_kind.h"
#include "mori/io/session/work.h"
#include "mori/net/poller.h"

namespace mori::io {

using net::Pace;

class Link {
 public:
  virtual ~Link() = default;

  // An error fails the session.
  virtual absl::StatusOr<Pace> Progress(int64_t slice) = 0;

  // Queues a work. Works start in order, but may overlap.
  void Start(WorkPtr work);
  // Starts no more of the work, and finishes it as soon as local memory is free, whatever the peer
  // does. The work's status says why.
  void Stop(const WorkPtr& work);

  std::vector<WorkPtr> TakeFinished() { return std::exchange(finished_, {}); }
  // How many works have started and not finished.
  int64_t works() const { return works_; }
  // Whether it has had no sign of progress for `timeout`. Each turn asks while there are works.
  bool IsStalled(absl::Duration timeout);

 protected:
  // The oldest work that has pieces left to start, or null.
  WorkPtr Next();
  // Each hold keeps a work from finishing.
  static void Hold(Work& work) { ++work.in_flight; }
  void Release(const WorkPtr& work);
  // Notes a sign of progress. That a work has been posted or stopped is none.
  void Step() { has_moved_ = true; }

 private:
  // Sees to it that the holds on the work are released without the peer.
  virtual void Abandon(const WorkPtr& /*work*/) {}
  void Dequeue(const WorkPtr& work);

  std::deque<WorkPtr> queue_;
  std::vector<WorkPtr> finished_;
  int64_t works_ = 0;
  bool has_moved_ = false;
  Deadline stall_{absl::ZeroDuration()};
};

}  // namespace mori::io
