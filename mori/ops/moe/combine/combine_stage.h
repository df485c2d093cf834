// The kernel that copies what peers will read in a combine to where they can reach it. It runs
// before a whole combine from ordinary memory, and is the only kernel of a combine's send.
#pragma once

#include <cstdint>

#include "mori/channel/sync/split_handshake.h"
#include "mori/ops/moe/combine/output_stager.h"

namespace mori::moe {

struct CombineStageArgs {
  Slot slot;  // with the handshake of split combines
  bool sends = false;
  ExpertOutput output;
  StagedRows staged;
  uint32_t signature = 0;
};

// A block's scratch memory: the runs, and the handshake's words.
inline int64_t ScratchBytes(const CombineStageArgs& args) {
  return RunCopierBytes(StagedRuns(args.slot)) + int64_t{4} * args.slot.handshake.scratch_words();
}

template <Worker W>
class CombineStage {
 public:
  MORI_DEVICE CombineStage(W& worker, const CombineStageArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        handshake_(
            {worker, slot_.context, slot_.region}, slot_.handshake,
            reinterpret_cast<uint32_t*>(worker.scratch() + RunCopierBytes(StagedRuns(slot_)))) {}

  // Writes nothing after a failure, or before the peers have acknowledged the last split combine,
  // since they may still be reading the buffer.
  MORI_DEVICE void Run() {
    const auto counters = handshake_.LoadCounters();
    const RouteHeader header = *args_.output.route.header;
    const uint32_t held = args_.staged.views ? slot_.holding().dispatch : 0;
    if (!handshake_.AwaitAcks() || !handshake_.Begin(counters)) return;
    const OutputStager<W> stager(worker_, slot_, args_.output, args_.staged);
    const bool copies = args_.staged.copies();
    // A send that copies nothing leaves checking the route to its receive.
    if (copies && !stager.FindRuns(header, held)) return;
    if (args_.sends) {
      const uint32_t signature = args_.signature + header.signature();
      handshake_.Open(slot_.pair, signature, 0, [](int) { return 0; }, copies);
    } else {
      Enter(worker_, slot_.context, Phase::kMove);
    }
    if (copies) stager.CopyRows(header.received);
    if (!args_.sends) return;
    if (copies) handshake_.Close();
    handshake_.End();
  }

 private:
  W& worker_;
  const CombineStageArgs& args_;
  const Slot& slot_;
  SendHandshake<W> handshake_;
};

struct CombineStageKernel {
  using Args = CombineStageArgs;
  static constexpr char kName[] = "mori_moe_combine_stage";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    CombineStage<W>(worker, args).Run();
  }
};

}  // namespace mori::moe
