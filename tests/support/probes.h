// Small kernels with which tests reach the primitives and the channels.
#pragma once

#include <sched.h>

#include <cstdint>

#include "mori/channel/access/peer_access.h"
#include "mori/kernels/images.h"
#include "mori/kernels/quantize.h"
#include "mori/kernels/worker.h"

namespace mori::testing {

extern const KernelImages kProbeImages;

// Leaves a CPU core to the ranks that are not pretending to be busy.
MORI_DEVICE void Yield() {
#if !defined(__CUDA_ARCH__) && !defined(__HIP__)
  sched_yield();
#endif
}

// Waits, and then copies: a stand-in for experts.
struct SlowCopyKernel {
  struct Args {
    void* to;
    const void* from;
    int64_t bytes;
    uint64_t delay_ticks;
  };
  static constexpr char kName[] = "probe_slow_copy";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    worker.BlockForEach(1, [&](int) {
      const uint64_t start = W::Lane::Now();
      while (W::Lane::Now() - start < args.delay_ticks) Yield();
    });
    CopyTogether(worker, args.to, args.from, args.bytes);
  }
};

// One worker selects the rows that are not null, and writes `one` to them or sums them into it.
struct RowsKernel {
  enum class Operation : uint8_t { kCopy, kSum, kWeightedSum, kQuantize };
  static constexpr int kRows = 80;
  struct Row {
    void* data;
    float* scales;
    float weight;
  };
  struct Args {
    Row rows[kRows];
    void* one;
    int64_t bytes;  // the size of `one`
    Operation operation;
    DType dtype;
    bool power_of_two;
    int32_t scale_step;
  };
  static constexpr char kName[] = "probe_rows";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if (worker.index() != 0) return;
    if (args.operation == Operation::kQuantize) {
      auto* list = reinterpret_cast<QuantizedRow*>(worker.scratch());
      const int count = worker.Select(
          kRows, list, [&](int i) { return QuantizedRow{args.rows[i].data, args.rows[i].scales}; });
      return worker.QuantizeToMany({args.dtype, args.power_of_two, args.scale_step}, list, count,
                                   args.one, static_cast<int>(args.bytes / 2));
    }
    if (args.operation == Operation::kWeightedSum) {
      auto* list = reinterpret_cast<WeightedRow*>(worker.scratch());
      const int count = worker.Select(
          kRows, list, [&](int i) { return WeightedRow{args.rows[i].data, args.rows[i].weight}; });
      return worker.SumFromMany(args.dtype, args.one, list, count, args.bytes);
    }
    auto** list = reinterpret_cast<void**>(worker.scratch());
    const int count = worker.Select(kRows, list, [&](int i) { return args.rows[i].data; });
    if (args.operation == Operation::kCopy)
      return worker.CopyToMany(list, count, args.one, args.bytes);
    worker.SumFromMany(args.dtype, args.one, static_cast<const void* const*>(list), count,
                       args.bytes);
  }
};

// Passes bytes around the ring of ranks, `laps` times. Each adds one to every byte.
struct RingKernel {
  static constexpr int64_t kSignal = 0;
  static constexpr int64_t kData = 64;
  struct Args {
    ChannelContext context;
    Region region;
    int64_t bytes;
    int laps;
  };
  static constexpr char kName[] = "probe_ring";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if (worker.index() != 0) return;
    PeerAccess<W> access(worker, args.context, args.region);
    const int rank = args.context.rank;
    const int next = (rank + 1) % args.context.size;
    const int previous = (rank + args.context.size - 1) % args.context.size;
    auto* data = access.template Local<uint8_t>(kData);
    for (int lap = 1; lap <= args.laps; ++lap) {
      if (rank != 0 && !access.Wait(previous, kSignal, lap)) return;
      worker.ForEach(args.bytes, [&](int64_t i) { ++data[i]; });
      access.Put({next, kData}, data, args.bytes);
      access.Signal({next, kSignal}, lap);
      if (rank == 0 && !access.Wait(previous, kSignal, lap)) return;
    }
  }
};

}  // namespace mori::testing
