#include "mori/ops/moe/host/internode_sizing.h"

#include <algorithm>
#include <utility>

#include "mori/ops/moe/combine/output_stager.h"
#include "mori/ops/moe/dispatch/token_writer.h"
#include "mori/ops/moe/host/sizing.h"

namespace mori::moe {
namespace {

// With chunks of at least this many records, 128 tokens have four flags for a peer. In a combine,
// the list takes one of them.
constexpr int kLeastListChunk = 32;
constexpr int kLeastSumsChunk = 43;

Divisor ChunkOf(const DeviceInfo& device, int64_t record_bytes, int least) {
  // A CPU pays for each chunk with system calls of its own.
  const int64_t bytes = device.kind == DeviceKind::kCpu ? 1 << 20 : 256 << 10;
  return Divisor(static_cast<int32_t>(Max<int64_t>(least, bytes / record_bytes)));
}

// A dispatch's list, whose head has `counts` counts. It has no chunks yet.
MessageFormat RowsFormat(int top_k, int counts, int64_t row_bytes, int64_t scale_bytes) {
  const auto scales = RoundUp<int64_t>(row_bytes, 16);
  const auto labels = RoundUp<int64_t>(scales + scale_bytes, 16);
  return {.head_bytes = int{sizeof(MessageHead)} + 4 * counts,
          .record_bytes = RoundUp<int64_t>(labels + Labels::Bytes(top_k), 32),
          .scales = scales,
          .labels = labels};
}

// A combine's list, and a ledger. It is one chunk, also where its records stand for blocks.
MessageFormat LabelsFormat(int top_k) {
  return {.record_bytes = Labels::Bytes(top_k), .chunk = Divisor(1 << 30)};
}

// The sums lie after a combine's list. They have no chunks yet.
MessageFormat SumsFormat(const MoeOptions& options, int64_t row_bytes, bool gradients) {
  const int64_t list = LabelsFormat(options.top_k).RecordAt(static_cast<int>(options.max_tokens));
  const int64_t labels = gradients ? RoundUp<int64_t>(row_bytes, 16) : 0;
  return {.kind = MessageKind::kSums,
          .offset = RoundUp<int64_t>(list, 256),
          .record_bytes = gradients ? labels + RoundUp(4 * options.top_k, 16) : row_bytes,
          .labels = labels};
}

// Whether any routing can bring a rank more rows than `slot` has room for in a call.
bool CanLackRoom(const MoeOptions& options, int ranks, const Slot& slot) {
  const Bins& bins = slot.bins;
  const bool one_each = !bins.by_expert || (bins.fixed_rows > 0 && bins.merges);
  const int64_t rows = options.max_tokens * ranks * (one_each ? 1 : options.top_k);
  if (bins.fixed_rows > 0) return rows > bins.fixed_rows;
  const int64_t padding = (options.alignment - 1) * bins.per_rank.value();
  return (rows + padding) / options.alignment * options.alignment > slot.capacity;
}

// Shares out `tokens` rows among the blocks, with pieces that suit a batch of them.
RowSplit SplitBatches(const InternodePlan& plan, int64_t tokens, int64_t row_bytes,
                      int other_tasks) {
  const int blocks = plan.options.blocks;
  return SplitRows({Min<int64_t>(tokens, int64_t{kBatchRecords} * blocks), row_bytes, blocks,
                    plan.device.workers_per_block, other_tasks});
}

// `own` is how a call on one node would share out this rank's tokens.
InternodeCall CallOf(const InternodePlan& plan, const RowSplit& own) {
  InternodeCall call{
      .boxes = plan.boxes,
      .ledger = LabelsFormat(plan.options.top_k),
      .own = SplitBatches(plan, own.tokens, own.row_bytes, own.tasks.value() - own.pieces),
      .own_blocks = BlocksOf(own),
      .tile_words = TileWords(own.tokens, plan.shape.nodes)};
  call.own.tokens = own.tokens;
  call.own.tokens_per_block = own.tokens_per_block;
  return call;
}

// The words at the start of scratch memory that numbering the lists, or the workers' rows, take.
int SharedWords(const InternodePlan& plan, const InternodeCall& call) {
  return Max(2 * call.tile_words * plan.shape.nodes,
             plan.device.workers_per_block * plan.options.top_k * int{kListEntryBytes / 4});
}

// Puts the scratch memory of `call` after the first `words`, and returns where it ends.
int32_t AddScratch(const InternodePlan& plan, int32_t words, InternodeCall& call) {
  call.state = RoundUp(words, 2);
  call.list_sizes = call.state + int{sizeof(BlockState)} / 4;
  return call.list_sizes + plan.shape.nodes;
}

// A rank works for its node's tokens, however few it has itself.
int BlocksToReceive(const InternodePlan& plan) {
  return static_cast<int>(
      std::clamp<int64_t>(plan.options.max_tokens * plan.ranks, 1, plan.options.blocks));
}

}  // namespace

NodeShape NodeShape::Filled(int ranks, int ranks_per_node) {
  if (ranks_per_node == 0 || ranks_per_node >= ranks) return {};
  const int last = (ranks - 1) % ranks_per_node + 1;
  return {DivideUp(ranks, ranks_per_node), ranks_per_node, DivideUp(ranks_per_node, last)};
}

NodeShape NodeShape::Of(const Topology& topology) {
  if (topology.nodes == 1) return {};
  NodeShape shape{topology.nodes, 0, topology.peers_per_node};
  for (int node = 0; node < topology.nodes; ++node)
    shape.largest = Max(shape.largest, topology.SizeOf(node));
  return shape;
}

Mailboxes LayOutMailboxes(const MoeOptions& options, int ranks, NodeShape shape, int64_t& end) {
  const auto take = [&end](int64_t bytes) {
    return std::exchange(end, RoundUp<int64_t>(end + bytes, 256));
  };
  const auto records = static_cast<int32_t>(options.max_tokens);
  const MessageFormat rows =
      RowsFormat(options.top_k, BinsOf(options, ranks).count,
                 options.hidden * SizeOf(options.dtype), options.scale_bytes);
  const MessageFormat sums =
      SumsFormat(options, options.hidden * SizeOf(options.combine_dtype), /*gradients=*/true);
  Mailboxes boxes{.count = 1 + shape.rail_peers(),
                  .max_records = records,
                  .max_chunks = Max(1, DivideUp(records, kLeastListChunk)),
                  .box_bytes = RoundUp<int64_t>(
                      Max(rows.RecordAt(records), sums.offset + sums.RecordAt(records)), 256),
                  .ledger_bytes = sums.offset};
  const int64_t words = boxes.WordOf(boxes.count, {}, 0);
  boxes.progress = take(sizeof(Progress));
  boxes.acks = take(int64_t{8} * shape.largest);
  boxes.flags = take(2 * words);
  boxes.counters = take(words);
  boxes.node_hops = take(options.max_tokens * options.top_k * int64_t{sizeof(Hop)});
  boxes.ledgers = take(shape.rail_peers() * boxes.ledger_bytes);
  boxes.inboxes = take(2 * boxes.box_bytes * boxes.count);
  boxes.outboxes = take(shape.rail_peers() * boxes.box_bytes);
  return boxes;
}

InternodeDispatchArgs AcrossNodes(const InternodePlan& plan, const DispatchArgs& whole) {
  const Slot& slot = whole.slot;
  InternodeDispatchArgs args{whole, CallOf(plan, whole.split),
                             CanLackRoom(plan.options, plan.ranks, slot)};
  InternodeCall& call = args.internode;
  const int counts =
      (args.may_overflow ? plan.ranks : plan.shape.largest) * slot.bins.per_rank.value();
  call.list = RowsFormat(slot.top_k, counts, args.row_bytes, args.scales.row_bytes);
  call.list.chunk = ChunkOf(plan.device, call.list.record_bytes, kLeastListChunk);
  args.signature += call.list.chunk.value();
  args.quantizer.scale_step = 1;  // a record has its scales side by side
  // A replay brings the gateways its route's weights too, for the combine that follows it.
  if (args.features.replay) args.batch.weights = args.route.weights;
  args.split = SplitRows({plan.options.max_tokens * plan.ranks, args.row_bytes, plan.options.blocks,
                          plan.device.workers_per_block, kOtherDispatchTasks});
  args.scratch = LayOutScratch(args, SharedWords(plan, call));
  args.inboxes = AddScratch(plan, args.scratch.end, call);
  args.window = args.inboxes + plan.ranks;
  return args;
}

InternodeCombineArgs AcrossNodes(const InternodePlan& plan, const CombineArgs& whole,
                                 const StagedRows& staged) {
  const RowSplit& own = whole.split;
  const int other_tasks = own.tasks.value() - own.pieces;
  InternodeCombineArgs args{whole, CallOf(plan, own),
                            SumsFormat(plan.options, own.row_bytes, other_tasks > 0), staged};
  InternodeCall& call = args.internode;
  call.list = call.ledger;
  args.sums.chunk = ChunkOf(plan.device, args.sums.record_bytes, kLeastSumsChunk);
  args.signature += args.sums.chunk.value();
  args.has_own_weights = args.weights != nullptr && args.weights != args.output.route.weights;
  args.split = SplitBatches(plan, plan.options.max_tokens * plan.shape.rail_peers(), own.row_bytes,
                            other_tasks);
  args.requests = AddScratch(
      plan, Max(SharedWords(plan, call), RunCopierBytes(StagedRuns(args.slot)) / 4), call);
  return args;
}

Grid GridOf(const InternodePlan& plan, const InternodeDispatchArgs& args) {
  const InternodeCall& call = args.internode;
  const bool sends = call.part == CallPart::kSend;
  return {.blocks = sends ? call.own_blocks : BlocksToReceive(plan),
          .scratch_bytes = int64_t{4} * (args.window + 2 * kWindowRecords),
          .workers = sends ? call.own.workers : Max(call.own.workers, args.split.workers)};
}

Grid GridOf(const InternodePlan& plan, const InternodeCombineArgs& args) {
  const InternodeCall& call = args.internode;
  const bool is_short = call.part == CallPart::kSend && !args.staged.copies();
  return {.blocks = is_short ? call.own_blocks : BlocksToReceive(plan),
          .scratch_bytes = int64_t{4} * (args.requests + plan.shape.rail_peers()),
          .workers = Max(call.own.workers, args.split.workers)};
}

}  // namespace mori::moe
