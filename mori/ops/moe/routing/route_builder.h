// The first step of a dispatch: finds where this rank's tokens go, and how many to each bin.
#pragma once

#include <cstdint>

#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/routing/expert_router.h"
#include "mori/ops/moe/routing/token_router.h"

namespace mori::moe {

// The signature of a dispatch, with what only the device knows of it.
MORI_DEVICE uint32_t CallSignature(const DispatchArgs& args, Features features) {
  if (features.replay) return args.signature + args.route.header->signature();
  return args.signature + (features.placed ? args.expert_map.table->contents : 0);
}

template <Worker W>
class RouteBuilder {
 public:
  using Lane = typename W::Lane;

  // `split` gives each block the tokens whose hops it writes.
  MORI_DEVICE RouteBuilder(W& worker, const DispatchArgs& args, const RowSplit& split,
                           Features features)
      : worker_(worker), args_(args), slot_(args.slot), split_(split), features_(features) {}

  // Calls counted(signature) as soon as block 0 has the counts in sent(), which must be zeros at
  // first. Fails if counted() does, or if an id, the placement or a replayed route is bad.
  template <class Counted>
  MORI_DEVICE bool Run(Counted counted) {
    const auto signed_off = [&] { return counted(CallSignature(args_, features_)); };
    if (features_.replay) return Recall() && signed_off();
    const ExpertMap& expert_map = args_.expert_map;
    if (features_.placed && !worker_.BlockAll(1, [&](int) {
          return expert_map.table->shape == expert_map.shape ||
                 Raise<Lane>(slot_.context, FaultKind::kForeignPlacement);
        })) {
      return false;
    }
    const bool routed = features_.by_expert
                            ? ExpertRouter<W>(worker_, slot_, features_, expert_map)
                                  .Run(args_.tokens, own(), sent(), args_.route.hops, signed_off)
                            : TokenRouter<W, RankTargets>(
                                  worker_, slot_, {slot_, features_, expert_map}, args_.tile_words)
                                  .Run(args_.tokens, own(), sent(), args_.route.hops, signed_off);
    if (routed) Record();
    return routed;
  }

  MORI_DEVICE int32_t* sent() const { return ScratchAt(worker_, args_.scratch.sent); }

 private:
  MORI_DEVICE Range own() const { return split_.TokensOf(worker_.block()); }

  template <class Body>
  MORI_DEVICE bool AllOwnCells(Body body) {
    const int first = static_cast<int>(own().begin) * slot_.top_k;
    return worker_.BlockAll(static_cast<int>(own().size()) * slot_.top_k,
                            [&](int i) { return body(first + i); });
  }

  MORI_DEVICE void Record() {
    const RouteView& route = args_.route;
    if (!features_.by_expert && !features_.counts_load) return;
    AllOwnCells([&](int cell) {
      const float* weights = args_.batch.weights;
      if (features_.by_expert) route.weights[cell] = weights == nullptr ? 1.0F : weights[cell];
      if (features_.counts_load && route.hops[cell].bin >= 0) {
        Lane::Add(args_.load + args_.expert_map.ids[cell], 1);
      }
      return true;
    });
  }

  // Loads the counts of a replayed route. With these checks, even a spoiled route sends no row
  // outside the room that its counts ask for.
  MORI_DEVICE bool Recall() {
    const RouteView& route = args_.route;
    const int32_t most = args_.tokens * (features_.by_expert ? slot_.top_k : 1);
    const auto take_count = [&](int bin) {
      const int32_t rows = sent()[bin] = route.sent[bin].rows;
      return (rows >= 0 && rows <= most) || RefuseRoute<Lane>(slot_);
    };
    const auto check_hop = [&](int cell) {
      const Hop hop = route.hops[cell];
      return !hop.makes_row() ||
             (hop.bin >= 0 && hop.bin < slot_.bins.count && hop.index < sent()[hop.bin]) ||
             RefuseRoute<Lane>(slot_);
    };
    const auto check_header = [&](int) {
      const int32_t received = route.header->received;
      return CheckRoute<Lane>(slot_, *route.header, args_.tokens) &&
             (slot_.bins.fixed_rows == 0 || received == slot_.capacity || RefuseRoute<Lane>(slot_));
    };
    return worker_.BlockAll(1, check_header) && worker_.BlockAll(slot_.bins.count, take_count) &&
           AllOwnCells(check_hop);
  }

  W& worker_;
  const DispatchArgs& args_;
  const Slot& slot_;
  const RowSplit& split_;
  Features features_;
};

}  // namespace mori::moe
