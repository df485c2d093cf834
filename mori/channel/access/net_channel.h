// One lane's access to the ranks on other nodes: it posts commands to a ring of the proxy. A ring's
// commands reach each peer in the order of their tickets, but see Network::reorders_puts. Nothing
// here is inlined, so that kernels pay little for it where it is not used.
//
// For a peer that has a direct queue, what the NIC can do goes to that queue instead. A store that
// may be a signal then first waits for whatever took the other of the two paths.
#pragma once

#include <cstdint>

#include "mori/channel/access/direct_channel.h"
#include "mori/channel/sync/wait.h"

namespace mori {

// Whether this source's kernels can use direct queues. That takes twice the registers on a GPU, so
// a GPU source must ask for it with MORI_DIRECT_QUEUES, and otherwise uses only the proxy.
#if MORI_ON_GPU && !defined(MORI_DIRECT_QUEUES)
inline constexpr bool kDrivesNics = false;
#else
inline constexpr bool kDrivesNics = true;
#endif

// Once the communicator has failed, the methods do nothing and return zeros.
template <class Lane>
class NetChannel {
 public:
  // `ring_index` is taken modulo the number of rings.
  MORI_DEVICE NetChannel(const ChannelContext& context, int ring_index)
      : context_(context), ring_index_(ring_index & (context.network->rings - 1)) {}

  // Starts a put, and returns what AwaitLocal() takes. `from` is in use until that has returned.
  // Only the proxy may touch host memory that is `pageable`.
  MORI_DEVICE_COLD uint64_t Put(NetAddress to, const void* from, int64_t bytes,
                                bool pageable = false) const {
    if (uint64_t end = 0; IsDirect(to.peer) && PutDirectly(to, from, bytes, pageable, end))
      return end;
    if (bytes > kInline ? Lane::IsGlobal(from) || pageable : bytes > 0 && pageable)
      return Post({.op = Op::kPut, .on_host = pageable}, to, reinterpret_cast<uint64_t>(from),
                  bytes);
    MORI_NO_UNROLL
    for (int64_t done = 0; done < bytes; done += kInline) {
      const uint64_t end = Claim();
      if (end == 0) break;
      const auto size = static_cast<uint8_t>(Min(kInline, bytes - done));
      CopyIn(slots()[end - 1].words, static_cast<const uint8_t*>(from) + done, size);
      Commit(end, {Op::kPutInline, size}, {to.peer, to.address + done});
    }
    return 0;
  }
  // A Put(), and then a change of the 8-byte word at `signal`, which is on the same peer. `op` is a
  // swap or an add.
  MORI_DEVICE_COLD uint64_t PutSignal(NetAddress to, const void* from, int64_t bytes, bool pageable,
                                      NetAddress signal, AtomicOp op, uint64_t value) const {
    using Command = queue::ProxyCommand;
    const bool is_inline = bytes <= int64_t{8} * Command::kSignalAddress && !pageable;
    if (IsDirect(to.peer) || bytes == 0 || !(is_inline || pageable || Lane::IsGlobal(from))) {
      const uint64_t end = Put(to, from, bytes, pageable);
      op == AtomicOp::kAdd ? Change(op, signal, sizeof(value), value)
                           : Store(signal, sizeof(value), value);
      return end;
    }
    // As one command, the put and the signal share a fence here, a packet, and a kernel at the
    // peer.
    const uint64_t end = Claim();
    if (end == 0) return 0;
    uint64_t* const words = slots()[end - 1].words;
    if (is_inline) {
      CopyIn(words, static_cast<const uint8_t*>(from), static_cast<int>(bytes));
    } else {
      words[0] = reinterpret_cast<uint64_t>(from);
      words[1] = bytes;
    }
    words[Command::kSignalAddress] = signal.address;
    words[Command::kSignalValue] = value;
    Commit(end,
           {.op = is_inline ? Op::kPutInline : Op::kPut,
            .bytes = static_cast<uint8_t>(bytes),
            .atomic = op,
            .on_host = pageable},
           to);
    return is_inline ? 0 : end;
  }
  // Starts a get, and returns what AwaitLocal() takes. `to` is in use until that has returned.
  // `pageable` is as for Put().
  MORI_DEVICE_COLD uint64_t Get(void* to, NetAddress from, int64_t bytes,
                                bool pageable = false) const {
    if (IsDirect(from.peer) && GetDirectly(to, from, bytes)) return 0;
    if (bytes > 0 && (pageable || Lane::IsGlobal(to)))
      return Post({.op = Op::kGet, .on_host = pageable}, from, reinterpret_cast<uint64_t>(to),
                  bytes);
    MORI_NO_UNROLL
    for (int64_t done = 0; done < bytes; done += kInline) {
      const auto size = static_cast<uint8_t>(Min(kInline, bytes - done));
      const uint64_t end = Post({Op::kGetInline, size}, {from.peer, from.address + done});
      if (!TakeAnswer(end, static_cast<uint8_t*>(to) + done, size)) break;
    }
    return 0;
  }
  MORI_DEVICE bool AwaitLocal(uint64_t end) const {
    const auto direct_peer = static_cast<int>(end >> kTicketBits) - 1;
    return !kDrivesNics || direct_peer < 0
               ? AwaitSlot(end)
               : direct().Await(direct_peer, end & ((uint64_t{1} << kTicketBits) - 1));
  }
  MORI_DEVICE bool AwaitAllLocal() const {
    return AwaitSlot(Lane::Load(&counters().ring.reserved)) && SettleDirect(context_);
  }

