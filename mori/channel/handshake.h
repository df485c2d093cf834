// The exchanges around a collective kernel, which make any order of calls safe.
//
//   Open    Each rank tells every rank which call it is in, with a few numbers such as row counts.
//           That grants its buffers: all that its stream did before the call has ended.
//   Close   Each team tells every rank that it has finished with that rank's buffers. Team 0 waits
//           to hear that from all teams of all ranks, so no team waits for another of its own.
//
// Every word has one writer and carries the call's number. A rank cannot open call n + 1 before all
// have closed call n, and cannot close it before all have opened it. So no word is overwritten
// before it has been read, and none needs a second copy or a reset.
//
// A call can also be two kernels, of which the first waits for no rank to reach that call:
//
//   whole     Begin, Announce, AwaitOpen, (work), Close;  in team 0, AwaitClose, End
//   send      AwaitReceipts, Begin, Announce, Remember, (fill this rank's buffer), Close, End
//   receive   Begin, AwaitOpen, AwaitClose, (read the ranks' buffers), GiveReceipts, End
//
// There the receipts for call n let a rank overwrite its buffer and its words in call n + 1.
//
// In a whole call on a GPU, the receipts' words say instead that a team is running. Once all are,
// the stream's next kernel cannot take room that one of them needs, and so may start.
//
// A rank says the same to all. So to another node it says it only to its gateway, where the ranks
// of that node read it. Whoever sees a word there also sees what its team has put to the gateway.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"
#include "mori/channel/handshake_layout.h"

namespace mori {

enum class CallPart : uint8_t { kWhole, kSend, kReceive };

// All workers of a launch make the calls. After a failure they must make no more, so peers are
// never told of work that was left undone.
template <Worker W>
class Handshake {
 public:
  using Lane = typename W::Lane;
  using Layout = HandshakeLayout;

  // Starts its loads early, so that other work hides them. A send reads one counter and advances
  // the other, and a receive the reverse, so neither has to wait for its own teams.
  MORI_DEVICE Handshake(Channels<W> channels, const Layout& layout, CallPart part,
                        uint32_t* scratch)
      : channels_(channels), layout_(layout), scratch_(scratch), part_(part) {
    if (channels.worker().index() != 0) return;
    // Team 0 may advance the counter under a receive's other teams, but not their own receipts.
    calls_ = LoadLocal(part == CallPart::kReceive ? layout.Receipt(rank(), channels.worker().team())
                                                  : layout.Calls());
    failed_ = Lane::Load(&channels.context().ControlOf(rank())->failed);
    if (part != CallPart::kWhole) sends_ = LoadLocal(layout.Sends());
    if (part == CallPart::kReceive) last_send_ = LoadLocal(layout.LastSend());
  }

  // Fails if the communicator has, or if a send is not followed by its own receive: one with the
  // same number `pair`. Graphs can replay them in any order.
  MORI_DEVICE bool Begin(uint32_t pair) {
    W& worker = channels_.worker();
    return worker.TeamAll(1, [&](int) {
      const bool receiving = part_ == CallPart::kReceive;
      *reinterpret_cast<uint64_t*>(scratch_) = receiving ? sends_ : calls_ + 1;
      team_bound() = 0;
      scratch_[3] = static_cast<uint32_t>(last_send_);
      // In a send, other teams may see the counter that team 0 has advanced already.
      const bool in_turn =
          receiving ? sends_ == calls_ + 1 && last_send_ >> 32 == pair
                    : part_ == CallPart::kWhole || worker.team() != 0 || sends_ == calls_;
      return failed_ == 0 && (in_turn || Raise<Lane>(channels_.context(), FaultKind::kUnpaired));
    });
  }

  // Known after Begin(). They are kept in scratch memory, to leave the registers to the rows.
  MORI_DEVICE uint64_t call() const { return *reinterpret_cast<uint64_t*>(scratch_); }
  MORI_DEVICE uint32_t sent_signature() const { return scratch_[3]; }

