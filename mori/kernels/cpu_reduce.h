// The reductions of reduction.h, and conversions, on whole SIMD vectors. Highway reads this file
// once for each instruction set, so its guard flips.
#if defined(MORI_KERNELS_CPU_REDUCE_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MORI_KERNELS_CPU_REDUCE_H
#undef MORI_KERNELS_CPU_REDUCE_H
#else
#define MORI_KERNELS_CPU_REDUCE_H
#endif

#include <algorithm>
#include <cstring>

#include "hwy/cache_control.h"
#include "hwy/highway.h"
#include "mori/kernels/cpu_formats.h"
#include "mori/kernels/reduction.h"
#include "mori/kernels/worker.h"

HWY_BEFORE_NAMESPACE();
namespace mori::HWY_NAMESPACE {

// The partial results of one vector of elements.
template <DType kType, ReduceOp kOp>
class VectorPartials {
 public:
  explicit HWY_INLINE VectorPartials(Words words) { Unpack(words, values_); }

  HWY_INLINE void Fold(Words words) {
    Values next[kParts];
    Unpack(words, next);
    HWY_UNROLL(2)
    for (int i = 0; i < kParts; ++i) values_[i] = Fold(values_[i], next[i]);
  }

  HWY_INLINE Words Finish(int32_t divisor) {
    HWY_UNROLL(2)
    for (Values& values : values_) {
      if (divisor != 1) values = hn::Div(values, hn::Set(Tag(), static_cast<Value>(divisor)));
      if constexpr (!std::is_integral_v<Value>) {
        const Value nan = WithOneNan(static_cast<Value>(__builtin_nan("")));
        values = hn::IfThenElse(hn::IsNaN(values), hn::Set(Tag(), nan), values);
      }
    }
    if constexpr (kParts == 1) {
      return hn::BitCast(WordTag(), values_[0]);
    } else {
      return VectorFormat<kType>::Pack(values_);
    }
  }

 private:
  using Value = ComputedAs<kType>;
  using Tag = hn::ScalableTag<Value>;
  using Values = hn::Vec<Tag>;
  static constexpr int kParts = sizeof(Value) / SizeOf(kType);

  static HWY_INLINE void Unpack(Words words, Values* values) {
    if constexpr (kParts == 1) {
      values[0] = hn::BitCast(Tag(), words);
    } else {
      VectorFormat<kType>::Unpack(words, values);
    }
  }

  static HWY_INLINE Values Fold(Values first, Values second) {
    if constexpr (kOp == ReduceOp::kSum) return hn::Add(first, second);
    if constexpr (kOp == ReduceOp::kProd) return hn::Mul(first, second);
    auto wins = kOp == ReduceOp::kMin ? hn::Lt(second, first) : hn::Gt(second, first);
    if constexpr (!std::is_integral_v<Value>) wins = hn::Or(wins, hn::IsNaN(second));
    return hn::IfThenElse(wins, second, first);
  }

