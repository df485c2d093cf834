// A kernel's calls on an endpoint: post requests, ring the doorbell, and wait for completions.
// docs/queues.md is the guide. It needs C++20, and nvcc, hipcc or a host compiler.
//
// Any number of threads can use one endpoint at once. All threads of a call's Scope make it
// together, with the same arguments, and get the same result. Requests start in their tickets'
// order, and see what the scope's threads wrote before the call. A call that has to wait gives up
// when the endpoint fails, or fails it when nothing has completed for its timeout.
#pragma once

#include <cstdint>

#include "mori/kernels/primitives.h"
#include "mori/queue/device/batch.h"

namespace mori {

template <ProviderType kProvider>
struct ProviderConstant {
  static constexpr ProviderType kValue = kProvider;
};

// Calls `body` with the endpoint's provider as a constant, for a kernel that serves any.
template <class Body>
MORI_DEVICE auto WithProvider(const QueueView& view, Body body) {
  if (view.provider == ProviderType::kMlx5) return body(ProviderConstant<ProviderType::kMlx5>{});
  if (view.provider == ProviderType::kBnxt) return body(ProviderConstant<ProviderType::kBnxt>{});
  return body(ProviderConstant<ProviderType::kProxy>{});
}

// Posts request_of(i) for every i below `count`, which is at least one. The scope's threads share
// the work, and any may ask for any i. If the queue is full, it rings the doorbell and waits.
template <ProviderType kProvider, class Scope = ThreadScope, class RequestOf>
MORI_DEVICE SendTicket PostBatch(const QueueView& view, int count, RequestOf request_of) {
  return {
      queue::BatchPoster<kProvider, Scope, RequestOf>(view, view.sends, request_of).Post(count)};
}

template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostRequest(const QueueView& view, const QueueRequest& request) {
  return PostBatch<kProvider, Scope>(view, 1, [&](int /*i*/) { return request; });
}

template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostWrite(const QueueView& view, QueueAddress local, QueueAddress remote,
                                 int64_t bytes) {
  return PostRequest<kProvider, Scope>(view, {QueueOp::kWrite, local, remote, bytes});
}

// Writes the low `bytes` of `value`, which needs no region.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostWriteInline(const QueueView& view, uint64_t value, QueueAddress remote,
                                       int64_t bytes = 8) {
  return PostRequest<kProvider, Scope>(view, {QueueOp::kWriteInline, {}, remote, bytes, value});
}

template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostRead(const QueueView& view, QueueAddress local, QueueAddress remote,
                                int64_t bytes) {
  return PostRequest<kProvider, Scope>(view, {QueueOp::kRead, local, remote, bytes});
}

// A send completes once the peer has posted a receive, and holds up later requests until then.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostSend(const QueueView& view, QueueAddress local, int64_t bytes) {
  return PostRequest<kProvider, Scope>(view, {QueueOp::kSend, local, {}, bytes});
}

// The atomics put the word's old value in `local`. They are not atomic with a kernel's own atomics
// on that word.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostFetchAdd(const QueueView& view, QueueAddress local, QueueAddress remote,
                                    uint64_t value) {
  return PostRequest<kProvider, Scope>(view, {QueueOp::kFetchAdd, local, remote, 8, value});
}

template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE SendTicket PostCompareSwap(const QueueView& view, QueueAddress local,
                                       QueueAddress remote, uint64_t expected, uint64_t value) {
  return PostRequest<kProvider, Scope>(view,
                                       {QueueOp::kCompareSwap, local, remote, 8, value, expected});
}

namespace queue {

// Has the scope's first thread run step(a Driver), and gives all threads the result. If `view` is
// of another provider, it fails the endpoint and gives `refused`.
template <ProviderType kProvider, class Scope, class Result, class Step>
MORI_DEVICE Result Drive(const QueueView& view, const WorkQueue& queue, Result refused, Step step) {
  return ByFirstThread<Scope>([&]() -> Result {
    const Driver<kProvider, typename Scope::Lane> driver(view, queue);
    if (view.provider == kProvider) return step(driver);
    driver.Fail(QueueStatus::kBadRequest);
    return refused;
  });
}

}  // namespace queue

// The NIC has the receive when this returns: it needs no doorbell.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE ReceiveTicket PostRecv(const QueueView& view, QueueAddress local, int64_t bytes) {
  const auto request_of = [&](int /*i*/) {
    return QueueRequest{QueueOp::kReceive, local, {}, bytes};
  };
  const uint64_t ticket =
      queue::BatchPoster<kProvider, Scope, decltype(request_of)>(view, view.receives, request_of)
          .Post(1);
  queue::Drive<kProvider, Scope>(view, view.receives, false, [](const auto& driver) {
    return driver.AwaitPublished(/*ring=*/true);
  });
  return {ticket};
}

// Puts all earlier posts in the doorbell record, where a NIC that is still busy can find them.
// Like the other calls that give a bool, it gives false if the endpoint has failed.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE bool UpdateSendDbrRecord(const QueueView& view) {
  return queue::Drive<kProvider, Scope>(view, view.sends, false, [](const auto& driver) {
    return driver.AwaitPublished(/*ring=*/false);
  });
}

// Makes sure that all earlier posts start. It updates the record first, if that is behind.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE bool RingDoorbell(const QueueView& view) {
  return queue::Drive<kProvider, Scope>(view, view.sends, false, [](const auto& driver) {
    return driver.AwaitPublished(/*ring=*/true);
  });
}

// Waits until the ticket's request and all before it have completed, and rings for them if no
// thread has. Any thread can wait for any ticket, any number of times.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE QueueStatus PollCq(const QueueView& view, SendTicket ticket) {
  return queue::Drive<kProvider, Scope>(
      view, view.sends, QueueStatus::kBadRequest,
      [&](const auto& driver) { return driver.AwaitCompleted(ticket.number); });
}

template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE QueueReceipt PollCq(const QueueView& view, ReceiveTicket ticket) {
  int64_t bytes = -1;
  const QueueStatus status = queue::Drive<kProvider, Scope>(
      view, view.receives, QueueStatus::kBadRequest, [&](const auto& driver) {
        const QueueStatus result = driver.AwaitCompleted(ticket.number);
        if (result == QueueStatus::kOk) bytes = driver.LengthOf(ticket.number);
        return result;
      });
  return {status, Scope::Share(bytes)};
}

// Waits until a word that the peer writes is at least `value`. The scope then sees the peer's
// earlier writes through this endpoint.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE QueueStatus WaitForSignal(const QueueView& view, const uint64_t* word, uint64_t value) {
  return queue::Drive<kProvider, Scope>(
      view, view.receives, QueueStatus::kBadRequest,
      [&](const auto& driver) { return driver.AwaitWord(word, value); });
}

// Gives the NIC back the completions that have been polled, which frees their requests' slots. A
// post that finds its queue full does that too, so this only spares it the time.
template <ProviderType kProvider, class Scope = ThreadScope>
MORI_DEVICE bool UpdateCqDbrRecord(const QueueView& view) {
  const auto release = [](const auto& driver) { return driver.AwaitReleased(); };
  return queue::Drive<kProvider, Scope>(view, view.sends, false, release) &&
         queue::Drive<kProvider, Scope>(view, view.receives, false, release);
}

}  // namespace mori
