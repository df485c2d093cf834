// The dispatch kernels.
//
// A whole dispatch routes, exchanges counts, and writes each row to its final place on the peers. A
// send has no counts to place rows by, so it leaves them in this rank's outbox, from which each
// rank's receive fetches its own. Across nodes every dispatch is a send and a receive, and a node's
// ranks fetch from the copy of the outbox that the sender's gateway has.
#pragma once

#include <cstdint>

#include "mori/channel/handshake.h"
#include "mori/ops/moe/arrival.h"
#include "mori/ops/moe/courier.h"
#include "mori/ops/moe/departure.h"
#include "mori/ops/moe/forwarder.h"
#include "mori/ops/moe/near_hops.h"
#include "mori/ops/moe/tally.h"

namespace mori::moe {

template <Worker W>
class Dispatcher {
 public:
  MORI_DEVICE Dispatcher(W& worker, const DispatchArgs& args, Features features, CallPart part)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        features_(features),
        channels_(worker, slot_.context, slot_.region),
        handshake_(channels_, slot_.handshake, part,
                   ScratchAt<uint32_t>(worker, args.scratch.handshake)),
        tally_(worker, args, features),
        arrival_(worker, args, features) {}

  MORI_DEVICE void RunWhole() {
    if (Depart(CallPart::kWhole) && AwaitCounts()) {
      arrival_.ProbeOldIds();
      Batch batch = args_.batch;
      batch.hops = near_hops().hops();
      ForTasks(own(), [&](int token, int task) {
        Courier<W>(channels_, args_, features_).Deliver(batch, token, task, [&](Hop hop) {
          return Spot{features_.RankOf(slot_, hop.bin), tally_.first_rows()[hop.bin] + hop.index};
        });
      });
      arrival_.ZeroPadding();
      handshake_.Close(PeerAccess::kWrote);
      if (worker_.team() != 0) return;
      arrival_.Finish(2 * handshake_.call(), sent());
      if (handshake_.AwaitClose()) return handshake_.End();
    }
    // If any team fails, team 0 does.
    if (worker_.team() == 0) Fail(worker_, args_, features_);
  }

  MORI_DEVICE void RunSend() {
    if (!handshake_.AwaitReceipts() || !Depart(CallPart::kSend)) return;
    Count();
    const auto post = [&](Range tokens) {
      ForTasks(tokens, [&](int token, int task) {
        Courier<W>(channels_, args_, features_).Post(args_.batch, token, task);
      });
    };
    if (channels_.MapsAll()) {
      post(own());
    } else {
      const Forwarder<W> forwarder(channels_, args_, features_);
      ForChunks(channels_, own(), args_.row_bytes, [&](Range chunk) {
        post(chunk);
        forwarder.SendRows(chunk);
      });
      forwarder.SendLabels(own());
    }
    if (worker_.team() == 0) RecordCounts();
    handshake_.Close(PeerAccess::kWrote);
    handshake_.End();
  }

  MORI_DEVICE void RunReceive() {
    tally_.Clear();
    arrival_.Prepare();
    if (handshake_.Begin(slot_.pair) && AwaitSends() && Fetch()) {
      arrival_.ProbeOldIds();
      handshake_.GiveReceipts();
      arrival_.ZeroPadding();
      if (worker_.team() == 0) arrival_.Finish(2 * handshake_.call() + 1, nullptr);
      return handshake_.End();
    }
    if (worker_.team() == 0) Fail(worker_, args_, features_);
  }

 private:
  MORI_DEVICE int bins() const { return slot_.bins.count; }
  MORI_DEVICE int32_t* sent() const { return ScratchAt(worker_, args_.scratch.sent); }
  // A receive keeps in the place of sent(), for each rank and each of this rank's bins, that rank's
  // rows, and then where they start.
  MORI_DEVICE int32_t& Inflow(int from, int local) const {
    return sent()[from * features_.own_bins(slot_) + local];
  }
  MORI_DEVICE int32_t* tokens_of() const { return ScratchAt(worker_, args_.scratch.tokens); }

  // Every rank hears what this one sends to every bin. A send also gives its number of tokens.
  MORI_DEVICE bool Depart(CallPart part) {
    tally_.Clear();
    return Departure<W>(worker_, args_, features_).Run([&](uint32_t signature) {
      if (!handshake_.Begin(slot_.pair)) return false;
      handshake_.Announce(signature, bins() + (part == CallPart::kSend ? 1 : 0),
                          [&](int i) { return i < bins() ? sent()[i] : args_.tokens; });
      if (part == CallPart::kSend) handshake_.Remember(slot_.pair, signature);
      signature_ = signature;
      return true;
    });
  }

  static MORI_DEVICE_COLD void Fail(W& worker, const DispatchArgs& args, Features features) {
    Arrival<W>(worker, args, features).Fail();
  }

  MORI_DEVICE void Count() {
    CountCall(worker_, slot_, args_.row_bytes + args_.scales.row_bytes,
              [&](int bin) { return sent()[bin]; });
  }

