// A set of ranks, each with a device, that share symmetric memory and one error state.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/base/counters.h"
#include "mori/bootstrap/bootstrap.h"
#include "mori/comm/options.h"
#include "mori/device/device.h"
#include "mori/memory/symmetric_memory.h"

namespace mori {

class CommunicatorState;

// Thread-safe, but all ranks must make the collective calls in the same order.
//
// The first failure sticks, and reaches every rank: see Check(). To go on, make a new communicator,
// or Shrink().
class Communicator {
 public:
  // Collective. The bootstrap is not used afterwards.
  static absl::StatusOr<Communicator> Create(Bootstrap& bootstrap,
                                             const CommunicatorOptions& options = {});

  // Collective, among the ranks that a launcher started. Without one, there is a single rank.
  static absl::StatusOr<Communicator> FromEnvironment(const CommunicatorOptions& options = {});

  Communicator(Communicator&&) = default;
  Communicator& operator=(Communicator other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  // Waits for no peer's call, and only briefly for other nodes to take the last bytes. Kernels that
  // have not finished give up, so synchronize first.
  ~Communicator();

  int rank() const;
  int size() const;
  Device& device() const;

  // Collective, with the same `bytes` on every rank. The memory reads as zeros.
  absl::StatusOr<SymmetricMemory> Allocate(int64_t bytes);

  // Collective, with the same `bytes` on every rank. Makes memory of this rank's device symmetric.
  // It may be any slice of an allocation, and stays the caller's, who must keep it until Free().
  absl::StatusOr<SymmetricMemory> Register(void* data, int64_t bytes);

  // Collective. Releases `memory` when all ranks have called. Their kernels must be done with it,
  // and a registration's handle must have no other copy.
  absl::Status Free(SymmetricMemory& memory);

  // Collective. Ranks with the same `color` get a new communicator among them, ordered by `key` and
  // then by their ranks here. A negative color gets none. It has this one's device and timeout,
  // and its own memory and error state.
  absl::StatusOr<std::optional<Communicator>> Split(int color, int key = 0);

  // Collective. Waits for the other ranks' hosts, and not for any stream.
  absl::Status HostBarrier();

  // The communicator's error, if it has failed. It does not synchronize: after a stream has been
  // synchronized, no error here means that its results are good. BlamedRank() gives the rank.
  //
  // A rank that has ended without closing fails the calls that wait for it. If none does, this
  // reports it after a second without a call; on a GPU, not in the first check after a call.
  absl::Status Check() const;

  // Fails the communicator on all ranks.
  void Abort();

  // Collective among the ranks that are left: makes a new communicator of those that call it, in
  // their old order, with the same device and timeout. No other rank maps its memory. This
  // communicator fails, if it has not yet, keeps its plans and memory, and cannot be shrunk a
  // second time, unless all ranks got an error for lack of a resource.
  //
  // It waits for no rank that has died or closed, a second for one that the error blames for being
  // late, and the timeout for any other. A rank that was left out gets an error. Abort() ends it.
  struct Survivors;
  absl::StatusOr<Survivors> Shrink();

  // Sets how long a wait may last, also for kernels that are running and for captured graphs.
  absl::Status SetTimeout(absl::Duration timeout);

  // What this rank has counted for `peer`, which may be itself, also after a failure. It does not
  // synchronize, and so may lack calls that are still on a stream.
  absl::StatusOr<PeerCounters> Counters(int peer) const;

  // For mori's own layers.
  const std::shared_ptr<CommunicatorState>& state() const { return state_; }

 private:
  explicit Communicator(std::shared_ptr<CommunicatorState> state) : state_(std::move(state)) {}

  std::shared_ptr<CommunicatorState> state_;
};

struct Communicator::Survivors {
  Communicator communicator;
  std::vector<int> old_ranks;  // the old number of each new rank
};

}  // namespace mori
