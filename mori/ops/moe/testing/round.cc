#include "mori/ops/moe/testing/round.h"

#include <algorithm>

#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/copies.h"
#include "mori/ops/moe/dispatch.h"
#include "tests/support/lane_device.h"
#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr uint8_t kPoison = 0xa5;

const bool kAdded =
    AddLaneKernels<moe::DispatchKernel, moe::CombineKernel, moe::StageKernel, moe::KeepKernel>();

}  // namespace

template <class T>
void Round::Add(const std::string& name, const std::vector<T>& contents, bool is_output,
                int64_t room, int shift) {
  const auto bytes = std::as_bytes(std::span(contents));
  const Area area{RoundUp<int64_t>(std::ssize(after_) + 16, 64) + (style_.misaligned ? shift : 0),
                  std::max<int64_t>(room, std::ssize(bytes))};
  areas_[name] = area;
  before_.resize(area.offset + area.bytes + 16, kPoison);
  after_.resize(before_.size(), kPoison);
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&after_[area.offset]));
  if (!is_output) std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&before_[area.offset]));
}

template <class T>
T* Round::At(const std::string& name) const {
  const Area& area = areas_.at(name);
  return area.bytes == 0 ? nullptr : reinterpret_cast<T*>(block_ + area.offset);
}

Round::Round(Rank& rank, MoePlan& plan, const MoeOptions& shape, const Routing& routing,
             uint64_t seed, const RoundStyle& style)
    : rank_(&rank), plan_(&plan), shape_(shape), style_(style) {
  Exchange data = Expect(shape, routing, rank.rank(), seed);
  tokens_ = data.tokens;
  rows_ = style.fixed_layout ? plan.capacity() : data.received;
  const int in = SizeOf(shape.dtype);
  const int back = SizeOf(shape.combine_dtype);
  Add("tokens", data.rows, false, 0, in);
  Add("scales", data.scales, false, 0, 1);
  Add("weights", data.weights, false);
  if (style.id_dtype == DType::kInt64) {
    Add("ids", data.ids, false);
  } else {
    Add("ids", std::vector<int32_t>(data.ids.begin(), data.ids.end()), false);
  }
  Add("route", Bytes(), true, plan.RouteBytes(tokens_));
  Add("expert output", data.expert_output, false, rows_ * shape.hidden * back, back);

  Add("count", std::vector{data.received}, true);
  Add("received tokens", data.received_rows, true, rows_ * shape.hidden * in, in);
  Add("received scales", data.received_scales, true, rows_ * shape.scale_bytes, 1);
  Add("received weights", data.received_weights, true, rows_ * shape.top_k * 4);
  data.received_ids.resize((style.keep ? rows_ : plan.capacity()) * shape.top_k, -1);
  Add("received ids", data.received_ids, true);
  Add("source ranks", data.source_ranks, true, rows_ * 4);
  Add("source indices", data.source_indices, true, rows_ * 4);
  Add("combined", data.combined, true, 0, back);
  block_ = rank.Upload(before_);
}

DispatchInput Round::input() const {
  return {.tokens = {At("tokens"), tokens_, shape_.hidden, shape_.dtype},
          .expert_ids = At("ids"),
          .id_dtype = style_.id_dtype,
          .weights = At<float>("weights"),
          .scales = At("scales"),
          .scale_bytes = shape_.scale_bytes};
}

Route Round::route() const { return {At("route"), areas_.at("route").bytes}; }

Received Round::kept() const {
  return {.capacity = rows_,
          .count = At<int32_t>("count"),
          .tokens = At("received tokens"),
          .scales = At("received scales"),
          .expert_ids = At<int32_t>("received ids"),
          .weights = At<float>("received weights"),
          .source_ranks = At<int32_t>("source ranks"),
          .source_indices = At<int32_t>("source indices")};
}

Rows Round::expert_output() const {
  return {At("expert output"), rows_, shape_.hidden, shape_.combine_dtype};
}

MutableRows Round::out() const {
  return {At("combined"), tokens_, shape_.hidden, shape_.combine_dtype};
}

absl::Status Round::Dispatch() {
  const Received own = kept();
  MORI_ASSIGN_OR_RETURN(const Received got,
                        plan_->Dispatch(input(), route(), call(), style_.keep ? &own : nullptr));
  if (style_.keep) return absl::OkStatus();
  const std::pair<const char*, const void*> views[] = {{"count", got.count},
                                                       {"received tokens", got.tokens},
                                                       {"received scales", got.scales},
                                                       {"received weights", got.weights},
                                                       {"received ids", got.expert_ids},
                                                       {"source ranks", got.source_ranks},
                                                       {"source indices", got.source_indices}};
  for (const auto& [name, view] : views) {
    MORI_RETURN_IF_ERROR(rank_->SlowCopy(At(name), view, areas_.at(name).bytes, {}, style_.slot));
  }
  return absl::OkStatus();
}

absl::Status Round::Combine() {
  Rows rows = expert_output();
  if (!style_.ordinary) rows.data = plan_->CombineBuffer(style_.slot);
  MORI_RETURN_IF_ERROR(rank_->SlowCopy(plan_->CombineBuffer(style_.slot), At("expert output"),
                                       style_.ordinary ? 0 : areas_.at("expert output").bytes,
                                       style_.expert_time, style_.slot));
  return plan_->Combine(rows, route(), out(), call());
}

absl::Status Round::Run() {
  MORI_RETURN_IF_ERROR(Dispatch());
  return Combine();
}

absl::Status Round::RunAs(const Round& frame, const Graph& graph) {
  if (frame.after_.size() != after_.size()) return InvalidArgument("the layouts differ");
  MORI_RETURN_IF_ERROR(
      rank_->SlowCopy(frame.block_, block_, std::ssize(after_), style_.expert_time));
  MORI_RETURN_IF_ERROR(graph(rank_->stream()));
  return rank_->SlowCopy(block_, frame.block_, std::ssize(after_));
}

void Round::Check() {
  ASSERT_OK(rank_->Finish());
  Bytes actual = rank_->Read(block_, std::ssize(after_));
  const Area& route = areas_.at("route");
  std::fill_n(&actual[route.offset], route.bytes,
              kPoison);  // its contents are the library's affair
  if (actual == after_) return;
  const int64_t at = std::ranges::mismatch(actual, after_).in1 - actual.begin();
  for (const auto& [name, area] : areas_) {
    if (at < area.offset - 16 || at >= area.offset + area.bytes + 16) continue;
    FAIL() << "byte " << at - area.offset << " of the " << area.bytes << " of " << name << " is "
           << int{actual[at]} << ", not " << int{after_[at]};
  }
  FAIL() << "a byte between the buffers was written";
}

}  // namespace mori::testing
