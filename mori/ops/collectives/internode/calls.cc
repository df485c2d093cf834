#include "mori/ops/collectives/internode/calls.h"

#include "mori/ops/collectives/state.h"

namespace mori::collectives {
namespace {

template <class Args>
Args ArgsOf(const State& state, const ExchangeCall& call) {
  Args args{state.internode->args};
  args.call = call;
  return args;
}

absl::Status LaunchCut(const State& state, GatewayAllToAllArgs& args, GridAnd<AllToAllCut> launch,
                       StreamHandle stream) {
  state.Chose(args.call.context.call, Method::kHierarchical);
  args.cut = launch.cut;
  launch.grid.scratch_bytes = args.ScratchBytes() + GatewayAllToAllArgs::PairBytes(state.ranks());
  return state.Launch(state.kernels.all_to_all, launch.grid, &args, stream);
}

}  // namespace

absl::Status LaunchHierarchical(const State& state, const HierarchicalCall& call,
                                StreamHandle stream) {
  const Internode& internode = *state.internode;
  auto args = ArgsOf<HierarchicalArgs>(state, call.call);
  args.tree = call.one_shot ? internode.one_shot : internode.tree;
  args.reduces = call.reduction.has_value();
  args.reduction = call.reduction.value_or(Reduction());
  auto [grid, cut] =
      internode.sizing.CutHierarchical(call.pattern, call.bytes, args.reduces, args.tree.depth);
  args.cut = cut;
  args.input = {static_cast<char*>(const_cast<void*>(call.input)),
                call.pattern == Pattern::kAllGather ? 0 : cut.portion_bytes};
  args.output = {static_cast<char*>(call.output),
                 call.pattern == Pattern::kReduceScatter ? 0 : cut.portion_bytes};
  if (call.root >= 0) {
    const Topology topology = state.communicator->topology();
    args.root_node = topology.NodeOf(call.root);
    args.root_index = topology.IndexOf(call.root);
  }
  args.call.brief =
      call.pattern == Pattern::kTree && cut.message_bytes <= ExchangeLayout::kBriefBytes;
  grid.scratch_bytes = args.ScratchBytes() + args.ListBytes(grid.workers);
  state.Chose(call.call.context.call, Method::kHierarchical);
  return state.Launch(state.kernels.hierarchical, grid, &args, stream);
}

absl::Status LaunchGatewayAllToAll(const State& state, const ExchangeCall& call, const void* input,
                                   void* output, int64_t bytes, StreamHandle stream) {
  const InternodeSizing& sizing = state.internode->sizing;
  auto args = ArgsOf<GatewayAllToAllArgs>(state, call);
  args.input = static_cast<const char*>(input);
  args.output = static_cast<char*>(output);
  args.even_bytes = bytes;
  const int portions = sizing.cluster().largest_node;
  const int64_t longest =
      AllToAllCut::HeadBytes(portions) + portions * RoundUp(bytes, kMessageUnit);
  return LaunchCut(state, args, sizing.CutAllToAll(longest, /*even=*/true), stream);
}

absl::Status LaunchGatewayAllToAll(const State& state, const ExchangeCall& call, const void* input,
                                   std::span<const Range> sent, void* output,
                                   std::span<const Range> received, StreamHandle stream) {
  constexpr int kMaxSpans = GatewayAllToAllArgs::kMaxSpans;
  const InternodeSizing& sizing = state.internode->sizing;
  auto args = ArgsOf<GatewayAllToAllArgs>(state, call);
  args.input = static_cast<const char*>(input);
  args.output = static_cast<char*>(output);
  args.table = sizing.table();
  for (;; args.first += kMaxSpans) {
    for (int i = 0; i < Min(kMaxSpans, state.ranks() - args.first); ++i)
      args.spans[i] = {sent[args.first + i], received[args.first + i]};
    args.only_stores = args.first + kMaxSpans < state.ranks();
    if (!args.only_stores) break;
    MORI_RETURN_IF_ERROR(state.Launch(state.kernels.all_to_all, {.workers = 1}, &args, stream));
  }
  const Nodes& nodes = state.communicator->group().nodes();
  int64_t longest = 0;
  for (int node = 0; node < nodes.count(); ++node) {
    int64_t bytes = AllToAllCut::HeadBytes(static_cast<int>(nodes.RanksOf(node).size()));
    for (const int peer : nodes.RanksOf(node))
      bytes += peer == state.rank() ? 0 : RoundUp(sent[peer].size(), kMessageUnit);
    longest = Max(longest, bytes);
  }
  return LaunchCut(state, args, sizing.CutAllToAll(longest, /*even=*/false), stream);
}

}  // namespace mori::collectives
