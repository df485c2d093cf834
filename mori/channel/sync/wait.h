// Bounded waits, and failing the communicator, from one lane.
#pragma once

#include <cstdint>

#include "mori/channel/context.h"
#include "mori/channel/network.h"
#include "mori/kernels/device_op.h"

namespace mori {

template <class Lane>
MORI_DEVICE bool HasFailed(const ChannelContext& context) {
  return Lane::Load(&context.ControlOf(context.rank)->failed) != 0;
}

// Fails the communicator. Only the first fault is recorded. Returns false, for the caller to pass
// on.
template <class Lane>
MORI_DEVICE_COLD bool Raise(const ChannelContext& context, FaultKind kind, int64_t first = 0,
                            int64_t second = 0, int64_t third = 0) {
  Health& health = *context.health;
  // `stop` comes first: whoever leaves a kernel because of `failed` then finds it set.
  Lane::StoreRelease(&health.stop, 1);
  Lane::StoreRelease(&context.ControlOf(context.rank)->failed, 1);
  if (Lane::FetchAdd(&context.ControlOf(context.rank)->faults, 1) == 0) {
    Lane::Store(&health.fault_call, context.call.bits());
    Lane::Store(&health.fault_values[0], first);
    Lane::Store(&health.fault_values[1], second);
    Lane::Store(&health.fault_values[2], third);
    Lane::StoreRelease(&health.fault_kind, static_cast<uint64_t>(kind));
  }
  return false;
}

struct Awaited {
  int peer;
  Step step = Step::kSignal;
  // Whether the wait's time is added to the peer's counters. Of many lanes that wait for the same
  // thing, only one sets this.
  bool timed = true;
  uint32_t rounds = 0;  // used only with Step::kRound
};

// Records what has not come from a peer, so that a timeout can say so.
template <class Lane>
MORI_DEVICE void MarkMissing(const ChannelContext& context, Awaited awaited) {
  Lane::Store(&context.health->missing[awaited.peer],
              BitCast<uint32_t>(Missing::Of(context.call, awaited.step, awaited.rounds)));
}

// Clears the marks that JudgeWait() left, when the wait ends. Any other lane that is still waiting
// sets them again soon.
template <class Lane>
MORI_DEVICE void Unmark(const ChannelContext& context, int peer) {
  Lane::Store(&context.health->waiting_for, 0);
  Lane::Store(&context.health->missing[peer], 0);
}

// The clock of timeouts. It is in host memory, so a wait reads it only once it has become long.
template <class Lane>
MORI_DEVICE uint64_t RunningTicks(const ChannelContext& context) {
  return Lane::Load(&context.health->running_ticks);
}

// Whether a wait must end, and with what fault.
struct WaitVerdict {
  bool give_up;
  FaultKind fault;
};

// Judges a long wait, which began at the RunningTicks() `since`, and marks its peer as missing.
template <class Lane>
MORI_DEVICE_COLD WaitVerdict JudgeWait(const ChannelContext& context, Awaited awaited,
                                       uint64_t since, bool heeds_closing = true) {
  Health& health = *context.health;
  // Acquires the peer's last signals, and any failure that the host heard of before the peer
  // closed.
  const bool closed = Lane::LoadAcquire(&health.closed[awaited.peer]) != 0;
  if (Lane::Load(&health.stop) != 0) return {true, FaultKind::kNone};
  if (closed && heeds_closing) return {true, FaultKind::kClosed};
  Lane::Store(&health.waiting_for, awaited.peer + 1);
  MarkMissing<Lane>(context, awaited);
  const bool late = RunningTicks<Lane>(context) - since > Lane::Load(&health.timeout_ticks);
  // No proxy serves a kernel for one node, and the call would cost it registers.
#ifndef MORI_ONE_NODE
  RunLateDeviceOps<Lane>(health.late_device_ops);
#endif
  return {late, FaultKind::kLate};
}

// Fails the communicator as `verdict` says. Returns false, for the caller to pass on.
template <class Lane>
MORI_DEVICE bool GiveUp(const ChannelContext& context, int peer, WaitVerdict verdict) {
  if (verdict.fault != FaultKind::kNone) return Raise<Lane>(context, verdict.fault, peer);
  // Whoever set `stop` gives the reason. Later kernels must not start on a half-done call.
  Lane::StoreRelease(&context.ControlOf(context.rank)->failed, 1);
  return false;
}

// Spin() on a CPU rank with a network. The rank does its proxy's receiving while it waits, and
// sleeps once nothing has moved for a while.
template <class Lane, class Word, class Ready>
MORI_DEVICE_COLD bool SpinAndHelp(const ChannelContext& context, const Word* word, Ready ready) {
  constexpr uint64_t kPatience = 300'000;  // nanoseconds
  ProxyDriver& driver = *context.network->driver;
  const uint64_t start = Lane::Now();
  for (uint64_t now = start, moved = start; now < moved + kPatience; now = Lane::Now()) {
    if (now - start > 16 * kPatience) return false;
    driver.Help() ? void(moved = Lane::Now()) : Lane::Yield();
    if (context.network->direct != nullptr) moved = Lane::Now();  // a NIC wakes no sleeper
    if (ready(Lane::LoadAcquire(word))) return true;
  }
  driver.HandBack(/*at_once=*/true);
  return Lane::SpinUntil(word, ready, &context.ControlOf(context.rank)->waker);
}

// Lane::SpinUntil(), for a word that a peer or the proxy writes.
template <class Lane, class Word, class Ready>
MORI_DEVICE bool Spin(const ChannelContext& context, const Word* word, Ready ready) {
  if constexpr (kDrives<Lane>) {
    if (context.network != nullptr)
      return ready(Lane::LoadAcquire(word)) || SpinAndHelp<Lane>(context, word, ready);
  }
  return Lane::SpinUntil(word, ready, &context.ControlOf(context.rank)->waker);
}

// The first few microseconds of a wait, in which no clock is read.
template <class Lane, class Word, class Ready>
MORI_DEVICE bool Glance(const ChannelContext& context, const Word* word, Ready ready) {
  return Lane::Poll(word, ready, kDrives<Lane> && context.network != nullptr ? 1 : 32);
}

struct NoSurvey {
  MORI_DEVICE void operator()() const {}
};

// A rank that has closed and that survey() finds missing, or -1. A CPU waits for one peer after
// another, and would otherwise notice such a rank only when the slow ones before it have come.
template <class Lane, class Survey>
MORI_DEVICE_COLD int FindDeparted(const ChannelContext& context, Survey survey) {
  Health& health = *context.health;
  for (int peer = 0; peer < context.size; ++peer) {
    if (Lane::LoadAcquire(&health.closed[peer]) == 0) continue;
    Lane::Store(&health.missing[peer], 0);
    survey();
    // A wait for the proxy marks its peer too, and may do without one that has left.
    const Step step = BitCast<Missing>(Lane::Load(&health.missing[peer])).step;
    if (step != Step::kNone && step != Step::kAnswer) return peer;
    for (int other = 0; other < context.size; ++other) Lane::Store(&health.missing[other], 0);
  }
  return -1;
}

// The slow part of WaitInLane(), for when Glance() has found the word not ready.
template <class Lane, class Word, class Ready, class Survey = NoSurvey>
MORI_DEVICE bool KeepWaiting(const ChannelContext& context, Awaited awaited, const Word* word,
                             Ready ready, Survey survey = {}) {
  const uint64_t since = Lane::Now();
  uint64_t until = since;
  // Lanes leave the loop together, so each notes the time of its own last try.
  const auto timed_ready = [&](Word seen) {
    if constexpr (kOnGpu) until = Lane::Now();
    return ready(seen);
  };
  WaitVerdict verdict{false, FaultKind::kNone};
  uint64_t long_since = 0;
  while (!Spin<Lane>(context, word, timed_ready)) {
    if (verdict.fault == FaultKind::kNone) long_since = RunningTicks<Lane>(context);
    if constexpr (!kOnGpu) {
      if (const int gone = FindDeparted<Lane>(context, survey); gone >= 0)
        return Raise<Lane>(context, FaultKind::kClosed, gone);
    }
    verdict = JudgeWait<Lane>(context, awaited, long_since);
    if (!verdict.give_up) continue;
    // The signal may have come just before the reason to give up.
    verdict.give_up = !ready(Lane::LoadAcquire(word));
    break;
  }
  if constexpr (!kOnGpu) until = Lane::Now();
  if (awaited.timed) Lane::Add(&context.CountersOf(awaited.peer)->wait_ticks, until - since);
  if (verdict.give_up) {
    if constexpr (!kOnGpu) survey();
    return GiveUp<Lane>(context, awaited.peer, verdict);
  }
  if (verdict.fault != FaultKind::kNone) Unmark<Lane>(context, awaited.peer);
  return true;
}

// Waits until ready(*word), for a word in this node's memory that the peer writes, and acquires it.
// Returns false if the communicator has failed, or fails now because of that peer.
//
// A GPU's lanes wait for all peers at once. A CPU waits for one after another, so before it gives
// up, it calls survey() to mark the others that are missing.
template <class Lane, class Word, class Ready, class Survey = NoSurvey>
MORI_DEVICE bool WaitInLane(const ChannelContext& context, Awaited awaited, const Word* word,
                            Ready ready, Survey survey = {}) {
  if (Glance<Lane>(context, word, ready)) [[likely]]
    return true;
  return KeepWaiting<Lane>(context, awaited, word, ready, survey);
}

}  // namespace mori