  // In a send, after Begin(): what its receive will find.
  MORI_DEVICE void Remember(uint32_t pair, uint32_t signature) {
    if (channels_.worker().team() != 0 || channels_.worker().index() != 0) return;
    channels_.worker().ForEach(1, [&](int) {
      Lane::Store(channels_.template Local<uint64_t>(layout_.LastSend()),
                  uint64_t{pair} << 32 | signature);
    });
  }

  // Sends value(i) for every i below `values`, which is the layout's number or zero. All words go
  // out either way: a peer in another call must get far enough to see the signature. A send that
  // writes nothing need not close, and says so with `closes`.
  template <class Value>
  MORI_DEVICE void Announce(uint32_t signature, int values, Value value, bool closes = true) {
    W& worker = channels_.worker();
    if (part_ == CallPart::kSend) channels_.Enter(Phase::kMove);
    if (greetings() > 0 && worker.index() == worker.team_size() / 2) Greet();
    if (worker.team() != 0) return;
    worker.TeamForEach(size() * layout_.words().value(), [&](int i) {
      if (!Tells(i / layout_.words())) return;
      const int word = i % layout_.words();
      uint64_t payload = word == Layout::kSignature ? signature : 0;
      if (word == Layout::kTeams && closes) payload = worker.teams();
      ForValuesIn(word, values, [&](int index, int shift) {
        payload |= static_cast<uint64_t>(value(index)) << shift;
      });
      channels_.GrantInLane({i / layout_.words(), layout_.Opening(rank(), word)},
                            call() << Layout::kPayloadBits | payload);
    });
    // Another node hears of it with the rest of the send, which saves a message.
    RingAll(/*far=*/part_ != CallPart::kSend);
  }

  // Waits for every rank's announcement, and calls take(rank, i, value) for its `values` numbers.
  // Fails if a rank has another signature.
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take) {
    const int words = values == 0 ? Layout::kPreamble : layout_.words().value();
    const int greeted = channels_.worker().team() == 0 ? greetings() : 0;
    channels_.Enter(Phase::kAwaitBegin);
    const bool open = channels_.worker().TeamAll(size() * (words + greeted), [&](int i) {
      const int peer = i % layout_.ranks();
      const int word = i / layout_.ranks();
      // A greeting has its call where an opening has.
      const int index = word < words ? word : layout_.ReceiptIndex(word - words);
      uint64_t payload = 0;
      const Wanted of_call{call() << Layout::kPayloadBits,
                           (uint64_t{1} << Layout::kPayloadBits) - 1};
      if (!Await(peer, Step::kBegin, index, Layout::kSignature, of_call, payload)) return false;
      if (word >= words) return true;
      ForValuesIn(word, values, [&](int value, int shift) {
        take(peer, value,
             static_cast<int32_t>(payload >> shift & ((uint64_t{1} << layout_.value_bits()) - 1)));
      });
      const auto low = static_cast<uint32_t>(payload);
      if (word == Layout::kTeams) {
        teams_of(peer) = low;
        Lane::ScratchOr(&team_bound(), low);
      }
      return word != Layout::kSignature || low == signature ||
             Raise<Lane>(channels_.context(), FaultKind::kOtherCall, peer);
    });
    if (greetings() > 0) Lane::LetLaterKernelStart();
    channels_.Enter(Phase::kMove);
    return open;
  }

  MORI_DEVICE void Close(PeerAccess access) {
    W& worker = channels_.worker();
    if (access == PeerAccess::kWrote) Lane::FlushWrites();
    worker.TeamSync();
    channels_.Enter(Phase::kSignal);
    worker.TeamForEach(size(), [&](int peer) {
      if (!Tells(peer)) return;
      const Target word{peer, layout_.Closing(rank(), worker.team())};
      if (access == PeerAccess::kWrote) return channels_.SignalInLane(word, call());
      channels_.GrantInLane(word, call());
      channels_.RingInLane(peer);
    });
  }