  // Store(), Change() and Fetch() work on a word of 4 or 8 `bytes`.
  MORI_DEVICE void Store(NetAddress word, uint8_t bytes, uint64_t value) const {
    if (!IsDirect(word.peer) || !StoreDirectly(word, bytes, value))
      Post({Op::kStore, bytes}, word, value);
  }
  MORI_DEVICE void Change(AtomicOp op, NetAddress word, uint8_t bytes, uint64_t value) const {
    if (IsDirect(word.peer) && !direct().Settle(word.peer)) return;
    Post({.op = Op::kChange, .bytes = bytes, .atomic = op}, word, value);
  }
  MORI_DEVICE_COLD uint64_t Fetch(AtomicOp op, NetAddress word, uint8_t bytes, uint64_t value,
                                  uint64_t expected) const {
    uint64_t before = 0;
    TakeAnswer(Post({.op = Op::kFetch, .bytes = bytes, .atomic = op}, word, value, expected),
               reinterpret_cast<uint8_t*>(&before), bytes);
    return before;
  }

  // Returns when all that was posted to any ring or direct queue is complete, here and at the
  // peers.
  static MORI_DEVICE_COLD bool Quiet(const ChannelContext& context) {
    uint64_t ends[kMaxRings] = {};
    MORI_NO_UNROLL
    for (int i = 0; i < context.network->rings; ++i) ends[i] = NetChannel(context, i).StartQuiet();
    if (!SettleDirect(context)) return false;
    MORI_NO_UNROLL
    for (int i = 0; i < context.network->rings; ++i) {
      if (!NetChannel(context, i).EndQuiet(ends[i])) return false;
    }
    return !HasFailed<Lane>(context);  // a command may have found no slot
  }

  // Returns when what was posted to this ring has left this machine.
  MORI_DEVICE void Flush() const { AwaitSlot(StartFlush()); }
  // The first half of Flush(). AwaitFlushes() is the second.
  MORI_DEVICE_COLD uint64_t StartFlush() const {
    const uint64_t end = Post({Op::kFlush}, {context_.rank, 0});
    Push();
    return end;
  }
  // Waits for all flushes that have been started on this ring.
  MORI_DEVICE void AwaitFlushes() const { AwaitSlot(Lane::Load(&counters().ring.reserved)); }
  // Returns when the NIC has completed what was posted to the direct queue of `peer`, if there is
  // one.
  MORI_DEVICE void FlushDirect(int peer) const {
    if (IsDirect(peer)) direct().Flush(peer);
  }
  // For a loop over the direct queues, which are often far fewer than the ranks.
  static MORI_DEVICE int CountDirectQueues(const ChannelContext& context) {
    if (!kDrivesNics || context.network->direct == nullptr) return 0;
    return DirectChannel<Lane>(context).CountQueues();
  }
  MORI_DEVICE void FlushDirectQueue(int index) const {
    if constexpr (kDrivesNics) direct().Flush(direct().PeerOfQueue(index));
  }

