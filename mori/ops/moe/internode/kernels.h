// The kernels of a plan whose ranks are on several nodes. Each runs a whole call or either half.
#pragma once

#include "mori/ops/moe/internode/combiner.h"
#include "mori/ops/moe/internode/list_receiver.h"
#include "mori/ops/moe/internode/list_sender.h"

namespace mori::moe {

struct InternodeDispatch {
  using Args = InternodeDispatchArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    const InternodeCall& call = args.internode;
    const Messenger<W> messenger(worker, args.slot, call);
    const bool sends = call.part != CallPart::kReceive && worker.block() < call.own_blocks;
    const bool receives = call.part != CallPart::kSend;
    RecvOffsets<W>(worker, args, args.features).Clear();
    const bool done = messenger.Begin([&] { return CallSignature(args, args.features); }) &&
                      (!sends || ListSender<W>(messenger, args).Run()) &&
                      (!receives || ListReceiver<W>(messenger, args).Run()) && messenger.End();
    // If any block fails, block 0 does too, so it alone clears the results.
    if (!done && receives && worker.block() == 0) Fail(worker, args);
  }

  template <Worker W>
  static MORI_DEVICE_COLD void Fail(W& worker, const Args& args) {
    RecvEpilogue<W>(worker, args, args.features).Fail();
  }
};

struct InternodeCombine {
  using Args = InternodeCombineArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    InternodeCombiner<W>(worker, args).Run();
  }
};

// Runs `K` with the code for other nodes. A lambda here would not be inlined by nvcc for a kernel
// as long as the combine, which would then read every argument through a pointer.
template <class K>
struct Internode {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if constexpr (kOnGpu) {
      NetWorker<W> net{worker};
      K::Run(net, args);
    } else {
      K::Run(worker, args);
      NetChannel<typename W::Lane>(args.slot.context, 0).Leave();
    }
  }
};

struct InternodeDispatchKernel : Internode<InternodeDispatch> {
  static constexpr char kName[] = "mori_moe_internode_dispatch";
};
struct InternodeCombineKernel : Internode<InternodeCombine> {
  static constexpr char kName[] = "mori_moe_internode_combine";
};

}  // namespace mori::moe
