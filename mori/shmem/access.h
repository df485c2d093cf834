// The basis of the kernels' SHMEM calls: the rank and size, and checked access to a peer's word.
#pragma once

#include "mori/channel/access/peer_channel.h"
#include "mori/kernels/primitives.h"
#include "mori/shmem/shmem_types.h"

namespace mori {

MORI_HOST_DEVICE int ShmemRank(const ShmemContext& context) { return context.channel.rank; }
MORI_HOST_DEVICE int ShmemSize(const ShmemContext& context) { return context.channel.size; }

// The address of `at` on `peer`, for ordinary loads and stores. Null if there is no such peer, or
// it is not mapped.
template <class Scope = ThreadScope, class T>
MORI_DEVICE T* ShmemPeerPointer(const ShmemContext& context, const SymmetricPtr<T>& at, int peer) {
  return PeerChannel<typename Scope::Lane>(context.channel, peer).Pointer(at);
}

namespace shmem_internal {

// Has one thread of the scope run access(channel, the word as unsigned), if the word passes the
// checks.
template <class Scope, class T, class Access>
MORI_DEVICE void OnWord(const ShmemContext& context, const SymmetricPtr<T>& word, int peer,
                        Access access) {
  Scope::Sync();
  if (Scope::Id() != 0) return;
  const PeerChannel<typename Scope::Lane> channel(context.channel, peer);
  const auto bits = word.template As<UnsignedOf<sizeof(T)>>();
  if (channel.AllowsWord(bits)) access(channel, bits);
}

// Runs `access` as OnWord() does, and gives all threads its result, or zero if the word is refused.
template <class Scope, class T, class Access>
MORI_DEVICE UnsignedOf<sizeof(T)> FromWord(const ShmemContext& context, const SymmetricPtr<T>& word,
                                           int peer, Access access) {
  UnsignedOf<sizeof(T)> result = 0;
  OnWord<Scope>(context, word, peer,
                [&](const auto& channel, const auto& bits) { result = access(channel, bits); });
  return Scope::Share(result);
}

template <class Lane>
MORI_DEVICE bool AllowsAtomics(const ShmemContext& context, int peer) {
  return context.has_atomics || peer == ShmemRank(context) ||
         Raise<Lane>(context.channel, FaultKind::kNoAtomics, peer);
}

// Ends the scope's earlier accesses, so that one thread's fence or release covers them all.
template <class Scope>
MORI_DEVICE void Gather() {
  Scope::Lane::FlushWrites();
  Scope::Sync();
}

}  // namespace shmem_internal
}  // namespace mori
