#include "mori/io/node/streamer.h"

#include <algorithm>
#include <cstring>

// Highway includes this file again for each instruction set.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "mori/io/node/streamer.cc"
#include "hwy/foreach_target.h"

#include "hwy/cache_control.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace mori::io::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kLineBytes = 64;

void CopyLine(const Streamer::Stripe& stripe, int64_t at) {
  const hn::ScalableTag<uint8_t> tag;
  const auto* const from = reinterpret_cast<const uint8_t*>(stripe.from) + at;
  auto* const to = reinterpret_cast<uint8_t*>(stripe.to) + at;
  HWY_UNROLL(4)
  for (size_t i = 0; i < kLineBytes; i += hn::MaxLanes(tag))
    hn::Stream(hn::LoadU(tag, from + i), tag, to + i);
}

// Copies the first half of `stripes`, `kRunBytes` of each in turn, and prefetches the second half.
template <int64_t kRunBytes>
void CopyInterleaved(const Streamer::Stripe* stripes) {
  int64_t longest = 0;
  for (int i = 0; i < Streamer::kInterleaved; ++i) longest = std::max(longest, stripes[i].bytes);
  for (int64_t step = 0; step < longest; step += kRunBytes) {
    for (int i = 0; i < Streamer::kInterleaved; ++i) {
      const Streamer::Stripe own = stripes[i];
      const Streamer::Stripe ahead = stripes[Streamer::kInterleaved + i];
      for (int64_t at = step; at < step + kRunBytes; at += kLineBytes) {
        if (at < ahead.bytes) __builtin_prefetch(ahead.from + at, 0, 2);
        if (at < own.bytes) CopyLine(own, at);
      }
    }
  }
}

}  // namespace
}  // namespace mori::io::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace mori::io {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kPageBytes = 4096;

template <int64_t kRunBytes>
auto* FastestCopy() {
#if HWY_TARGETS & HWY_AVX3
  if (__builtin_cpu_supports("x86-64-v4")) return N_AVX3::CopyInterleaved<kRunBytes>;
#endif
#if HWY_TARGETS & HWY_AVX2
  if (__builtin_cpu_supports("x86-64-v3")) return N_AVX2::CopyInterleaved<kRunBytes>;
#endif
  return HWY_STATIC_DISPATCH(CopyInterleaved)<kRunBytes>;
}

}  // namespace

void Streamer::Add(char* to, const char* from, int64_t bytes) {
  // Streaming only part of a line is slow.
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLineBytes);
  const int64_t begin = bytes < 8 * kLineBytes ? bytes : head;
  const int64_t end = begin + (bytes - begin) / kLineBytes * kLineBytes;
  std::memcpy(to, from, begin);
  std::memcpy(to + end, from + end, bytes - end);
  for (int64_t at = begin; at < end; at += kPageBytes) {
    stripes_[count_++] = {to + at, from + at, std::min(kPageBytes, end - at)};
    if (count_ == 2 * kInterleaved) CopyFirst();
  }
}

void Streamer::Finish() {
  while (count_ > 0) CopyFirst();
  hwy::FlushStream();
}

void Streamer::CopyFirst() {
#if HWY_ARCH_X86
  // Short runs are fastest on Intel's cores, and take four times as long on AMD's.
  static auto* const kCopy =
      __builtin_cpu_is("intel") ? FastestCopy<2 * kLineBytes>() : FastestCopy<kPageBytes>();
#else
  static auto* const kCopy = FastestCopy<kPageBytes>();
#endif
  kCopy(stripes_);
  std::copy_n(stripes_ + kInterleaved, kInterleaved, stripes_);
  std::fill_n(stripes_ + kInterleaved, kInterleaved, Stripe{});
  count_ = std::max(count_ - kInterleaved, 0);
}

}  // namespace mori::io
#endif
