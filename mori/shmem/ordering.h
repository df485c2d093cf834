// Fence, quiet and barrier. Each covers the earlier calls and stores of all threads of its scope.
// See device.h.
#pragma once

#include <cstdint>

#include "mori/shmem/waits.h"

namespace mori {

// Returns when the scope's earlier calls are complete: puts have arrived, and gets can be read.
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemQuiet(const ShmemContext& context) {
  shmem_internal::Gather<Scope>();
  if (Scope::Id() == 0) {
    if (context.channel.network != nullptr)
      NetChannel<typename Scope::Lane>::Quiet(context.channel);
    Scope::Lane::Fence();
  }
  Scope::Sync();
}

// At each peer, earlier puts and atomics arrive before later ones.
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemFence(const ShmemContext& context) {
  // A CPU's calls all take one ring, which may keep their order. Otherwise nothing is cheaper than
  // a quiet.
  const Network* const network = context.channel.network;
  if (!kDrives<typename Scope::Lane> || network == nullptr || network->reorders_puts)
    return ShmemQuiet<Scope>(context);
  shmem_internal::Gather<Scope>();
  Scope::Lane::Fence();
}

// A quiet, and then a wait for every rank to have done its own. One scope on each rank makes the
// call, and a Shmem object has one barrier at a time. Returns false if the communicator has failed.
template <class Scope = ThreadScope>
[[nodiscard]] MORI_DEVICE bool ShmemBarrier(const ShmemContext& context) {
  using Lane = typename Scope::Lane;
  const ChannelContext& channel = context.channel;
  const SymmetricPtr<uint64_t> own = context.barriers + channel.rank;
  shmem_internal::Gather<Scope>();
  const bool starts = Scope::Id() == 0 && !HasFailed<Lane>(channel) &&
                      (channel.network == nullptr || NetChannel<Lane>::Quiet(channel));
  const uint64_t number = Scope::Share(starts ? Lane::Load(own.local()) + 1 : 0);
  if (number == 0) return false;
  MORI_NO_UNROLL
  for (int peer = Scope::Id(); peer < channel.size; peer += Scope::Size()) {
    // One fence covers a thread's later stores too.
    if (peer == Scope::Id()) Lane::Fence();
    PeerChannel<Lane>(channel, peer).Store(own, number);
  }
  Scope::Sync();  // where a warp runs in step, no thread may wait before all have sent
  MORI_NO_UNROLL
  for (int peer = Scope::Id(); peer < channel.size; peer += Scope::Size()) {
    const auto entered = [number](uint64_t seen) { return seen >= number; };
    const auto survey = [&] {
      for (int other = 0; other < channel.size; ++other) {
        if (!entered(Lane::Load((context.barriers + other).local())))
          MarkMissing<Lane>(channel, {other, Step::kEnterBarrier});
      }
    };
    if (!WaitInLane<Lane>(channel, {peer, Step::kEnterBarrier}, (context.barriers + peer).local(),
                          entered, survey)) {
      break;
    }
  }
  Scope::Sync();
  return !ShmemFailed<Scope>(context);
}

}  // namespace mori
