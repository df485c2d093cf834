// The kernels of a plan whose ranks are on several nodes, or on a GPU, are traced.
#pragma once

#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/offer.h"

namespace mori::moe {

template <class K, Flushes kFlushes = Flushes::kNot>
struct Far {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    RunAcrossNodes<K, kFlushes>(worker, args, args.slot.context);
  }
};

// Only for tracing.
struct FarDispatchKernel : Far<DispatchKernel> {
  static constexpr char kName[] = "mori_moe_far_dispatch";
};
struct FarSendKernel : Far<SendKernel> {
  static constexpr char kName[] = "mori_moe_far_send";
};
struct FarReceiveKernel : Far<ReceiveKernel, Flushes::kFirst> {
  static constexpr char kName[] = "mori_moe_far_receive";
};
struct FarOfferKernel : Far<OfferKernel> {
  static constexpr char kName[] = "mori_moe_far_offer";
};
struct FarCombineKernel : Far<CombineKernel> {
  static constexpr char kName[] = "mori_moe_far_combine";
};

}  // namespace mori::moe
