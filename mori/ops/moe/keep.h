// Kernels that copy between a slot and the caller's memory. Only the device knows how many rows.
#pragma once

#include <cstdint>

#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/layout.h"

namespace mori::moe {

// Before a combine from ordinary memory: puts the rows that peers will read where they can.
struct StageKernel {
  struct Args {
    Slot slot;
    ExpertOutput output;
    int64_t row_bytes = 0;
  };
  static constexpr char kName[] = "mori_moe_stage";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Lane = typename W::Lane;
    const Slot& slot = args.slot;
    const RouteHeader header = *args.output.route.header;
    // After a failure, a peer may still be reading the buffer.
    if (!worker.TeamAll(1, [&](int) {
          return !HasFailed<Lane>(slot.context) && CheckRoute<Lane>(slot, args.output, header);
        })) {
      return;
    }
    char* buffer = slot.region.At(slot.context.rank, slot.layout.expert_output);
    MORI_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Range rows =
          side == 0 ? Range{0, header.own_begin} : Range{header.own_end, header.received};
      const int64_t offset = rows.begin * args.row_bytes;
      CopyTogether(worker, buffer + offset, args.output.rows + offset,
                   rows.size() * args.row_bytes);
    }
  }
};

// After a dispatch: copies what was received into arrays that the caller keeps.
struct KeepKernel {
  struct Array {
    void* to = nullptr;
    int64_t offset = 0;  // in the slot
    int64_t row_bytes = 0;
  };
  static constexpr int kArrays = 6;
  struct Args {
    Slot slot;
    Array arrays[kArrays];
    int32_t* expert_ids = nullptr;  // also one of the arrays
    int32_t* count = nullptr;
    int64_t capacity = 0;
  };
  static constexpr char kName[] = "mori_moe_keep";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Slot& slot = args.slot;
    const int32_t received =
        slot.region.At<SlotCounts>(slot.context.rank, slot.layout.counts)->received;
    const int32_t rows = received <= args.capacity ? received : 0;
    worker.TeamForEach(worker.team() == 0 ? 1 : 0, [&](int) {
      if (rows != received) {
        Raise<typename W::Lane>(slot.context, FaultKind::kTooFewRows, args.capacity, received);
      }
      if (args.count != nullptr) *args.count = rows;
    });
    MORI_NO_UNROLL
    for (const Array& array : args.arrays) {
      if (array.to == nullptr) continue;
      CopyTogether(worker, array.to, slot.region.At(slot.context.rank, array.offset),
                   rows * array.row_bytes);
    }
    if (args.expert_ids == nullptr) return;
    const int64_t unused = (args.capacity - rows) * slot.top_k;
    const Range part = Part(unused, DivideUp<int64_t>(unused, worker.teams()), worker.team());
    int32_t* ids = args.expert_ids + int64_t{rows} * slot.top_k + part.begin;
    worker.TeamForEach(part.size(), [&](int64_t i) { ids[i] = -1; });
  }
};

}  // namespace mori::moe
