// The steps of an all-reduce that passes partial results from rank to rank. The partial results of
// half types are *wide*, that is float32, so that the result is still rounded only once.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/reduce_args.h"

namespace mori::collectives {

// One worker makes each call. A `piece` counts bytes of the caller's type, and every pointer is to
// the start of the chunk that holds the piece. The loops are not inlined, which keeps kernels
// small.
template <Worker W>
class WideSteps {
 public:
  MORI_DEVICE WideSteps(W& worker, Reduction reduction)
      : worker_(worker), reduction_(reduction), shift_(SizeOf(reduction.dtype) == 2 ? 1 : 0) {}

  // How many of the caller's bytes fill a slot, once they are wide.
  MORI_DEVICE int64_t ChunkBytes(const ExchangeLayout& layout) const {
    return layout.slot_bytes() >> shift_;
  }

  MORI_DEVICE void Widen(char* wide, const char* from, Range piece) const {
    Convert(wide_type(), wide + Wide(piece).begin, reduction_.dtype, from + piece.begin, piece);
  }
  MORI_DEVICE void Narrow(char* to, const char* wide, Range piece) const {
    Convert(reduction_.dtype, to + piece.begin, wide_type(), wide + Wide(piece).begin, piece);
  }
  MORI_DEVICE void CopyNarrow(char* to, const char* from, Range piece) const {
    Convert(reduction_.dtype, to + piece.begin, reduction_.dtype, from + piece.begin, piece);
  }
  MORI_DEVICE void CopyWide(char* to, const char* from, Range piece) const {
    CopyNarrow(to, from, Wide(piece));
  }

  // Reduces `first` and `second` into `to`, all of which are wide. The `last` fold of an average
  // divides.
  MORI_DEVICE_COLD void Fold(void* to, const void* first, const void* second, Range piece,
                             bool last) const {
    const void* const from[] = {first, second};
    worker_.Reduce({wide_type(), reduction_.op, last ? reduction_.divisor : 1}, {&to, 1, from, 2},
                   Wide(piece));
  }

  MORI_DEVICE DType wide_type() const { return WideTypeOf(reduction_.dtype); }
  MORI_DEVICE Range Wide(Range piece) const { return {piece.begin << shift_, piece.end << shift_}; }

 private:
  MORI_DEVICE_COLD void Convert(DType to_type, char* to, DType from_type, const char* from,
                                Range piece) const {
    if (to_type == from_type) return Copy(worker_, to, from, piece.size());
    worker_.Convert(to_type, to, from_type, from, piece.size() / 2);
  }

  W& worker_;
  Reduction reduction_;
  int shift_;
};

}  // namespace mori::collectives
