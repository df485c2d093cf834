// The all-pairs collectives, in which each rank makes one slice of the result, from inputs that
// come straight to it, and keeps that slice or hands it straight to all:
//
//                        sources  reads at     spreads  writes at
//   one-shot all-reduce  all      0            no       0
//   two-shot all-reduce  all      its slice    yes      its slice
//   reduce-scatter       all      its slice    no       0
//   all-gather           itself   0            yes      its slice
//   broadcast            root     either of the first two
//
// A buffer that is the same symmetric memory on all ranks is read or written in place. Any other is
// staged through the exchange's slots, a chunk at a time. Each rank starts as if the others'
// buffers were like its own, and its first flag names them. If the names differ, all start again.
#pragma once

#include <cstdint>

#include "mori/channel/sync/exchange.h"
#include "mori/kernels/reduction.h"
#include "mori/ops/collectives/pieces.h"

namespace mori::collectives {

struct AllPairsBuffer {
  char* local = nullptr;
  int64_t step = 0;     // from one rank's slice of the buffer to the next one's
  uint64_t name = 0;    // the buffer's key in the catalog, or zero to have it staged
  PartOffsets offsets;  // with a name: where the other ranks' `local` lie
};

struct AllPairsArgs {
  static constexpr int32_t kAll = -1;
  static constexpr int32_t kItself = -2;

  static int64_t ScratchBytes(int ranks) { return int64_t{2} * ranks * sizeof(void*); }

  ExchangeCall call;
  AllPairsBuffer input;
  AllPairsBuffer output;
  int64_t slice_bytes = 0;
  int64_t total_bytes = 0;  // the size of all slices together; the last slices may be short
  Shares shares;
  int32_t source = kAll;  // kAll, kItself, or the root
  bool spreads = false;
  Reduction reduction;  // used if `source` is kAll
  Divisor others;       // the number of other ranks, and at least one
};

// The payloads of an all-pairs round's flags: the names of the input and the output.
struct BufferNames {
  MORI_DEVICE uint64_t operator()(int /*peer*/, int word) const {
    return word == 0 ? input : word == 1 ? output : 0;
  }

  uint64_t input;
  uint64_t output;
};

// Has a round with all other ranks. Sets bit 0 of the exchange's marks() if a peer's input has
// another name, and bit 1 if a peer's output has.
template <Worker W>
MORI_DEVICE bool CompareNames(Exchange<W>& exchange, AccessKind kind, BufferNames names) {
  const bool met =
      exchange.Round(exchange.Others(), kind, names, [&](int peer, int word, uint64_t said) {
        if (said != names(peer, word)) W::Lane::ScratchOr(&exchange.marks(), 1U << word);
        return true;
      });
  // This block's peers are running, so the stream's next kernel cannot take their room.
  if constexpr (!kUsesNetwork<W>) W::Lane::LetLaterKernelStart();
  return met;
}

template <Worker W, bool kReduces>
class AllPairs {
 public:
  MORI_DEVICE AllPairs(W& worker, const AllPairsArgs& args)
      : args_(args), exchange_(worker, args.call), pieces_(worker, args.shares.piece_bytes) {}

  MORI_DEVICE void Run() {
    if (exchange_.Begin()) Resume();
  }

  // Runs the call after the exchange's Begin(), or again after a first round that has set marks.
  MORI_DEVICE void Resume() {
    MORI_NO_UNROLL
    do {
      staged_ = exchange_.marks();
    } while (!Attempt() && exchange_.marks() != staged_);
  }

 private:
  enum Side : uint8_t { kInput, kOutput };

  // Runs the call with the sides in `staged_` staged. Returns false if the communicator has failed,
  // or if names differ.
  MORI_DEVICE bool Attempt() {
    const bool gathers = kReduces || args_.source != AllPairsArgs::kItself;
    const bool stages_input = gathers && Name(kInput) == 0;
    const bool stages_output = args_.spreads && Name(kOutput) == 0;
    // No peer's buffer may be touched before that peer has started the call.
    if (!(gathers ? stages_input : stages_output) && !Meet(AccessKind::kRead)) return false;

    chunk_bytes_ =
        stages_input || stages_output ? exchange_.layout().slot_bytes() : args_.shares.block_bytes;
    const int64_t longest = ShareOf(0).size();
    chunk_ = 0;
    MORI_NO_UNROLL
    do {
      if (stages_input) {
        Scatter();
        if (!Meet(AccessKind::kWrote)) return false;
      }
      Produce(stages_input, stages_output);
      if (stages_output) {
        if (!Meet(AccessKind::kWrote)) return false;
        Collect();
      }
    } while (++chunk_ * chunk_bytes_ < longest);

    // No rank may end the call while a peer is still using its buffers.
    if (args_.spreads ? stages_output : stages_input) return true;
    return Meet(args_.spreads ? AccessKind::kWrote : AccessKind::kRead);
  }

