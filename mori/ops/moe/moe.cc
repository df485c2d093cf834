#include "mori/ops/moe/moe.h"

#include <algorithm>
#include <vector>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/comm/state.h"
#include "mori/device/retire.h"
#include "mori/ops/moe/arguments.h"
#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/copies.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/images.h"
#include "mori/ops/moe/sizing.h"

namespace mori {
namespace {

using moe::Slot;

// What ranks must agree on in a call, mixed into a word.
uint32_t Signature(std::initializer_list<int64_t> parts) {
  uint64_t hash = 0;
  for (const int64_t part : parts) {
    hash = (hash + part + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  }
  return static_cast<uint32_t>(hash);
}

template <class Args>
Grid GridOf(const Args& args, int64_t written_bytes) {
  return {moe::TeamsOf(args.split), moe::ScratchBytes(args), written_bytes, args.split.workers};
}

Received ViewsOf(const Slot& slot) {
  const moe::SlotLayout& layout = slot.layout;
  const int rank = slot.context.rank;
  return {.capacity = slot.capacity,
          .count = &slot.region.At<moe::SlotCounts>(rank, layout.counts)->received,
          .tokens = slot.region.At(rank, layout.tokens),
          .scales = slot.region.At(rank, layout.scales),
          .expert_ids = slot.region.At<int32_t>(rank, layout.expert_ids),
          .weights = slot.region.At<float>(rank, layout.weights),
          .source_ranks = slot.region.At<int32_t>(rank, layout.source_ranks),
          .source_indices = slot.region.At<int32_t>(rank, layout.source_indices)};
}

moe::KeepKernel::Args KeepArgs(const Slot& slot, const moe::DispatchArgs& sent,
                               const Received& out) {
  const moe::SlotLayout& layout = slot.layout;
  return {.slot = slot,
          .arrays = {{out.tokens, layout.tokens, sent.split.row_bytes},
                     {out.scales, layout.scales, sent.scale_bytes},
                     {out.expert_ids, layout.expert_ids, int64_t{4} * slot.top_k},
                     {out.weights, layout.weights, int64_t{4} * slot.top_k},
                     {out.source_ranks, layout.source_ranks, 4},
                     {out.source_indices, layout.source_indices, 4}},
          .expert_ids = out.expert_ids,
          .count = out.count,
          .capacity = out.capacity};
}

}  // namespace

struct MoePlan::State {
  // What needs no other rank.
  absl::Status Prepare();
  void DescribeSlots();

  int ranks() const { return communicator->context().size; }
  int workers() const { return communicator->device().info().workers_per_team; }
  // About what a rank sends, and so what it receives, when it has `tokens` tokens.
  int64_t Copies(int64_t tokens) const { return tokens * Min(options.top_k, ranks()); }

  absl::Status Launch(const MoeCall& call, Kernel kernel, const Grid& grid, const void* args) {
    return launchers[call.slot]->Launch(kernel, grid, args, call.stream);
  }