  // Push() and Nudge() tell a CPU rank's proxy of new commands: see ProxyDriver. A GPU's proxy
  // finds them by itself.
  MORI_DEVICE void Push() const {
    if constexpr (kDrives<Lane>) context_.network->driver->Push();
  }
  MORI_DEVICE void Nudge() const {
    if constexpr (kDrives<Lane>) context_.network->driver->Nudge();
  }
  // Sends what is posted and hands the work back to the proxy's thread, for a caller that may not
  // wait again soon.
  MORI_DEVICE void Leave() const {
    Push();
    if constexpr (kDrives<Lane>) context_.network->driver->HandBack(/*at_once=*/false);
  }

 private:
  using Op = queue::ProxyOp;
  static constexpr int64_t kInline = queue::ProxyCommand::kInlineBytes;
  // What Put() returns for a direct queue has the ticket in this many low bits, and 1 + the peer
  // above them.
  static constexpr int kTicketBits = 52;

  MORI_DEVICE bool IsDirect(int peer) const {
    return kDrivesNics && context_.network->direct != nullptr && direct().Reaches(peer);
  }
  MORI_DEVICE DirectChannel<Lane> direct() const { return DirectChannel<Lane>(context_); }
  static MORI_DEVICE bool SettleDirect(const ChannelContext& context) {
    return !kDrivesNics || context.network->direct == nullptr ||
           DirectChannel<Lane>(context).SettleAll();
  }

  // PutDirectly(), GetDirectly() and StoreDirectly() return false if the proxy must do the access.
  MORI_DEVICE bool PutDirectly(NetAddress to, const void* from, int64_t bytes, bool pageable,
                               uint64_t& end) const {
    const auto remote = direct().Locate(to, bytes);
    if (bytes == 0 || !remote.found) return false;
    if (uint64_t word = 0; bytes <= kMaxInlineBytes && !pageable) {
      CopyIn(&word, static_cast<const uint8_t*>(from), static_cast<int>(bytes));
      direct().Post(to.peer, {QueueOp::kWriteInline, {}, remote.at, bytes, word});
      return true;
    }
    const auto local = direct().Locate(from, bytes);
    if (!local.found) return false;
    end = direct().Post(to.peer, {QueueOp::kWrite, local.at, remote.at, bytes}) |
          static_cast<uint64_t>(to.peer + 1) << kTicketBits;
    return true;
  }
  // Waits for the read at once, since a later wait could not tell it from a write, which a closed
  // peer may miss.
  MORI_DEVICE bool GetDirectly(void* to, NetAddress from, int64_t bytes) const {
    const auto remote = direct().Locate(from, bytes);
    const auto local = direct().Locate(to, bytes);
    if (bytes == 0 || !remote.found || !local.found) return false;
    const QueueRequest read{QueueOp::kRead, local.at, remote.at, bytes};
    direct().Await(from.peer, direct().Post(from.peer, read, /*reads=*/true), /*reads=*/true);
    return true;
  }
  MORI_DEVICE_COLD bool StoreDirectly(NetAddress word, uint8_t bytes, uint64_t value) const {
    const auto remote = direct().Locate(word, bytes);
    // The owner's proxy refuses a word that is not aligned.
    if (!remote.found || remote.at.address % bytes != 0) return !direct().Settle(word.peer);
    if (EndQuiet(StartQuiet()) && !HasFailed<Lane>(context_))
      direct().Post(word.peer, {QueueOp::kWriteInline, {}, remote.at, bytes, value});
    return true;
  }

  MORI_DEVICE uint64_t StartQuiet() const {
    const uint64_t quiet = Lane::LoadAcquire(&counters().quiet);
    return quiet == Lane::Load(&counters().ring.reserved) ? 0
                                                          : Post({Op::kQuiet}, {context_.rank, 0});
  }
  MORI_DEVICE bool EndQuiet(uint64_t end) const {
    if (end == 0) return true;
    if (!AwaitSlot(end)) return false;
    // An older ticket may overwrite a newer one, which only costs a later call a command.
    Lane::StoreRelease(&counters().quiet, end);
    return true;
  }

