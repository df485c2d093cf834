#include "mori/ops/moe/tests/round.h"

#include <algorithm>
#include <cstring>

#include "tests/support/matchers.h"

namespace mori::testing {
namespace {

constexpr uint8_t kPoison = 0xa5;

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
  unknown_.resize(before_.size());
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&after_[area.offset]));
  if (!is_output) std::ranges::copy(bytes, reinterpret_cast<std::byte*>(&before_[area.offset]));
}

template <class T>
T* Round::At(const std::string& name) const {
  if (!areas_.contains(name)) return nullptr;
  const Area& area = areas_.at(name);
  return area.bytes == 0 ? nullptr : reinterpret_cast<T*>(block_ + area.offset);
}

template <class Member>
void Round::AddRows(const std::string& name, const RoundData& data, Member member,
                    int64_t row_bytes, int shift) {
  const bool is_output = name.starts_with("received");
  Add(name, Bytes(), is_output, rows_ * row_bytes, shift);
  const int64_t start = areas_.at(name).offset;
  // In column-major order, each word of a row lies a block's rows after the last.
  const bool columns =
      name == "received scales" && style_.recipe.scale_layout == ScaleLayout::kColumnMajor;
  const int64_t block = !columns ? 1 : shape_.expert_capacity > 0 ? shape_.expert_capacity : rows_;
  const int64_t run = columns ? 4 : row_bytes;
  const Bytes zeros(row_bytes);
  const auto set = [&](int64_t row, const uint8_t* bytes, bool unknown) {
    for (int64_t i = 0; i < row_bytes; i += run) {
      const int64_t at = start + row / block * block * row_bytes + i * block + row % block * 4;
      std::memset(&unknown_[at], unknown ? 1 : 0, run);
      if (!unknown) std::memcpy(&after_[at], bytes + i, run);
      if (!is_output) std::memcpy(&before_[at], bytes + i, run);
    }
  };
  // Views show stale rows. The caller's own arrays are not written past the count.
  for (int64_t row = 0; is_output && row < (style_.copies_out ? data.received : rows_); ++row)
    set(row, nullptr, true);
  if (shape_.zero_padding && is_output && !name.starts_with("received source")) {
    for (const int64_t row : data.padding_rows) set(row, zeros.data(), false);
  }
  for (const ReceivedRow& received_row : data.received_rows) {
    if constexpr (std::is_same_v<Member, int32_t ReceivedRow::*>) {
      set(received_row.row, reinterpret_cast<const uint8_t*>(&(received_row.*member)), false);
    } else {
      set(received_row.row, reinterpret_cast<const uint8_t*>((received_row.*member).data()), false);
    }
  }
}

void Round::AddInputs(const RoundData& data) {
  const Recipe& recipe = style_.recipe;
  Add("tokens", data.rows, false, 0, recipe.quantize.dtype != DType{} ? 2 : SizeOf(shape_.dtype));
  Add("scales", data.scales, false, 0, recipe.scale_layout == ScaleLayout::kRowMajor ? 1 : 4);
  if (recipe.weighting == Weighting::kOther) Add("other weights", data.other_weights, false);
  if (style_.replay_of != nullptr) return;
  Add("weights", data.weights, false);
  if (style_.id_dtype == DType::kInt64) {
    Add("ids", data.ids, false);
  } else {
    Add("ids", std::vector<int32_t>(data.ids.begin(), data.ids.end()), false);
  }
  const auto add_opaque = [&](const std::string& name, int64_t bytes) {
    Add(name, Bytes(), true, bytes);
    std::fill_n(unknown_.begin() + areas_[name].offset, bytes, 1);
  };
  add_opaque("route", plan_->RouteBytes(tokens_));
  if (recipe.placement.empty()) return;
  add_opaque("placement", plan_->PlacementBytes());
  // The counters start from the poison.
  std::vector<uint64_t> load(data.load.begin(), data.load.end());
  for (uint64_t& counter : load) counter += kPoison * uint64_t{0x0101010101010101};
  Add("load", load, true);
}

