// The kernels of a plan whose ranks are on several nodes, or on a GPU, are traced.
#pragma once

#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/offer.h"

namespace mori::moe {

template <class K, bool kEndsCall = true>
struct Far {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    RunAcrossNodes<K, kEndsCall>(worker, args, args.slot.context);
  }
};

// Only for tracing.
struct FarDispatchKernel : Far<DispatchKernel> {
  static constexpr char kName[] = "mori_moe_far_dispatch";
};
struct FarSendKernel : Far<SendKernel, /*kEndsCall=*/false> {
  static constexpr char kName[] = "mori_moe_far_send";
};
struct FarReceiveKernel : Far<ReceiveKernel> {
  static constexpr char kName[] = "mori_moe_far_receive";
};
struct FarOfferKernel : Far<OfferKernel, /*kEndsCall=*/false> {
  static constexpr char kName[] = "mori_moe_far_offer";
};
struct FarCombineKernel : Far<CombineKernel> {
  static constexpr char kName[] = "mori_moe_far_combine";
};

}  // namespace mori::moe
