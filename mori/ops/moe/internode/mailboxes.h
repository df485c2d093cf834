// What the host and the kernels of a plan on several nodes agree on: the messages that ranks send
// each other, and where those lie in a slot.
//
// A rank sends each of its gateways a *list*, with a record for each of its tokens that the
// gateway's node needs. In a combine, the gateway answers with its node's *sums*, a record for each
// of the list's. A message is a head and then records, and goes in chunks, each with a flag.
//
// Even and odd calls have inboxes of their own. No rank ends a call before all have begun it, so a
// rank that begins call n knows that all have ended call n - 2, and no message needs an ack.
#pragma once

#include <cstdint>

#include "mori/channel/topology.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

// How many records a block makes between two barriers, at most.
inline constexpr int kBatchRecords = 4;

enum class MessageKind : uint8_t { kList, kSums };

struct alignas(8) MessageHead {
  uint32_t signature;
  int32_t records;
};

struct MessageFormat {
  MORI_HOST_DEVICE int64_t RecordAt(int record) const {
    return RoundUp(head_bytes, 32) + record * record_bytes;
  }
  // The records in chunk `index` of a message that has `records`. The first chunk is sent even if
  // it has none, since the head goes with it.
  MORI_HOST_DEVICE Range Chunk(int records, int index) const {
    return Part(records, chunk.value(), index);
  }
  // The bytes of the message that go with the records of one Chunk().
  MORI_HOST_DEVICE Range BytesOf(Range records) const {
    return {records.begin == 0 ? 0 : RecordAt(static_cast<int>(records.begin)),
            records.end == 0 ? head_bytes : RecordAt(static_cast<int>(records.end))};
  }

  MessageKind kind{};
  int32_t head_bytes = sizeof(MessageHead);  // with any counts that follow the MessageHead
  int64_t offset = 0;                        // where the message starts in its mailbox
  int64_t record_bytes = 0;
  // A record starts with its row, if it has one. These are the offsets of what follows.
  int64_t scales = 0;
  int64_t labels = 0;  // a list's Labels, or the weight gradients of a sum
  Divisor chunk;       // the records in a chunk
};

// What a list says of a token. Its hops, weights and ids follow, top_k of each.
struct alignas(8) Labels {
  static MORI_HOST_DEVICE int Bytes(int top_k) { return 16 + 16 * top_k; }

  MORI_HOST_DEVICE Hop* hops() { return reinterpret_cast<Hop*>(this + 1); }
  MORI_HOST_DEVICE float* weights(int top_k) { return reinterpret_cast<float*>(hops() + top_k); }
  MORI_HOST_DEVICE int32_t* ids(int top_k) {
    return reinterpret_cast<int32_t*>(weights(top_k) + top_k);
  }

  int32_t token;
  uint32_t ranks;  // BitOf() each rank of the list's node that gets a row
};

// Ranks of a large node share bits.
MORI_HOST_DEVICE uint32_t BitOf(const Topology& topology, int rank) {
  return 1U << topology.IndexOf(rank) % 32;
}

// How a rank wants its gateways to sum. It is in the flags of a combine's messages.
struct SumMode {
  static constexpr int kBits = 2;
  static constexpr uint32_t kUnweighted = 1;
  // The hops and weights are in the combine's list, and not those that the gateway remembers.
  static constexpr uint32_t kListed = 2;
};

// The points of a kernel at which its blocks wait for each other.
enum class Meeting : uint8_t { kNumbered, kChecked, kGuessed, kEnded, kCount };

// What a slot's kernels keep from call to call. Only its own rank uses it.
struct Progress {
  uint64_t calls;         // how many have ended
  uint64_t sends;         // one more than `calls` between a send and its receive
  uint64_t last_send;     // the last send's pair number and signature
  uint64_t last_combine;  // the number of that call
  uint64_t hesitates;     // whether guessing the rail peers' SumMode would have failed last time
  alignas(128) uint64_t arrived[static_cast<int>(Meeting::kCount)];
  alignas(128) uint64_t flushes[kMaxBlocks];  // the ticket of each block's last flush
};

// Offsets in a slot. Mailboxes are numbered: 0 has a rank's list for its own node, and the others
// belong to its rail peers, by rail index. The first of a node's also serves the rank's gateway
// there.
struct Mailboxes {
  static MORI_HOST_DEVICE int ForNode(const Topology& topology, int at, int other) {
    return at == other ? 0 : 1 + Topology::AmongOthers(at, other) * topology.peers_per_node;
  }

  MORI_HOST_DEVICE int64_t Inbox(uint64_t call, int box) const {
    return inboxes + (static_cast<int>(call % 2) * count + box) * box_bytes;
  }
  // Box 0 has no outbox: it is written in place.
  MORI_HOST_DEVICE int64_t Outbox(int box) const { return outboxes + (box - 1) * box_bytes; }
  MORI_HOST_DEVICE int64_t Ledger(int box) const { return ledgers + (box - 1) * ledger_bytes; }
  MORI_HOST_DEVICE int64_t Flag(uint64_t call, int box, MessageKind kind, int chunk) const {
    return flags + WordOf(static_cast<int>(call % 2) * count + box, kind, chunk);
  }
  // How much of an outgoing chunk has been written.
  MORI_HOST_DEVICE int64_t Counter(int box, MessageKind kind, int chunk) const {
    return counters + WordOf(box, kind, chunk);
  }
  MORI_HOST_DEVICE int64_t WordOf(int box, MessageKind kind, int chunk) const {
    return 8 * ((int64_t{2} * box + static_cast<int>(kind)) * max_chunks + chunk);
  }

  int32_t count = 0;
  int32_t max_records = 0;
  int32_t max_chunks = 0;
  int64_t box_bytes = 0;
  int64_t ledger_bytes = 0;

  int64_t progress = 0;
  // For each rank of the node, by index: the last combine in which it has read this rank's rows.
  int64_t acks = 0;
  int64_t flags = 0;
  int64_t counters = 0;
  // For each cell of this rank's tokens, a Hop to a node and to a record of that node's list.
  int64_t node_hops = 0;
  // A *ledger* is what a gateway remembers of a rail peer's last dispatch: the list without rows.
  int64_t ledgers = 0;
  int64_t inboxes = 0;
  int64_t outboxes = 0;
};

// What a block keeps in its scratch memory for a whole kernel.
struct BlockState {
  Topology topology;
  uint64_t call;
  uint32_t signature;
  uint32_t longest;  // at least as many records as any message that the block has heard of has
  int32_t picked;    // how many records a dispatch has found that it wants
  // The rest are booleans.
  uint32_t hesitates;  // as in Progress
  uint32_t has_posted;
  uint32_t has_filled_chunk;
  uint32_t differs;  // a rail peer has another SumMode than this rank
  uint32_t spoiled;  // a sum lacks a row
};

// What both kernels are given, beside their Slot.
struct InternodeCall {
  CallPart part{};
  Mailboxes boxes;
  MessageFormat list;
  MessageFormat ledger;
  // This rank's own tokens, of which the first `own_blocks` blocks have a run each.
  RowSplit own;
  int32_t own_blocks = 0;
  int32_t tile_words = 0;
  // Offsets in scratch memory, in 32-bit words.
  int32_t state = 0;
  int32_t list_sizes = 0;  // the records in this rank's list for each node
};

}  // namespace mori::moe
