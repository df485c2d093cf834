// The dispatch kernels of one node, which send each token to the ranks of its experts.
//
// A whole dispatch routes, exchanges counts, and writes each row to its final place on the peers. A
// send has no counts to place rows by, so it leaves them in this rank's outbox, from which each
// rank's receive fetches its own.
#pragma once

#include <cstdint>

#include "mori/channel/sync/split_handshake.h"
#include "mori/channel/sync/whole_handshake.h"
#include "mori/ops/moe/dispatch/recv_epilogue.h"
#include "mori/ops/moe/dispatch/recv_offsets.h"
#include "mori/ops/moe/dispatch/token_writer.h"
#include "mori/ops/moe/routing/hop_cache.h"
#include "mori/ops/moe/routing/route_builder.h"

namespace mori::moe {

// `Handshake` is the one that fits the Run function which is called.
template <Worker W, class Handshake>
class Dispatcher {
 public:
  MORI_DEVICE Dispatcher(W& worker, const DispatchArgs& args, Features features)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        features_(features),
        access_(worker, slot_.context, slot_.region),
        handshake_(access_, slot_.handshake, ScratchAt<uint32_t>(worker, args.scratch.handshake)),
        offsets_(worker, args, features),
        epilogue_(worker, args, features) {}

  MORI_DEVICE void RunWhole() {
    const auto counters = handshake_.LoadCounters();
    const auto open = [&](uint32_t signature) {
      if (!handshake_.Begin(counters)) return false;
      handshake_.Open(signature, bins(), [&](int bin) { return sent()[bin]; });
      signature_ = signature;
      return true;
    };
    if (BuildRoute(open) && AwaitCounts()) {
      epilogue_.ProbeOldIds();
      TokenBatch batch = args_.batch;
      batch.hops = hop_cache().hops();
      ForTasks(own(), [&](int token, int task) {
        TokenWriter<W>(access_, args_, features_).Deliver(batch, token, token, task, [&](Hop hop) {
          return RowAddress{features_.RankOf(slot_, hop.bin),
                            offsets_.first_rows()[hop.bin] + hop.index};
        });
      });
      epilogue_.ZeroPadding();
      handshake_.Close(AccessKind::kWrote);
      if (worker_.block() != 0) return epilogue_.ClearLeftGap();
      epilogue_.Finish(2 * handshake_.call(), sent());
      if (handshake_.AwaitClose()) return handshake_.End();
    }
    // If any block fails, block 0 does too, so it alone clears the results.
    if (worker_.block() == 0) Fail(worker_, args_, features_);
  }

  MORI_DEVICE void RunSend() {
    const auto counters = handshake_.LoadCounters();
    // After the rows for each bin, a send gives its number of tokens.
    const auto open = [&](uint32_t signature) {
      if (!handshake_.Begin(counters)) return false;
      handshake_.Open(slot_.pair, signature, bins() + 1,
                      [&](int i) { return i < bins() ? sent()[i] : args_.tokens; });
      return true;
    };
    if (!handshake_.AwaitAcks() || !BuildRoute(open)) return;
    Count();
    ForTasks(own(), [&](int token, int task) {
      TokenWriter<W>(access_, args_, features_).Post(args_.batch, token, task);
    });
    if (worker_.block() == 0) RecordCounts();
    handshake_.Close();
    handshake_.End();
  }

  MORI_DEVICE void RunReceive() {
    const auto counters = handshake_.LoadCounters();
    offsets_.Clear();
    epilogue_.Prepare();
    if (handshake_.Begin(counters, slot_.pair) && AwaitSends()) {
      Fetch();
      epilogue_.ProbeOldIds();
      handshake_.Acknowledge();
      epilogue_.ZeroPadding();
      worker_.block() == 0 ? epilogue_.Finish(2 * handshake_.call() + 1, nullptr)
                           : epilogue_.ClearLeftGap();
      return handshake_.End();
    }
    if (worker_.block() == 0) Fail(worker_, args_, features_);
  }

