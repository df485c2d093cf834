// A kernel's ordered path to each peer: put, signal and wait. The path is the peer's memory where
// that is mapped, and otherwise a ring of the communicator's proxy.
#pragma once

#include <cstdint>

#include "mori/channel/access/net_channel.h"
#include "mori/channel/access/net_worker.h"
#include "mori/channel/context.h"
#include "mori/channel/sync/wait.h"
#include "mori/channel/trace.h"
#include "mori/kernels/worker.h"

namespace mori {

// What a block has done to its peers' memory since it last signalled.
enum class AccessKind : uint8_t { kRead, kWrote };

// Waits until what was posted to other nodes has left, so that the process may end after the kernel
// and its peers still finish. Call it after a barrier that follows the last post that the peers
// need. The block's last worker does the waiting, beside the block's next wait. The blocks share
// out all of the rings, since an earlier kernel may have had more blocks.
template <Worker W>
MORI_DEVICE void FlushToOtherNodes(W& worker, const ChannelContext& context) {
  using Net = NetChannel<typename W::Lane>;
  if (context.network == nullptr || worker.index() != worker.workers_per_block() - 1) return;
  const int rings = context.network->rings;
  const int first = worker.block() & (rings - 1);
  const int own = DivideUp(rings - first, worker.blocks());
  worker.ForEach(own + Net::CountDirectQueues(context), [&](int i) {
    if (HasFailed<typename W::Lane>(context)) return;
    i < own ? Net(context, first + i * worker.blocks()).Flush()
            : Net(context, 0).FlushDirectQueue(i - own);
  });
}

// One worker's access to every rank's part of one region. All of the worker's lanes make the calls,
// except for those whose names end in InLane, which are for the callbacks of the worker's loops.
template <Worker W>
class PeerAccess {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE PeerAccess(W& worker, const ChannelContext& context, const Region& region)
      : worker_(worker), context_(context), region_(region) {}

  MORI_DEVICE W& worker() const { return worker_; }
  MORI_DEVICE const ChannelContext& context() const { return context_; }

  MORI_DEVICE void Enter(Phase phase) const { mori::Enter(worker_, context_, phase); }

  MORI_DEVICE bool MapsAll() const { return !kUsesNetwork<W> || context_.network == nullptr; }
  MORI_DEVICE bool Maps(int peer) const { return MapsAll() || topology().IsIntranode(peer); }
  // Requires !MapsAll().
  MORI_DEVICE const Topology& topology() const { return context_.network->topology; }

  // A pointer to `target`, whose rank must be mapped.
  template <class T = char>
  MORI_DEVICE T* PeerPointer(PeerAddress target) const {
    return region_.At<T>(target.rank, target.offset);
  }
  template <class T = char>
  MORI_DEVICE T* Local(int64_t offset) const {
    return PeerPointer<T>({context_.rank, offset});
  }

  // Starts what has been posted on its way.
  MORI_DEVICE void PushInLane() const { net().Push(); }

  // Put(), PutToMany(), PutInLane() and PutPairInLane() need a mapped peer. Their source may be
  // reused when they return.
  MORI_DEVICE void Put(PeerAddress to, const void* from, int64_t bytes) {
    Copy(worker_, PeerPointer(to), from, bytes);
  }
  // Puts to target(i) for every i below `count`. `list` is scratch for as many pointers.
  template <class TargetOf>
  MORI_DEVICE void PutToMany(int count, TargetOf target, const void* from, int64_t bytes,
                             void** list) {
    const int found = worker_.Select(count, list, [&](int i) -> void* {
      const PeerAddress to = target(i);
      return to.rank < 0 ? nullptr : PeerPointer(to);
    });
    worker_.CopyToMany(list, found, from, bytes);
  }
  template <class T>
  MORI_DEVICE void PutInLane(PeerAddress to, T value) const {
    Lane::Write(PeerPointer<T>(to), value);
  }
  // Puts two words, each of which arrives whole.
  MORI_DEVICE void PutPairInLane(PeerAddress to, WordPair pair) const {
    Lane::StorePair(PeerPointer<uint64_t>(to), pair);
  }

