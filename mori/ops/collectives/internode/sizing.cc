#include "mori/ops/collectives/internode/sizing.h"

#include <algorithm>
#include <bit>

#include "mori/base/status.h"

namespace mori::collectives {
namespace {

// A rank aims to send this much in a round, to all nodes together: about 20 µs at 400 Gb/s.
constexpr int64_t kRoundBytes = 1 << 20;
// What a put should have at least, for the work of posting it not to count.
constexpr int64_t kGoodPutBytes = 64 << 10;
// A slot must hold a wide partial result of one unit.
constexpr int64_t kSmallestRailSlot = 2 * kMessageUnit;
constexpr int64_t kLineBytes = 128;
constexpr int64_t kWarpBytes = 512;

struct InternodeLimits {
  int64_t largest_node_slot;
  int64_t least_block_bytes;  // of all messages of a chunk together
  int64_t longest_piece;
  int64_t least_rail_bytes;  // a smaller call takes fewer rails
  // A call that is too short to fill the window is cut into messages of at least this.
  int64_t least_pipelined;
  int widest_window;
  int64_t most_in_one_shot;  // of all nodes together, since every rank folds them all
  int radix;
  // A tree sends more bytes than a two-shot does. It is chosen while the excess takes less time
  // than a two-shot's second trip, and its message to each node, which are given here in bytes.
  int64_t trip_bytes;
  int64_t message_bytes;
};

// A CPU rank spends its own time on each message, so it has fewer of them. A narrow window stays
// in its cache.
constexpr InternodeLimits kGpuInternode{.largest_node_slot = 128 << 10,
                                        .least_block_bytes = 4 << 10,
                                        .longest_piece = 4 << 10,
                                        .least_rail_bytes = 16 << 10,
                                        .least_pipelined = 128 << 10,
                                        .widest_window = RailExchangeLayout::kMaxWindow,
                                        .most_in_one_shot = 256 << 10,
                                        .radix = 8,
                                        .trip_bytes = 128 << 10,
                                        .message_bytes = 16 << 10};
constexpr InternodeLimits kCpuInternode{.largest_node_slot = 256 << 10,
                                        .least_block_bytes = 256 << 10,
                                        .longest_piece = 64 << 10,
                                        .least_rail_bytes = 32 << 10,
                                        .least_pipelined = 512 << 10,
                                        .widest_window = 2,
                                        .most_in_one_shot = 32 << 10,
                                        .radix = Tree::kLeastRadix,
                                        .trip_bytes = 32 << 10,
                                        .message_bytes = 16 << 10};

const InternodeLimits& InternodeLimitsOf(bool simt) { return simt ? kGpuInternode : kCpuInternode; }

// Rounds down to whole lines, or to a multiple of `unit` where there is no room for many.
int64_t AlignDown(int64_t bytes, int64_t unit) {
  return bytes & -(bytes >= 8 * kLineBytes ? kLineBytes : unit);
}

}  // namespace

void InternodeSizing::LayOut(int64_t node_slot, int window, int64_t rail_slot) {
  node_layout_ = ExchangeLayout(cluster_.largest_node, node_slot, /*has_packets=*/false);
  const int links = (cluster_.nodes - 1) * DivideUp(cluster_.largest_node, cluster_.smallest_node);
  rail_layout_ = RailExchangeLayout(blocks_ * node_layout_.block_bytes(), links, window, rail_slot);
}

int64_t InternodeSizing::OutboxBytes() const {
  return OutboxesOf(Pattern::kTwoShot, cluster_.nodes, rail_layout_.window(), 0) *
         rail_layout_.slot_bytes();
}

absl::StatusOr<InternodeSizing> InternodeSizing::Create(const DeviceInfo& device, Cluster cluster,
                                                        int blocks, int64_t workspace_bytes) {
  constexpr int64_t kNodeUnit = ExchangeLayout::kSmallestSlot;
  InternodeSizing sizing;
  sizing.cluster_ = cluster;
  sizing.blocks_ = blocks;
  sizing.workers_ = device.workers_per_block;
  const InternodeLimits& limits = InternodeLimitsOf(sizing.simt());
  const auto bytes_with = [&](int64_t node_slot, int window, int64_t rail_slot) {
    sizing.LayOut(node_slot, window, rail_slot);
    return sizing.workspace_bytes();
  };
  const int64_t least = bytes_with(kNodeUnit, 2, kSmallestRailSlot);
  if (least > workspace_bytes) {
    return InvalidArgument("workspace_bytes is ", workspace_bytes, ", but ", cluster.ranks,
                           " ranks on ", cluster.nodes, " nodes with ", blocks,
                           " blocks need at least ", least);
  }

  // The rails come first, since a short put costs more than a short round within a node. They get
  // the wider window if that leaves half of the room, and otherwise at most four fifths.
  const int64_t spare = workspace_bytes - least;
  int64_t rail_slot = AlignDown(Max(kRoundBytes / cluster.nodes, kGoodPutBytes), kLineBytes);
  int window = limits.widest_window;
  if (bytes_with(kNodeUnit, window, rail_slot) - least > spare / 2) window = 2;
  while (bytes_with(kNodeUnit, window, rail_slot) - least > spare / 5 * 4)
    rail_slot = AlignDown(rail_slot - 1, kSmallestRailSlot);
  int64_t node_slot = cluster.largest_node == 1 ? kNodeUnit : limits.largest_node_slot;
  while (bytes_with(node_slot, window, rail_slot) > workspace_bytes) node_slot -= kNodeUnit;
  sizing.SetThresholds();
  return sizing;
}

void InternodeSizing::SetThresholds() {
  const InternodeLimits& limits = InternodeLimitsOf(simt());
  const int nodes = cluster_.nodes;
  // The last node is in the largest groups.
  const Tree tree = TreeOf(nodes - 1, /*one_shot=*/false);
  tree_depth_ = tree.depth;
  const int wide = tree.depth > 1 ? 2 : 1;
  int64_t sends = 0;
  for (int i = 0; i < tree.count; ++i) sends += int64_t{wide} * (tree.level(i).parts() - 1);
  const int64_t saved = limits.trip_bytes + (nodes - 1) * limits.message_bytes;
  // A two-shot sends each byte 2 (n - 1) / n times, which on two nodes is no fewer.
  const int64_t excess = sends * nodes - int64_t{2} * (nodes - 1);
  const int64_t on_rail = Min(saved * nodes / Max<int64_t>(excess, 1),
                              Min(rail_layout_.slot_bytes() / wide, limits.least_pipelined));
  most_in_tree_ = on_rail * (on_rail < limits.least_rail_bytes ? 1 : cluster_.smallest_node);

  // With one rail, a tree of a single step does the same.
  const OneShotRoutes routes = one_shot_routes();
  if (routes.rails == 1 || OneShotShare() == 0) return;
  most_in_one_shot_ = std::min(
      {limits.most_in_one_shot / nodes, rail_layout_.slot_bytes(), blocks_ * OneShotShare()});
  // A rank should have no more messages than it can have in all steps of a tree.
  prefers_one_shot_ = routes.places() - 2 <= tree.depth * limits.radix;
}

OneShotRoutes InternodeSizing::one_shot_routes() const {
  return {cluster_.nodes, Min(cluster_.smallest_node, cluster_.nodes / 2)};
}

// The most that a block can have of a one-shot, whose sums must all pass in one round.
int64_t InternodeSizing::OneShotShare() const {
  return AlignDown(node_layout_.slot_bytes() / one_shot_routes().places(), kMessageUnit);
}

Tree InternodeSizing::TreeOf(int node, bool one_shot) const {
  return Tree::Of(node, cluster_.nodes,
                  one_shot ? cluster_.nodes : InternodeLimitsOf(simt()).radix);
}

AllReduceAlgorithm InternodeSizing::AlgorithmFor(int64_t bytes) const {
  if (bytes > most_in_tree_) return AllReduceAlgorithm::kTwoShot;
  const bool one_step = tree_depth_ == 1 || (prefers_one_shot_ && bytes <= most_in_one_shot_);
  return one_step ? AllReduceAlgorithm::kOneShot : AllReduceAlgorithm::kRecursiveDoubling;
}

Pattern InternodeSizing::PatternOf(AllReduceAlgorithm algorithm, int64_t bytes) const {
  if (algorithm == AllReduceAlgorithm::kTwoShot) return Pattern::kTwoShot;
  if (algorithm == AllReduceAlgorithm::kRing) return Pattern::kRing;
  const bool fits = algorithm == AllReduceAlgorithm::kOneShot && bytes <= most_in_one_shot_;
  return fits ? Pattern::kOneShot : Pattern::kTree;
}

// The most that a message can have in a call with so many `outboxes`.
int64_t InternodeSizing::LongestMessage(int outboxes) const {
  return AlignDown(Min(rail_layout_.slot_bytes(), OutboxBytes() / outboxes), kMessageUnit);
}

int InternodeSizing::RailsFor(int64_t bytes) const {
  return static_cast<int>(std::clamp<int64_t>(bytes / InternodeLimitsOf(simt()).least_rail_bytes, 1,
                                              cluster_.smallest_node));
}

GridAnd<HierarchicalCut> InternodeSizing::CutHierarchical(Pattern pattern, int64_t bytes,
                                                          bool reduces, int tree_depth) const {
  const int nodes = cluster_.nodes;
  const int window = rail_layout_.window();
  const bool all_pairs = pattern >= Pattern::kTwoShot;
  HierarchicalCut cut{.pattern = pattern, .total_bytes = bytes, .portion_bytes = bytes};
  cut.widens =
      reduces && (pattern == Pattern::kRing || (pattern == Pattern::kTree && tree_depth > 1));
  cut.greets = tree_depth > 1 && most_in_one_shot_ >= 0;
  if (cut.by_rank()) cut.total_bytes *= cluster_.ranks;
  cut.rails = pattern == Pattern::kOneShot ? one_shot_routes().rails : RailsFor(cut.total_bytes);
  if (pattern == Pattern::kTwoShot || pattern == Pattern::kRing) {
    const int64_t even = DivideUp<int64_t>(bytes, nodes);
    cut.portion_bytes = RoundUp(even, even < kGoodPutBytes ? kMessageUnit : cut.rails * kLineBytes);
  }

  const int64_t on_rail = cut.RailBytes(cut.by_rank() ? cluster_.largest_node : 1);
  int64_t longest = LongestMessage(OutboxesOf(pattern, nodes, window, tree_depth));
  if (cut.widens) longest = AlignDown(longest / 2, kMessageUnit);
  if (all_pairs) {
    longest = Min(longest, Max(RoundUp(DivideUp<int64_t>(on_rail, window), kLineBytes),
                               InternodeLimitsOf(simt()).least_pipelined));
  }
  int64_t message = Max(on_rail, kMessageUnit);
  if (message > longest) {
    message = Min(longest, RoundUp(DivideUp(on_rail, DivideUp(on_rail, longest)), kLineBytes));
    cut.chunks = DivideUp(on_rail, message);
  }
  cut.message_bytes = static_cast<int32_t>(message);
  cut.outbox_bytes = cut.message_bytes * (cut.widens ? 2 : 1);
  const Grid grid = ShareOut(cut, all_pairs ? nodes : 1);
  return {grid, cut};
}

// Shares out a message among blocks and workers. A stage has up to so many `messages`.
Grid InternodeSizing::ShareOut(HierarchicalCut& cut, int messages) const {
  const InternodeLimits& limits = InternodeLimitsOf(simt());
  const int64_t message = cut.message_bytes;
  const int64_t even =
      Max(DivideUp<int64_t>(message, blocks_), limits.least_block_bytes / messages);
  const bool one_shot = cut.pattern == Pattern::kOneShot;
  const int64_t share =
      Min(RoundUp(even, kWarpBytes), one_shot ? Min(message, OneShotShare()) : message);
  // A node of one rank passes nothing through its slots.
  const int64_t slot = cluster_.largest_node == 1 ? INT32_MAX : node_layout_.slot_bytes();
  // Each worker should have a piece of what a round brings.
  const auto for_each =
      static_cast<int64_t>(std::bit_floor<uint64_t>(Min(slot, messages * share) / workers_));
  const int64_t piece =
      Min(simt() ? std::clamp(for_each, kWarpBytes, limits.longest_piece) : limits.longest_piece,
          Min(share, slot));
  cut.block_bytes = static_cast<int32_t>(share);
  cut.piece_bytes = static_cast<int32_t>(piece);
  cut.pieces = Divisor(static_cast<int32_t>(DivideUp(share, piece)));
  cut.pieces_in_round = static_cast<int32_t>(slot / piece);
  const int64_t tasks =
      int64_t{one_shot ? one_shot_routes().places() : messages} * cut.pieces.value() * cut.rails;
  return {.blocks = static_cast<int>(DivideUp(message, share)),
          .workers = static_cast<int>(Min<int64_t>(tasks, workers_))};
}

GridAnd<AllToAllCut> InternodeSizing::CutAllToAll(int64_t bytes, bool even) const {
  const InternodeLimits& limits = InternodeLimitsOf(simt());
  const int64_t longest = LongestMessage(2 * rail_layout_.window() * cluster_.nodes);
  const int64_t message = even ? Min(bytes, longest) : longest;
  const int64_t piece = Min(message, limits.longest_piece);
  const AllToAllCut cut{.rounds = DivideUp(bytes, message),
                        .message_bytes = static_cast<int32_t>(message),
                        .piece_bytes = static_cast<int32_t>(piece),
                        .pieces = Divisor(static_cast<int32_t>(DivideUp(message, piece))),
                        .largest_node = cluster_.largest_node};
  const int64_t useful = DivideUp(cluster_.nodes * message, limits.least_block_bytes);
  const int blocks = even ? static_cast<int>(Min<int64_t>(useful, blocks_)) : blocks_;
  const int tasks = DivideUp(cluster_.ranks * cut.pieces.value(), blocks);
  return {{.blocks = blocks, .workers = Min(tasks, workers_)}, cut};
}

}  // namespace mori::collectives
