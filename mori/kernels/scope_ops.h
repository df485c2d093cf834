// Copying, converting and reducing by the threads of a scope. All of them make the call, with the
// same arguments but for ScopeReduce()'s value. Memory may be global or shared, and at thread
// scope that thread's own.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mori/kernels/float_format.h"
#include "mori/kernels/reduction.h"
#include "mori/kernels/scope.h"

namespace mori {
namespace scope_internal {

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Words {
  uint32_t words[kBytes / 4];
};

// Copies the whole Units in [begin, end), and returns where it stopped.
template <class Scope, class Unit, int kBatch>
MORI_DEVICE int64_t CopyUnits(char* to, const char* from, int64_t begin, int64_t end) {
  const int64_t units = (end - begin) / int64_t{sizeof(Unit)};
  const int64_t step = Scope::Size();
  MORI_NO_UNROLL
  for (int64_t at = Scope::Id(); at < units; at += kBatch * step) {
    Unit batch[kBatch] = {};
    MORI_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * step < units)
        batch[i] = reinterpret_cast<const Unit*>(from + begin)[at + i * step];
    }
    MORI_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (at + i * step < units) reinterpret_cast<Unit*>(to + begin)[at + i * step] = batch[i];
    }
  }
  return begin + units * int64_t{sizeof(Unit)};
}

// ScopeCopy() without its barriers.
template <class Scope>
MORI_DEVICE void Copy(void* to, const void* from, int64_t bytes) {
  if constexpr (Scope::Lane::kWidth == 1) {
    if (bytes > 0) __builtin_memmove(to, from, bytes);
  } else {
    auto* out = static_cast<char*>(to);
    const auto* in = static_cast<const char*>(from);
    const auto address = reinterpret_cast<uintptr_t>(to);
    // A short message is all latency, to which every instruction adds.
    if (bytes <= int64_t{8} * Scope::Size() &&
        (address | reinterpret_cast<uintptr_t>(from) | bytes) % 8 == 0) [[likely]] {
      const int64_t own = int64_t{8} * Scope::Id();
      if (own < bytes)
        *reinterpret_cast<uint64_t*>(out + own) = *reinterpret_cast<const uint64_t*>(in + own);
      return;
    }
    const uintptr_t apart = address ^ reinterpret_cast<uintptr_t>(from);
    int64_t at = Min<int64_t>(bytes, -address & (apart % 16 == 0 ? 15 : 3));
    if (at > 0) CopyUnits<Scope, uint8_t, 1>(out, in, 0, at);
    if (apart % 16 == 0 && bytes - at >= 16)
      at = CopyUnits<Scope, Words<16>, 4>(out, in, at, bytes);
    if (apart % 4 == 0 && at < bytes) at = CopyUnits<Scope, uint32_t, 4>(out, in, at, bytes);
    if (at < bytes) CopyUnits<Scope, uint8_t, 4>(out, in, at, bytes);
  }
}

// Converts whole groups of eight elements, and returns how many elements that was.
template <class Scope, DType kTo, DType kFrom>
MORI_DEVICE int64_t ConvertGroups(void* to, const void* from, int64_t count) {
  using In = Words<8 * SizeOf(kFrom)>;
  using Out = Words<8 * SizeOf(kTo)>;
  if (reinterpret_cast<uintptr_t>(from) % alignof(In) != 0) return 0;
  if (reinterpret_cast<uintptr_t>(to) % alignof(Out) != 0) return 0;
  MORI_NO_UNROLL
  for (int64_t group = Scope::Id(); group < count / 8; group += Scope::Size()) {
    const In in = static_cast<const In*>(from)[group];
    float values[8];
    MORI_UNROLL
    for (int w = 0; w < 2 * SizeOf(kFrom); ++w)
      Scope::Lane::template Word<kFrom>::Unpack(in.words[w], values + w * 4 / SizeOf(kFrom));
    Out out;
    MORI_UNROLL
    for (int w = 0; w < 2 * SizeOf(kTo); ++w)
      out.words[w] = Scope::Lane::template Word<kTo>::Pack(values + w * 4 / SizeOf(kTo));
    static_cast<Out*>(to)[group] = out;
  }
  return count / 8 * 8;
}

// Folds the values of the warp's first `count` threads, and leaves the result in thread 0.
template <class Warp, class T>
MORI_DEVICE T FoldWarp(ReduceOp op, T value, int count) {
  MORI_UNROLL
  for (int apart = 1; apart < Warp::Lane::kWidth; apart *= 2) {
    const int other = Warp::Id() + apart;
    const T next = Warp::ValueIn(other < count ? other : 0, value);
    if (other < count) value = Fold(op, value, next);
  }
  return value;
}

}  // namespace scope_internal

// Copies `bytes` at any alignment. `to` and `from` must not overlap. The call starts and ends with
// a barrier of the scope.
template <class Scope>
MORI_DEVICE void ScopeCopy(void* to, const void* from, int64_t bytes) {
  Scope::Sync();
  scope_internal::Copy<Scope>(to, from, bytes);
  Scope::Sync();
}

// Converts `count` elements between float32, float16, bfloat16 and the FP8 types. It rounds to
// nearest, ties to even, and FP8 saturates. As in ScopeCopy(), any alignment will do, `to` and
// `from` must not overlap, and the call starts and ends with a barrier of the scope.
template <class Scope, DType kTo, DType kFrom>
MORI_DEVICE void ScopeConvert(void* to, const void* from, int64_t count) {
  static_assert(FitsFloat32(kTo) && FitsFloat32(kFrom));
  Scope::Sync();
  int64_t done = 0;
  if constexpr (Scope::Lane::kWidth > 1)
    done = scope_internal::ConvertGroups<Scope, kTo, kFrom>(to, from, count);
  MORI_NO_UNROLL
  for (int64_t i = done + Scope::Id(); i < count; i += Scope::Size()) {
    const auto bits = LoadAnywhere<typename FloatFormat<kFrom>::Bits>(from, i * SizeOf(kFrom));
    StoreAnywhere(to, i * SizeOf(kTo), FloatFormat<kTo>::Encode(FloatFormat<kFrom>::Decode(bits)));
  }
  Scope::Sync();
}

// Gives every thread the reduction of all threads' values, folded in a fixed order. T is float,
// double, or an integer of 32 or 64 bits.
template <class Scope, class T>
MORI_DEVICE T ScopeReduce(ReduceOp op, T value) {
  static_assert(std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8));
  if constexpr (!Scope::kAlone) {
    using Lane = typename Scope::Lane;
    using Warp = WarpOf<Lane>;
    using Bits = UnsignedOf<sizeof(T)>;
    value = scope_internal::FoldWarp<Warp>(op, value, Warp::Size());
    if constexpr (std::is_same_v<Scope, Warp>) {
      value = Warp::ValueIn(0, value);
    } else {
      if (Warp::Id() == 0) Lane::BlockWords()[Scope::Id() / Lane::kWidth] = BitCast<Bits>(value);
      Scope::Sync();
      if (Scope::Id() < Lane::kWidth) {
        const int warps = DivideUp(Scope::Size(), Lane::kWidth);
        const auto own =
            static_cast<Bits>(Lane::BlockWords()[Scope::Id() < warps ? Scope::Id() : 0]);
        value = scope_internal::FoldWarp<Warp>(op, BitCast<T>(own), warps);
        Warp::Sync();  // before Share() writes the first word
      }
      value = Scope::Share(value);
    }
  }
  return op == ReduceOp::kAvg ? value / static_cast<T>(Scope::Size()) : value;
}

}  // namespace mori