  MORI_DEVICE bool Meet(AccessKind kind) {
    if (CompareNames(exchange_, kind, {Name(kInput), Name(kOutput)}))
      return exchange_.marks() == staged_;
    staged_ = exchange_.marks();  // there is no second attempt after a failure
    return false;
  }

  MORI_DEVICE void Scatter() {
    if (!kReduces && args_.source != rank()) return;
    MORI_NO_UNROLL
    for (int i = 0; i < exchange_.size() - 1; ++i) {
      const int peer = OtherThan(rank(), i);
      const Range chunk = ChunkOf(peer);
      pieces_.Copy(exchange_.Outbox(peer), At(args_.input, peer, chunk), chunk.size());
    }
  }

  MORI_DEVICE void Produce(bool stages_input, bool stages_output) {
    W& worker = exchange_.worker();
    const int size = exchange_.size();
    const Range chunk = ChunkOf(rank());
    char* const input = At(args_.input, rank(), chunk);
    char* const output = At(args_.output, rank(), chunk);
    const auto source = [&](int peer) -> const char* {
      if (stages_input && peer != rank()) return exchange_.Inbox(peer);
      return input + args_.input.offsets.FromOwn(rank(), peer);
    };
    auto** const to = reinterpret_cast<void**>(exchange_.scratch());
    auto** const from = const_cast<const void**>(to + size);
    // The list ends with the rank that may have the bytes already.
    const bool from_root = !kReduces && args_.spreads && args_.source >= 0;
    const int last = from_root ? args_.source : rank();
    worker.BlockForEach(size, [&](int i) {
      // A reduction writes to all peers at once, but a copy writes a piece to one after another.
      const int peer =
          kReduces || i == size - 1 ? exchange_.Wrap(last + 1 + i) : OtherThan(last, i);
      to[i] = stages_output && peer != rank() ? exchange_.Outbox(peer)
                                              : output + args_.output.offsets.FromOwn(rank(), peer);
      if (kReduces) from[i] = source(i);
    });
    const int first = args_.spreads ? 0 : size - 1;
    if constexpr (kReduces) {
      pieces_.Share(chunk.size(), [&](Range piece) {
        worker.Reduce(args_.reduction, {to + first, size - first, from, size}, piece);
      });
    } else {
      const char* const only = source(args_.source < 0 ? rank() : args_.source);
      const int count = size - first - (from_root || only == output ? 1 : 0);
      pieces_.Share(chunk.size(),
                    [&](Range piece) { worker.CopyToMany(to + first, count, only, piece); });
    }
  }

  MORI_DEVICE void Collect() {
    if (!kReduces && args_.source == rank()) return;
    MORI_NO_UNROLL
    for (int i = 1; i < exchange_.size(); ++i) {
      const int peer = exchange_.Wrap(rank() + i);
      const Range chunk = ChunkOf(peer);
      pieces_.Copy(At(args_.output, peer, chunk), exchange_.Inbox(peer), chunk.size());
    }
  }

  MORI_DEVICE int rank() const { return exchange_.rank(); }
  // The `i`th of the ranks other than `left_out`, in this block's order.
  MORI_DEVICE int OtherThan(int left_out, int i) const {
    return exchange_.Wrap(left_out + 1 + Staggered(exchange_.worker(), i, args_.others));
  }
  MORI_DEVICE uint64_t Name(int side) const {
    return (staged_ >> side & 1) != 0 ? 0 : side == kInput ? args_.input.name : args_.output.name;
  }
  // This block's part of the slice that `owner` makes.
  MORI_DEVICE Range ShareOf(int owner) const {
    return Part(Part(args_.total_bytes, args_.slice_bytes, owner).size(), args_.shares.block_bytes,
                exchange_.worker().block());
  }
  // The current chunk of ShareOf(owner).
  MORI_DEVICE Range ChunkOf(int owner) const {
    return PartOf(ShareOf(owner), chunk_bytes_, chunk_);
  }
  static MORI_DEVICE char* At(const AllPairsBuffer& buffer, int owner, Range chunk) {
    return buffer.local + (owner * buffer.step + chunk.begin);
  }

  const AllPairsArgs& args_;
  Exchange<W> exchange_;
  PieceScheduler<W> pieces_;
  uint32_t staged_ = 0;  // a bit for each side whose names differ
  int64_t chunk_bytes_ = 0;
  int64_t chunk_ = 0;
};

struct AllPairsReduceKernel {
  using Args = AllPairsArgs;
  static constexpr const char* kName = "mori_all_pairs_reduce";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.call.context);
    AllPairs<W, true>(worker, args).Run();
  }
};

struct AllPairsCopyKernel {
  using Args = AllPairsArgs;
  static constexpr const char* kName = "mori_all_pairs_copy";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.call.context);
    AllPairs<W, false>(worker, args).Run();
  }
};

}  // namespace mori::collectives
