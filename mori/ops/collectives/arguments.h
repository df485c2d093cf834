// Checks of what the collectives are given, with errors that name the argument.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/kernels/reduction.h"
#include "mori/kernels/worker.h"
#include "mori/ops/collectives/collective_types.h"

namespace mori::collectives {

struct BufferArgument {
  const void* data;
  int64_t bytes;
};

// The bytes of `count` elements. Fails unless they are few enough to be multiplied by the number of
// ranks.
absl::StatusOr<int64_t> BytesOfCount(int64_t count, DType dtype);

absl::StatusOr<Reduction> ReductionOf(DType dtype, ReduceOp op, int ranks);

absl::Status CheckNotNull(const char* name, BufferArgument buffer);

inline bool IsAt(const void* part, const void* whole, int64_t offset) {
  return reinterpret_cast<uintptr_t>(part) == reinterpret_cast<uintptr_t>(whole) + offset;
}

// Checks a call's two buffers, which must not overlap unless the call is `in_place`. `rule` tells
// the caller, in the error, which overlap is allowed.
absl::Status CheckBuffers(BufferArgument input, BufferArgument output, bool in_place,
                          const char* rule);

// The bytes of each rank's portion. `name` is the argument's name, for errors.
absl::StatusOr<std::vector<Range>> RangesOf(const char* name, const Portions& portions, DType dtype,
                                            int ranks);

// Checks that no received portion overlaps another, or a portion that is sent.
absl::Status CheckApart(const void* input, const std::vector<Range>& sent, const void* output,
                        const std::vector<Range>& received);

}  // namespace mori::collectives
