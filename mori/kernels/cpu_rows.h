// Copying and summing rows on the CPU, with the SIMD instructions that this one has.
#pragma once

#include <cstdint>
#include <span>

#include "mori/base/dtype.h"

namespace mori {

// See worker.h. With `streaming`, writes bypass the cache, which saves reading each line first.
struct CpuRows {
  const char* instruction_set;
  void (*copy_to_many)(void* const* to, int count, const void* from, int64_t bytes, bool streaming);
  void (*sum_from_many)(DType dtype, void* to, const void* const* from, int count, int64_t bytes,
                        bool streaming);
};

// The versions that this CPU can run, fastest first. All give the same bits, but for NaN's.
std::span<const CpuRows> SupportedCpuRows();

}  // namespace mori