  MORI_DEVICE bool AwaitClose() {
    return AwaitAll(Phase::kAwaitFinish, size() * static_cast<int>(team_bound()), [&](int i) {
      const int peer = i % layout_.ranks();
      const int team = i / layout_.ranks();
      return team >= static_cast<int>(teams_of(peer)) || AwaitClosing(peer, team);
    });
  }

  MORI_DEVICE bool AwaitCloseOf(int peer) {
    return AwaitAll(Phase::kAwaitFinish, static_cast<int>(teams_of(peer)),
                    [&](int team) { return AwaitClosing(peer, team); });
  }

  // The teams stand in for those that were not launched, so a sender need not know their number.
  MORI_DEVICE void GiveReceipts() {
    W& worker = channels_.worker();
    worker.TeamSync();
    worker.TeamForEach(size(), [&](int peer) {
      if (!Tells(peer)) return;
      MORI_NO_UNROLL
      for (int team = worker.team(); team < layout_.receipts(); team += worker.teams()) {
        channels_.GrantInLane({peer, layout_.Receipt(rank(), team)}, call());
      }
    });
    RingAll(/*far=*/true);
  }

  // Waits until all ranks have received the last call. Each lane loads its number beside the word.
  MORI_DEVICE bool AwaitReceipts() {
    return AwaitAll(Phase::kAwaitReceipts, size() * layout_.receipts(),
                    [&](int i) { return AwaitReceipt(i, LoadLocal(layout_.Calls())); });
  }

  // After GiveReceipts(): waits until this node's ranks have received this call.
  MORI_DEVICE bool AwaitNearReceipts() {
    return AwaitAll(Phase::kAwaitFinish, size() * layout_.receipts(), [&](int i) {
      return !channels_.Maps(i % layout_.ranks()) || AwaitReceipt(i, call());
    });
  }

  // In a whole call, this rank's teams have closed too, so all of them have read the old number.
  MORI_DEVICE void End() {
    W& worker = channels_.worker();
    const int64_t counter = part_ == CallPart::kSend ? layout_.Sends() : layout_.Calls();
    worker.TeamForEach(worker.team() == 0 ? 1 : 0, [&](int) {
      Lane::Store(channels_.template Local<uint64_t>(counter), call());
    });
  }

 private:
  MORI_DEVICE int rank() const { return channels_.context().rank; }
  MORI_DEVICE int size() const { return channels_.context().size; }
  // At least as many teams as any rank has.
  MORI_DEVICE uint32_t& team_bound() const { return scratch_[2]; }
  MORI_DEVICE uint32_t& teams_of(int peer) const { return scratch_[4 + peer]; }

  MORI_DEVICE bool Tells(int peer) const {
    return channels_.Maps(peer) ||
           peer == channels_.topology().Gateway(rank(), channels_.topology().NodeOf(peer));
  }

  // How many words each rank greets with.
  MORI_DEVICE int greetings() const {
    return Lane::kWidth > 1 && part_ == CallPart::kWhole ? layout_.receipts() : 0;
  }
  // By one worker. As with receipts, the teams stand in for those that were not launched.
  MORI_DEVICE void Greet() {
    W& worker = channels_.worker();
    worker.ForEach(size(), [&](int peer) {
      MORI_NO_UNROLL
      for (int team = worker.team(); team < layout_.receipts(); team += worker.teams()) {
        channels_.GrantInLane({peer, layout_.Receipt(rank(), team)}, call()
                                                                         << Layout::kPayloadBits);
      }
    });
  }

  template <class Body>
  MORI_DEVICE bool AwaitAll(Phase phase, int count, Body body) {
    channels_.Enter(phase);
    const bool all = channels_.worker().TeamAll(count, body);
    if (part_ == CallPart::kWhole) return all;
    // On one node, a send or a receive waits for nothing after this.
    if constexpr (!kReachesFar<W>) Lane::LetLaterKernelStart();
    channels_.Enter(part_ == CallPart::kSend ? Phase::kPrepare : Phase::kMove);
    return all;
  }

