#include "mori/ops/moe/host/sizing.h"

#include <algorithm>
#include <utility>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "mori/ops/default_blocks.h"
#include "mori/ops/moe/routing/expert_router.h"

namespace mori::moe {
namespace {

// With these limits, rows, top-k slots and a block's tasks are counted in 32 bits, and bytes in 64.
constexpr int64_t kMaxTokens = 1 << 24;
constexpr int64_t kMaxWidth = 1 << 24;
constexpr int64_t kMaxPieces = 64;
constexpr int64_t kMaxAlignment = 1 << 16;

// A piece is a whole number of a warp's accesses, and at most what a warp has in flight.
constexpr int64_t kPieceUnit = 512;
constexpr int64_t kLongestPiece = 4096;

// The rows that a rank receives if every token names only its experts, without padding.
int64_t WorstRows(const MoeOptions& options, int ranks) {
  return options.max_tokens * ranks * (options.layout == MoeLayout::kExpert ? options.top_k : 1);
}

absl::Status CompleteTokenLayout(MoeOptions& options, int ranks) {
  for (const auto& [name, given] : {std::pair("alignment", options.alignment > 1),
                                    std::pair("expert_capacity", options.expert_capacity > 0),
                                    std::pair("zero_padding", options.zero_padding),
                                    std::pair("merge_repeats", options.merge_repeats)}) {
    if (given) return InvalidArgument(name, " is for the expert layout, but layout is token");
  }
  if (options.max_received == 0) options.max_received = WorstRows(options, ranks);
  return absl::OkStatus();
}

absl::Status CompleteExpertLayout(MoeOptions& options, int ranks) {
  const int64_t experts = options.local_experts;
  if (ranks * experts > kMaxBins) {
    return InvalidArgument("the expert layout takes ", kMaxBins, " experts in all, but ", ranks,
                           " ranks with room for ", experts, " each make ", ranks * experts);
  }
  const int64_t padding = experts * options.alignment;
  MORI_RETURN_IF_ERROR(CheckRange("max_tokens", options.max_tokens, 0,
                                  (INT32_MAX - padding) / ranks / options.top_k));
  if (options.expert_capacity == 0) {
    const int64_t worst =
        (WorstRows(options, ranks) + padding - experts) / options.alignment * options.alignment;
    if (options.max_received == 0) options.max_received = worst;
    return absl::OkStatus();
  }
  MORI_RETURN_IF_ERROR(
      CheckRange("expert_capacity", options.expert_capacity, 0, (INT32_MAX - 1) / experts));
  if (options.expert_capacity % options.alignment != 0) {
    return InvalidArgument("expert_capacity is ", options.expert_capacity,
                           ", but must be a multiple of the alignment, ", options.alignment);
  }
  const int64_t rows = experts * options.expert_capacity;
  if (options.max_received != 0 && options.max_received != rows) {
    return InvalidArgument("max_received is ", options.max_received,
                           ", but expert_capacity makes it ", rows);
  }
  options.max_received = rows;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<MoeOptions> CompleteOptions(MoeOptions options, int ranks) {
  MORI_RETURN_IF_ERROR(CheckRange("ranks", ranks, 1, kMaxRanks));
  MORI_RETURN_IF_ERROR(CheckRange("num_experts", options.num_experts, 1, 1 << 30));
  MORI_RETURN_IF_ERROR(CheckRange("top_k", options.top_k, 1, kMaxTopK));
  MORI_RETURN_IF_ERROR(
      CheckRange("max_tokens", options.max_tokens, 0, Min<int64_t>(kMaxTokens, INT32_MAX / ranks)));
  MORI_RETURN_IF_ERROR(CheckRange("hidden", options.hidden, 1, kMaxWidth));
  MORI_RETURN_IF_ERROR(CheckRange("scale_bytes", options.scale_bytes, 0, kMaxWidth));
  MORI_RETURN_IF_ERROR(CheckRange("slots", options.slots, 1, kMaxSlots));
  MORI_RETURN_IF_ERROR(CheckRange("blocks", options.blocks, 0, INT32_MAX));
  if (SizeOf(options.dtype) == 0) return InvalidArgument("dtype is ", DTypeName(options.dtype));
  if (options.combine_dtype == DType{}) {
    const bool wide_float = FitsFloat32(options.dtype) && SizeOf(options.dtype) > 1;
    options.combine_dtype = wide_float ? options.dtype : DType::kBFloat16;
  }
  if (!FitsFloat32(options.combine_dtype)) {
    return InvalidArgument("combine_dtype is ", DTypeName(options.combine_dtype),
                           ", but must be a floating-point type of at most 32 bits");
  }
  const int even_share = DivideUp(options.num_experts, ranks);
  if (options.local_experts == 0) options.local_experts = even_share;
  MORI_RETURN_IF_ERROR(
      CheckRange("local_experts", options.local_experts, even_share, INT32_MAX / ranks));
  MORI_RETURN_IF_ERROR(CheckRange("layout", static_cast<int>(options.layout), 0, 1));
  MORI_RETURN_IF_ERROR(CheckRange("max_received", options.max_received, 0, INT32_MAX - 1));
  MORI_RETURN_IF_ERROR(CheckRange("alignment", options.alignment, 0, kMaxAlignment));
  MORI_RETURN_IF_ERROR(CheckRange("expert_capacity", options.expert_capacity, 0, INT32_MAX));
  options.alignment = Max<int64_t>(options.alignment, 1);
  MORI_RETURN_IF_ERROR(options.layout == MoeLayout::kExpert ? CompleteExpertLayout(options, ranks)
                                                            : CompleteTokenLayout(options, ranks));
  return options;
}

Bins BinsOf(const MoeOptions& options, int ranks) {
  const bool by_expert = options.layout == MoeLayout::kExpert;
  const int per_rank = by_expert ? options.local_experts : 1;
  return {.by_expert = by_expert,
          .merges = options.merge_repeats,
          .count = ranks * per_rank,
          .per_rank = Divisor(per_rank),
          .alignment = Divisor(static_cast<int32_t>(options.alignment)),
          .fixed_rows = static_cast<int32_t>(options.expert_capacity)};
}

bool MayOverflow(const MoeOptions& options, int ranks) {
  return options.layout == MoeLayout::kExpert || options.max_received < WorstRows(options, ranks);
}

int LabelsOf(const MoeOptions& options) {
  return options.layout == MoeLayout::kExpert ? 1 : options.top_k;
}

SlotLayout LayOutSlot(const MoeOptions& options, int ranks, NodeShape shape) {
  int64_t end = 0;
  const auto take = [&end](int64_t bytes) {
    return std::exchange(end, RoundUp<int64_t>(end + bytes, 256));
  };
  const auto largest = static_cast<uint32_t>(WorstRows(options, 1));
  const auto handshake = [&](int values, int64_t tokens, bool acks) {
    if (shape.nodes > 1) return HandshakeLayout();
    const HandshakeLayout taken(
        end, {ranks, values, largest, static_cast<int>(std::clamp<int64_t>(tokens, 1, kMaxBlocks)),
              acks});
    take(taken.end() - end);
    return taken;
  };
  const auto row_areas = [&](int64_t rows, int64_t labels) {
    return RowAreas{.expert_ids = take(rows * labels * 4),
                    .weights = take(rows * labels * 4),
                    .scales = take(rows * options.scale_bytes),
                    .tokens = take(rows * options.hidden * SizeOf(options.dtype))};
  };
  const Bins bins = BinsOf(options, ranks);
  const int64_t own_bins = bins.per_rank.value();
  const int64_t rows = options.max_received;
  const bool split = options.split && shape.nodes == 1;
  const int64_t posted = split ? options.max_tokens : 0;
  SlotLayout layout{
      .whole_calls = handshake(bins.count, options.max_tokens, true),
      .split_dispatches = handshake(split ? bins.count + 1 : 0, posted * ranks, split),
      .split_combines = handshake(0, posted * ranks, split),
      .areas = {.holding = take(sizeof(Holding)),
                .expert_counts = take(own_bins * 4),
                .expert_offsets = take(own_bins * 4 + 4),
                .cleared_rows = take(own_bins * 4),
                .source_ranks = take(rows * 4),
                .source_indices = take(rows * 4),
                .received = row_areas(rows, LabelsOf(options)),
                .outbox_hops = take(posted * options.top_k * int64_t{sizeof(Hop)}),
                .outbox = row_areas(posted, options.top_k),
                .weight_gradients = take(rows * LabelsOf(options) * 4),
                .expert_output = take(rows * options.hidden * SizeOf(options.combine_dtype))}};
  if (shape.nodes > 1) layout.boxes = LayOutMailboxes(options, ranks, shape, end);
  layout.bytes = end;
  return layout;
}

absl::StatusOr<int> ChooseBlocks(const MoeOptions& options, const DeviceInfo& device,
                                 int resident_blocks, bool one_node) {
  if (device.kind == DeviceKind::kCpu)
    return std::clamp(options.blocks, 1, Min(resident_blocks, kMaxBlocks));
  // Blocks wait for other ranks' blocks, so those of all slots must fit on the GPU together.
  const int fitting = resident_blocks / options.slots;
  if (fitting == 0) {
    return InvalidArgument("slots is ", options.slots, ", but this rank's share of its GPU is ",
                           resident_blocks, " blocks, and each slot needs one");
  }
  // By default, half of the room is left for collectives that run at the same time.
  const int by_default = std::clamp(fitting / 2, 1, BlocksForLinks(device, one_node));
  return Min(Min(fitting, kMaxBlocks), options.blocks == 0 ? by_default : options.blocks);
}

RowSplit SplitRows(const SplitRequest& request) {
  const int64_t tokens_per_block =
      Max<int64_t>(1, DivideUp<int64_t>(request.tokens, request.blocks));
  // Every worker runs the steps around the rows, so with few rows, fewer workers finish sooner.
  const int64_t workers = DivideUp(request.workers_per_block, tokens_per_block <= 2 ? 2 : 1);
  int64_t piece_bytes = request.row_bytes;
  if (workers > 1) {
    // With few tokens, shorter pieces give every worker one.
    const int64_t wanted = Max(DivideUp(request.row_bytes, kLongestPiece),
                               workers / tokens_per_block - request.other_tasks);
    piece_bytes = RoundUp(DivideUp(request.row_bytes, Min(wanted, kMaxPieces)), kPieceUnit);
  }
  const auto pieces = static_cast<int32_t>(DivideUp(request.row_bytes, piece_bytes));
  return {.tokens = static_cast<int32_t>(request.tokens),
          .tokens_per_block = static_cast<int32_t>(tokens_per_block),
          .workers = static_cast<int32_t>(workers),
          .pieces = pieces,
          .tasks = Divisor(pieces + request.other_tasks),
          .row_bytes = request.row_bytes,
          .piece_bytes = piece_bytes};
}

int BlocksOf(const RowSplit& split) {
  return Max(1, static_cast<int>(DivideUp<int64_t>(split.tokens, split.tokens_per_block)));
}

int TileWords(int64_t tokens, int ranks) {
  constexpr int kScratchWords = 2 * kMaxRanks;
  return static_cast<int>(
      std::clamp<int64_t>(DivideUp<int64_t>(tokens, 32), 1, kScratchWords / ranks));
}

DispatchScratch LayOutScratch(const DispatchArgs& args, int shared) {
  const Slot& slot = args.slot;
  const int bins = slot.bins.count;
  const int lists = args.split.workers * slot.top_k * int{kListEntryBytes / 4};
  const int router = slot.bins.by_expert ? kRouterChunk + bins : 2 * args.tile_words * bins;
  int32_t end = RoundUp(Max(shared, Max(lists, router)), 2);
  const auto take = [&end](int words) { return std::exchange(end, end + words); };
  return {.hops = take(kMaxCachedHops * sizeof(Hop) / 4),
          .handshake = take(slot.handshake.scratch_words()),
          .sent = take(bins),
          .first_rows = take(bins),
          .totals = take(bins),
          .bin_starts = take(slot.bins.per_rank.value() + 1),
          .overflow = take(1),
          .long_lists = take(1),
          .cleared_rows = take(slot.bins.per_rank.value()),
          .tokens = take(slot.context.size),
          .end = end};
}

}  // namespace mori::moe
