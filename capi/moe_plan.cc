// A MoE plan's set-up, and what can be asked of it. Its calls are in moe_calls.cc.
#include "capi/moe_plan.h"

using mori::DType;
using mori::MoeLayout;
using mori::MoeOptions;
using mori::MoePlan;
using mori::capi::Call;
using mori::capi::Give;

namespace {

absl::StatusOr<MoeOptions> OptionsOf(const mori_moe_options* options) {
  MORI_ASSIGN_OR_RETURN(const mori_moe_options given, mori::capi::Read("options", options));
  MORI_ASSIGN_OR_RETURN(const DType dtype, mori::capi::DTypeOf("dtype", given.dtype));
  MORI_ASSIGN_OR_RETURN(const DType combine_dtype,
                        mori::capi::DTypeOr("combine_dtype", given.combine_dtype, {}));
  MORI_RETURN_IF_ERROR(mori::CheckRange("layout", given.layout, 0, MORI_MOE_LAYOUT_EXPERT));
  MORI_RETURN_IF_ERROR(mori::capi::CheckFlags(
      given.flags, MORI_MOE_SPLIT | MORI_MOE_ZERO_PADDING | MORI_MOE_MERGE_REPEATS));
  return MoeOptions{
      .num_experts = given.num_experts,
      .top_k = given.top_k,
      .max_tokens = given.max_tokens,
      .hidden = given.hidden,
      .dtype = dtype,
      .combine_dtype = combine_dtype,
      .scale_bytes = given.scale_bytes,
      .slots = given.slots == 0 ? 1 : given.slots,
      .blocks = given.blocks,
      .layout = given.layout == MORI_MOE_LAYOUT_EXPERT ? MoeLayout::kExpert : MoeLayout::kToken,
      .local_experts = given.local_experts,
      .max_received = given.max_received,
      .split = (given.flags & MORI_MOE_SPLIT) != 0,
      .alignment = given.alignment,
      .expert_capacity = given.expert_capacity,
      .zero_padding = (given.flags & MORI_MOE_ZERO_PADDING) != 0,
      .merge_repeats = (given.flags & MORI_MOE_MERGE_REPEATS) != 0};
}

mori_status With(mori_moe* moe, absl::FunctionRef<absl::Status(const MoePlan&)> work) {
  return Call([&] {
    MORI_REQUIRE(moe);
    return work(moe->plan);
  });
}

}  // namespace

mori_status mori_moe_create(mori_comm* comm, const mori_moe_options* options, mori_moe** moe) {
  return mori::capi::CallOnHosts(comm, [&] {
    MORI_REQUIRE(moe);
    MORI_ASSIGN_OR_RETURN(const MoeOptions own, OptionsOf(options));
    mori::Communicator& communicator = comm->communicator;
    MORI_ASSIGN_OR_RETURN(MoePlan plan, MoePlan::Create(communicator, own));
    std::deque<mori::capi::SlotCalls> slots(plan.options().slots);
    *moe =
        new mori_moe{std::move(plan), communicator.state(), communicator.size(), std::move(slots)};
    return absl::OkStatus();
  });
}

mori_status mori_moe_destroy(mori_moe* moe) { return mori::capi::Destroy(moe); }

mori_status mori_moe_get_options(mori_moe* moe, mori_moe_options* options) {
  return With(moe, [&](const MoePlan& plan) {
    const MoeOptions& own = plan.options();
    return mori::capi::Write(
        "options",
        {.num_experts = own.num_experts,
         .top_k = own.top_k,
         .max_tokens = own.max_tokens,
         .hidden = own.hidden,
         .dtype = static_cast<mori_dtype>(own.dtype),
         .combine_dtype = static_cast<mori_dtype>(own.combine_dtype),
         .scale_bytes = own.scale_bytes,
         .slots = own.slots,
         .blocks = own.blocks,
         .layout =
             own.layout == MoeLayout::kExpert ? MORI_MOE_LAYOUT_EXPERT : MORI_MOE_LAYOUT_TOKEN,
         .local_experts = own.local_experts,
         .max_received = own.max_received,
         .alignment = own.alignment,
         .expert_capacity = own.expert_capacity,
         .flags = static_cast<uint64_t>((own.split ? MORI_MOE_SPLIT : 0) |
                                        (own.zero_padding ? MORI_MOE_ZERO_PADDING : 0) |
                                        (own.merge_repeats ? MORI_MOE_MERGE_REPEATS : 0))},
        options);
  });
}

