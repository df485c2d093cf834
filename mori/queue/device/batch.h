// Posting a batch of requests by the threads of a scope, with one reservation and one completion.
#pragma once

#include <cstdint>

#include "mori/kernels/scope_ops.h"
#include "mori/queue/device/driver.h"

namespace mori::queue {

MORI_DEVICE bool IsValid(const QueueRequest& request, bool receives) {
  if (request.op < QueueOp::kWrite || request.op > QueueOp::kReceive) return false;
  if ((request.op == QueueOp::kReceive) != receives) return false;
  if (request.is_atomic()) return request.bytes == 8 && request.remote.address % 8 == 0;
  const int64_t most =
      request.op == QueueOp::kWriteInline ? int64_t{kMaxInlineBytes} : int64_t{kMaxRequestBytes};
  return request.bytes >= 0 && request.bytes <= most;
}

// Runs step() on the scope's first thread, and gives its result to all threads.
template <class Scope, class Step>
MORI_DEVICE auto ByFirstThread(Step step) {
  decltype(step()) result{};
  // After this barrier, no thread of the scope is still waiting elsewhere for a slot or a lock that
  // the first thread is about to hold.
  Scope::Sync();
  if (Scope::Id() == 0) result = step();
  return Scope::Share(result);
}

// Posts request_of(i) for each i in a range. Any thread may ask for any i, and more than once.
template <ProviderType kProvider, class Scope, class RequestOf>
class BatchPoster {
 public:
  using Lane = typename Scope::Lane;

  MORI_DEVICE BatchPoster(const QueueView& view, const WorkQueue& queue,
                          const RequestOf& request_of)
      : view_(view), queue_(queue), driver_(view, queue), request_of_(request_of) {}

  // Gives the last request's ticket, or zero. If any request is bad, none is posted.
  MORI_DEVICE uint64_t Post(int count) const {
    int32_t bad = view_.provider != kProvider || count < 1 ? 1 : 0;
    for (int i = Scope::Id(); i < count; i += Scope::Size())
      bad |= IsValid(request_of_(i), queue_.rings.receives) ? 0 : 1;
    if (ScopeReduce<Scope>(ReduceOp::kMax, bad) != 0) {
      driver_.Fail(QueueStatus::kBadRequest);
      return 0;
    }
    Lane::FlushWrites();  // orders what each thread has written before any of the requests
    // Half of the ring can be filled while the NIC has the other half.
    const int most = Max<int>(queue_.depth / 2, 1);
    for (int begin = 0;; begin += most) {
      const int size = Min(most, count - begin);
      const uint64_t ticket = PostPart(begin, size);
      if (ticket == 0 || begin + size == count) return ticket;
    }
  }

 private:
  MORI_DEVICE uint32_t PacketsOf(int i) const {
    return Format<kProvider>::Packets(queue_.rings, request_of_(i));
  }

  MORI_DEVICE uint64_t PostPart(int begin, int size) const {
    uint32_t packets = 0;
    for (int i = 0; i < size; ++i) packets += PacketsOf(begin + i);
    WorkSlot first;
    if constexpr (Scope::kAlone) {
      // The wave's other lanes may need these slots back, so they are filled within the attempt.
      const bool posted = driver_.Await([&] {
        if (!driver_.TryReserve(size, packets, first)) return false;
        Fill(first, begin, size);
        return true;
      });
      if (!posted) return 0;
    } else {
      const uint64_t end = ByFirstThread<Scope>([&] {
        return driver_.Await([&] { return driver_.TryReserve(size, packets, first); })
                   ? first.index + size
                   : 0;
      });
      if (end == 0) return 0;
      first = {end - size, Scope::Share(first.packets_before)};
      Fill(first, begin, size);
    }
    return first.index + size;
  }

  MORI_DEVICE void Fill(WorkSlot first, int begin, int size) const {
    uint32_t packets = first.packets_before;
    int counted = 0;
    for (int i = Scope::Id(); i < size; i += Scope::Size()) {
      for (; counted < i; ++counted) packets += PacketsOf(begin + counted);
      driver_.Fill({first.index + i, packets, i == size - 1}, request_of_(begin + i));
    }
    if constexpr (!Scope::kAlone) {
      Lane::FlushWrites();  // with the barrier, orders all threads' requests before the mark
      Scope::Sync();
    }
    if (Scope::Id() == 0) driver_.Mark(first.index, first.index + size);
    Scope::Sync();  // before any thread waits for the mark
  }

  const QueueView& view_;
  const WorkQueue& queue_;
  Driver<kProvider, Lane> driver_;
  const RequestOf& request_of_;
};

}  // namespace mori::queue
