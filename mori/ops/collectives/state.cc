#include "mori/ops/collectives/state.h"

#include "mori/base/wire.h"
#include "mori/channel/call_text.h"
#include "mori/device/kernel_source.h"
#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/images.h"
#include "mori/ops/collectives/internode/kernels.h"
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
  const Sources traced = {
      {&kernels.reduce, SourceOf<TracedAllPairsReduceKernel>(kInternodeImages)},
      {&kernels.copy, SourceOf<TracedAllPairsCopyKernel>(kInternodeImages)},
      {&kernels.ll_all_reduce, SourceOf<TracedLlAllReduceKernel>(kInternodeImages)},
      {&kernels.ring, SourceOf<TracedRingKernel>(kInternodeImages)},
      {&kernels.doubling, SourceOf<TracedDoublingKernel>(kInternodeImages)},
      {&kernels.all_to_all, SourceOf<TracedAllToAllKernel>(kInternodeImages)}};
  const Sources across_nodes = {
      {&kernels.hierarchical, SourceOf<HierarchicalKernel>(kInternodeImages)},
      {&kernels.all_to_all, SourceOf<GatewayAllToAllKernel>(kInternodeImages)}};
  const Sources& one_node = communicator->needs_internode_kernels() ? traced : intranode;
  for (const auto& [kernel, source] : communicator->all_mapped() ? one_node : across_nodes) {
    MORI_ASSIGN_OR_RETURN(*kernel, device.Load(source));
  }
  MORI_ASSIGN_OR_RETURN(launcher, device.NewLauncher(options.blocks));
  return absl::OkStatus();
}

absl::Status State::SizeOneNode() {
  MORI_ASSIGN_OR_RETURN(sizing, Sizing::Create(communicator->device().info(), ranks(),
                                               options.blocks, options.workspace_bytes));
  layout = sizing.layout();
  options.workspace_bytes = sizing.workspace_bytes();
  return absl::OkStatus();
}

absl::Status State::SizeAcrossNodes() {
  const Topology topology = communicator->topology();
  Cluster cluster{ranks(), topology.nodes, ranks(), 0};
  for (int node = 0; node < topology.nodes; ++node) {
    cluster.smallest_node = Min(cluster.smallest_node, topology.SizeOf(node));
    cluster.largest_node = Max(cluster.largest_node, topology.SizeOf(node));
  }
  MORI_ASSIGN_OR_RETURN(const InternodeSizing sizes,
                        InternodeSizing::Create(communicator->device().info(), cluster,
                                                options.blocks, options.workspace_bytes));
  internode = {.sizing = sizes,
               .args = {.rails = sizes.rail_layout(),
                        .outboxes = sizes.outboxes(),
                        .nodes = topology.nodes,
                        .node = topology.node,
                        .node_size = topology.SizeOf(topology.node),
                        .index = topology.IndexOf(rank())},
               .tree = sizes.TreeOf(topology.node, /*one_shot=*/false),
               .one_shot = sizes.TreeOf(topology.node, /*one_shot=*/true)};
  layout = sizes.node_layout();
  options.workspace_bytes = sizes.workspace_bytes();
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

  MORI_RETURN_IF_ERROR(state->communicator->all_mapped() ? state->SizeOneNode()
                                                         : state->SizeAcrossNodes());
  MORI_ASSIGN_OR_RETURN(state->workspace, communicator.Allocate(state->options.workspace_bytes));
  communicator.state()->NoteOnlyFlags(state->workspace);
  state->region = state->workspace.region();
  return state;
}

SymmetricView State::AllocationOf(const void* data, int64_t bytes) const {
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
  grid.scratch_bytes += layout.scratch_bytes();
  MORI_RETURN_IF_ERROR(launcher->Launch(kernel, grid, args, stream));
  return communicator->Check();
}

}  // namespace mori::collectives
