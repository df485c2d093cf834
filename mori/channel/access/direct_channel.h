// One lane's access to other nodes through the queues of its NIC, for memory that lies in symmetric
// allocations. A rank has at most one queue to a peer, whose writes land in the order of their
// tickets. A method that takes a peer requires Reaches().
#pragma once

#include <cstdint>

#include "mori/channel/access/direct_network.h"
#include "mori/channel/sync/wait.h"
#include "mori/queue/device.h"

namespace mori {

template <class Lane>
class DirectChannel {
 public:
  explicit MORI_DEVICE DirectChannel(const ChannelContext& context)
      : context_(context), direct_(*context.network->direct) {}

  // Both acquire what the host has written of the queues.
  MORI_DEVICE bool Reaches(int peer) const {
    return Lane::LoadAcquire(&direct_.numbers[peer]) != 0;
  }
  MORI_DEVICE int CountQueues() const {
    return static_cast<int>(Lane::LoadAcquire(&direct_.connected_count));
  }
  MORI_DEVICE int PeerOfQueue(int index) const {
    return static_cast<int>(Lane::Load(&direct_.connected[index]));
  }

  // The NIC's address of some bytes. They are `found` only if all lie in one DirectArea.
  struct Located {
    QueueAddress at;
    bool found = false;
  };
  MORI_DEVICE Located Locate(NetAddress place, int64_t bytes) const {
    return Find(DirectArea::kByKey, place.address, bytes, place.peer);
  }
  MORI_DEVICE Located Locate(const void* local, int64_t bytes) const {
    return Find(DirectArea::kByPointer, reinterpret_cast<uint64_t>(local), bytes, -1);
  }

  // Posts a request of any length, and returns its ticket, or zero if the queue has failed.
  MORI_DEVICE_COLD uint64_t Post(int peer, QueueRequest request, bool reads = false) const {
    const QueueView& queue = direct_.peers[peer].queue;
    uint64_t ticket = 0;
    MORI_NO_UNROLL
    for (int64_t left = request.bytes; left > 0; left -= request.bytes) {
      request.bytes = Min(left, int64_t{kMaxRequestBytes});
      ticket = WithNic(queue, [&](auto nic) {
        constexpr ProviderType kNic = decltype(nic)::kValue;
        const SendTicket posted = PostRequest<kNic, Thread>(queue, request);
        return posted && RingDoorbell<kNic, Thread>(queue) ? posted.number : 0;
      });
      request.local = request.local.At(request.bytes);
      request.remote = request.remote.At(request.bytes);
    }
    if (ticket == 0) Lose(peer, reads);
    return ticket;
  }

  // Waits for the request `ticket` to complete. Returns false if the communicator has failed. As
  // through the proxy, a write to a peer that has closed ends without effect, and a request that
  // `reads` from such a peer is an error.
  MORI_DEVICE_COLD bool Await(int peer, uint64_t ticket, bool reads = false) const {
    if (ticket == 0) return !HasFailed<Lane>(context_);
    const QueueView& queue = direct_.peers[peer].queue;
    const QueueStatus status = WithNic(queue, [&](auto nic) {
      return PollCq<decltype(nic)::kValue, Thread>(queue, SendTicket{ticket});
    });
    return status == QueueStatus::kOk || Lose(peer, reads);
  }

  // Returns when the NIC has completed all earlier requests to `peer`.
  MORI_DEVICE_COLD void Flush(int peer) const {
    const queue::WorkQueue& sends = direct_.peers[peer].queue.sends;
    const uint64_t completed = Lane::LoadAcquire(&sends.progress->completed);
    const uint64_t last = queue::LastTicket<Lane>(sends, completed);
    if (last != completed) Await(peer, last);
  }

  // Returns when all earlier writes to `peer`, or to all peers, are in their memory.
  MORI_DEVICE bool Settle(int peer) const {
    const auto number = static_cast<int>(Lane::Load(&direct_.numbers[peer]));
    return SettleQueues(number - 1, number);
  }
  MORI_DEVICE bool SettleAll() const { return SettleQueues(0, CountQueues()); }

