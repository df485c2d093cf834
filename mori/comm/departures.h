// What a communicator does about ranks that have ended without closing it.
//
// Such a rank may have finished its last call, which its peers can then finish too. So at first it
// counts as closed: only a wait for it fails. The communicator fails without such a wait only
// where the program could otherwise miss the loss.
#pragma once

#include <atomic>
#include <optional>
#include <set>
#include <vector>

#include "absl/functional/function_ref.h"
#include "mori/base/deadline.h"
#include "mori/base/mutex.h"
#include "mori/channel/context.h"

namespace mori {

// Thread-safe. The members that give a rank say that the communicator is to fail because of it.
class Departures {
 public:
  // `asynchronous` says that calls run after they have returned, as a GPU's do.
  explicit Departures(bool asynchronous) : asynchronous_(asynchronous) {}

  // Records that `rank` has ended. Its bytes come to this node through `gateway`, which is negative
  // if that is this rank.
  void Add(int rank, int gateway);
  // Records that the gateway has all bytes of `rank`.
  void NoteDrained(int rank);
  std::optional<int> first() const;

  // To be called before and after a call is enqueued.
  void NoteCall() { called_.store(true, std::memory_order_relaxed); }
  // Records that the program may wait for any rank in ways that the library cannot see, as with
  // SHMEM.
  void NoteOneSidedUse() { one_sided_ = true; }

  // For the group's watcher. Marks a rank as closed in `health` once no more of its bytes
  // `may_come`, to this rank or to its gateway. As the gateway, it then calls `drained`.
  std::optional<int> Poll(Health& health, absl::FunctionRef<bool(int rank)> may_come,
                          absl::FunctionRef<void(int rank)> drained);

  // The ended rank to report to a program that asks for the communicator's error. Right after a
  // call, the answer is about that call's results alone.
  std::optional<int> Report();

 private:
  // The time for the last bytes of an ended rank to arrive, and for its peers to finish with them.
  static constexpr absl::Duration kGrace = absl::Seconds(1);

  struct Ended {
    int rank;
    int gateway;
    Deadline grace{kGrace};
    bool marked = false;
  };

  const bool asynchronous_;
  std::atomic<bool> called_ = false;
  std::atomic<bool> one_sided_ = false;
  mutable Mutex mutex_;
  std::vector<Ended> ended_ ABSL_GUARDED_BY(mutex_);
  std::set<int> drained_ ABSL_GUARDED_BY(mutex_);
  // Counts from when the first rank ended, or from the last call if that was later.
  Deadline idle_ ABSL_GUARDED_BY(mutex_){kGrace};
};

}  // namespace mori
