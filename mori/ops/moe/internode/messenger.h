// The signalling of a call across nodes: it sends and awaits the messages of mailboxes.h, and lets
// a rank's blocks wait for each other.
//
// Blocks count what they have written of a chunk in their own device's memory, and whichever
// completes the chunk posts it with its flag, as one command. So what crosses the network does not
// depend on the number of blocks, and no flag follows data from another ring.
#pragma once

#include <cstdint>
#include <utility>

#include "mori/channel/access/peer_access.h"
#include "mori/ops/moe/internode/mailboxes.h"

namespace mori::moe {

// An inbox on this node.
struct Inbox {
  int holder;
  int box;
};

// A message that this rank is writing.
struct Outgoing {
  int box;
  int records;
  uint32_t mode = 0;
  const char* rows = nullptr;  // if not null, the records are sent from here
};

// All workers of a block make the calls, except for those whose names end in InLane. After a
// failure they must make no more.
template <Worker W>
class Messenger {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Messenger(W& worker, const Slot& slot, const InternodeCall& call)
      : worker_(worker), slot_(slot), call_(call) {}

  MORI_DEVICE W& worker() const { return worker_; }
  MORI_DEVICE const Slot& slot() const { return slot_; }
  MORI_DEVICE const InternodeCall& call() const { return call_; }
  MORI_DEVICE int rank() const { return slot_.context.rank; }
  MORI_DEVICE Progress& progress() const { return *slot_.Local<Progress>(call_.boxes.progress); }
  // Both are known after Begin().
  MORI_DEVICE BlockState& state() const {
    return *reinterpret_cast<BlockState*>(worker_.scratch() + 4 * call_.state);
  }
  MORI_DEVICE const Topology& topology() const { return state().topology; }

  MORI_DEVICE void Enter(Phase phase) const { mori::Enter(worker_, slot_.context, phase); }

  // Fails if the communicator has, or if the call is out of turn: graphs can replay the halves of
  // calls in any order. A receive has its send's signature, and any other call has signature().
  template <class Signature>
  MORI_DEVICE bool Begin(Signature signature) const {
    return worker_.BlockAll(1, [&](int) {
      const Progress& seen = progress();
      const bool receives = call_.part == CallPart::kReceive;
      state() = {.topology = slot_.context.network->topology,
                 .call = seen.calls + 1,
                 .signature = receives ? static_cast<uint32_t>(seen.last_send) : signature(),
                 .hesitates = static_cast<uint32_t>(seen.hesitates)};
      const bool in_turn = receives
                               ? seen.sends == seen.calls + 1 && seen.last_send >> 32 == slot_.pair
                               : seen.sends == seen.calls;
      return !HasFailed<Lane>(slot_.context) &&
             (in_turn || Raise<Lane>(slot_.context, FaultKind::kUnpaired));
    });
  }

  // Waits until the first `blocks` blocks have all come to `meeting`, and sees what they wrote.
  MORI_DEVICE bool Meet(Meeting meeting, int blocks) const {
    if (blocks == 1) return true;
    Publish();
    return worker_.BlockAll(1, [&](int) {
      return ArriveInLane(meeting, blocks) || AwaitArrivalsInLane(meeting, blocks);
    });
  }

  // Ends the kernel. Only block 0 waits for the others, and can fail. A call that receives ends
  // only when its messages have left the machine, so that the process may end, and so that the next
  // call may overwrite the outboxes.
  MORI_DEVICE bool End() const {
    const bool receives = call_.part != CallPart::kSend;
    const int blocks = worker_.blocks();
    Enter(Phase::kAwaitFinish);
    worker_.BlockSync();
    if (receives && worker_.index() == worker_.workers_per_block() - 1)
      worker_.ForEach(1, [&](int) { net().AwaitLocal(progress().flushes[worker_.block()]); });
    const bool ended = worker_.BlockAll(blocks > 1 ? 1 : 0, [&](int) {
      return ArriveInLane(Meeting::kEnded, blocks) || worker_.block() != 0 ||
             AwaitArrivalsInLane(Meeting::kEnded, blocks);
    });
    if (!ended || worker_.block() != 0) return ended;
    worker_.BlockForEach(1 + (receives ? Net::CountDirectQueues(slot_.context) : 0), [&](int i) {
      i == 0 ? AdvanceInLane(receives) : net().FlushDirectQueue(i - 1);
    });
    return true;
  }

