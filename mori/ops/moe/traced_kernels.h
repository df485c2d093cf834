// The kernels of a plan on one node, with the code for tracing, which a GPU's usual ones lack.
#pragma once

#include "mori/ops/moe/combine/combine.h"
#include "mori/ops/moe/combine/combine_stage.h"
#include "mori/ops/moe/dispatch/dispatch.h"

namespace mori::moe {

template <class K>
struct WithTrace {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if constexpr (kOnGpu) {
      NetWorker<W> traced{worker};
      K::Run(traced, args);
    } else {
      K::Run(worker, args);
    }
  }
};

struct TracedDispatchKernel : WithTrace<DispatchKernel> {
  static constexpr char kName[] = "mori_moe_traced_dispatch";
};
struct TracedSendKernel : WithTrace<SendKernel> {
  static constexpr char kName[] = "mori_moe_traced_send";
};
struct TracedReceiveKernel : WithTrace<ReceiveKernel> {
  static constexpr char kName[] = "mori_moe_traced_receive";
};
struct TracedCombineStageKernel : WithTrace<CombineStageKernel> {
  static constexpr char kName[] = "mori_moe_traced_combine_stage";
};
struct TracedCombineKernel : WithTrace<CombineKernel> {
  static constexpr char kName[] = "mori_moe_traced_combine";
};
struct TracedCombineReceiveKernel : WithTrace<CombineReceiveKernel> {
  static constexpr char kName[] = "mori_moe_traced_combine_receive";
};

}  // namespace mori::moe
