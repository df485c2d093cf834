// Reads the dtype of a call that only moves its elements, and so takes an opaque one too.
#pragma once

#include "capi/arguments.h"
#include "mori/channel/opaque_dtype.h"

namespace mori::capi {

inline absl::StatusOr<DType> MovedDTypeOf(const char* name, mori_dtype dtype) {
  if (dtype >= kFirstOpaqueDType && dtype <= UINT8_MAX) return static_cast<DType>(dtype);
  return DTypeOf(name, dtype);
}

inline absl::StatusOr<DType> MovedDTypeOr(const char* name, mori_dtype dtype, DType fallback) {
  return dtype == 0 ? fallback : MovedDTypeOf(name, dtype);
}

}  // namespace mori::capi