void Round::AddReceived(const RoundData& data) {
  const bool quantizes = style_.recipe.quantize.dtype != DType{};
  const int size = quantizes ? 1 : SizeOf(shape_.dtype);
  const int64_t labels = shape_.layout == MoeLayout::kExpert ? 1 : shape_.top_k;
  Add("count", std::vector{data.received}, true);
  AddRows("received tokens", data, &ReceivedRow::token, shape_.hidden * size, size);
  AddRows("received scales", data, &ReceivedRow::scales,
          quantizes ? (shape_.hidden + 127) / 128 * 4 : shape_.scale_bytes, 1);
  if (shape_.layout == MoeLayout::kExpert) {
    Add("expert counts", data.expert_counts, true);
    Add("expert offsets", data.expert_offsets, true);
  }
  if (style_.recipe.weight_gradients) {
    AddRows("gradient rows", data, &ReceivedRow::weight_gradients, labels * 4);
    Add("weight gradients", data.weight_gradients, true);
  }
  if (style_.replay_of != nullptr) return;
  AddRows("received weights", data, &ReceivedRow::weights, labels * 4);
  AddRows("received source ranks", data, &ReceivedRow::source_rank, 4);
  AddRows("received source indices", data, &ReceivedRow::source_index, 4);
  std::vector<int32_t> ids((style_.copies_out ? rows_ : plan_->capacity()) * labels, -1);
  for (const ReceivedRow& received_row : data.received_rows) {
    if (received_row.row * labels < std::ssize(ids))
      std::ranges::copy(received_row.ids, &ids[received_row.row * labels]);
  }
  Add("received ids", ids, true);
}

Round::Round(Rank& rank, MoePlan& plan, const MoeOptions& shape, const Routing& routing,
             uint64_t seed, const RoundStyle& style)
    : rank_(&rank), plan_(&plan), shape_(shape), style_(style) {
  style_.recipe.nodes = rank.nodes();
  RoundData data = Expect(shape, routing, rank.rank(), seed, style_.recipe);
  // A round that overflows is never checked, but is laid out like any other.
  data.received = std::min(data.received, static_cast<int32_t>(plan.capacity()));
  std::erase_if(data.received_rows,
                [&](const ReceivedRow& received_row) { return received_row.row >= data.received; });
  std::erase_if(data.padding_rows, [&](int64_t row) { return row >= data.received; });
  tokens_ = data.tokens;
  const bool columns = style.recipe.scale_layout == ScaleLayout::kColumnMajor;
  rows_ = style.fixed_layout || (columns && !style.copies_out) ? plan.capacity() : data.received;
  const int back = SizeOf(shape.combine_dtype);
  AddInputs(data);
  AddReceived(data);
  AddRows("expert output", data, &ReceivedRow::answer, shape.hidden * back, back);
  Add("combined", data.combined, true, 0, back);
  block_ = rank.Upload(before_);
  if (areas_.contains("placement")) {
    EXPECT_OK(plan.WritePlacement(style.recipe.placement, input().placement, rank.stream()));
  }
}

DispatchInput Round::input() const {
  const Recipe& recipe = style_.recipe;
  const bool quantizes = recipe.quantize.dtype != DType{};
  return {
      .tokens = {At("tokens"), tokens_, shape_.hidden, quantizes ? DType::kBFloat16 : shape_.dtype},
      .expert_ids = At("ids"),
      .id_dtype = style_.id_dtype,
      .weights = At<float>("weights"),
      .scales = At("scales"),
      .scale_bytes = quantizes ? 0 : shape_.scale_bytes,
      .quantize = recipe.quantize,
      .scale_layout = recipe.scale_layout,
      .placement = {At("placement"), areas_.contains("placement") ? plan_->PlacementBytes() : 0},
      .load = At<int64_t>("load"),
      .replay = style_.replay_of != nullptr,
      .expert_capacity = shape_.expert_capacity};
}

Route Round::route() const {
  if (style_.replay_of != nullptr) return style_.replay_of->route();
  return {At("route"), areas_.at("route").bytes};
}

