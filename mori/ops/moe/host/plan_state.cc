#include "mori/ops/moe/host/plan_state.h"

#include "mori/base/dtype_name.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/channel/call_text.h"
#include "mori/device/kernel_source.h"
#include "mori/ops/moe/dispatch/copy_out.h"
#include "mori/ops/moe/host/images.h"
#include "mori/ops/moe/internode/kernels.h"
#include "mori/ops/moe/traced_kernels.h"

namespace mori::moe {
namespace {

// The options that all ranks must share. Those that other defaults follow from come first, so that
// an error names the one that was set.
std::vector<Group::Field> SharedFields(const MoeOptions& options) {
  const auto yes = [](bool value) { return value ? "true" : "false"; };
  return {{"num_experts", options.num_experts},
          {"top_k", options.top_k},
          {"max_tokens", options.max_tokens},
          {"hidden", options.hidden},
          {"dtype", DTypeName(options.dtype)},
          {"combine_dtype", DTypeName(options.combine_dtype)},
          {"scale_bytes", options.scale_bytes},
          {"slots", options.slots},
          {"layout", options.layout == MoeLayout::kExpert ? "expert" : "token"},
          {"local_experts", options.local_experts},
          {"split", yes(options.split)},
          {"alignment", options.alignment},
          {"expert_capacity", options.expert_capacity},
          {"zero_padding", yes(options.zero_padding)},
          {"merge_repeats", yes(options.merge_repeats)},
          {"max_received", options.max_received}};
}

template <class UsualKernel, class TracedKernel>
KernelSource SourceFor(bool traced) {
  return traced ? SourceOf<TracedKernel>(kTracedImages) : SourceOf<UsualKernel>(kImages);
}

}  // namespace

absl::Status PlanState::LoadKernels() {
  using Sources = std::vector<std::pair<Kernel*, KernelSource>>;
  const bool traced = communicator->needs_internode_kernels();
  const Sources across_nodes = {
      {&kernels.internode_dispatch, SourceOf<InternodeDispatchKernel>(kInternodeImages)},
      {&kernels.internode_combine, SourceOf<InternodeCombineKernel>(kInternodeImages)}};
  const Sources on_one_node = {
      {&kernels.general.whole, SourceFor<DispatchKernel, TracedDispatchKernel>(traced)},
      {&kernels.general.send, SourceFor<SendKernel, TracedSendKernel>(traced)},
      {&kernels.general.receive, SourceFor<ReceiveKernel, TracedReceiveKernel>(traced)},
      {&kernels.fast.whole, SourceOf<FastDispatchKernel>(kImages)},
      {&kernels.fast.send, SourceOf<FastSendKernel>(kImages)},
      {&kernels.fast.receive, SourceOf<FastReceiveKernel>(kImages)},
      {&kernels.fast_combine, SourceOf<FastCombineKernel>(kImages)},
      {&kernels.stage, SourceFor<CombineStageKernel, TracedCombineStageKernel>(traced)},
      {&kernels.combine, SourceFor<CombineKernel, TracedCombineKernel>(traced)},
      {&kernels.combine_receive,
       SourceFor<CombineReceiveKernel, TracedCombineReceiveKernel>(traced)}};
  Device& device = communicator->device();
  for (const auto& [kernel, source] : internode() ? across_nodes : on_one_node) {
    MORI_ASSIGN_OR_RETURN(*kernel, device.Load(source));
  }
  MORI_ASSIGN_OR_RETURN(kernels.copy_out, device.Load(SourceOf<CopyOutKernel>(kImages)));
  return absl::OkStatus();
}

absl::Status PlanState::Prepare() {
  Device& device = communicator->device();
  MORI_ASSIGN_OR_RETURN(
      options.blocks,
      ChooseBlocks(options, device.info(), communicator->resident_blocks(), !internode()));
  node_shape = NodeShape::Of(communicator->topology());
  layout = LayOutSlot(options, ranks(), node_shape);
  expert_map = {.runs = EvenRuns(options.num_experts, ranks()),
                .shape = Signature(options.num_experts, ranks(), options.local_experts),
                .local_experts = Divisor(options.local_experts)};
  MORI_RETURN_IF_ERROR(LoadKernels());
  MORI_ASSIGN_OR_RETURN(const std::string token, RandomToken());
  slots.resize(options.slots);
  for (int index = 0; SlotState& state : slots) {
    MORI_ASSIGN_OR_RETURN(state.launcher, device.NewLauncher(options.blocks));
    state.slot = {.context = communicator->context(),
                  .areas = layout.areas,
                  .bins = BinsOf(options, ranks()),
                  .plan_id = std::hash<std::string>()(token),
                  .index = index++,
                  .top_k = options.top_k,
                  .by_top_k = Divisor(options.top_k),
                  .labels = Divisor(LabelsOf(options)),
                  .capacity = static_cast<int32_t>(options.max_received)};
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<PlanState>> PlanState::Create(Communicator& communicator,
                                                             const MoeOptions& options) {
  auto plan = std::make_shared<PlanState>();
  plan->communicator = communicator.state();
  MORI_ASSIGN_OR_RETURN(plan->options, CompleteOptions(options, communicator.size()));
  MORI_RETURN_IF_ERROR(communicator.Check());
  const absl::Status prepared = plan->Prepare();
  // This round also keeps any rank from launching before all have loaded the kernels.
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> budgets,
                        plan->communicator->group().AllGather(
                            "creating a MoE plan", SharedFields(plan->options), prepared,
                            {WireWriter().Int(plan->options.blocks).Take()}));
  int most_blocks = 1;
  for (const Payload& budget : budgets)
    most_blocks = Max(most_blocks, WireReader(budget.bytes).Int(1, kMaxBlocks));
  // A whole call's blocks report that they have started, so that the next kernel can start early.
  // That is worth it only while one block can poll for all at once, and AMD's kernels do not start
  // early.
  const bool reports_starts = most_blocks * communicator.size() <= 256 &&
                              communicator.device().info().kind != DeviceKind::kHip;
  plan->layout.whole_calls.LimitBlockWords(reports_starts ? most_blocks : 0);
  plan->layout.split_dispatches.LimitBlockWords(most_blocks);
  plan->layout.split_combines.LimitBlockWords(most_blocks);

  MORI_ASSIGN_OR_RETURN(plan->memory, communicator.Allocate(plan->layout.bytes * options.slots));
  plan->communicator->NoteOnlyFlags(plan->memory);
  for (SlotState& state : plan->slots) {
    state.slot.handshake = plan->layout.whole_calls;
    state.slot.region = plan->memory.region().From(state.slot.index * plan->layout.bytes);
  }
  const MoeOptions& own = plan->options;
  plan->LogInfo(absl::StrCat("made a MoE plan in the ",
                             own.layout == MoeLayout::kExpert ? "expert" : "token", " layout, for ",
                             own.num_experts, " experts, top-", own.top_k, " and ", own.max_tokens,
                             " tokens of ", own.hidden, " ", DTypeName(own.dtype), ". It takes ",
                             plan->layout.bytes * own.slots, " bytes and up to ", own.blocks,
                             own.blocks == 1 ? " block" : " blocks", ", and rows go through ",
                             plan->internode() ? "a gateway on each other node" : "mapped memory"));
  return plan;
}

void PlanState::LogInfo(absl::string_view message) const {
  Log(LogLevel::kInfo, {communicator->context().rank, communicator->device().name()}, message);
}

void PlanState::LogChoice(Operation operation, bool fast) const {
  LogInfo(absl::StrCat(OperationName(CallName(operation)), " takes the ",
                       fast ? "fast path" : "general kernel"));
}

absl::StatusOr<SlotState*> PlanState::Start(const MoeCall& call, CallPart part) {
  MORI_RETURN_IF_ERROR(CheckRange("slot", call.slot, 0, options.slots - 1));
  if (part == CallPart::kSend && !options.split) {
    return InvalidArgument("a send needs a plan that was made with the option `split`");
  }
  if (std::holds_alternative<std::monostate>(slots[call.slot].pending)) return &slots[call.slot];
  return OutOfTurn(call.slot);
}

absl::Status PlanState::OutOfTurn(int slot) const {
  // A caller skips the receive of a send that failed, and should go on hearing why.
  MORI_RETURN_IF_ERROR(communicator->Check());
  const auto& pending = slots[slot].pending;
  if (std::holds_alternative<std::monostate>(pending)) {
    return InvalidArgument("slot ", slot, " has sent nothing that it could receive");
  }
  return InvalidArgument("the next call on slot ", slot, " must be the receive of its ",
                         std::holds_alternative<DispatchArgs>(pending) ? "dispatch" : "combine");
}

}  // namespace mori::moe