 private:
  MORI_DEVICE int bins() const { return slot_.bins.count; }
  MORI_DEVICE int32_t* sent() const { return ScratchAt(worker_, args_.scratch.sent); }
  // In a receive: how many rows rank `from` sends to this rank's bin `local`, which AwaitSends()
  // then replaces by the row at which they start. These words take the place of sent().
  MORI_DEVICE int32_t& Inflow(int from, int local) const {
    return sent()[from * features_.own_bins(slot_) + local];
  }
  MORI_DEVICE int32_t* tokens_of() const { return ScratchAt(worker_, args_.scratch.tokens); }
  MORI_DEVICE int32_t* long_lists() const { return ScratchAt(worker_, args_.scratch.long_lists); }

  // Calls open(signature) as soon as sent() has this rank's rows for every bin.
  template <class Open>
  MORI_DEVICE bool BuildRoute(Open open) {
    offsets_.Clear();
    return RouteBuilder<W>(worker_, args_, args_.split, features_).Run(open);
  }

  static MORI_DEVICE_COLD void Fail(W& worker, const DispatchArgs& args, Features features) {
    RecvEpilogue<W>(worker, args, features).Fail();
  }

  MORI_DEVICE void Count() {
    CountCall(worker_, slot_, args_.row_bytes + args_.scales.row_bytes,
              [&](int bin) { return sent()[bin]; });
  }

  MORI_DEVICE bool AwaitCounts() {
    Count();
    epilogue_.Prepare();
    hop_cache().Fetch();
    return handshake_.AwaitOpen(signature_, bins(), [&](int from, int bin, int32_t rows) {
      offsets_.Add(from, bin, rows);
    }) && offsets_.Settle();
  }

  MORI_DEVICE bool AwaitSends() {
    const auto take = [&](int from, int i, int32_t value) {
      if (i == bins()) {
        tokens_of()[from] = value;
        if (value * args_.split.tasks.value() > args_.list_steps.short_count)
          W::Lane::ScratchAdd(long_lists(), 1);
        return;
      }
      offsets_.Add(from, i, value);
      const int local = i - features_.first_own_bin(slot_);
      if (local >= 0 && local < features_.own_bins(slot_)) Inflow(from, local) = value;
    };
    if (!handshake_.AwaitOpen(handshake_.sent_signature(), bins() + 1, take) || !offsets_.Settle())
      return false;
    worker_.BlockForEach(features_.own_bins(slot_), [&](int local) {
      int32_t row = offsets_.OwnBin(local).first;
      MORI_NO_UNROLL
      for (int from = 0; from < slot_.context.size; ++from) {
        const int32_t rows = Inflow(from, local);
        Inflow(from, local) = row;
        row += rows;
      }
    });
    return handshake_.AwaitClose();
  }

  MORI_DEVICE Range own() const { return args_.split.TokensOf(worker_.block()); }
  MORI_DEVICE HopCache<W> hop_cache() const {
    return {worker_, slot_, args_.split, args_.route.hops,
            reinterpret_cast<Hop*>(ScratchAt(worker_, args_.scratch.hops))};
  }

  template <class Body>
  MORI_DEVICE void ForTasks(Range tokens, Body body) {
    const RowSplit& split = args_.split;
    ShareTasks(worker_, static_cast<int>(tokens.size()) * split.tasks.value(), [&](int task) {
      body(static_cast<int>(tokens.begin) + task / split.tasks, task % split.tasks);
    });
  }

