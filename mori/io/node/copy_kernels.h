// The kernel that copies between GPUs of one node.
#pragma once

#include "mori/kernels/images.h"
#include "mori/kernels/worker.h"

namespace mori::io {

struct Move {
  // Whether the move is one aligned 64-bit word. Such a move arrives whole, so that a kernel can
  // wait for it.
  MORI_HOST_DEVICE bool IsWord() const {
    return bytes == 8 &&
           (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % 8 == 0;
  }

  void* to;
  const void* from;
  int64_t bytes;
};

// Carries out a list of moves. It needs a worker for each move, and scratch for the moves of a
// block.
struct MoveKernel {
  struct Args {
    const Move* moves;
    int64_t count;
  };
  static constexpr char kName[] = "mori_io_move";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    // The list is in host memory, where each read is slow, so a block reads its part at once.
    const Range own = mori::Part(args.count, worker.workers_per_block(), worker.block());
    auto* const moves = reinterpret_cast<Move*>(worker.scratch());
    worker.BlockForEach(own.size(), [&](int64_t i) { moves[i] = args.moves[own.begin + i]; });
    if (worker.index() < own.size()) {
      const Move move = moves[worker.index()];
      if (move.IsWord()) {
        worker.ForEach(1, [&](int /*only*/) {
          // Whoever sees a signal sees what earlier kernels and copies have moved.
          W::Lane::StoreRelease(static_cast<uint64_t*>(move.to),
                                *static_cast<const uint64_t*>(move.from));
        });
      } else {
        Copy(worker, move.to, move.from, move.bytes);
      }
    }
    W::Lane::FlushWrites();
  }
};

// Built from kernels.cu.
extern const KernelImages kImages;

}  // namespace mori::io
