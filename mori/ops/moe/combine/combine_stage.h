// The kernel that copies what peers will read in a combine to where they can reach it. It runs
// before a whole combine from ordinary memory, and is the only kernel of a combine's send.
#pragma once

#include <cstdint>

#include "mori/channel/sync/split_handshake.h"
#include "mori/ops/moe/combine/combine_args.h"
#include "mori/ops/moe/internode/combine_index.h"
#include "mori/ops/moe/run_copier.h"

namespace mori::moe {

struct CombineStageArgs {
  Slot slot;  // with the handshake of split combines
  bool sends = false;
  bool lends_own = false;  // whether the rows of this rank's own tokens must be copied too
  bool views = false;      // whether the rows are in the slot's views, which a dispatch overwrites
  ExpertOutput output;
  int64_t row_bytes = 0;  // zero if the rows are in place
  const float* weight_gradients = nullptr;
  const float* weights = nullptr;  // the weights for the combine index, used across nodes
  uint32_t signature = 0;

  // How many runs of rows are copied: two for each of this rank's bins, around its own tokens'
  // rows.
  MORI_HOST_DEVICE int runs() const { return 2 * slot.bins.per_rank.value(); }
  MORI_HOST_DEVICE bool copies() const {
    return row_bytes > 0 || views || weight_gradients != nullptr || slot.context.network != nullptr;
  }
};

// A block's scratch memory: the runs, and the handshake's words.
inline int64_t ScratchBytes(const CombineStageArgs& args) {
  return RunCopierBytes(args.runs()) + int64_t{4} * args.slot.handshake.scratch_words();
}

template <Worker W>
class CombineStage {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE CombineStage(W& worker, const CombineStageArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        handshake_({worker, slot_.context, slot_.region}, slot_.handshake,
                   reinterpret_cast<uint32_t*>(worker.scratch() + RunCopierBytes(args.runs()))) {}

  // Writes nothing after a failure, or before the peers have acknowledged the last split combine,
  // since they may still be reading the buffer.
  MORI_DEVICE void Run() {
    const auto counters = handshake_.LoadCounters();
    const RouteHeader header = *args_.output.route.header;
    const uint32_t held = args_.views ? slot_.holding().dispatch : 0;
    if (!handshake_.AwaitAcks() || !handshake_.Begin(counters)) return;
    // A send that copies nothing leaves checking the route to its receive.
    if (args_.copies() && !FindRuns(header, held)) return;
    if (args_.sends) {
      const uint32_t signature = args_.signature + header.signature();
      handshake_.Open(slot_.pair, signature, 0, [](int) { return 0; }, args_.copies());
    }
    const PeerAccess<W> access(worker_, slot_.context, slot_.region);
    if (!access.MapsAll() &&
        !SendCombineIndex(access, slot_, args_.output.route, args_.output.tokens, args_.weights)) {
      return;
    }
    if (!args_.sends) access.Enter(Phase::kMove);
    if (args_.copies()) CopyRows(header.received);
    if (!args_.sends) return;
    if (args_.copies()) handshake_.Close();
    handshake_.End();
  }

 private:
  MORI_DEVICE RunCopier<W> copier() const { return {worker_, args_.runs()}; }

  // Checks the route and fills the copier's runs. A whole combine reads this rank's own rows in
  // place, so the runs leave them out.
  MORI_DEVICE bool FindRuns(const RouteHeader& header, uint32_t held) {
    const RouteView& route = args_.output.route;
    return worker_.BlockAll(slot_.bins.per_rank.value(), [&](int local) {
      const RowRun all = route.own_bins[local];
      const RowRun own = args_.lends_own
                             ? RowRun{all.first, 0}
                             : route.sent[slot_.context.rank * slot_.bins.per_rank.value() + local];
      if (!args_.output.Check<Lane>(slot_, header)) return false;
      if (args_.views && held != header.dispatch)
        return !HasFailed<Lane>(slot_.context) && Raise<Lane>(slot_.context, FaultKind::kOtherRows);
      const int64_t own_end = int64_t{own.first} + own.rows;
      const int64_t end = int64_t{all.first} + all.rows;
      if (all.first < 0 || own.first < all.first || own.rows < 0 || end < own_end ||
          end > header.received) {
        return RefuseRoute<Lane>(slot_);
      }
      RowRun* pair = copier().runs() + local + local;
      pair[0] = {all.first, own.first - all.first};
      pair[1] = {static_cast<int32_t>(own_end), static_cast<int32_t>(end - own_end)};
      return true;
    });
  }

  MORI_DEVICE void CopyRows(int32_t received) {
    Turns<W> turns(worker_);
    if (args_.row_bytes > 0)
      copier().Copy(turns, slot_.Local(slot_.areas.expert_output), args_.output.rows,
                    args_.row_bytes);
    if (args_.weight_gradients == nullptr) return;
    turns.Copy(slot_.Local(slot_.areas.weight_gradients), args_.weight_gradients,
               int64_t{4} * received * slot_.labels.value());
  }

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
