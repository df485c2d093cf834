// What a reduction does to single elements, on any device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mori/base/dtype.h"
#include "mori/base/portable.h"
#include "mori/base/reduce_op.h"
#include "mori/kernels/float_format.h"

namespace mori {

struct Reduction {
  DType dtype{};
  ReduceOp op{};        // kAvg only adds, and leaves the division to `divisor`
  int32_t divisor = 1;  // what the result is divided by
};

// The rows of one reduction. Each of `to` gets the result, and may be one of `from`.
struct RowLists {
  void* const* to;
  int to_count;
  const void* const* from;
  int from_count;
};

MORI_HOST_DEVICE constexpr bool IsReducible(DType dtype) {
  return SizeOf(dtype) > 1;  // float16, bfloat16, float32, float64, int32 and int64
}

// The type that partial results have.
MORI_HOST_DEVICE constexpr DType WideTypeOf(DType dtype) {
  return SizeOf(dtype) == 2 ? DType::kFloat32 : dtype;
}

// Calls `body(DTypeTag<dtype>{})` if IsReducible(dtype).
template <class Body>
MORI_DEVICE void WithReducibleType(DType dtype, Body body) {
  switch (dtype) {
    case DType::kBFloat16:
      return body(DTypeTag<DType::kBFloat16>{});
    case DType::kFloat16:
      return body(DTypeTag<DType::kFloat16>{});
    case DType::kFloat32:
      return body(DTypeTag<DType::kFloat32>{});
    case DType::kFloat64:
      return body(DTypeTag<DType::kFloat64>{});
    case DType::kInt32:
      return body(DTypeTag<DType::kInt32>{});
    case DType::kInt64:
      return body(DTypeTag<DType::kInt64>{});
    default:
      return;
  }
}

template <class T>
struct NativeFormat {
  using Bits = T;
  static MORI_HOST_DEVICE T Decode(T bits) { return bits; }
  static MORI_HOST_DEVICE T Encode(T value) { return value; }
};

// How an element is stored, and computed with.
template <DType kType>
struct ElementFormat : FloatFormat<kType> {};
template <>
struct ElementFormat<DType::kFloat64> : NativeFormat<double> {};
template <>
struct ElementFormat<DType::kInt32> : NativeFormat<int32_t> {};
template <>
struct ElementFormat<DType::kInt64> : NativeFormat<int64_t> {};

template <DType kType>
using ComputedAs = decltype(ElementFormat<kType>::Decode(0));

// Combines two values by `op`. Integers wrap around. A minimum or maximum with a NaN is NaN, and of
// two equals it is the first.
template <class T>
MORI_HOST_DEVICE T Fold(ReduceOp op, T first, T second) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, UnsignedOf<sizeof(T)>, T>;
  // NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself.
  switch (op) {
    case ReduceOp::kProd:
      return static_cast<T>(static_cast<Wrapping>(first) * static_cast<Wrapping>(second));
    case ReduceOp::kMin:
      return second < first || second != second ? second : first;
    case ReduceOp::kMax:
      return second > first || second != second ? second : first;
    default:
      return static_cast<T>(static_cast<Wrapping>(first) + static_cast<Wrapping>(second));
  }
  // NOLINTEND(misc-redundant-expression)
}

// Replaces any NaN by one fixed NaN. Which NaN an instruction passes on depends on how it was
// compiled, and a result must not depend on that.
template <class T>
MORI_HOST_DEVICE T WithOneNan(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    // NOLINTNEXTLINE(misc-redundant-expression)
    return value != value ? BitCast<T>(~UnsignedOf<sizeof(T)>{} >> 1) : value;
  }
}

// Loads the element `at` bytes into `row`, at any alignment. A GPU faults on an ordinary access
// that is misaligned.
template <class T>
MORI_DEVICE T LoadAnywhere(const void* row, int64_t at) {
  const char* from = static_cast<const char*>(row) + at;
  if (kOnGpu && reinterpret_cast<uintptr_t>(from) % sizeof(T) == 0)
    return *reinterpret_cast<const T*>(from);
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

// Stores an element `at` bytes into `row`, at any alignment.
template <class T>
MORI_DEVICE void StoreAnywhere(void* row, int64_t at, T value) {
  char* to = static_cast<char*>(row) + at;
  if (kOnGpu && reinterpret_cast<uintptr_t>(to) % sizeof(T) == 0) {
    *reinterpret_cast<T*>(to) = value;
  } else {
    __builtin_memcpy(to, &value, sizeof(T));
  }
}

// Reduces the element that starts `at` bytes into the rows.
template <DType kType>
MORI_DEVICE void ReduceElement(Reduction reduction, RowLists rows, int64_t at) {
  using Format = ElementFormat<kType>;
  using Bits = typename Format::Bits;
  ComputedAs<kType> result{};
  MORI_NO_UNROLL
  for (int r = 0; r < rows.from_count; ++r) {
    const auto value = Format::Decode(LoadAnywhere<Bits>(rows.from[r], at));
    result = r == 0 ? value : Fold(reduction.op, result, value);
  }
  if (reduction.divisor != 1) result /= static_cast<ComputedAs<kType>>(reduction.divisor);
  const Bits bits = Format::Encode(WithOneNan(result));
  MORI_NO_UNROLL
  for (int r = 0; r < rows.to_count; ++r) StoreAnywhere(rows.to[r], at, bits);
}

// The partial results of the elements in a few 32-bit words, in one lane's registers.
template <class Lane, DType kType, int kWords>
class Partials {
 public:
  MORI_DEVICE void Start(const uint32_t* words) { Unpack(words, values_); }

  MORI_DEVICE void Fold(ReduceOp op, const uint32_t* words) {
    Value next[kCount];
    Unpack(words, next);
    MORI_UNROLL
    for (int i = 0; i < kCount; ++i) values_[i] = mori::Fold(op, values_[i], next[i]);
  }

  MORI_DEVICE void Finish(int32_t divisor, uint32_t* words) {
    if (divisor != 1) {
      MORI_UNROLL
      for (Value& value : values_) value /= static_cast<Value>(divisor);
    }
    MORI_UNROLL
    for (Value& value : values_) value = WithOneNan(value);
    MORI_UNROLL
    for (int64_t w = 0; w < kWords; ++w) {
      if constexpr (kSize == 2) {
        words[w] = Lane::template Word<kType>::Pack(values_ + 2 * w);
      } else if constexpr (kSize == 4) {
        words[w] = BitCast<uint32_t>(values_[w]);
      } else {
        words[w] = static_cast<uint32_t>(BitCast<uint64_t>(values_[w / 2]) >> (w % 2 * 32));
      }
    }
  }

 private:
  using Value = ComputedAs<kType>;
  static constexpr int kSize = SizeOf(kType);
  static constexpr int kCount = 4 * kWords / kSize;

  static MORI_DEVICE void Unpack(const uint32_t* words, Value* values) {
    MORI_UNROLL
    for (int64_t w = 0; w < kWords; ++w) {
      if constexpr (kSize == 2) {
        Lane::template Word<kType>::Unpack(words[w], values + 2 * w);
      } else if constexpr (kSize == 4) {
        values[w] = BitCast<Value>(words[w]);
      } else if (w % 2 == 1) {
        values[w / 2] = BitCast<Value>(uint64_t{words[w]} << 32 | words[w - 1]);
      }
    }
  }

  Value values_[kCount] = {};
};

}  // namespace mori
