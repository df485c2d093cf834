// Atomics on a peer's integer of 32 or 64 bits. They are atomic among all ranks, wrap around, and
// order no other access. See device.h.
#pragma once

#include "mori/shmem/access.h"

namespace mori {

namespace shmem_internal {

template <class Scope, class T>
MORI_DEVICE T Fetch(const ShmemContext& context, AtomicOp op, const SymmetricPtr<T>& word, T value,
                    int peer, T expected = 0) {
  using Bits = UnsignedOf<sizeof(T)>;
  return static_cast<T>(
      FromWord<Scope>(context, word, peer, [&](const auto& channel, const auto& bits) {
        return AllowsAtomics<typename Scope::Lane>(context, peer)
                   ? channel.template Atomic<Bits>(op, bits, value, expected)
                   : Bits{0};
      }));
}

template <class Scope, class T>
MORI_DEVICE void Change(const ShmemContext& context, AtomicOp op, const SymmetricPtr<T>& word,
                        T value, int peer) {
  OnWord<Scope>(context, word, peer, [&](const auto& channel, const auto& bits) {
    if (AllowsAtomics<typename Scope::Lane>(context, peer) && channel.Veto() == 0)
      channel.template Change<UnsignedOf<sizeof(T)>>(op, bits, value);
  });
}

}  // namespace shmem_internal

// Writes `value`, and returns the word's old value.
template <class Scope = ThreadScope, ShmemWord T>
MORI_DEVICE T ShmemAtomicSwap(const ShmemContext& context, const SymmetricPtr<T>& word,
                              std::type_identity_t<T> value, int peer) {
  return shmem_internal::Fetch<Scope>(context, AtomicOp::kSwap, word, value, peer);
}

// Writes `value` if the word is `expected`, and returns the word's old value.
template <class Scope = ThreadScope, ShmemWord T>
MORI_DEVICE T ShmemAtomicCompareSwap(const ShmemContext& context, const SymmetricPtr<T>& word,
                                     std::type_identity_t<T> expected,
                                     std::type_identity_t<T> value, int peer) {
  return shmem_internal::Fetch<Scope>(context, AtomicOp::kCompareSwap, word, value, peer, expected);
}

// ShmemAtomicFetchAdd(context, word, value, peer) returns the old value. ShmemAtomicAdd() does not,
// and is complete after ShmemQuiet(). And, Or and Xor are alike.
#define MORI_SHMEM_ATOMIC(Name)                                                                  \
  template <class Scope = ThreadScope, ShmemWord T>                                              \
  MORI_DEVICE T ShmemAtomicFetch##Name(const ShmemContext& context, const SymmetricPtr<T>& word, \
                                       std::type_identity_t<T> value, int peer) {                \
    return shmem_internal::Fetch<Scope>(context, AtomicOp::k##Name, word, value, peer);          \
  }                                                                                              \
  template <class Scope = ThreadScope, ShmemWord T>                                              \
  MORI_DEVICE void ShmemAtomic##Name(const ShmemContext& context, const SymmetricPtr<T>& word,   \
                                     std::type_identity_t<T> value, int peer) {                  \
    shmem_internal::Change<Scope>(context, AtomicOp::k##Name, word, value, peer);                \
  }
MORI_SHMEM_ATOMIC(Add)
MORI_SHMEM_ATOMIC(And)
MORI_SHMEM_ATOMIC(Or)
MORI_SHMEM_ATOMIC(Xor)
#undef MORI_SHMEM_ATOMIC

}  // namespace mori
