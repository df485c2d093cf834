// The handshake of a call that is one kernel:
//
//   LoadCounters, Begin, Open, AwaitOpen, (use the ranks' buffers), Close
//   and then in block 0: AwaitClose, End
//
// Only block 0 waits for the closings, so no block waits for another of its own rank. A rank cannot
// open call n + 1 before all have closed call n, and cannot close it before all have opened it. So
// no word is overwritten before it has been read, and none needs a second copy or a reset.
//
// On a GPU, each block also says in its block word that it has started. Once all have, the stream's
// next kernel cannot take room that one of them needs, and so may start.
#pragma once

#include <cstdint>

#include "mori/channel/sync/handshake_steps.h"

namespace mori {

template <Worker W>
class WholeHandshake {
 public:
  using Lane = typename W::Lane;

  struct Counters {
    uint64_t calls = 0;
    uint64_t failed = 0;
  };

  MORI_DEVICE WholeHandshake(PeerAccess<W> access, const HandshakeLayout& layout, uint32_t* scratch)
      : steps_(access, layout, scratch) {}

  // Loads the counters that Begin() takes. A separate call lets other work hide the loads.
  MORI_DEVICE Counters LoadCounters() const {
    if (worker().index() != 0) return {};
    return {steps_.Load(steps_.layout().Calls()), steps_.LoadFailed()};
  }

  // Fails if the communicator has.
  MORI_DEVICE bool Begin(const Counters& counters) const {
    return worker().BlockAll(1, [&](int) {
      steps_.BeginInLane(counters.calls + 1);
      return counters.failed == 0;
    });
  }

  // The call's number, from 1 on. It is known after Begin().
  MORI_DEVICE uint64_t call() const { return steps_.state().call; }

  // Sends every rank the signature, and value(i) for each i below `values`.
  template <class Value>
  MORI_DEVICE void Open(uint32_t signature, int values, Value value) const {
    if (start_words() > 0 && worker().index() == worker().workers_per_block() / 2) {
      // That a block has started grants nothing, so these words need no order.
      worker().ForEach(steps_.size(),
                       [&](int peer) { steps_.SetBlockWordsInLane(peer, steps_.Tagged()); });
    }
    if (worker().block() != 0) return;
    steps_.Open(signature, values, value, /*closes=*/true);
    steps_.WakeAll();
  }

  // Waits for every rank's Open(), and calls take(rank, i, value) for its `values` numbers. Fails
  // if a rank has another signature.
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take) const {
    const bool open =
        steps_.AwaitOpen(signature, values, take, worker().block() == 0 ? start_words() : 0);
    if (start_words() > 0) Lane::LetLaterKernelStart();
    steps_.access().Enter(Phase::kMove);
    return open;
  }

  MORI_DEVICE void Close(AccessKind kind) const { steps_.Close(kind); }
  MORI_DEVICE bool AwaitClose() const { return steps_.AwaitClose(); }

  // This rank's own blocks have closed too, so all of them have read the old number of calls.
  MORI_DEVICE void End() const { steps_.Advance(steps_.layout().Calls()); }

 private:
  MORI_DEVICE W& worker() const { return steps_.worker(); }
  // In how many block words each rank says that its blocks have started.
  MORI_DEVICE int start_words() const {
    return Lane::kWidth > 1 ? steps_.layout().block_words() : 0;
  }

  HandshakeSteps<W> steps_;
};

}  // namespace mori
