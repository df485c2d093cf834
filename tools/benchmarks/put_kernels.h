// The kernels of `mori bench put`, which use SHMEM as a user's would. Ranks 0 and 1 run them,
// unless the arguments name a peer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mori/base/signature.h"
#include "mori/shmem/device.h"

namespace mori::bench {

// One rank's symmetric words. Their counts of laps, which are round trips, go on from one launch to
// the next.
struct PutWords {
  alignas(128) uint64_t signal;
  alignas(128) uint64_t payloads[2];
  alignas(128) uint64_t flag;
  alignas(128) uint64_t laps;
  uint64_t flag_laps;
  uint64_t right;  // laps that brought the right payload
};

struct LapArgs {
  ShmemContext context;
  SymmetricPtr<PutWords> words;
  int laps;
  bool fenced;  // whether a fence comes before the bare flag
  int peer;     // for the signalled puts. A rank that has none, which is negative, sits out.
};

// One thread puts 8 bytes with a signal, and its peer answers in the same way.
struct SignalLapsKernel {
  using Args = LapArgs;
  static constexpr char kName[] = "mori_bench_signal_laps";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    if (BlockScopeOf<W>::Id() != 0 || args.peer < 0) return;
    using Thread = ThreadOf<typename W::Lane>;
    const ShmemContext& context = args.context;
    const int rank = ShmemRank(context);
    const int peer = args.peer;
    const bool serves = rank < peer;
    PutWords& own = *args.words.local();
    const SymmetricPtr<void> bytes = args.words;
    const auto signal = (bytes + offsetof(PutWords, signal)).As<uint64_t>();
    const auto payloads = (bytes + offsetof(PutWords, payloads)).As<uint64_t>();
    const uint64_t first = own.laps + 1;
    uint64_t right = 0;
    // Two payloads take turns, so that one can be checked while the answer is on its way.
    const auto check = [&](uint64_t lap) {
      right += own.payloads[lap % 2] == SignatureOf(peer, lap) ? 1 : 0;
    };
    MORI_NO_UNROLL
    for (uint64_t lap = first; lap < first + args.laps; ++lap) {
      const uint64_t payload = SignatureOf(rank, lap);
      if (!serves && !ShmemWaitUntil<Thread>(context, signal, Compare::kGe, lap, peer)) return;
      ShmemPutSignal<Thread>(context, payloads + static_cast<int64_t>(lap % 2), &payload, 1, signal,
                             lap, SignalOp::kSet, peer);
      if (!serves || lap > first) check(serves ? lap - 1 : lap);
      if (serves && !ShmemWaitUntil<Thread>(context, signal, Compare::kGe, lap, peer)) return;
    }
    own.laps += args.laps;
    if (serves) check(own.laps);
    own.right += right;
  }
};

// The floor: a store and a spin, with no payload and no library. A fence before the store is what
// would make it a signal.
struct FlagLapsKernel {
  using Args = LapArgs;
  static constexpr char kName[] = "mori_bench_flag_laps";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    if (BlockScopeOf<W>::Id() != 0) return;
    using Lane = typename W::Lane;
    const ChannelContext& channel = args.context.channel;
    PutWords& own = *args.words.local();
    uint64_t* const theirs =
        &args.words.view().region.template At<PutWords>(1 - channel.rank, 0)->flag;
    const auto await = [&](uint64_t lap) {
      MORI_NO_UNROLL
      for (int polls = 0; polls < 10'000; ++polls) {
        if (Lane::Load(&own.flag) >= lap) return true;
      }
      return WaitInLane<Lane>(channel, {1 - channel.rank}, &own.flag,
                              [lap](uint64_t seen) { return seen >= lap; });
    };
    const uint64_t first = own.flag_laps + 1;
    MORI_NO_UNROLL
    for (uint64_t lap = first; lap < first + args.laps; ++lap) {
      if (channel.rank == 1 && !await(lap)) return;
      if (args.fenced) Lane::Fence();
      Lane::Store(theirs, lap);
      if (channel.rank == 0 && !await(lap)) return;
    }
    own.flag_laps += args.laps;
  }
};

// Each block puts a part of the bytes, and waits until that is complete.
struct BulkPutKernel {
  struct Args {
    ShmemContext context;
    SymmetricPtr<void> to;
    const char* from;
    int64_t bytes;
    int64_t block_bytes;
  };
  static constexpr char kName[] = "mori_bench_bulk_put";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Range part = Part(args.bytes, args.block_bytes, worker.block());
    ShmemPutMemNbi<BlockScopeOf<W>>(args.context, args.to + part.begin, args.from + part.begin,
                                    part.size(), 1 - ShmemRank(args.context));
    ShmemQuiet<BlockScopeOf<W>>(args.context);
  }
};

// Every thread of rank 0 puts single words. No two are adjacent, so none are merged.
struct SmallPutsKernel {
  static constexpr int kPlaces = 1024;
  struct Args {
    ShmemContext context;
    SymmetricPtr<uint64_t> to;  // with two words for each place
    int puts;                   // the puts that each block makes
  };
  static constexpr char kName[] = "mori_bench_small_puts";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if (ShmemRank(args.context) != 0) return;
    worker.BlockForEach(args.puts, [&](int i) {
      const uint64_t word = SignatureOf(worker.block(), i);
      ShmemPutMemNbi<ThreadOf<typename W::Lane>>(args.context, args.to + int64_t{2} * (i % kPlaces),
                                                 &word, sizeof(word), 1);
    });
  }
};

}  // namespace mori::bench
