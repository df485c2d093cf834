// Puts and gets, at any alignment. The two ranges must not overlap. See device.h.
#pragma once

#include <cstdint>

#include "mori/shmem/access.h"

namespace mori {

namespace shmem_internal {

template <class Scope>
MORI_DEVICE void Put(const ShmemContext& context, const SymmetricPtr<void>& to, const void* from,
                     int64_t bytes, int peer, Completion completion) {
  const PeerChannel<typename Scope::Lane> channel(context.channel, peer);
  Scope::Sync();
  if (channel.Allows(to, bytes)) channel.template Put<Scope>(to, from, bytes, completion);
}

template <class Scope>
MORI_DEVICE void Get(const ShmemContext& context, void* to, const SymmetricPtr<void>& from,
                     int64_t bytes, int peer, Completion completion) {
  const PeerChannel<typename Scope::Lane> channel(context.channel, peer);
  Scope::Sync();
  if (channel.Allows(from, bytes)) channel.template Get<Scope>(to, from, bytes, completion);
}

template <class Scope>
MORI_DEVICE void PutSignal(const ShmemContext& context, const SymmetricPtr<void>& to,
                           const void* from, int64_t bytes, const SymmetricPtr<uint64_t>& signal,
                           uint64_t value, SignalOp op, int peer, Completion completion) {
  using Lane = typename Scope::Lane;
  const bool adds = op == SignalOp::kAdd;
  Scope::Sync();
  if (adds && !AllowsAtomics<Lane>(context, peer)) return;
  PeerChannel<Lane>(context.channel, peer)
      .template PutSignal<Scope>(to, from, bytes, signal, value, adds, completion);
}

}  // namespace shmem_internal

// Starts a put. `from` is in use until ShmemQuiet().
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemPutMemNbi(const ShmemContext& context, const SymmetricPtr<void>& to,
                                const void* from, int64_t bytes, int peer) {
  shmem_internal::Put<Scope>(context, to, from, bytes, peer, Completion::kStarted);
}

// Starts a get. `to` is in use until ShmemQuiet().
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemGetMemNbi(const ShmemContext& context, void* to,
                                const SymmetricPtr<void>& from, int64_t bytes, int peer) {
  shmem_internal::Get<Scope>(context, to, from, bytes, peer, Completion::kStarted);
}

// Puts, and returns when `from` may be reused. The bytes may not have arrived yet.
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemPutMem(const ShmemContext& context, const SymmetricPtr<void>& to,
                             const void* from, int64_t bytes, int peer) {
  shmem_internal::Put<Scope>(context, to, from, bytes, peer, Completion::kLocal);
  Scope::Sync();
}

// Gets, and returns when all threads of the scope can read the bytes.
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemGetMem(const ShmemContext& context, void* to, const SymmetricPtr<void>& from,
                             int64_t bytes, int peer) {
  shmem_internal::Get<Scope>(context, to, from, bytes, peer, Completion::kLocal);
  Scope::Sync();
}

// Starts a put, and then a change of the peer's `signal`. Whoever waits for that change sees the
// bytes. Adding is atomic, so several puts can share a signal. `from` is in use until ShmemQuiet().
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemPutMemSignalNbi(const ShmemContext& context, const SymmetricPtr<void>& to,
                                      const void* from, int64_t bytes,
                                      const SymmetricPtr<uint64_t>& signal, uint64_t value,
                                      SignalOp op, int peer) {
  shmem_internal::PutSignal<Scope>(context, to, from, bytes, signal, value, op, peer,
                                   Completion::kStarted);
}

// Does what ShmemPutMemSignalNbi() does, but returns only when `from` may be reused.
template <class Scope = ThreadScope>
MORI_DEVICE void ShmemPutMemSignal(const ShmemContext& context, const SymmetricPtr<void>& to,
                                   const void* from, int64_t bytes,
                                   const SymmetricPtr<uint64_t>& signal, uint64_t value,
                                   SignalOp op, int peer) {
  shmem_internal::PutSignal<Scope>(context, to, from, bytes, signal, value, op, peer,
                                   Completion::kLocal);
  Scope::Sync();
}

// ShmemPutMemNbi() with a count of elements.

template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemPutNbi(const ShmemContext& context, const SymmetricPtr<T>& to,
                             const std::type_identity_t<T>* from, int64_t count, int peer) {
  ShmemPutMemNbi<Scope>(context, to, from, BytesOf<T>(count), peer);
}

// ShmemGetMemNbi() with a count of elements.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemGetNbi(const ShmemContext& context, std::type_identity_t<T>* to,
                             const SymmetricPtr<T>& from, int64_t count, int peer) {
  ShmemGetMemNbi<Scope>(context, to, from, BytesOf<T>(count), peer);
}

// ShmemPutMem() with a count of elements.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemPut(const ShmemContext& context, const SymmetricPtr<T>& to,
                          const std::type_identity_t<T>* from, int64_t count, int peer) {
  ShmemPutMem<Scope>(context, to, from, BytesOf<T>(count), peer);
}

// ShmemGetMem() with a count of elements.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemGet(const ShmemContext& context, std::type_identity_t<T>* to,
                          const SymmetricPtr<T>& from, int64_t count, int peer) {
  ShmemGetMem<Scope>(context, to, from, BytesOf<T>(count), peer);
}

// ShmemPutMemSignalNbi() with a count of elements.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemPutSignalNbi(const ShmemContext& context, const SymmetricPtr<T>& to,
                                   const std::type_identity_t<T>* from, int64_t count,
                                   const SymmetricPtr<uint64_t>& signal, uint64_t value,
                                   SignalOp op, int peer) {
  ShmemPutMemSignalNbi<Scope>(context, to, from, BytesOf<T>(count), signal, value, op, peer);
}

// ShmemPutMemSignal() with a count of elements.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemPutSignal(const ShmemContext& context, const SymmetricPtr<T>& to,
                                const std::type_identity_t<T>* from, int64_t count,
                                const SymmetricPtr<uint64_t>& signal, uint64_t value, SignalOp op,
                                int peer) {
  ShmemPutMemSignal<Scope>(context, to, from, BytesOf<T>(count), signal, value, op, peer);
}

// Puts one value. A value of 4 or 8 bytes that is aligned to its size arrives whole, and can be
// waited for.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE void ShmemPutValue(const ShmemContext& context, const SymmetricPtr<T>& to,
                               std::type_identity_t<T> value, int peer) {
  if constexpr (shmem_internal::kTravelsWhole<T>) {
    shmem_internal::OnWord<Scope>(context, to, peer, [&](const auto& channel, const auto& word) {
      if (channel.Veto() == 0) channel.Store(word, BitCast<UnsignedOf<sizeof(T)>>(value));
    });
  } else {
    Scope::Sync();
    if (Scope::Id() == 0) ShmemPut<ThreadOf<typename Scope::Lane>>(context, to, &value, 1, peer);
  }
}

// Gets one value. A value of 4 or 8 bytes that is aligned to its size is read whole. A refused call
// gives zeros.
template <class Scope = ThreadScope, ShmemValue T>
MORI_DEVICE T ShmemGetValue(const ShmemContext& context, const SymmetricPtr<T>& from, int peer) {
  if constexpr (shmem_internal::kTravelsWhole<T>) {
    return BitCast<T>(shmem_internal::FromWord<Scope>(
        context, from, peer,
        [](const auto& channel, const auto& word) { return channel.Load(word); }));
  } else {
    T value{};
    Scope::Sync();
    ShmemGet<ThreadOf<typename Scope::Lane>>(context, &value, from, 1, peer);
    Scope::Sync();
    return value;
  }
}

}  // namespace mori
