// Waiting for a word in this rank's own memory, which a signal, an atomic or a put of a value
// changes. Once the comparison has held, the scope sees what was ordered before that change. See
// device.h.
#pragma once

#include "mori/shmem/access.h"

namespace mori {

// Whether the communicator has failed. A loop around ShmemTest() should end when it has.
template <class Scope = ThreadScope>
MORI_DEVICE bool ShmemFailed(const ShmemContext& context) {
  using Lane = typename Scope::Lane;
  const bool stopped = Scope::Id() == 0 && HasFailed<Lane>(context.channel);
  return Scope::Share(stopped ? 1U : 0U) != 0;
}

// Whether `word` now compares with `value` as `compare` says.
template <class Scope = ThreadScope, ShmemWord T>
MORI_DEVICE bool ShmemTest(const ShmemContext& context, const SymmetricPtr<T>& word,
                           Compare compare, std::type_identity_t<T> value) {
  if (context.channel.network != nullptr) {
    if constexpr (kDrives<typename Scope::Lane>) {
      context.channel.network->driver->Help();
    } else if (Scope::Id() == 0) {
      RunLateDeviceOps<typename Scope::Lane>(context.channel.health->late_device_ops);
    }
  }
  return shmem_internal::FromWord<Scope>(
             context, word, ShmemRank(context), [&](const auto& /*channel*/, const auto& bits) {
               return shmem_internal::Holds(static_cast<T>(Scope::Lane::LoadAcquire(bits.local())),
                                            compare, value);
             }) != 0;
}

// Waits until `word` compares with `value` as `compare` says. Returns false if the communicator has
// failed, or fails now at its timeout. That error blames `from`, and the wait also ends when `from`
// closes its communicator.
template <class Scope = ThreadScope, ShmemWord T>
[[nodiscard]] MORI_DEVICE bool ShmemWaitUntil(const ShmemContext& context,
                                              const SymmetricPtr<T>& word, Compare compare,
                                              std::type_identity_t<T> value, int from = kAnyRank) {
  using Lane = typename Scope::Lane;
  const ChannelContext& channel = context.channel;
  const int peer = from == kAnyRank ? channel.rank : from;
  return shmem_internal::FromWord<Scope>(
             context, word, channel.rank, [&](const auto& /*own*/, const auto& bits) {
               return PeerChannel<Lane>(channel, peer).Allows(bits, 0) &&
                      !HasFailed<Lane>(channel) &&
                      WaitInLane<Lane>(channel, {peer}, bits.local(), [&](auto seen) {
                        return shmem_internal::Holds(static_cast<T>(seen), compare, value);
                      });
             }) != 0;
}

}  // namespace mori