  // Where this rank writes the message of `box`.
  MORI_DEVICE char* Draft(const MessageFormat& format, int box) const {
    const Mailboxes& boxes = call_.boxes;
    return slot_.Local((box == 0 ? boxes.Inbox(state().call, 0) : boxes.Outbox(box)) +
                       format.offset);
  }
  MORI_DEVICE void WriteHeadInLane(const MessageFormat& format, Outgoing message) const {
    *reinterpret_cast<MessageHead*>(Draft(format, message.box)) = {state().signature,
                                                                   message.records};
  }
  // Lets CountInLane() and the blocks' meetings cover what the block has written.
  MORI_DEVICE void Publish() const {
    Lane::FlushWrites();
    worker_.BlockSync();
  }
  // Counts the records `made` as written, and with `head` the head too, which must go with records
  // that start at 0. It sends each chunk that is then complete. Publish() must come first.
  MORI_DEVICE void CountInLane(const MessageFormat& format, Outgoing message, Range made,
                               bool head) const {
    MORI_NO_UNROLL
    for (int index = static_cast<int>(made.begin) / format.chunk; head || made.size() > 0;
         ++index, head = false) {
      const Range chunk = format.Chunk(message.records, index);
      const int64_t end = Min(made.end, chunk.end);
      const uint64_t parts = end - made.begin + (head ? 1 : 0);
      const uint64_t all = chunk.size() + (index == 0 ? 1 : 0);
      auto* const counter =
          slot_.Local<uint64_t>(call_.boxes.Counter(message.box, format.kind, index));
      // The add releases this block's records, and acquires the others'.
      if (parts == all || Lane::FetchAdd(counter, parts) + parts == all) {
        Lane::Store(counter, uint64_t{0});
        SendChunk(slot_, call_.boxes, state(), format, message, index, worker_.block());
      }
      made.begin = end;
    }
  }
  // Lets a CPU rank send full chunks while it makes the next, and take in what has come. Shorter
  // ones wait for Flush(), so that a small call has one packet for each peer.
  MORI_DEVICE void KeepMoving() const {
    if constexpr (kDrives<Lane>) {
      if (std::exchange(state().has_filled_chunk, 0) != 0) slot_.context.network->driver->Help();
    }
  }
  // Follows the block's last CountInLane(), and waits for nothing.
  MORI_DEVICE void Flush() const {
    worker_.BlockForEach(1, [&](int) {
      if (state().has_posted != 0) progress().flushes[worker_.block()] = net().StartFlush();
      state().has_posted = 0;
    });
  }

  // Where this node has the list of rank `from`.
  MORI_DEVICE Inbox ListOf(int from) const {
    if (topology().IsIntranode(from)) return {from, 0};
    return {topology().LocalGateway(from), 1 + topology().RailIndex(from, topology().node)};
  }
  MORI_DEVICE char* Message(const MessageFormat& format, Inbox inbox) const {
    return slot_.region.At(inbox.holder,
                           call_.boxes.Inbox(state().call, inbox.box) + format.offset);
  }
  MORI_DEVICE uint64_t* Flag(const MessageFormat& format, Inbox inbox, int chunk) const {
    return slot_.region.At<uint64_t>(inbox.holder,
                                     call_.boxes.Flag(state().call, inbox.box, format.kind, chunk));
  }

  // Waits for a chunk whose flag has `mode`.
  MORI_DEVICE bool AwaitChunkInLane(Awaited from, const uint64_t* flag, uint32_t mode) const {
    return Await(from, flag, {state().call << SumMode::kBits | mode, 0});
  }
  // Waits for the first chunk of a list, in any mode. On a CPU, survey() marks the other ranks that
  // are missing.
  template <class Survey = NoSurvey>
  MORI_DEVICE bool AwaitListInLane(Awaited from, Inbox inbox, Survey survey = {}) const {
    return Await(from, Flag(call_.list, inbox, 0), AnyMode(), survey);
  }
  // For a survey().
  MORI_DEVICE void MarkIfMissing(int from) const {
    if (!AnyMode()(Lane::Load(Flag(call_.list, ListOf(from), 0))))
      MarkMissing<Lane>(slot_.context, {from, Step::kBegin});
  }
  // Gives the records of a message whose first chunk has come from rank `from`. If that rank is in
  // another call, it fails the communicator and gives -1.
  MORI_DEVICE int ReadHeadInLane(int from, const char* message) const {
    const MessageHead head = *reinterpret_cast<const MessageHead*>(message);
    if (head.signature == state().signature)
      return Min(Max(head.records, 0), call_.boxes.max_records);
    Raise<Lane>(slot_.context, FaultKind::kOtherCall, from);
    return -1;
  }
  // Waits until a word of this rank is at least `least`.
  MORI_DEVICE bool AwaitAtLeastInLane(Awaited from, const uint64_t* word, uint64_t least) const {
    return Await(from, word, {least, UINT64_MAX - least});
  }

