#include "mori/kernels/cpu_rows.h"

#include <cstring>
#include <vector>

#include "mori/kernels/float_format.h"

// Highway includes this file again for each instruction set.
#define HWY_DISABLED_TARGETS (((HWY_SSE2 << 1) - 1) & ~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "mori/kernels/cpu_rows.cc"
#include "hwy/foreach_target.h"

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace mori::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using WordTag = hn::ScalableTag<uint32_t>;
using FloatTag = hn::ScalableTag<float>;
using Words = hn::Vec<WordTag>;
using Floats = hn::Vec<FloatTag>;
constexpr int64_t kVectorBytes = hn::MaxLanes(WordTag()) * sizeof(uint32_t);
constexpr int64_t kLineBytes = 64;
// Rows are a few pages long, and the hardware's prefetcher starts anew on each page.
constexpr int64_t kPrefetchBytes = 2048;

Words Read(const void* row, int64_t at) {
  const uint8_t* from = static_cast<const uint8_t*>(row) + at;
  hwy::Prefetch(from + kPrefetchBytes);
  return hn::BitCast(WordTag(), hn::LoadU(hn::ScalableTag<uint8_t>(), from));
}

void Write(Words words, void* row, int64_t at, bool streaming) {
  const hn::ScalableTag<uint8_t> bytes;
  uint8_t* to = static_cast<uint8_t*>(row) + at;
  streaming ? hn::Stream(hn::BitCast(bytes, words), bytes, to)
            : hn::StoreU(hn::BitCast(bytes, words), bytes, to);
}

// The part of a row that is whole cache lines. Streaming only part of a line is slow.
struct Lines {
  int64_t begin;
  int64_t end;

  Lines(const void* row, int64_t bytes)
      : begin(Min<int64_t>(bytes, -reinterpret_cast<uintptr_t>(row) % kLineBytes)),
        end(begin + (bytes - begin) / kLineBytes * kLineBytes) {}
};

// Streams to rows that all start at the same place in a cache line.
void StreamToMany(void* const* to, int count, const void* from, int64_t bytes) {
  const Lines lines(to[0], bytes);
  for (int64_t at = lines.begin; at < lines.end; at += kLineBytes) {
    for (int i = 0; i < count; ++i) {
      for (int64_t part = at; part < at + kLineBytes; part += kVectorBytes) {
        Write(Read(from, part), to[i], part, true);
      }
    }
  }
  for (int i = 0; i < count; ++i) {
    std::memcpy(to[i], from, lines.begin);
    std::memcpy(static_cast<char*>(to[i]) + lines.end, static_cast<const char*>(from) + lines.end,
                bytes - lines.end);
  }
}

void CopyToMany(void* const* to, int count, const void* from, int64_t bytes, bool streaming) {
  if (count == 0 || bytes == 0) return;
  if (!streaming || bytes < 8 * kLineBytes) {
    for (int i = 0; i < count; ++i) std::memcpy(to[i], from, bytes);
    return;
  }
  uintptr_t differences = 0;
  for (int i = 1; i < count; ++i) {
    differences |= reinterpret_cast<uintptr_t>(to[i]) ^ reinterpret_cast<uintptr_t>(to[0]);
  }
  const int together = differences % kLineBytes == 0 ? count : 1;
  for (int i = 0; i < count; i += together) StreamToMany(to + i, together, from, bytes);
}

// The running sum of vectors of one type. Add() and Rounded() agree on which element is where.
template <DType kType>
struct VectorSum;

template <>
struct VectorSum<DType::kFloat32> {
  VectorSum() : sum(hn::Zero(FloatTag())) {}
  void Add(Words words) { sum = hn::Add(sum, hn::BitCast(FloatTag(), words)); }
  Words Rounded() const { return hn::BitCast(WordTag(), sum); }

  Floats sum;
};

