// The ring all-reduce, for two ranks or more. Each slice goes once around the ring to be reduced,
// and once more to be handed out. A rank talks only to its two neighbours.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/wide_steps.h"

namespace mori::collectives {

struct RingKernel {
  using Args = ReduceArgs;
  static constexpr const char* kName = "mori_ring_reduce";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.call.context);
    Exchange<W> exchange(worker, args.call);
    if (!exchange.Begin()) return;
    const WideSteps<W> steps(worker, args.reduction);
    PieceScheduler<W> pieces(worker, args.shares.piece_bytes);
    const int size = exchange.size();
    const int previous = exchange.Wrap(exchange.rank() + size - 1);
    const int next = exchange.Wrap(exchange.rank() + 1);
    const int64_t chunk_bytes = steps.ChunkBytes(exchange.layout());
    const auto share = [&](int slice) {
      return PartOf(Part(args.bytes, args.slice_bytes, slice), args.shares.block_bytes,
                    worker.block());
    };
    int64_t index = 0;
    MORI_NO_UNROLL
    do {
      int slice = exchange.rank();
      MORI_NO_UNROLL
      for (int step = 0; step < 2 * size - 1; ++step) {
        if (step > 0 && !exchange.Round(exchange.Neighbours(), AccessKind::kWrote)) return;
        slice = exchange.Wrap(slice + size - 1);
        const Range chunk = PartOf(share(slice), chunk_bytes, index);
        const char* const inbox = exchange.Inbox(previous);
        char* const outbox = exchange.Outbox(next);
        char* const own = exchange.Spare();
        char* const output = args.output + chunk.begin;
        pieces.Share(chunk.size(), [&](Range piece) {
          if (step < size) steps.Widen(step == 0 ? outbox : own, args.input + chunk.begin, piece);
          if (step == 0) return;
          if (step < size - 1) return steps.Fold(outbox, inbox, own, piece, false);
          if (step == size - 1) {
            steps.Fold(own, inbox, own, piece, true);
            steps.Narrow(output, own, piece);
          } else {
            steps.CopyNarrow(output, inbox, piece);
          }
          if (step < 2 * size - 2) steps.CopyNarrow(outbox, output, piece);
        });
      }
    } while (++index * chunk_bytes < share(0).size());
  }
};

}  // namespace mori::collectives
