#include "mori/ops/collectives/sizing.h"

#include <algorithm>
#include <bit>

#include "mori/base/status.h"
#include "mori/ops/default_blocks.h"

namespace mori::collectives {
namespace {

// The blocks divide the workspace among them. More than the usual number pay only with such slots.
constexpr int64_t kLeastSlotOfMoreBlocks = 16 << 10;
constexpr int64_t kSliceUnit = 128;
// What a warp reads in one access.
constexpr int64_t kColumn = 512;

struct Limits {
  int64_t largest_slot;  // larger slots save few rounds, and no longer stay in the cache
  int64_t least_block_bytes;
  int64_t longest_piece;
  // Both limits count what a rank sends to all of its peers together.
  int64_t most_in_one_shot;
  int64_t most_staged_anyway;
};

constexpr Limits kGpuLimits{.largest_slot = 128 << 10,
                            .least_block_bytes = 2 << 10,
                            .longest_piece = 4 << 10,
                            .most_in_one_shot = 192 << 10,
                            .most_staged_anyway = 0};
constexpr Limits kCpuLimits{.largest_slot = 256 << 10,
                            .least_block_bytes = 256 << 10,
                            .longest_piece = 64 << 10,
                            .most_in_one_shot = 32 << 10,
                            .most_staged_anyway = 4 << 10};

const Limits& LimitsOf(bool simt) { return simt ? kGpuLimits : kCpuLimits; }

}  // namespace

int Sizing::OwnBlocks(const CollectivesOptions& options, const DeviceInfo& device,
                      int resident_blocks, int ranks, bool all_mapped) {
  int wanted = options.blocks;
  if (wanted == 0 && device.kind != DeviceKind::kCpu) {
    const ExchangeLayout least(ranks, kLeastSlotOfMoreBlocks, /*has_packets=*/true);
    const auto useful =
        static_cast<int>(std::clamp<int64_t>(options.workspace_bytes / least.block_bytes(),
                                             kUsualGpuBlocks, BlocksForLinks(device, all_mapped)));
    // Blocks wait for other ranks' blocks, so all must fit. Half of the room is left for a MoE
    // plan.
    wanted = Min(resident_blocks / 2, useful);
  }
  return std::clamp(wanted, 1, Max(1, resident_blocks));
}

absl::StatusOr<Sizing> Sizing::Create(const DeviceInfo& device, int ranks, int blocks,
                                      int64_t workspace_bytes) {
  constexpr int64_t kUnit = ExchangeLayout::kSmallestSlot;
  Sizing sizing;
  sizing.ranks_ = ranks;
  sizing.others_ = Divisor(Max(1, ranks - 1));
  sizing.blocks_ = blocks;
  sizing.workers_ = device.workers_per_block;
  for (int64_t slot = LimitsOf(sizing.simt()).largest_slot; slot >= kUnit; slot -= kUnit) {
    sizing.layout_ = ExchangeLayout(ranks, slot, /*has_packets=*/true);
    if (sizing.workspace_bytes() <= workspace_bytes) return sizing;
  }
  return InvalidArgument("workspace_bytes is ", workspace_bytes, ", but ", ranks, " ranks with ",
                         blocks, " blocks need at least ", sizing.workspace_bytes());
}

AllReduceAlgorithm Sizing::AlgorithmFor(int64_t bytes) const {
  // INT32_MAX is past every threshold, and keeps the products below from overflowing.
  bytes = std::clamp<int64_t>(bytes, 0, INT32_MAX);
  // Where every rank reaches every other directly, the ring and recursive doubling only add rounds.
  const bool small =
      simt() ? FitsPackets(bytes) : bytes * peers() <= LimitsOf(false).most_in_one_shot;
  return small || ranks_ == 1 ? AllReduceAlgorithm::kOneShot : AllReduceAlgorithm::kTwoShot;
}

bool Sizing::FitsPackets(int64_t bytes) const {
  return simt() && bytes <= LimitsOf(true).most_in_one_shot / peers() &&
         bytes <= BlockPacketBytes() * blocks_;
}

// The most bytes that one block sends as LL packets. A lane with a second packet to wait for would
// double the time.
int64_t Sizing::BlockPacketBytes() const {
  return ExchangeLayout::kPacketData * Min(layout_.packets(), 768);
}

bool Sizing::StagesAnyway(int64_t bytes) const {
  static_assert(kCpuLimits.most_staged_anyway <= kCpuLimits.least_block_bytes);
  return bytes * peers() <= LimitsOf(simt()).most_staged_anyway && bytes <= layout_.slot_bytes();
}

int64_t Sizing::SliceOf(int64_t bytes, int owners) {
  return RoundUp(DivideUp<int64_t>(bytes, owners), kSliceUnit);
}

Cut Sizing::CutSlices(int64_t bytes, int copies) const {
  if (bytes <= LimitsOf(simt()).least_block_bytes) return WithWorkers(1, bytes, copies);
  const int64_t share =
      Max(RoundUp(DivideUp<int64_t>(bytes, blocks_), kColumn), LimitsOf(simt()).least_block_bytes);
  if (bytes <= share) return WithWorkers(1, bytes, copies);
  return WithWorkers(static_cast<int>(DivideUp(bytes, share)), share, copies);
}

Cut Sizing::CutPackets(int64_t bytes) const {
  constexpr int64_t kWarp = 32 * ExchangeLayout::kPacketData;
  const int64_t share =
      Min(Max(RoundUp(DivideUp<int64_t>(bytes, blocks_), kWarp), 4 * kWarp), BlockPacketBytes());
  const int64_t flag_warps = DivideUp((ranks_ - 1) * ExchangeLayout::kWords, 32);
  return {{.blocks = static_cast<int>(Max<int64_t>(1, DivideUp(bytes, share))),
           .workers = static_cast<int>(
               std::clamp<int64_t>(DivideUp(Min(bytes, share), kWarp) + flag_warps, 1, workers_))},
          {share}};
}

Cut Sizing::CutForAnySize(int64_t bytes) const {
  return WithWorkers(blocks_, DivideUp<int64_t>(bytes, blocks_), ranks_);
}

Cut Sizing::WithWorkers(int blocks, int64_t block_bytes, int copies) const {
  const int64_t longest = LimitsOf(simt()).longest_piece;
  if (!simt()) return {{.blocks = blocks, .workers = 1}, {block_bytes, longest}};
  const auto even = static_cast<int64_t>(std::bit_floor<uint64_t>(block_bytes / workers_));
  const int64_t piece = std::clamp(even, kColumn, longest);
  const int64_t pieces = Min<int64_t>(DivideUp(block_bytes, piece), workers_) * copies;
  return {{.blocks = blocks, .workers = static_cast<int>(std::clamp<int64_t>(pieces, 1, workers_))},
          {block_bytes, piece}};
}

}  // namespace mori::collectives