template <>
struct VectorSum<DType::kBFloat16> {
  VectorSum() : even(hn::Zero(FloatTag())), odd(even) {}
  void Add(Words words) {
    even = hn::Add(even, hn::BitCast(FloatTag(), hn::ShiftLeft<16>(words)));
    odd = hn::Add(odd, hn::BitCast(FloatTag(), High(words)));
  }
  Words Rounded() const { return hn::Or(hn::ShiftRight<16>(Round(even)), High(Round(odd))); }

  static Words High(Words words) { return hn::And(words, hn::Set(WordTag(), 0xffff0000)); }
  // A NaN made from bfloat16 values has a zero low half, so nothing carries out of it.
  static Words Round(Floats values) {
    const Words bits = hn::BitCast(WordTag(), values);
    const Words is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(WordTag(), 1));
    return hn::Add(hn::Add(bits, is_odd), hn::Set(WordTag(), 0x7fff));
  }

  Floats even;
  Floats odd;
};

template <>
struct VectorSum<DType::kFloat16> {
  using HalfTag = hn::ScalableTag<hwy::float16_t>;

  VectorSum() : lower(hn::Zero(FloatTag())), upper(lower) {}
  void Add(Words words) {
    const auto halves = hn::BitCast(HalfTag(), words);
    lower = hn::Add(lower, hn::PromoteLowerTo(FloatTag(), halves));
    upper = hn::Add(upper, hn::PromoteUpperTo(FloatTag(), halves));
  }
  Words Rounded() const {
    const hn::Half<HalfTag> half;
    return hn::BitCast(
        WordTag(), hn::Combine(HalfTag(), hn::DemoteTo(half, upper), hn::DemoteTo(half, lower)));
  }

  Floats lower;
  Floats upper;
};

template <DType kType>
void Sum(void* to, const void* const* from, int count, int64_t bytes, bool streaming) {
  constexpr int64_t kSize = SizeOf(kType);
  int64_t begin = 0;
  int64_t end = 0;
  // Highway's float16 conversion without the F16C instructions loses infinities and NaN.
  if constexpr (kSize > 1 && (kType != DType::kFloat16 || HWY_TARGET != HWY_SSE2)) {
    const Lines lines(streaming ? to : nullptr, bytes);
    for (int64_t at = lines.begin; at < lines.end; at += kVectorBytes) {
      VectorSum<kType> sum;
      for (int r = 0; r < count; ++r) sum.Add(Read(from[r], at));
      Write(sum.Rounded(), to, at, streaming);
    }
    begin = lines.begin / kSize;
    end = lines.end / kSize;
  }
  for (int64_t i = 0; i < begin; ++i) SumElement<kType>(to, from, count, i);
  for (int64_t i = end; i < bytes / kSize; ++i) SumElement<kType>(to, from, count, i);
}

void SumFromMany(DType dtype, void* to, const void* const* from, int count, int64_t bytes,
                 bool streaming) {
  WithFloatType(dtype,
                [&](auto type) { Sum<decltype(type)::kValue>(to, from, count, bytes, streaming); });
}

}  // namespace
}  // namespace mori::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mori {
namespace {

// Highway's own dispatch is in its shared library.
std::vector<CpuRows> FindSupported() {
  std::vector<CpuRows> found;
#if HWY_TARGETS & HWY_AVX3
  if (__builtin_cpu_supports("x86-64-v4")) {
    found.push_back({"AVX-512", N_AVX3::CopyToMany, N_AVX3::SumFromMany});
  }
#endif
#if HWY_TARGETS & HWY_AVX2
  if (__builtin_cpu_supports("x86-64-v3")) {
    found.push_back({"AVX2", N_AVX2::CopyToMany, N_AVX2::SumFromMany});
  }
#endif
  found.push_back({hwy::TargetName(HWY_STATIC_TARGET), HWY_STATIC_DISPATCH(CopyToMany),
                   HWY_STATIC_DISPATCH(SumFromMany)});
  return found;
}

}  // namespace

std::span<const CpuRows> SupportedCpuRows() {
  static const auto* const kSupported = new std::vector<CpuRows>(FindSupported());
  return *kSupported;
}

}  // namespace mori
#endif
