// Types that calls only move, such as int8 or an exponent-only FP8. Each has a DType of its own,
// which counts in bytes, so that ranks that pass different ones are told.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "mori/base/dtype.h"

namespace mori {

inline constexpr int kFirstOpaqueDType = 128;

// The DType for the type called `name`. Common types, named as in NumPy and PyTorch, all differ.
// Other names share 96 values by a hash.
DType OpaqueDType(absl::string_view name);

constexpr bool IsOpaque(DType dtype) { return static_cast<int>(dtype) >= kFirstOpaqueDType; }

// SizeOf() and DTypeName(), for calls that take opaque types too.
constexpr int MovedSizeOf(DType dtype) { return IsOpaque(dtype) ? 1 : SizeOf(dtype); }
std::string MovedDTypeName(DType dtype);

}  // namespace mori