 private:
  using Thread = ThreadOf<Lane>;

  MORI_DEVICE_COLD bool SettleQueues(int begin, int end) const {
    constexpr int kTogether = 8;
    MORI_NO_UNROLL
    for (int first = begin; first < end; first += kTogether) {
      const int count = Min(kTogether, end - first);
      uint64_t probes[kTogether] = {};
      MORI_NO_UNROLL
      for (int i = 0; i < count; ++i) probes[i] = Probe(PeerOfQueue(first + i));
      MORI_NO_UNROLL
      for (int i = 0; i < count; ++i) {
        const int peer = PeerOfQueue(first + i);
        if (!Await(peer, probes[i])) return false;
        // An older ticket may overwrite a newer one, which only costs a later call a probe.
        if (probes[i] != 0) Lane::StoreRelease(&direct_.peers[peer].settled, probes[i]);
      }
    }
    return true;
  }

  template <class Body>
  static MORI_DEVICE auto WithNic(const QueueView& queue, Body body) {
    if (queue.provider == ProviderType::kMlx5) return body(ProviderConstant<ProviderType::kMlx5>{});
    return body(ProviderConstant<ProviderType::kBnxt>{});
  }

  // Looks up `start` in the areas. Gives its address on `peer`, or the local one if `peer` is
  // negative.
  MORI_DEVICE_COLD Located Find(DirectArea::Name name, uint64_t start, uint64_t bytes,
                                int peer) const {
    const auto count = static_cast<int>(Lane::Load(&direct_.area_count));
    MORI_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const DirectArea& area = direct_.areas[i];
      if (start - Lane::Load(&area.starts[name]) >= Lane::Load(&area.bytes)) continue;
      // The host may be giving the entry to another allocation.
      const uint64_t size = Lane::LoadAcquire(&area.bytes);
      const uint64_t offset = start - Lane::LoadAcquire(&area.starts[name]);
      if (Lane::Load(&area.bytes) != size || offset >= size || bytes > size - offset) continue;
      const QueueAddress base = peer < 0 ? area.local : direct_.remotes[i * context_.size + peer];
      return {base.At(static_cast<int64_t>(offset)), true};
    }
    return {};
  }

  // Posts a read that completes after all earlier writes to `peer`. Returns its ticket, or zero if
  // no read is needed.
  MORI_DEVICE uint64_t Probe(int peer) const {
    const DirectPeer& entry = direct_.peers[peer];
    const uint64_t settled = Lane::LoadAcquire(&entry.settled);
    if (queue::LastTicket<Lane>(entry.queue.sends, settled) == settled) return 0;
    return Post(peer, {QueueOp::kRead, direct_.scratch, entry.probe, 8});
  }

  // Handles the failure of the queue to `peer`. Word that the peer has closed or failed comes
  // another way and may be later, so this waits a while for it before it reports the peer
  // unreachable.
  MORI_DEVICE_COLD bool Lose(int peer, bool reads) const {
    const uint32_t* const closed = &context_.health->closed[peer];
    for (const uint64_t since = Lane::Now(); Lane::Now() - since < direct_.grace_ticks;) {
      const WaitVerdict verdict =
          JudgeWait<Lane>(context_, {peer, Step::kAnswer}, RunningTicks<Lane>(context_));
      if (verdict.fault == FaultKind::kClosed && !reads) {
        Unmark<Lane>(context_, peer);
        return true;
      }
      if (verdict.give_up) return GiveUp<Lane>(context_, peer, verdict);
      Lane::SpinUntil(
          closed, [](uint32_t seen) { return seen != 0; },
          &context_.ControlOf(context_.rank)->waker);
    }
    return Raise<Lane>(context_, FaultKind::kUnreachable, peer);
  }

  const ChannelContext& context_;
  DirectNetwork& direct_;
};

}  // namespace mori
