// The kernels of a plan whose ranks are on several nodes. A GPU also runs them when it is traced.
#pragma once

#include "mori/ops/moe/combine/combine.h"
#include "mori/ops/moe/combine/combine_stage.h"
#include "mori/ops/moe/dispatch/dispatch.h"

namespace mori::moe {

template <class K, Flushes kFlushes = Flushes::kNot>
struct Internode {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    RunAcrossNodes<K, kFlushes>(worker, args, args.slot.context);
  }
};

// Only a traced plan on one node runs this kernel, since no dispatch across nodes is whole.
struct InternodeDispatchKernel : Internode<DispatchKernel> {
  static constexpr char kName[] = "mori_moe_internode_dispatch";
};
struct InternodeSendKernel : Internode<SendKernel> {
  static constexpr char kName[] = "mori_moe_internode_send";
};
struct InternodeReceiveKernel : Internode<ReceiveKernel, Flushes::kFirst> {
  static constexpr char kName[] = "mori_moe_internode_receive";
};
struct InternodeCombineStageKernel : Internode<CombineStageKernel> {
  static constexpr char kName[] = "mori_moe_internode_combine_stage";
};
// Only a traced plan on one node runs this kernel, since no combine across nodes is whole.
struct InternodeCombineKernel : Internode<CombineKernel> {
  static constexpr char kName[] = "mori_moe_internode_combine";
};
struct InternodeCombineReceiveKernel : Internode<CombineReceiveKernel> {
  static constexpr char kName[] = "mori_moe_internode_combine_receive";
};

}  // namespace mori::moe
