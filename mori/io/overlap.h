// Batches that write bytes which they also read. Links move pieces in any order, so those bytes go
// through a temporary buffer, and the result is as if all had been read before any was written.
#pragma once

#include "mori/io/session/work.h"

namespace mori::io {

// A plan split into two steps, of which the second starts when the first has succeeded.
class StagedPlan {
 public:
  struct Steps {
    std::shared_ptr<const Plan> first;
    std::shared_ptr<const Plan> second;
  };

  // Null if no source of the plan overlaps a destination, as far as this process can see.
  static absl::StatusOr<std::shared_ptr<const StagedPlan>> Of(const Plan& plan);

  // Makes the steps for one transfer. The steps own their temporary buffer.
  absl::StatusOr<Steps> NewSteps() const;

 private:
  // A part without a local buffer stands for the temporary one.
  Plan read_;
  Plan write_;
  int64_t temporary_bytes_ = 0;
  Device* gpu_ = nullptr;
};

// Whether a piece of `part` reads bytes that the same piece writes.
bool OverlapsItself(const Part& part, const Piece& piece);

}  // namespace mori::io