  MORI_DEVICE_COLD bool AwaitSlot(uint64_t end) const {
    if (end == 0) return true;
    // A CPU thread may sleep, so it must watch the proxy's own word, for which it is woken.
    if constexpr (kDrives<Lane>)
      return Await(&slots().done, [end](uint64_t done) { return done >= end; });
    queue::RingCounters& ring = counters().ring;
    const uint64_t* const done = &slots().done;
    return Await(&ring.reclaimed, [&ring, done, end](uint64_t seen) {
      return seen >= end || queue::Reclaim<Lane>(
                                ring, [done](uint64_t) { return Lane::LoadAcquire(done); }) >= end;
    });
  }

  MORI_DEVICE queue::ProxySlots& slots() const { return context_.network->slots[ring_index_]; }
  MORI_DEVICE RingProgress& counters() const { return context_.network->counters[ring_index_]; }

  // Reserves a slot, and returns 1 + its ticket, or zero after a failure. The slot's last user is a
  // whole ring earlier, and so is no lane of this wave.
  MORI_DEVICE uint64_t Claim() const {
    const uint64_t end = queue::Reserve<Lane>(counters().ring, 1) + 1;
    constexpr uint64_t kDepth = queue::ProxySlots::kDepth;
    return end <= kDepth || AwaitSlot(end - kDepth) ? end : 0;
  }
  MORI_DEVICE void Commit(uint64_t end, queue::ProxyHeader header, NetAddress place) const {
    slots()[end - 1].address = place.address;
    header.peer = static_cast<uint16_t>(place.peer);
    queue::Commit<Lane>(slots(), end - 1, header);
  }
  MORI_DEVICE_COLD uint64_t Post(queue::ProxyHeader header, NetAddress place, uint64_t first = 0,
                                 uint64_t second = 0) const {
    const uint64_t end = Claim();
    if (end == 0) return 0;
    slots()[end - 1].words[0] = first;
    slots()[end - 1].words[1] = second;
    Commit(end, header, place);
    return end;
  }

  // Copies bytes into a command in whole words, since a GPU writes to the host a word at a time.
  static MORI_DEVICE void CopyIn(uint64_t* words, const uint8_t* from, int bytes) {
    MORI_NO_UNROLL
    for (int first = 0; first < bytes; first += 8) {
      uint64_t word = 0;
      for (int i = 0; i < 8 && first + i < bytes; ++i) word |= uint64_t{from[first + i]} << 8 * i;
      words[first / 8] = word;
    }
  }

  MORI_DEVICE_COLD bool TakeAnswer(uint64_t end, uint8_t* to, int bytes) const {
    if (end == 0) return false;
    queue::ProxyCommand& slot = slots()[end - 1];
    if (!Await(&slot.commit, [](uint64_t seen) {
          return BitCast<queue::ProxyHeader>(seen).op == Op::kAnswered;
        })) {
      return false;
    }
    MORI_NO_UNROLL
    for (int first = 0; first < bytes; first += 8) {
      const uint64_t word = Lane::Load(&slot.words[first / 8]);
      for (int i = 0; i < 8 && first + i < bytes; ++i)
        to[first + i] = static_cast<uint8_t>(word >> 8 * i);
    }
    queue::Commit<Lane>(slots(), end - 1, {Op::kReleased});
    Nudge();
    return true;
  }

  // Like WaitInLane(), but the proxy says whom it waits for, and judges a peer that has closed.
  template <class Ready>
  MORI_DEVICE bool Await(const uint64_t* word, Ready ready) const {
    uint64_t since = 0;
    int peer = 0;
    while (!Spin<Lane>(context_, word, ready)) {
      since == 0 ? void(since = RunningTicks<Lane>(context_))
                 : Lane::Store(&context_.health->missing[peer], 0);
      peer = static_cast<int>(Lane::Load(&slots().awaited_peer));
      const WaitVerdict verdict =
          JudgeWait<Lane>(context_, {peer, Step::kAnswer}, since, /*heeds_closing=*/false);
      if (!verdict.give_up) continue;
      GiveUp<Lane>(context_, peer, verdict);
#if !MORI_ON_GPU
      context_.network->driver->Halt();  // the caller's memory may be on its stack
#endif
      return false;
    }
    if (since != 0) Unmark<Lane>(context_, peer);
    return true;
  }

  const ChannelContext& context_;
  int ring_index_;
};

}  // namespace mori