mori_status mori_moe_slot_bytes(const mori_moe_options* options, int32_t ranks, int64_t* bytes) {
  return mori_moe_slot_bytes_on_nodes(options, ranks, 0, bytes);
}

mori_status mori_moe_slot_bytes_on_nodes(const mori_moe_options* options, int32_t ranks,
                                         int32_t ranks_per_node, int64_t* bytes) {
  return Call([&] {
    MORI_ASSIGN_OR_RETURN(const MoeOptions own, OptionsOf(options));
    MORI_ASSIGN_OR_RETURN(const int64_t each, MoePlan::SlotBytes(own, ranks, ranks_per_node));
    return Give("bytes", bytes, each);
  });
}

mori_status mori_moe_route_bytes(mori_moe* moe, int64_t tokens, int64_t* bytes) {
  return With(moe, [&](const MoePlan& plan) {
    MORI_RETURN_IF_ERROR(mori::CheckRange("tokens", tokens, 0, plan.options().max_tokens));
    return Give("bytes", bytes, plan.RouteBytes(tokens));
  });
}

mori_status mori_moe_placement_bytes(mori_moe* moe, int64_t* bytes) {
  return With(moe,
              [&](const MoePlan& plan) { return Give("bytes", bytes, plan.PlacementBytes()); });
}

mori_status mori_moe_experts_of(mori_moe* moe, int32_t rank, int32_t* begin, int32_t* end) {
  return With(moe, [&](const MoePlan& plan) {
    MORI_REQUIRE(end);
    MORI_RETURN_IF_ERROR(mori::CheckRange("rank", rank, 0, moe->ranks - 1));
    MORI_RETURN_IF_ERROR(Give("begin", begin, plan.ExpertsOf(rank).begin));
    return Give("end", end, plan.ExpertsOf(rank).end);
  });
}

mori_status mori_moe_write_placement(mori_moe* moe, const int32_t* experts, int64_t length,
                                     mori_buffer placement, void* stream) {
  return mori::capi::CallOn("moe", moe, [&] {
    MORI_REQUIRE(experts);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    const int64_t each = moe->plan.options().local_experts;
    if (length != moe->ranks * each) {
      return mori::InvalidArgument("experts has ", length, " entries, but must have ", each,
                                   " for each of ", moe->ranks, " ranks");
    }
    std::vector<std::vector<int>> lists;
    for (int64_t at = 0; at < length; at += each)
      lists.emplace_back(experts + at, experts + at + each);
    return moe->plan.WritePlacement(lists, {placement.data, placement.bytes}, stream);
  });
}

mori_status mori_moe_get_received(mori_moe* moe, int32_t slot, mori_moe_received* received) {
  return With(moe, [&](const MoePlan& plan) {
    MORI_RETURN_IF_ERROR(moe->CheckSlot(slot));
    const MoeOptions& options = plan.options();
    const mori::Received views = plan.Views(slot);
    mori_moe_received own{.capacity = views.capacity,
                          .count = {views.count},
                          .tokens = {views.tokens},
                          .scales = {views.scales},
                          .expert_ids = {views.expert_ids},
                          .weights = {views.weights},
                          .source_ranks = {views.source_ranks},
                          .source_indices = {views.source_indices},
                          .expert_counts = {views.expert_counts},
                          .expert_offsets = {views.expert_offsets}};
    const mori::capi::RowBytes widest{options.hidden * SizeOf(options.dtype), options.scale_bytes};
    for (const auto& array : mori::capi::ArraysOf(options, own.capacity, widest)) {
      if ((own.*array.member).data != nullptr) (own.*array.member).bytes = array.bytes;
    }
    return mori::capi::Write("received", own, received);
  });
}

mori_status mori_moe_combine_buffer(mori_moe* moe, int32_t slot, mori_buffer* buffer) {
  return With(moe, [&](const MoePlan& plan) {
    MORI_RETURN_IF_ERROR(moe->CheckSlot(slot));
    const int64_t row = plan.options().hidden * SizeOf(plan.options().combine_dtype);
    return Give("buffer", buffer, {plan.CombineBuffer(slot), plan.capacity() * row});
  });
}