 private:
  using Net = NetChannel<Lane>;

  // Accepts the words from `least` to `beyond` more than that.
  struct Wanted {
    MORI_DEVICE bool operator()(uint64_t word) const { return word - least <= beyond; }

    uint64_t least;
    uint64_t beyond;
  };
  MORI_DEVICE Wanted AnyMode() const {
    return {state().call << SumMode::kBits, (1 << SumMode::kBits) - 1};
  }

  MORI_DEVICE Net net() const { return {slot_.context, worker_.block()}; }

  template <class Survey = NoSurvey>
  MORI_DEVICE bool Await(Awaited from, const uint64_t* word, Wanted wanted,
                         Survey survey = {}) const {
    const ChannelContext& context = slot_.context;
    if (Glance<Lane>(context, word, wanted)) [[likely]]
      return true;
    if constexpr (kOnGpu) {
      return AwaitLong(context, from, word, wanted);
    } else {
      return KeepWaiting<Lane>(context, from, word, wanted, survey);
    }
  }
  static MORI_DEVICE_COLD bool AwaitLong(const ChannelContext& context, Awaited from,
                                         const uint64_t* word, Wanted wanted) {
    return KeepWaiting<Lane>(context, from, word, wanted);
  }

  // Returns whether this block is the last to come. The add releases what the block has published,
  // and acquires what the earlier ones have.
  MORI_DEVICE bool ArriveInLane(Meeting meeting, int blocks) const {
    const uint64_t before = Lane::FetchAdd(&progress().arrived[static_cast<int>(meeting)], 1);
    if (static_cast<int>(before) + 1 < blocks) return false;
    Lane::Wake(&slot_.context.OwnControl()->waker);
    return true;
  }
  MORI_DEVICE bool AwaitArrivalsInLane(Meeting meeting, int blocks) const {
    return AwaitAtLeastInLane({rank(), Step::kFinish, false},
                              &progress().arrived[static_cast<int>(meeting)], blocks);
  }

  // All blocks have come to their end, so none reads these words any more.
  MORI_DEVICE void AdvanceInLane(bool receives) const {
    Progress& next = progress();
    for (uint64_t& arrived : next.arrived) Lane::Store(&arrived, uint64_t{0});
    next.sends = state().call;
    next.last_send = uint64_t{slot_.pair} << 32 | state().signature;
    if (receives) next.calls = state().call;
  }

  static MORI_DEVICE_COLD void SendChunk(const Slot& slot, const Mailboxes& boxes,
                                         BlockState& state, const MessageFormat& format,
                                         Outgoing message, int index, int ring) {
    const Topology& topology = state.topology;
    const int rank = slot.context.rank;
    const uint64_t flag = state.call << SumMode::kBits | message.mode;
    if (message.box == 0) {
      // The release orders the chunk before its flag.
      Lane::StoreRelease(slot.Local<uint64_t>(boxes.Flag(state.call, 0, format.kind, index)), flag);
      for (int i = 0; Lane::kSleeps && i < topology.SizeOf(topology.node); ++i)
        Lane::Wake(&slot.context.ControlOf(topology.RankAt(topology.node, i))->waker);
      return;
    }
    const bool is_list = format.kind == MessageKind::kList;
    const int node = Topology::Other(topology.node, (message.box - 1) / topology.peers_per_node);
    const int peer =
        is_list ? topology.Gateway(rank, node) : topology.RailPeer(rank, message.box - 1);
    const int box = is_list ? 1 + topology.RailIndex(rank, node)
                            : Mailboxes::ForNode(topology, node, topology.node);
    const uint64_t there = slot.region.key + boxes.Inbox(state.call, box) + format.offset;
    const Range records = format.Chunk(message.records, index);
    Range bytes = format.BytesOf(records);
    const char* from = slot.Local(boxes.Outbox(message.box) + format.offset + bytes.begin);
    const Net net(slot.context, ring);
    if (message.rows != nullptr && records.size() > 0) {
      if (index == 0) net.Put({peer, there}, from, format.head_bytes);
      bytes.begin = format.RecordAt(static_cast<int>(records.begin));
      from = message.rows + records.begin * format.record_bytes;
    }
    net.PutSignal({peer, there + bytes.begin}, from, bytes.size(), /*pageable=*/false,
                  {peer, slot.region.key + boxes.Flag(state.call, box, format.kind, index)},
                  AtomicOp::kSwap, flag);
    Lane::ScratchOr(&state.has_posted, 1);
    if (kDrives<Lane> && records.size() == format.chunk.value()) state.has_filled_chunk = 1;
  }

  W& worker_;
  const Slot& slot_;
  const InternodeCall& call_;
};

}  // namespace mori::moe
