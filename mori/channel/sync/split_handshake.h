// The handshakes of a call that is two kernels, of which the first waits for no rank to reach that
// call:
//
//   send      LoadCounters, AwaitAcks, Begin, Open, (fill this rank's buffer), Close, End
//   receive   LoadCounters, Begin, AwaitOpen, AwaitClose, (read the ranks' buffers),
//             Acknowledge, End
//
// A block's acknowledgement is the call's number in its block word. Those of call n let a rank
// overwrite its buffer and its words in call n + 1.
//
// A send reads the count of ended calls and advances the count of sends, and a receive does the
// reverse. So neither kernel has to wait for its own blocks before it ends.
#pragma once

#include <cstdint>

#include "mori/channel/sync/handshake_steps.h"

namespace mori {
namespace handshake_internal {

// Follows each wait of a send or a receive, and passes its result on. The kernel waits for nothing
// after it, so the stream's next kernel may start, unless this one is timed for a trace.
template <Worker W>
MORI_DEVICE bool AfterWait(const HandshakeSteps<W>& steps, Phase next, bool came) {
  if constexpr (!kUsesNetwork<W>) W::Lane::LetLaterKernelStart();
  steps.access().Enter(next);
  return came;
}

}  // namespace handshake_internal

template <Worker W>
class SendHandshake {
 public:
  using Lane = typename W::Lane;

  struct Counters {
    uint64_t calls = 0;
    uint64_t failed = 0;
    uint64_t sends = 0;
  };

  MORI_DEVICE SendHandshake(PeerAccess<W> access, const HandshakeLayout& layout, uint32_t* scratch)
      : steps_(access, layout, scratch) {}

  // Loads the counters that Begin() takes. A separate call lets other work hide the loads.
  MORI_DEVICE Counters LoadCounters() const {
    if (worker().index() != 0) return {};
    return {steps_.Load(layout().Calls()), steps_.LoadFailed(), steps_.Load(layout().Sends())};
  }

  // Waits until all ranks have received the last call. Each lane loads that call's number itself,
  // beside the word that it waits for.
  MORI_DEVICE bool AwaitAcks() const {
    steps_.access().Enter(Phase::kAwaitAcks);
    const bool came = worker().BlockAll(steps_.size() * layout().block_words(), [&](int i) {
      return steps_.AwaitBlockWordInLane(i % layout().ranks(), i / layout().ranks(),
                                         steps_.Load(layout().Calls()));
    });
    return handshake_internal::AfterWait(steps_, Phase::kPrepare, came);
  }

  // Fails if the communicator has, or if the last send has not been received: graphs can replay the
  // halves of calls in any order.
  MORI_DEVICE bool Begin(const Counters& counters) const {
    return worker().BlockAll(1, [&](int) {
      steps_.BeginInLane(counters.calls + 1);
      // Other blocks may see the count of sends that block 0 has advanced already.
      const bool in_turn = worker().block() != 0 || counters.sends == counters.calls;
      return counters.failed == 0 &&
             (in_turn || Raise<Lane>(steps_.access().context(), FaultKind::kUnpaired));
    });
  }

  // Sends every rank the signature, and value(i) for each i below `values`. The receive must have
  // the same number `pair`. A send that writes nothing need not close, and says so with `closes`.
  template <class Value>
  MORI_DEVICE void Open(uint32_t pair, uint32_t signature, int values, Value value,
                        bool closes = true) const {
    steps_.access().Enter(Phase::kMove);
    if (worker().block() != 0) return;
    steps_.Open(signature, values, value, closes);
    steps_.WakeAll();
    if (worker().index() != 0) return;
    worker().ForEach(1, [&](int) {
      Lane::Store(steps_.access().template Local<uint64_t>(layout().LastSend()),
                  uint64_t{pair} << 32 | signature);
    });
  }

  MORI_DEVICE void Close() const { steps_.Close(AccessKind::kWrote); }
  MORI_DEVICE void End() const { steps_.Advance(layout().Sends()); }

 private:
  MORI_DEVICE W& worker() const { return steps_.worker(); }
  MORI_DEVICE const HandshakeLayout& layout() const { return steps_.layout(); }

  HandshakeSteps<W> steps_;
};

template <Worker W>
class ReceiveHandshake {
 public:
  using Lane = typename W::Lane;

  struct Counters {
    uint64_t calls = 0;
    uint64_t failed = 0;
    uint64_t sends = 0;
    uint64_t last_send = 0;
  };

  MORI_DEVICE ReceiveHandshake(PeerAccess<W> access, const HandshakeLayout& layout,
                               uint32_t* scratch)
      : steps_(access, layout, scratch) {}

  // Loads the counters that Begin() takes. A separate call lets other work hide the loads. Block 0
  // may advance the count of calls under the other blocks, so each reads its own last
  // acknowledgement.
  MORI_DEVICE Counters LoadCounters() const {
    if (worker().index() != 0) return {};
    return {steps_.Load(layout().BlockWord(steps_.rank(), worker().block())), steps_.LoadFailed(),
            steps_.Load(layout().Sends()), steps_.Load(layout().LastSend())};
  }

  // Fails if the communicator has, or unless a send with the same number `pair` awaits its receive.
  MORI_DEVICE bool Begin(const Counters& counters, uint32_t pair) const {
    return worker().BlockAll(1, [&](int) {
      steps_.BeginInLane(counters.sends);
      steps_.state().sent_signature = static_cast<uint32_t>(counters.last_send);
      const bool in_turn = counters.sends == counters.calls + 1 && counters.last_send >> 32 == pair;
      return counters.failed == 0 &&
             (in_turn || Raise<Lane>(steps_.access().context(), FaultKind::kUnpaired));
    });
  }

  // The call's number, from 1 on. It is known after Begin().
  MORI_DEVICE uint64_t call() const { return steps_.state().call; }
  // The signature with which this rank's send opened. It is known after Begin().
  MORI_DEVICE uint32_t sent_signature() const { return steps_.state().sent_signature; }

  // Waits for every rank's send to open, and calls take(rank, i, value) for its `values` numbers.
  // Fails if a rank has another signature.
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take) const {
    const bool open = steps_.AwaitOpen(signature, values, take, /*block_words=*/0);
    steps_.access().Enter(Phase::kMove);
    return open;
  }

  // Waits until every rank's send has filled its buffer.
  MORI_DEVICE bool AwaitClose() const { return AfterWait(steps_.AwaitClose()); }

  // Tells every rank that this block has finished reading that rank's buffer.
  MORI_DEVICE void Acknowledge() const {
    worker().BlockSync();
    steps_.access().BlockSignalEach(steps_.size(),
                                    [&](int peer) { steps_.SetBlockWordsInLane(peer, call()); });
    steps_.WakeAll();
  }

  MORI_DEVICE void End() const { steps_.Advance(layout().Calls()); }

 private:
  MORI_DEVICE W& worker() const { return steps_.worker(); }
  MORI_DEVICE const HandshakeLayout& layout() const { return steps_.layout(); }
  MORI_DEVICE bool AfterWait(bool came) const {
    return handshake_internal::AfterWait(steps_, Phase::kMove, came);
  }

  HandshakeSteps<W> steps_;
};

}  // namespace mori