  Values values_[kParts];
};

// kFrom and kTo are the numbers of rows that are read and written, or zero for any.
template <DType kType, ReduceOp kOp, int kFrom = 0, int kTo = 0>
HWY_NOINLINE void ReduceRows(Reduction reduction, RowLists rows, Range bytes) {
  const hn::ScalableTag<uint8_t> tag;
  constexpr int64_t kVector = hn::MaxLanes(tag);
  constexpr int64_t kAhead = 1024;
  // Local copies of the rows' pointers. No store can change them, so they stay in registers.
  const void* fixed_from[Max(kFrom, 1)] = {};
  void* fixed_to[Max(kTo, 1)] = {};
  std::copy_n(rows.from, kFrom, fixed_from);
  std::copy_n(rows.to, kTo, fixed_to);
  const auto read = [&](int row, int64_t at, bool fetches) HWY_ATTR {
    const auto* from = static_cast<const uint8_t*>(kFrom == 0 ? rows.from[row] : fixed_from[row]);
    if (fetches) hwy::Prefetch(from + at + kAhead);
    return hn::BitCast(WordTag(), hn::LoadU(tag, from + at));
  };
  int64_t at = bytes.begin;
  for (; at + 2 * kVector <= bytes.end; at += 2 * kVector) {
    VectorPartials<kType, kOp> low(read(0, at, true));
    VectorPartials<kType, kOp> high(read(0, at + kVector, kVector >= 64));
    for (int r = 1; r < (kFrom == 0 ? rows.from_count : kFrom); ++r) {
      low.Fold(read(r, at, true));
      high.Fold(read(r, at + kVector, kVector >= 64));
    }
    const auto first = hn::BitCast(tag, low.Finish(reduction.divisor));
    const auto second = hn::BitCast(tag, high.Finish(reduction.divisor));
    HWY_UNROLL(2)
    for (int r = 0; r < (kTo == 0 ? rows.to_count : kTo); ++r) {
      uint8_t* to = static_cast<uint8_t*>(kTo == 0 ? rows.to[r] : fixed_to[r]) + at;
      hn::StoreU(first, tag, to);
      hn::StoreU(second, tag, to + kVector);
    }
  }
  for (; at < bytes.end; at += SizeOf(kType)) ReduceElement<kType>(reduction, rows, at);
}

inline void Reduce(Reduction reduction, RowLists rows, Range bytes) {
  WithReducibleType(reduction.dtype, [&](auto type) {
    constexpr DType kType = decltype(type)::kValue;
    switch (reduction.op) {
      case ReduceOp::kProd:
        return ReduceRows<kType, ReduceOp::kProd>(reduction, rows, bytes);
      case ReduceOp::kMin:
        return ReduceRows<kType, ReduceOp::kMin>(reduction, rows, bytes);
      case ReduceOp::kMax:
        return ReduceRows<kType, ReduceOp::kMax>(reduction, rows, bytes);
      default:
        if (rows.from_count != 2) return ReduceRows<kType, ReduceOp::kSum>(reduction, rows, bytes);
        return rows.to_count == 2 ? ReduceRows<kType, ReduceOp::kSum, 2, 2>(reduction, rows, bytes)
                                  : ReduceRows<kType, ReduceOp::kSum, 2>(reduction, rows, bytes);
    }
  });
}

// Converts between float32 and a half type. The last vector goes through a buffer.
template <DType kHalf, bool kWidens>
void ConvertHalves(void* to, const void* from, int64_t count) {
  const hn::Rebind<uint16_t, WordTag> halves;
  constexpr int64_t kLanes = hn::MaxLanes(halves);
  constexpr int64_t kFromSize = kWidens ? 2 : 4;
  constexpr int64_t kToSize = kWidens ? 4 : 2;
  const auto convert = [&](void* out, const void* in, int64_t elements) HWY_ATTR {
    HWY_ALIGN uint16_t narrow[kLanes] = {};
    HWY_ALIGN float wide[kLanes] = {};
    std::memcpy(kWidens ? static_cast<void*>(narrow) : wide, in, elements * kFromSize);
    if constexpr (kWidens) {
      const Words codes = hn::PromoteTo(WordTag(), hn::Load(halves, narrow));
      hn::Store(VectorFormat<kHalf>::Decode(codes), FloatTag(), wide);
    } else {
      const Words codes = VectorFormat<kHalf>::Encode(hn::Load(FloatTag(), wide));
      hn::Store(hn::TruncateTo(halves, codes), halves, narrow);
    }
    std::memcpy(out, kWidens ? static_cast<void*>(wide) : narrow, elements * kToSize);
  };
  auto* out = static_cast<char*>(to);
  const auto* in = static_cast<const char*>(from);
  for (; count >= kLanes; count -= kLanes, out += kLanes * kToSize, in += kLanes * kFromSize)
    convert(out, in, kLanes);
  if (count > 0) convert(out, in, count);
}

inline void Convert(DType to_dtype, void* to, DType from_dtype, const void* from, int64_t count) {
  WithHalfConversion(to_dtype, from_dtype, [&](auto to_type, auto from_type) {
    constexpr bool kWidens = decltype(to_type)::kValue == DType::kFloat32;
    ConvertHalves<kWidens ? decltype(from_type)::kValue : decltype(to_type)::kValue, kWidens>(
        to, from, count);
  });
}

}  // namespace mori::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
