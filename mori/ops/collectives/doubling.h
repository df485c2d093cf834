// The all-reduce by recursive doubling, for two ranks or more: in step k, ranks that are 2^k apart
// swap their partial results, and both fold them in the same order.
//
// With more ranks than a power of two, the first few form pairs. The even rank of a pair gives its
// input to the odd one, sits out, and is handed the result.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/wide_steps.h"

namespace mori::collectives {

template <Worker W>
class Doubling {
 public:
  MORI_DEVICE Doubling(W& worker, const ReduceArgs& args)
      : args_(args), exchange_(worker, args.call), steps_(worker, args.reduction) {
    while (2 * participants_ <= exchange_.size()) participants_ *= 2;
  }

  MORI_DEVICE void Run() {
    // The first round only compares signatures.
    if (!exchange_.Begin() || !exchange_.Round(exchange_.Neighbours(), AccessKind::kRead)) return;
    const Range share = Part(args_.bytes, args_.shares.block_bytes, exchange_.worker().block());
    const int64_t chunk_bytes = steps_.ChunkBytes(exchange_.layout());
    int64_t index = 0;
    MORI_NO_UNROLL
    do {
      chunk_ = PartOf(share, chunk_bytes, index);
      if (!(rank() < 2 * pairs() && rank() % 2 == 0 ? SitOut() : TakePart())) return;
    } while (++index * chunk_bytes < share.size());
  }

 private:
  MORI_DEVICE bool SitOut() {
    const int partner = rank() + 1;
    ForPieces([&](Range piece) { steps_.Widen(exchange_.Outbox(partner), input(), piece); });
    if (!Swap(partner) || !Swap(partner)) return false;
    ForPieces([&](Range piece) { steps_.CopyNarrow(output(), exchange_.Inbox(partner), piece); });
    return true;
  }

  MORI_DEVICE bool TakePart() {
    const bool paired = rank() < 2 * pairs();
    const int participant = paired ? rank() / 2 : rank() - pairs();
    char* const own = exchange_.Spare();
    const auto fold_with = [&](int peer, bool last) {
      if (!Swap(peer)) return false;
      const char* const theirs = exchange_.Inbox(peer);
      ForPieces([&](Range piece) {
        steps_.Fold(own, peer < rank() ? theirs : own, peer < rank() ? own : theirs, piece, last);
      });
      return true;
    };
    ForPieces([&](Range piece) { steps_.Widen(own, input(), piece); });
    if (paired && !fold_with(rank() - 1, false)) return false;
    MORI_NO_UNROLL
    for (int apart = 1; apart < participants_; apart *= 2) {
      const int other = participant ^ apart;
      const int peer = other < pairs() ? 2 * other + 1 : other + pairs();
      ForPieces([&](Range piece) { steps_.CopyWide(exchange_.Outbox(peer), own, piece); });
      if (!fold_with(peer, 2 * apart == participants_)) return false;
    }
    ForPieces([&](Range piece) {
      steps_.Narrow(output(), own, piece);
      if (paired) steps_.CopyNarrow(exchange_.Outbox(rank() - 1), output(), piece);
    });
    return !paired || Swap(rank() - 1);
  }

  // A worker has the same pieces every time, so the steps need no barrier between them.
  template <class Task>
  MORI_DEVICE void ForPieces(Task task) const {
    PieceScheduler<W>(exchange_.worker(), args_.shares.piece_bytes).Share(chunk_.size(), task);
  }
  MORI_DEVICE bool Swap(int peer) { return exchange_.Round({peer}, AccessKind::kWrote); }

  MORI_DEVICE int rank() const { return exchange_.rank(); }
  MORI_DEVICE int pairs() const { return exchange_.size() - participants_; }
  MORI_DEVICE const char* input() const { return args_.input + chunk_.begin; }
  MORI_DEVICE char* output() const { return args_.output + chunk_.begin; }

  const ReduceArgs& args_;
  Exchange<W> exchange_;
  WideSteps<W> steps_;
  int participants_ = 1;  // the ranks that take part in the steps: a power of two
  Range chunk_{};
};

struct DoublingKernel {
  using Args = ReduceArgs;
  static constexpr const char* kName = "mori_doubling_reduce";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.call.context);
    Doubling<W>(worker, args).Run();
  }
};

}  // namespace mori::collectives