  MORI_DEVICE bool AwaitCounts() {
    Count();
    arrival_.Prepare();
    near_hops().Fetch();
    return handshake_.AwaitOpen(signature_, bins(), [&](int from, int bin, int32_t rows) {
      tally_.Add(from, bin, rows);
    }) && tally_.Settle();
  }

  MORI_DEVICE bool AwaitSends() {
    const auto take = [&](int from, int i, int32_t value) {
      if (i == bins()) {
        tokens_of()[from] = value;
        return;
      }
      tally_.Add(from, i, value);
      const int local = i - features_.first_own_bin(slot_);
      if (local >= 0 && local < features_.own_bins(slot_)) Inflow(from, local) = value;
    };
    if (!handshake_.AwaitOpen(handshake_.sent_signature(), bins() + 1, take) || !tally_.Settle())
      return false;
    worker_.TeamForEach(features_.own_bins(slot_), [&](int local) {
      int32_t row = tally_.OwnBin(local).first;
      MORI_NO_UNROLL
      for (int from = 0; from < slot_.context.size; ++from) {
        const int32_t rows = Inflow(from, local);
        Inflow(from, local) = row;
        row += rows;
      }
    });
    return !channels_.MapsAll() || handshake_.AwaitClose();
  }

  MORI_DEVICE Range own() const { return args_.split.TokensOf(worker_.team()); }
  MORI_DEVICE NearHops<W> near_hops() const {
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

  // Each rank starts at its own outbox, so that they do not all read the same one at once. Other
  // nodes' rows come in a second pass, as they may still be on their way.
  MORI_DEVICE bool Fetch() {
    Turns<W> turns(worker_);
    const int size = slot_.context.size;
    int from = slot_.context.rank;
    MORI_NO_UNROLL
    for (int i = 0; i < (channels_.MapsAll() ? size : 2 * size); ++i) {
      if (channels_.MapsAll() || channels_.Maps(from) == (i < size)) {
        if (!channels_.MapsAll() && !handshake_.AwaitCloseOf(from)) return false;
        FetchFrom(from, turns);
      }
      from = from + 1 == size ? 0 : from + 1;
    }
    return true;
  }

  MORI_DEVICE void FetchFrom(int from, Turns<W>& turns) {
    const Divisor& tasks = args_.split.tasks;
    const auto spot_of = [&](Hop hop) {
      const int local = hop.bin - features_.first_own_bin(slot_);
      if (local < 0 || local >= features_.own_bins(slot_)) return Spot{};
      // A rank that sends out of turn may change its hops under this one, before all have failed.
      if (hop.index >= slot_.capacity - Inflow(from, local)) return Spot{};
      return Spot{slot_.context.rank, Inflow(from, local) + hop.index};
    };
    turns.Share(int64_t{tokens_of()[from]} * tasks.value(), [&](int task) {
      Courier<W>(channels_, args_, features_)
          .Deliver(OutboxOf(from), task / tasks, task % tasks, spot_of);
    });
  }

  MORI_DEVICE Batch OutboxOf(int rank) const {
    const RowAreas& outbox = slot_.areas.outbox;
    // As if the slot's offsets held for a copy too.
    const char* const base =
        channels_.PeerPointer(channels_.Maps(rank) ? Target{rank, 0}
                                                   : MirrorOf(slot_, channels_.topology(), rank,
                                                              channels_.topology().node, 0));
    return {.rank = rank,
            .tokens = base + outbox.tokens,
            .scales = base + outbox.scales,
            .ids = {base + outbox.expert_ids},
            .weights = reinterpret_cast<const float*>(base + outbox.weights),
            .hops = {reinterpret_cast<const Hop*>(base + slot_.areas.outbox_hops)}};
  }

  MORI_DEVICE void RecordCounts() {
    if (features_.replay) return;
    worker_.TeamForEach(bins(), [&](int bin) { args_.route.sent[bin].rows = sent()[bin]; });
  }

  W& worker_;
  const DispatchArgs& args_;
  const Slot& slot_;
  Features features_;
  Channels<W> channels_;
  Handshake<W> handshake_;
  Tally<W> tally_;
  Arrival<W> arrival_;
  uint32_t signature_ = 0;
};

// A plain kernel is for calls that have no Features.
template <CallPart kPart, bool kPlain>
struct DispatchKernelOf {
  using Args = DispatchArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    Features features = kPlain ? Features{} : args.features;
    if (kPart == CallPart::kReceive) features.quantizes = false;  // the send has done that
    Dispatcher<W> dispatcher(worker, args, features, kPart);
    if constexpr (kPart == CallPart::kWhole) dispatcher.RunWhole();
    if constexpr (kPart == CallPart::kSend) dispatcher.RunSend();
    if constexpr (kPart == CallPart::kReceive) dispatcher.RunReceive();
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
struct PlainDispatchKernel : DispatchKernelOf<CallPart::kWhole, true> {
  static constexpr char kName[] = "mori_moe_plain_dispatch";
};
struct PlainSendKernel : DispatchKernelOf<CallPart::kSend, true> {
  static constexpr char kName[] = "mori_moe_plain_send";
};
struct PlainReceiveKernel : DispatchKernelOf<CallPart::kReceive, true> {
  static constexpr char kName[] = "mori_moe_plain_receive";
};

}  // namespace mori::moe