  // Copies this rank's rows from all outboxes at once.
  MORI_DEVICE void Fetch() {
    const int ranks = slot_.context.size;
    const int rank = slot_.context.rank;
    const int tasks = args_.split.tasks.value();
    // Each rank starts at itself, so that they do not all read one outbox first.
    const auto rank_at = [&](int i) { return rank + i < ranks ? rank + i : rank + i - ranks; };
    const auto tasks_of = [&](int from) { return tokens_of()[from] * tasks; };
    // For AMD, clang would otherwise call one copy of this from the general and the fast kernel.
    const auto fetch = [&](int from, int task)
                           __attribute__((always_inline)) { FetchFrom(from, task); };
    ListTurns<W>(worker_, args_.list_steps)
        .Share(ranks, *long_lists() == 0, rank_at, tasks_of, fetch);
  }

  MORI_DEVICE void FetchFrom(int from, int task) {
    const Divisor& tasks = args_.split.tasks;
    const auto address_of = [&](Hop hop) {
      const int local = hop.bin - features_.first_own_bin(slot_);
      if (local < 0 || local >= features_.own_bins(slot_)) return RowAddress{};
      // A rank that sends out of turn may change its hops under this one, before all have failed.
      if (hop.index >= slot_.capacity - Inflow(from, local)) return RowAddress{};
      return RowAddress{slot_.context.rank, Inflow(from, local) + hop.index};
    };
    TokenWriter<W>(access_, args_, features_)
        .Deliver(OutboxOf(from), task / tasks, task / tasks, task % tasks, address_of);
  }

  MORI_DEVICE TokenBatch OutboxOf(int rank) const {
    const RowAreas& outbox = slot_.areas.outbox;
    const char* const base = access_.PeerPointer({rank, 0});
    return {.rank = rank,
            .tokens = base + outbox.tokens,
            .scales = base + outbox.scales,
            .ids = {base + outbox.expert_ids},
            .weights = reinterpret_cast<const float*>(base + outbox.weights),
            .hops = {reinterpret_cast<const Hop*>(base + slot_.areas.outbox_hops)}};
  }

  MORI_DEVICE void RecordCounts() {
    if (features_.replay) return;
    worker_.BlockForEach(bins(), [&](int bin) { args_.route.sent[bin].rows = sent()[bin]; });
  }

  W& worker_;
  const DispatchArgs& args_;
  const Slot& slot_;
  Features features_;
  PeerAccess<W> access_;
  Handshake handshake_;
  RecvOffsets<W> offsets_;
  RecvEpilogue<W> epilogue_;
  uint32_t signature_ = 0;
};

// With `kFastPath`, the kernel has only the code for calls whose Features are all off.
template <CallPart kPart, bool kFastPath>
struct DispatchKernelOf {
  using Args = DispatchArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    Features features = kFastPath ? Features{} : args.features;
    if (kPart == CallPart::kReceive) features.quantizes = false;  // the send has quantized
    if constexpr (kPart == CallPart::kWhole) {
      Dispatcher<W, WholeHandshake<W>>(worker, args, features).RunWhole();
    } else if constexpr (kPart == CallPart::kSend) {
      Dispatcher<W, SendHandshake<W>>(worker, args, features).RunSend();
    } else {
      Dispatcher<W, ReceiveHandshake<W>>(worker, args, features).RunReceive();
    }
  }
};

struct DispatchKernel : DispatchKernelOf<CallPart::kWhole, false> {
  static constexpr char kName[] = "mori_moe_dispatch";
};
struct SendKernel : DispatchKernelOf<CallPart::kSend, false> {
  static constexpr char kName[] = "mori_moe_send";
};
struct ReceiveKernel : DispatchKernelOf<CallPart::kReceive, false> {
  static constexpr char kName[] = "mori_moe_receive";
};
struct FastDispatchKernel : DispatchKernelOf<CallPart::kWhole, true> {
  static constexpr char kName[] = "mori_moe_fast_dispatch";
};
struct FastSendKernel : DispatchKernelOf<CallPart::kSend, true> {
  static constexpr char kName[] = "mori_moe_fast_send";
};
struct FastReceiveKernel : DispatchKernelOf<CallPart::kReceive, true> {
  static constexpr char kName[] = "mori_moe_fast_receive";
};

}  // namespace mori::moe