  // The words from `least` to `beyond` more than that.
  struct Wanted {
    MORI_DEVICE bool operator()(uint64_t word) const { return word - least <= beyond; }

    uint64_t least;
    uint64_t beyond;
  };

  MORI_DEVICE bool AwaitClosing(int peer, int team) const {
    uint64_t seen = 0;
    return Await(peer, Step::kFinish, layout_.ClosingIndex(team), layout_.ClosingIndex(0),
                 {call(), 0}, seen);
  }
  MORI_DEVICE bool AwaitReceipt(int i, uint64_t of_call) const {
    uint64_t seen = 0;
    return Await(i % layout_.ranks(), Step::kReceive, layout_.ReceiptIndex(i / layout_.ranks()),
                 layout_.ReceiptIndex(0), {of_call, UINT64_MAX - of_call}, seen);
  }

  // For the peer's word `index`. The step's `first` word is the one that is timed and surveyed.
  MORI_DEVICE bool Await(int peer, Step step, int index, int first, Wanted wanted,
                         uint64_t& seen) const {
    const ChannelContext& context = channels_.context();
    const uint64_t* const word = WordOf(peer, index);
    if (Glance<Lane>(context, word, [&](uint64_t value) { return wanted(seen = value); }))
        [[likely]]
      return true;
    const Awaited awaited{peer, step, channels_.worker().team() == 0 && index == first};
    const auto survey = [&] {
      for (int from = 0; from < size(); ++from) {
        if ((step != Step::kFinish || teams_of(from) > 0) &&
            !wanted(Lane::Load(WordOf(from, first))))
          MarkMissing<Lane>(context, {from, step});
      }
    };
    const bool came = kOnGpu ? AwaitLong(context, awaited, word, wanted)
                             : KeepWaiting<Lane>(context, awaited, word, wanted, survey);
    seen = Lane::Load(word);
    return came;
  }
  static MORI_DEVICE_COLD bool AwaitLong(const ChannelContext& context, Awaited awaited,
                                         const uint64_t* word, Wanted wanted) {
    return KeepWaiting<Lane>(context, awaited, word, wanted);
  }
  MORI_DEVICE const uint64_t* WordOf(int from, int index) const {
    const int home = channels_.Maps(from) ? rank() : channels_.topology().HomeOf(from);
    return channels_.template PeerPointer<uint64_t>({home, layout_.Opening(from, index)});
  }

  // Calls body(i, its first bit) for each of the first `values` numbers that `word` holds.
  template <class Body>
  MORI_DEVICE void ForValuesIn(int word, int values, Body body) const {
    if (word < Layout::kPreamble || values == 0) return;
    const int first = (word - Layout::kPreamble) * layout_.values_per_word();
    const int end = Min(values, first + layout_.values_per_word());
    MORI_NO_UNROLL
    for (int i = first; i < end; ++i) body(i, (i - first) * layout_.value_bits());
  }

  MORI_DEVICE uint64_t LoadLocal(int64_t offset) const {
    return Lane::Load(channels_.template Local<uint64_t>(offset));
  }

  MORI_DEVICE void RingAll([[maybe_unused]] bool far) {
    if constexpr (Lane::kSleeps) {
      channels_.worker().TeamForEach(size(), [&](int peer) {
        if (far ? Tells(peer) : channels_.Maps(peer)) channels_.RingInLane(peer);
      });
    }
  }

  // A copy: an object that points into itself stays in memory on a GPU, and not in registers.
  Channels<W> channels_;
  const Layout& layout_;
  uint32_t* scratch_;
  CallPart part_;
  uint64_t calls_ = 0;
  uint64_t sends_ = 0;
  uint64_t last_send_ = 0;
  uint64_t failed_ = 0;
};

}  // namespace mori
