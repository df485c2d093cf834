// Scopes: the sets of threads that make a call together, in a kernel of any shape.
//
// A scope has Id() and Size(); Sync(), a barrier that orders memory among its threads; and
// Share(v), which is a barrier too, and gives all of them thread 0's `v`.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mori/base/portable.h"

namespace mori {

template <class LaneType>
struct ThreadOf {
  using Lane = LaneType;
  static constexpr bool kAlone = true;

  static MORI_DEVICE int Id() { return 0; }
  static MORI_DEVICE int Size() { return 1; }
  // Copies access the caller's objects through other types, so the compiler must not reorder them.
  static MORI_DEVICE void Sync() { asm volatile("" ::: "memory"); }
  template <class T>
  static MORI_DEVICE T Share(T value) {
    return value;
  }
};

// A block's last warp may have fewer threads than the others.
template <class LaneType>
struct WarpOf {
  using Lane = LaneType;
  static constexpr bool kAlone = false;

  static MORI_DEVICE int Id() { return Lane::FlatId() % unsigned{Lane::kWidth}; }
  static MORI_DEVICE int Size() {
    return Min(Lane::kWidth, Lane::FlatLanes() - (Lane::FlatId() - Id()));
  }
  static MORI_DEVICE void Sync() { Lane::Sync(); }
  template <class T>
  static MORI_DEVICE T Share(T value) {
    Sync();
    return ValueIn(0, value);
  }

  // The `value` of the thread `id`.
  template <class T>
  static MORI_DEVICE T ValueIn(int id, T value) {
    using Bits = UnsignedOf<sizeof(T)>;
    const uint64_t bits = BitCast<Bits>(value);
    uint64_t result = Lane::Shuffle(static_cast<uint32_t>(bits), id);
    if constexpr (sizeof(T) == 8) result |= uint64_t{Lane::Shuffle(bits >> 32, id)} << 32;
    return BitCast<T>(static_cast<Bits>(result));
  }
};

template <class LaneType>
struct BlockOf {
  using Lane = LaneType;
  static constexpr bool kAlone = false;

  static MORI_DEVICE int Id() { return Lane::FlatId(); }
  static MORI_DEVICE int Size() { return Lane::FlatLanes(); }
  static MORI_DEVICE void Sync() { Lane::BlockSync(); }
  template <class T>
  static MORI_DEVICE T Share(T value) {
    using Bits = UnsignedOf<sizeof(T)>;
    if (Id() == 0) Lane::BlockWords()[0] = BitCast<Bits>(value);
    Sync();
    value = BitCast<T>(static_cast<Bits>(Lane::BlockWords()[0]));
    Sync();  // before the word is used again
    return value;
  }
};

// The scope of the lanes of one worker of worker.h.
template <class W>
using WorkerScope =
    std::conditional_t<W::Lane::kWidth == 1, ThreadOf<typename W::Lane>, WarpOf<typename W::Lane>>;
// The scope of a worker's whole block.
template <class W>
using BlockScopeOf =
    std::conditional_t<W::Lane::kWidth == 1, ThreadOf<typename W::Lane>, BlockOf<typename W::Lane>>;

}  // namespace mori
