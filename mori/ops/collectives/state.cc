#include "mori/ops/collectives/state.h"

#include "mori/base/wire.h"
#include "mori/channel/call_text.h"
#include "mori/device/kernel_source.h"
#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/images.h"
#include "mori/ops/collectives/internode_kernels.h"
#include "mori/ops/collectives/ll_all_reduce.h"
#include "mori/ops/collectives/ring.h"

namespace mori::collectives {

absl::Status State::Prepare() {
  Device& device = communicator->device();
  MORI_RETURN_IF_ERROR(CheckRange("blocks", options.blocks, 0, INT32_MAX));
  options.blocks = Sizing::OwnBlocks(options, device.info(), communicator->resident_blocks(),
                                     ranks(), communicator->all_mapped());
  using Sources = std::vector<std::pair<Kernel*, KernelSource>>;
  const Sources intranode = {{&kernels.reduce, SourceOf<AllPairsReduceKernel>(kImages)},
                             {&kernels.fast_sum, SourceOf<FastSumKernel>(kImages)},
                             {&kernels.copy, SourceOf<AllPairsCopyKernel>(kImages)},
                             {&kernels.ll_all_reduce, SourceOf<LlAllReduceKernel>(kImages)},
                             {&kernels.ring, SourceOf<RingKernel>(kImages)},
                             {&kernels.doubling, SourceOf<DoublingKernel>(kImages)},
                             {&kernels.all_to_all, SourceOf<AllToAllKernel>(kImages)}};
  const Sources internode = {
      {&kernels.reduce, SourceOf<InternodeAllPairsReduceKernel>(kInternodeImages)},
      {&kernels.copy, SourceOf<InternodeAllPairsCopyKernel>(kInternodeImages)},
      {&kernels.ll_all_reduce, SourceOf<InternodeLlAllReduceKernel>(kInternodeImages)},
      {&kernels.ring, SourceOf<InternodeRingKernel>(kInternodeImages)},
      {&kernels.doubling, SourceOf<InternodeDoublingKernel>(kInternodeImages)},
      {&kernels.all_to_all, SourceOf<InternodeAllToAllKernel>(kInternodeImages)},
      {&kernels.hierarchical_reduce, SourceOf<InternodeHierarchicalReduceKernel>(kInternodeImages)},
      {&kernels.hierarchical_copy, SourceOf<InternodeHierarchicalCopyKernel>(kInternodeImages)}};
  for (const auto& [kernel, source] :
       communicator->needs_internode_kernels() ? internode : intranode) {
    MORI_ASSIGN_OR_RETURN(*kernel, device.Load(source));
  }
  MORI_ASSIGN_OR_RETURN(launcher, device.NewLauncher(options.blocks));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<State>> State::Create(Communicator& communicator,
                                                     const CollectivesOptions& options) {
  auto state = std::make_shared<State>();
  state->communicator = communicator.state();
  state->options = options;
  MORI_RETURN_IF_ERROR(communicator.Check());
  const absl::Status prepared = state->Prepare();
  int& blocks = state->options.blocks;
  // This round also keeps any rank from launching before all have loaded the kernels.
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> budgets,
                        state->communicator->group().AllGather(
                            "creating collectives", {{"workspace_bytes", options.workspace_bytes}},
                            prepared, {WireWriter().Int(blocks).Take()}));
  for (const Payload& budget : budgets)
    blocks = std::clamp(WireReader(budget.bytes).Int(1, INT32_MAX), 1, blocks);

  MORI_ASSIGN_OR_RETURN(state->sizing,
                        Sizing::Create(communicator.device().info(), state->ranks(), blocks,
                                       options.workspace_bytes, state->communicator->all_mapped()));
  state->options.workspace_bytes = state->sizing.workspace_bytes();
  MORI_ASSIGN_OR_RETURN(state->workspace, communicator.Allocate(state->options.workspace_bytes));
  communicator.state()->NoteOnlyFlags(state->workspace);
  state->region = state->workspace.region();
  const int nodes = state->communicator->group().nodes().count();
  state->has_hierarchy = nodes > 1 && nodes < state->ranks() &&
                         PlaceBytes(state->sizing.layout(), state->communicator->topology()) > 0;
  return state;
}

SymmetricView State::AllocationOf(const void* data, int64_t bytes) const {
  if (!communicator->all_mapped()) return {};
  const SymmetricView view =
      communicator->catalog().Containing(data, bytes, Catalog::kAllocations).view();
  return view.region.key + view.bytes <= ExchangeLayout::kPayloadMask ? view : SymmetricView{};
}

void State::LogChoice(CallName call, Method method) const {
  static constexpr const char* kMethods[] = {
      "between all pairs of ranks", "between all pairs of ranks, on the fast path",
      "within each node and between gateways", "as LL packets", "in steps through the workspace"};
  Log(LogLevel::kInfo, {rank(), communicator->device().name()},
      absl::StrCat(CallText(call), " goes ", kMethods[static_cast<int>(method)], ", with up to ",
                   options.blocks, options.blocks == 1 ? " block" : " blocks"));
}

absl::Status State::Launch(Kernel kernel, Grid grid, const void* args, StreamHandle stream) const {
  MORI_RETURN_IF_ERROR(communicator->Check());
  grid.scratch_bytes += sizing.layout().scratch_bytes();
  MORI_RETURN_IF_ERROR(launcher->Launch(kernel, grid, args, stream));
  return communicator->Check();
}

}  // namespace mori::collectives
