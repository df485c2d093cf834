// What the combine kernel is given.
#pragma once

#include <cstdint>

#include "mori/base/dtype.h"
#include "mori/channel/sync/handshake_layout.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

// The caller's expert output, and the route that it answers.
struct ExpertOutput {
  RouteView route;
  const char* rows = nullptr;
  int64_t count = 0;
  int32_t tokens = 0;  // how many tokens the caller expects back

  // Fails the communicator unless the route's `header` fits this plan, these rows and `tokens`.
  template <class Lane>
  MORI_DEVICE bool Check(const Slot& slot, const RouteHeader& header) const {
    return CheckRoute<Lane>(slot, header, tokens) &&
           (header.received <= count ||
            Raise<Lane>(slot.context, FaultKind::kTooFewRows, count, header.received));
  }
};

// What a combine copies to where peers can read it.
struct StagedRows {
  MORI_HOST_DEVICE bool copies() const {
    return row_bytes > 0 || views || weight_gradients != nullptr;
  }

  bool lends_own = false;  // whether the rows of this rank's own tokens must be copied too
  bool views = false;      // whether the rows are in the slot's views, which a dispatch overwrites
  int64_t row_bytes = 0;   // zero if the rows are in place
  const float* weight_gradients = nullptr;
};

struct CombineArgs {
  Slot slot;
  CallPart part{};
  ExpertOutput output;
  RowSplit split;  // with one more task if there are weight gradients
  const float* weights = nullptr;
  char* out = nullptr;
  float* weight_gradients = nullptr;
  DType dtype{};
  uint32_t signature = 0;
};

// Whether FastCombineKernel can run the call. It serves the most used kind, with a tenth of the
// code.
inline bool TakesFastPath(const CombineArgs& args) {
  return args.part == CallPart::kWhole && args.dtype == DType::kBFloat16 &&
         args.weights == nullptr && args.split.tasks.value() == args.split.pieces;
}

// The bytes of the workers' row lists, with which a block's scratch memory starts.
MORI_HOST_DEVICE int ListBytes(const CombineArgs& args) {
  return int{kListEntryBytes} * args.split.workers * args.slot.top_k;
}
// A block's scratch memory: a list for each worker, the HopCache, the handshake's words, and the
// route's first rows.
inline int64_t ScratchBytes(const CombineArgs& args) {
  return ListBytes(args) + kMaxCachedHops * int64_t{sizeof(Hop)} +
         int64_t{4} * (args.slot.handshake.scratch_words() + args.slot.bins.count);
}

}  // namespace mori::moe
