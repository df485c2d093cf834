#include "mori/ops/moe/sizing.h"

#include <algorithm>

#include "mori/base/dtype_name.h"
#include "mori/base/status.h"

namespace mori::moe {
namespace {

// With these limits, rows, top-k slots and a team's tasks are counted in 32 bits, and bytes in 64.
constexpr int64_t kMaxTokens = 1 << 24;
constexpr int64_t kMaxWidth = 1 << 24;
constexpr int64_t kMaxPieces = 64;

// Enough to fill a link between GPUs, and leaves most of a GPU to the experts.
constexpr int kDefaultGpuBlocks = 32;
// A piece is whole accesses of a warp, and at most what one has in flight.
constexpr int64_t kPieceUnit = 512;
constexpr int64_t kLongestPiece = 4096;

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
    const bool wide_float = IsFloat(options.dtype) && SizeOf(options.dtype) > 1;
    options.combine_dtype = wide_float ? options.dtype : DType::kBFloat16;
  }
  if (!IsFloat(options.combine_dtype)) {
    return InvalidArgument("combine_dtype is ", DTypeName(options.combine_dtype),
                           ", but must be a floating-point type");
  }
  return options;
}

SlotLayout LayOutSlot(const MoeOptions& options, int ranks) {
  SlotLayout layout{
      .handshake = HandshakeLayout(
          ranks, ranks, static_cast<int>(std::clamp<int64_t>(options.max_tokens, 1, kMaxTeams)))};
  layout.bytes = layout.handshake.bytes();
  const auto take = [&layout](int64_t bytes) {
    const int64_t offset = RoundUp<int64_t>(layout.bytes, 256);
    layout.bytes = offset + bytes;
    return offset;
  };
  const int64_t rows = options.max_tokens * ranks;
  layout.counts = take(sizeof(SlotCounts));
  layout.expert_ids = take(rows * options.top_k * 4);
  layout.weights = take(rows * options.top_k * 4);
  layout.source_ranks = take(rows * 4);
  layout.source_indices = take(rows * 4);
  layout.scales = take(rows * options.scale_bytes);
  layout.tokens = take(rows * options.hidden * SizeOf(options.dtype));
  layout.expert_output = take(rows * options.hidden * SizeOf(options.combine_dtype));
  layout.bytes = take(0);
  return layout;
}

absl::StatusOr<int> ChooseBlocks(const MoeOptions& options, const DeviceInfo& device,
                                 int resident_teams) {
  if (device.kind == DeviceKind::kCpu)
    return std::clamp(options.blocks, 1, Min(resident_teams, kMaxTeams));
  // Blocks wait for other ranks' blocks, so those of all slots must fit on the GPU together.
  const int fitting = resident_teams / options.slots;
  if (fitting == 0) {
    return InvalidArgument("slots is ", options.slots, ", but this rank's share of its GPU is ",
                           resident_teams, " blocks, and each slot needs one");
  }
  return Min(Min(fitting, kMaxTeams), options.blocks == 0 ? kDefaultGpuBlocks : options.blocks);
}

RowSplit SplitRows(const SplitRequest& request) {
  const int64_t tokens_per_team =
      Max<int64_t>(1, DivideUp<int64_t>(request.tokens, request.blocks));
  // Every worker runs the steps around the rows, so with few rows, fewer workers finish sooner.
  const int64_t workers = DivideUp(request.workers_per_team, tokens_per_team <= 2 ? 2 : 1);
  int64_t piece_bytes = request.row_bytes;
  if (workers > 1) {
    // With few tokens, shorter pieces give every worker one.
    const int64_t wanted = Max(DivideUp(request.row_bytes, kLongestPiece),
                               workers / tokens_per_team - request.other_tasks);
    piece_bytes = RoundUp(DivideUp(request.row_bytes, Min(wanted, kMaxPieces)), kPieceUnit);
  }
  const auto pieces = static_cast<int32_t>(DivideUp(request.row_bytes, piece_bytes));
  return {.tokens = static_cast<int32_t>(request.tokens),
          .tokens_per_team = static_cast<int32_t>(tokens_per_team),
          .workers = static_cast<int32_t>(workers),
          .pieces = pieces,
          .tasks = Divisor(pieces + request.other_tasks),
          .row_bytes = request.row_bytes,
          .piece_bytes = piece_bytes};
}

int TeamsOf(const RowSplit& split) { return Max(1, DivideUp(split.tokens, split.tokens_per_team)); }

int TileWords(int64_t tokens, int ranks) {
  constexpr int kScratchWords = 2 * kMaxRanks;
  return static_cast<int>(
      std::clamp<int64_t>(DivideUp<int64_t>(tokens, 32), 1, kScratchWords / ranks));
}

}  // namespace mori::moe