Received Round::own_arrays() const {
  return {.capacity = rows_,
          .count = At<int32_t>("count"),
          .tokens = At("received tokens"),
          .scales = At("received scales"),
          .expert_ids = At<int32_t>("received ids"),
          .weights = At<float>("received weights"),
          .source_ranks = At<int32_t>("received source ranks"),
          .source_indices = At<int32_t>("received source indices"),
          .expert_counts = At<int32_t>("expert counts"),
          .expert_offsets = At<int32_t>("expert offsets")};
}

CombineOptions Round::combine_options() const {
  CombineOptions options{.unweighted = style_.recipe.weighting == Weighting::kNone,
                         .weights = At<float>("other weights")};
  if (style_.recipe.weight_gradients)
    options.weight_gradients = {At<float>("gradient rows"), At<float>("weight gradients")};
  return options;
}

Rows Round::expert_output() const {
  return {At("expert output"), rows_, shape_.hidden, shape_.combine_dtype};
}

MutableRows Round::out() const {
  return {At("combined"), tokens_, shape_.hidden, shape_.combine_dtype};
}

absl::Status Round::TakeViews(const absl::StatusOr<Received>& got) {
  if (!got.ok() || style_.copies_out) return got.status();
  const std::pair<const char*, const void*> views[] = {
      {"count", got->count},
      {"received tokens", got->tokens},
      {"received scales", got->scales},
      {"received weights", got->weights},
      {"received ids", got->expert_ids},
      {"received source ranks", got->source_ranks},
      {"received source indices", got->source_indices},
      {"expert counts", got->expert_counts},
      {"expert offsets", got->expert_offsets}};
  for (const auto& [name, view] : views) {
    if (areas_.contains(name) != (view != nullptr))
      return InvalidArgument("the view of ", name, " is amiss");
    if (view == nullptr) continue;
    MORI_RETURN_IF_ERROR(rank_->SlowCopy(At(name), view, areas_.at(name).bytes, {}, style_.slot));
  }
  return absl::OkStatus();
}

absl::Status Round::Dispatch() {
  if (style_.split_dispatch) {
    MORI_RETURN_IF_ERROR(DispatchSend());
    return DispatchReceive();
  }
  const Received own = own_arrays();
  return TakeViews(plan_->Dispatch(input(), route(), call(), style_.copies_out ? &own : nullptr));
}

absl::Status Round::DispatchSend() { return plan_->DispatchSend(input(), route(), call()); }

absl::Status Round::DispatchReceive() {
  const Received own = own_arrays();
  return TakeViews(plan_->DispatchReceive(call(), style_.copies_out ? &own : nullptr));
}

absl::StatusOr<Rows> Round::RunExperts() {
  Rows rows = expert_output();
  if (!style_.ordinary) rows.data = plan_->CombineBuffer(style_.slot);
  MORI_RETURN_IF_ERROR(rank_->SlowCopy(plan_->CombineBuffer(style_.slot), At("expert output"),
                                       style_.ordinary ? 0 : areas_.at("expert output").bytes,
                                       style_.expert_time, style_.slot));
  return rows;
}

absl::Status Round::Combine() {
  if (style_.split_combine) {
    MORI_RETURN_IF_ERROR(CombineSend());
    return CombineReceive();
  }
  MORI_ASSIGN_OR_RETURN(const Rows rows, RunExperts());
  return plan_->Combine(rows, route(), out(), call(), combine_options());
}

absl::Status Round::CombineSend() {
  MORI_ASSIGN_OR_RETURN(const Rows rows, RunExperts());
  return plan_->CombineSend(rows, route(), out(), call(), combine_options());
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
  const auto next = [&](uint8_t flag, size_t from) {
    const void* found = std::memchr(unknown_.data() + from, flag, unknown_.size() - from);
    return found == nullptr ? unknown_.size()
                            : static_cast<const uint8_t*>(found) - unknown_.data();
  };
  for (size_t begin = next(1, 0); begin < unknown_.size(); begin = next(1, next(0, begin))) {
    std::memcpy(&actual[begin], &after_[begin], next(0, begin) - begin);
  }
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
