// The atomics and waits of worker.h for a CPU thread.
#pragma once

#include <cstdint>

#include "mori/kernels/worker.h"

namespace mori {

struct CpuLane {
  static constexpr bool kSleeps = true;

  template <class T>
  static void Write(T* to, T value) {
    *to = value;
  }
  static uint64_t Load(const uint64_t* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
  static uint64_t LoadAcquire(const uint64_t* from) {
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);
  }
  static void Store(uint64_t* to, uint64_t value) { __atomic_store_n(to, value, __ATOMIC_RELAXED); }
  static void StoreRelease(uint64_t* to, uint64_t value) {
    __atomic_store_n(to, value, __ATOMIC_RELEASE);
  }
  static void StoreAfterReads(uint64_t* to, uint64_t value) { StoreRelease(to, value); }
  // Orders streaming stores, which a release does not.
  static void FlushWrites();

  // Spins for a peer that is running, yields to one that needs this core, and then sleeps.
  template <class Ready>
  static bool SpinUntil(const uint64_t* word, Ready ready, Doorbell* bell) {
    for (int polls = 0; polls < kSpins + kYields; ++polls) {
      if (ready(LoadAcquire(word))) return true;
      polls < kSpins ? Pause() : Yield();
    }
    // Ring() changes `sleepers` too, so either it sees this sleeper or this sees the new word.
    __atomic_fetch_add(&bell->sleepers, 1, __ATOMIC_ACQ_REL);
    const uint32_t rings = __atomic_load_n(&bell->rings, __ATOMIC_ACQUIRE);
    if (!ready(LoadAcquire(word))) Sleep(bell, rings);
    __atomic_fetch_sub(&bell->sleepers, 1, __ATOMIC_RELAXED);
    return ready(LoadAcquire(word));
  }
  static void Ring(Doorbell* bell) {
    if (__atomic_fetch_add(&bell->sleepers, 0, __ATOMIC_ACQ_REL) != 0) Wake(bell);
  }

  static uint64_t FetchAdd(uint64_t* to, uint64_t value) {
    return __atomic_fetch_add(to, value, __ATOMIC_ACQ_REL);
  }
  static void Increment(uint64_t* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
  static void ScratchOr(uint32_t* to, uint32_t bits) { *to |= bits; }
  static void ScratchAdd(int32_t* to, int32_t value) { *to += value; }

  static uint64_t Now();

 private:
  static constexpr int kSpins = 128;
  static constexpr int kYields = 64;

  static void Pause();
  static void Yield();
  static void Sleep(Doorbell* bell, uint32_t rings);
  static void Wake(Doorbell* bell);
};

}  // namespace mori