  // Sets a 64-bit word that only this rank writes. Whoever sees it sees this worker's earlier puts.
  MORI_DEVICE void Signal(PeerAddress word, uint64_t value) {
    Lane::FlushWrites();
    worker_.Sync();  // no lane signals before all have flushed
    worker_.ForEach(1, [&](int) { SignalInLane(word, value); });
  }
  // BlockForEach(), for a body that signals or grants, though not for an `i` below `first`. Where a
  // release is a flush, each worker flushes once, here. A grant needs that too, since the end of a
  // kernel may release only to its own GPU.
  template <class Body>
  MORI_DEVICE void BlockSignalEach(int count, Body body, [[maybe_unused]] int first = 0) const {
    if constexpr (kReleasesByFlush<Lane>) {
      const int begin = worker_.index() * Lane::kWidth;
      const bool loops = begin + worker_.workers_per_block() * Lane::kWidth < count;
      if (loops || Max(begin, first) < Min(begin + Lane::kWidth, count)) Lane::FlushWrites();
    }
    worker_.BlockForEach(count, body);
  }
  // Signal() from one lane of BlockSignalEach(). It covers the puts of all lanes that called
  // FlushWrites() before the last loop ended.
  MORI_DEVICE void SignalInLane(PeerAddress word, uint64_t value) const {
    if (!Maps(word.rank)) {
      NetStore(word, value);
    } else if constexpr (kReleasesByFlush<Lane>) {
      Lane::Store(PeerPointer<uint64_t>(word), value);
    } else {
      Lane::StoreRelease(PeerPointer<uint64_t>(word), value);
    }
    WakeInLane(word.rank);
  }
  // A cheaper signal that says only that this rank has finished reading, and that its earlier
  // kernels have ended. To a mapped peer, it says so only from BlockSignalEach(). WakeInLane() must
  // follow.
  MORI_DEVICE void GrantInLane(PeerAddress word, uint64_t value) const {
    if (!Maps(word.rank)) {
      NetStore(word, value);
    } else if constexpr (kReleasesByFlush<Lane>) {
      Lane::Store(PeerPointer<uint64_t>(word), value);
    } else {
      Lane::StoreAfterReads(PeerPointer<uint64_t>(word), value);
    }
  }
  MORI_DEVICE void WakeInLane(int peer) const {
    Maps(peer) ? Lane::Wake(&context_.ControlOf(peer)->waker) : PushInLane();
  }

  // Waits until this rank's word at `offset`, which `peer` signals, is at least `value`. Returns
  // false if the communicator has failed, or fails now because `peer` is late or has closed.
  MORI_DEVICE bool Wait(int peer, int64_t offset, uint64_t value) {
    return worker_.All(1, [&](int) {
      return !HasFailed<Lane>(context_) &&
             WaitInLane({peer}, offset, [value](uint64_t seen) { return seen >= value; });
    });
  }
  template <class Ready>
  MORI_DEVICE bool WaitInLane(Awaited awaited, int64_t offset, Ready ready) const {
    return mori::WaitInLane<Lane>(context_, awaited, Local<uint64_t>(offset), ready);
  }

 private:
  MORI_DEVICE NetChannel<Lane> net() const { return {context_, worker_.block()}; }
  MORI_DEVICE NetAddress NetAddressOf(PeerAddress target) const {
    return {target.rank, region_.key + target.offset};
  }
  MORI_DEVICE void NetStore(PeerAddress word, uint64_t value) const {
    net().Store(NetAddressOf(word), sizeof(value), value);
  }

  W& worker_;
  const ChannelContext& context_;
  const Region& region_;
};

}  // namespace mori