  std::shared_ptr<CommunicatorState> communicator;
  MoeOptions options;
  moe::Placement placement;
  uint64_t id = 0;
  Kernel dispatch;
  Kernel combine;
  Kernel stage;
  Kernel keep;
  SymmetricMemory memory;
  std::vector<Slot> slots;
  std::vector<std::unique_ptr<Launcher>> launchers;
};

absl::Status MoePlan::State::Prepare() {
  Device& device = communicator->device();
  placement = moe::Placement(options.num_experts, ranks());
  MORI_ASSIGN_OR_RETURN(options.blocks,
                        moe::ChooseBlocks(options, device.info(), communicator->resident_teams()));
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  id = std::hash<std::string>()(token);
  MORI_ASSIGN_OR_RETURN(dispatch, device.Load(SourceOf<moe::DispatchKernel>(moe::kImages)));
  MORI_ASSIGN_OR_RETURN(combine, device.Load(SourceOf<moe::CombineKernel>(moe::kImages)));
  MORI_ASSIGN_OR_RETURN(stage, device.Load(SourceOf<moe::StageKernel>(moe::kImages)));
  MORI_ASSIGN_OR_RETURN(keep, device.Load(SourceOf<moe::KeepKernel>(moe::kImages)));
  launchers.resize(options.slots);
  for (std::unique_ptr<Launcher>& launcher : launchers) {
    MORI_ASSIGN_OR_RETURN(launcher, device.NewLauncher(options.blocks));
  }
  return absl::OkStatus();
}

void MoePlan::State::DescribeSlots() {
  const moe::SlotLayout layout = moe::LayOutSlot(options, ranks());
  for (int index = 0; index < options.slots; ++index) {
    slots.push_back(
        {.context = communicator->context(),
         .region = {memory.region().At(0, index * layout.bytes), memory.region().stride},
         .layout = layout,
         .plan_id = id,
         .index = index,
         .top_k = options.top_k,
         .by_top_k = Divisor(options.top_k),
         .capacity = static_cast<int32_t>(options.max_tokens * ranks())});
  }
}

absl::StatusOr<MoePlan> MoePlan::Create(Communicator& communicator, const MoeOptions& options) {
  const auto state = std::make_shared<State>();
  state->communicator = communicator.state();
  MORI_ASSIGN_OR_RETURN(state->options, moe::CompleteOptions(options, communicator.size()));
  MORI_RETURN_IF_ERROR(communicator.Check());
  const MoeOptions& complete = state->options;
  const std::vector<Group::Field> fields = {
      {"num_experts", complete.num_experts}, {"top_k", complete.top_k},
      {"max_tokens", complete.max_tokens},   {"hidden", complete.hidden},
      {"dtype", DTypeName(complete.dtype)},  {"combine_dtype", DTypeName(complete.combine_dtype)},
      {"scale_bytes", complete.scale_bytes}, {"slots", complete.slots}};
  // This round also keeps any rank from launching before all have loaded the kernels.
  MORI_RETURN_IF_ERROR(communicator.state()
                           ->group()
                           .AllGather("creating a MoE plan", fields, state->Prepare())
                           .status());
  const int64_t slot_bytes = moe::LayOutSlot(complete, communicator.size()).bytes;
  MORI_ASSIGN_OR_RETURN(state->memory, communicator.Allocate(slot_bytes * complete.slots));
  state->DescribeSlots();
  return MoePlan(state);
}

absl::StatusOr<int64_t> MoePlan::SlotBytes(const MoeOptions& options, int ranks) {
  MORI_ASSIGN_OR_RETURN(const MoeOptions complete, moe::CompleteOptions(options, ranks));
  return moe::LayOutSlot(complete, ranks).bytes;
}

MoePlan::~MoePlan() {
  if (state_ == nullptr || state_->communicator->AbandonIfForked(state_)) return;
  Retire([state = std::move(state_)] {
    return std::ranges::all_of(state->launchers, &Launcher::Idle);
  });
}

const MoeOptions& MoePlan::options() const { return state_->options; }

int64_t MoePlan::capacity() const { return state_->slots[0].capacity; }

ExpertRange MoePlan::ExpertsOf(int rank) const {
  if (rank < 0 || rank >= state_->ranks()) return {};
  return {state_->placement.FirstExpert(rank), state_->placement.FirstExpert(rank + 1)};
}

int64_t MoePlan::RouteBytes(int64_t tokens) const {
  return moe::RouteBytes(std::clamp<int64_t>(tokens, 0, options().max_tokens), options().top_k,
                         state_->ranks());
}

void* MoePlan::CombineBuffer(int slot) const {
  if (slot < 0 || slot >= options().slots) return nullptr;
  const Slot& chosen = state_->slots[slot];
  return chosen.region.At(chosen.context.rank, chosen.layout.expert_output);
}

absl::StatusOr<Received> MoePlan::Dispatch(const DispatchInput& input, Route route,
                                           const MoeCall& call, const Received* out) {
  State& plan = *state_;
  MORI_RETURN_IF_ERROR(CheckRange("slot", call.slot, 0, plan.options.slots - 1));
  const Slot& slot = plan.slots[call.slot];
  MORI_RETURN_IF_ERROR(moe::CheckDispatch(plan.options, slot, input, route, out));

  const Rows& tokens = input.tokens;
  const int64_t row_bytes = tokens.hidden * SizeOf(tokens.dtype);
  const moe::DispatchArgs args{
      .slot = slot,
      .routing = {{input.expert_ids, input.id_dtype == DType::kInt64},
                  plan.placement,
                  moe::TileWords(tokens.count, plan.ranks())},
      .split = moe::SplitRows({tokens.count, row_bytes, plan.options.blocks, plan.workers(), 2}),
      .route = moe::RouteView::At(route.data, plan.ranks()),
      .tokens = static_cast<const char*>(tokens.data),
      .scales = static_cast<const char*>(input.scales),
      .weights = input.weights,
      .scale_bytes = input.scale_bytes,
      .signature =
          Signature({1, tokens.hidden, static_cast<int>(tokens.dtype), input.scale_bytes})};
  const Grid grid = GridOf(args, plan.Copies(tokens.count) * row_bytes);
  // Launched even on a failed communicator, where it sets the count to zero.
  MORI_RETURN_IF_ERROR(plan.Launch(call, plan.dispatch, grid, &args));
  if (out != nullptr) {
    const moe::KeepKernel::Args keep = KeepArgs(slot, args, *out);
    MORI_RETURN_IF_ERROR(
        plan.Launch(call, plan.keep, {plan.options.blocks, 0, grid.written_bytes}, &keep));
  }
  MORI_RETURN_IF_ERROR(plan.communicator->Check());
  return out != nullptr ? *out : ViewsOf(slot);
}

absl::Status MoePlan::Combine(Rows expert_output, Route route, MutableRows out,
                              const MoeCall& call) {
  State& plan = *state_;
  MORI_RETURN_IF_ERROR(CheckRange("slot", call.slot, 0, plan.options.slots - 1));
  const Slot& slot = plan.slots[call.slot];
  MORI_RETURN_IF_ERROR(moe::CheckCombine(plan.options, slot, expert_output, route, out));

  const int64_t row_bytes = out.hidden * SizeOf(out.dtype);
  const moe::ExpertOutput output{
      moe::RouteView::At(route.data, plan.ranks()), static_cast<const char*>(expert_output.data),
      Min<int64_t>(expert_output.count, slot.capacity), static_cast<int32_t>(out.count)};
  if (expert_output.data != CombineBuffer(call.slot) && plan.ranks() > 1) {
    const moe::StageKernel::Args stage{slot, output, row_bytes};
    MORI_RETURN_IF_ERROR(plan.Launch(
        call, plan.stage, {plan.options.blocks, 0, plan.Copies(out.count) * row_bytes}, &stage));
  }
  const moe::CombineArgs args{
      .slot = slot,
      .output = output,
      .split = moe::SplitRows({out.count, row_bytes, plan.options.blocks, plan.workers(), 0}),
      .out = static_cast<char*>(out.data),
      .dtype = out.dtype,
      .signature = Signature({2, out.hidden, static_cast<int>(out.dtype)})};
  MORI_RETURN_IF_ERROR(plan.Launch(call, plan.combine, GridOf(args, out.count * row_bytes), &args));
  return plan.communicator->Check();
}

}  // namespace mori
