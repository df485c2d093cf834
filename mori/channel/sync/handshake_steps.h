// The steps that the handshakes around a kernel are made of: see whole_handshake.h and
// split_handshake.h. They make any order of calls safe with a single set of buffers.
//
//   Open    Each rank tells every rank which call it is in, with a few numbers such as row counts.
//           That grants its buffers: all that its stream did before the call has ended.
//   Close   Each block tells every rank that it has finished with that rank's buffers.
//
// Every word has one writer and carries the call's number. All ranks are on one node.
#pragma once

#include <cstdint>

#include "mori/channel/access/peer_access.h"
#include "mori/channel/sync/handshake_layout.h"

namespace mori {

// All workers of a launch make the calls. After a failure they must make no more, so peers are
// never told of work that was left undone.
template <Worker W>
class HandshakeSteps {
 public:
  using Lane = typename W::Lane;
  using Layout = HandshakeLayout;

  // `scratch` has the layout's scratch_words(), and holds all that lasts from step to step. That
  // leaves the registers to the kernel's rows.
  MORI_DEVICE HandshakeSteps(PeerAccess<W> access, const Layout& layout, uint32_t* scratch)
      : access_(access), layout_(layout), scratch_(scratch) {}

  MORI_DEVICE const PeerAccess<W>& access() const { return access_; }
  MORI_DEVICE W& worker() const { return access_.worker(); }
  MORI_DEVICE const Layout& layout() const { return layout_; }
  MORI_DEVICE int rank() const { return access_.context().rank; }
  MORI_DEVICE int size() const { return access_.context().size; }
  MORI_DEVICE HandshakeState& state() const { return *reinterpret_cast<HandshakeState*>(scratch_); }

  // This rank's own word at `offset`.
  MORI_DEVICE uint64_t Load(int64_t offset) const {
    return Lane::Load(access_.template Local<uint64_t>(offset));
  }
  // Returns nonzero if the communicator has failed.
  MORI_DEVICE uint64_t LoadFailed() const {
    return Lane::Load(&access_.context().ControlOf(rank())->failed);
  }

  // Comes before the other steps, in one lane of each block. A barrier must follow.
  MORI_DEVICE void BeginInLane(uint64_t call) const {
    state().call = call;
    state().block_bound = 0;
  }

  // Writes the opening to every rank, with value(i) for each i below `values`, which is the
  // layout's number or zero. All words go out either way: a peer in another call must get far
  // enough to see the signature. `closes` says whether this rank's blocks will Close(). Only block
  // 0 calls it.
  template <class Value>
  MORI_DEVICE void Open(uint32_t signature, int values, Value value, bool closes) const {
    access_.BlockSignalEach(size() * layout_.words().value(), [&](int i) {
      const int word = i % layout_.words();
      uint64_t payload = word == Layout::kSignature ? signature : 0;
      if (word == Layout::kBlocks && closes) payload = worker().blocks();
      ForValuesIn(word, values, [&](int index, int shift) {
        payload |= static_cast<uint64_t>(value(index)) << shift;
      });
      access_.GrantInLane({i / layout_.words(), layout_.Opening(rank(), word)}, Tagged() | payload);
    });
  }

  // Waits for every rank's opening, and calls take(rank, i, value) for its `values` numbers. Fails
  // if a rank has another signature. It also waits for the first `block_words` of each rank's block
  // words to be Tagged().
  template <class Take>
  MORI_DEVICE bool AwaitOpen(uint32_t signature, int values, Take take, int block_words) const {
    const int words = values == 0 ? Layout::kPreamble : layout_.words().value();
    access_.Enter(Phase::kAwaitBegin);
    return worker().BlockAll(size() * (words + block_words), [&](int i) {
      const int peer = i % layout_.ranks();
      const int word = i / layout_.ranks();
      const int index = word < words ? word : layout_.BlockWordIndex(word - words);
      uint64_t payload = 0;
      const Wanted of_call{Tagged(), (uint64_t{1} << Layout::kPayloadBits) - 1};
      if (!Await(peer, Step::kBegin, index, Layout::kSignature, of_call, payload)) return false;
      if (word >= words) return true;
      ForValuesIn(word, values, [&](int value, int shift) {
        take(peer, value,
             static_cast<int32_t>(payload >> shift & ((uint64_t{1} << layout_.value_bits()) - 1)));
      });
      const auto low = static_cast<uint32_t>(payload);
      if (word == Layout::kBlocks) {
        blocks_of(peer) = low;
        Lane::ScratchOr(&state().block_bound, low);
      }
      return word != Layout::kSignature || low == signature ||
             Raise<Lane>(access_.context(), FaultKind::kOtherCall, peer);
    });
  }

  // Tells every rank that this block has finished. `kind` is what the block has done to the peers'
  // buffers, or to its own that they will read.
  MORI_DEVICE void Close(AccessKind kind) const {
    if (kind == AccessKind::kWrote) Lane::FlushWrites();
    worker().BlockSync();
    access_.Enter(Phase::kSignal);
    access_.BlockSignalEach(size(), [&](int peer) {
      const PeerAddress word{peer, layout_.Closing(rank(), worker().block())};
      if (kind == AccessKind::kWrote) return access_.SignalInLane(word, state().call);
      access_.GrantInLane(word, state().call);
      access_.WakeInLane(peer);
    });
  }

  // Waits for all blocks of all ranks to close. It follows AwaitOpen(), which counts them.
  MORI_DEVICE bool AwaitClose() const {
    access_.Enter(Phase::kAwaitFinish);
    return worker().BlockAll(size() * static_cast<int>(state().block_bound), [&](int i) {
      const int peer = i % layout_.ranks();
      const int block = i / layout_.ranks();
      return block >= static_cast<int>(blocks_of(peer)) || AwaitClosingInLane(peer, block);
    });
  }

  // Sets this block's word at `peer`, by grants. The blocks stand in for those that were not
  // launched, so a reader need not know their number.
  MORI_DEVICE void SetBlockWordsInLane(int peer, uint64_t value) const {
    MORI_NO_UNROLL
    for (int block = worker().block(); block < layout_.block_words(); block += worker().blocks())
      access_.GrantInLane({peer, layout_.BlockWord(rank(), block)}, value);
  }
  // Waits until the word of a peer's block is at least `least`.
  MORI_DEVICE bool AwaitBlockWordInLane(int peer, int block, uint64_t least) const {
    uint64_t seen = 0;
    return Await(peer, Step::kReceive, layout_.BlockWordIndex(block), layout_.BlockWordIndex(0),
                 {least, UINT64_MAX - least}, seen);
  }

  // Has block 0 store the call's number in this rank's counter at `offset`.
  MORI_DEVICE void Advance(int64_t offset) const {
    worker().BlockForEach(worker().block() == 0 ? 1 : 0, [&](int) {
      Lane::Store(access_.template Local<uint64_t>(offset), state().call);
    });
  }

  // A word with no payload, and with the call's number where an opening has it.
  MORI_DEVICE uint64_t Tagged() const { return state().call << Layout::kPayloadBits; }

  // Wakes the ranks, if they are a CPU's.
  MORI_DEVICE void WakeAll() const {
    if constexpr (Lane::kSleeps)
      worker().BlockForEach(size(), [&](int peer) { access_.WakeInLane(peer); });
  }

 private:
  // Accepts the words from `least` to `beyond` more than that.
  struct Wanted {
    MORI_DEVICE bool operator()(uint64_t word) const { return word - least <= beyond; }

    uint64_t least;
    uint64_t beyond;
  };

  // How many of a rank's blocks will close.
  MORI_DEVICE uint32_t& blocks_of(int peer) const {
    return reinterpret_cast<uint32_t*>(&state() + 1)[peer];
  }

  MORI_DEVICE bool AwaitClosingInLane(int peer, int block) const {
    uint64_t seen = 0;
    return Await(peer, Step::kFinish, layout_.ClosingIndex(block), layout_.ClosingIndex(0),
                 {state().call, 0}, seen);
  }

  // Waits for the peer's word `index`. The step's `first` word is the one whose wait is timed, and
  // that shows which other ranks are missing too.
  MORI_DEVICE bool Await(int peer, Step step, int index, int first, Wanted wanted,
                         uint64_t& seen) const {
    const ChannelContext& context = access_.context();
    const uint64_t* const word = WordOf(peer, index);
    if (Glance<Lane>(context, word, [&](uint64_t value) { return wanted(seen = value); }))
        [[likely]]
      return true;
    const Awaited awaited{peer, step, worker().block() == 0 && index == first};
    const auto survey = [&] {
      for (int from = 0; from < size(); ++from) {
        if ((step != Step::kFinish || blocks_of(from) > 0) &&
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
    return access_.template Local<uint64_t>(layout_.Opening(from, index));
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

  // Held by value: an object that points into itself stays in memory on a GPU, and not in
  // registers.
  PeerAccess<W> access_;
  const Layout& layout_;
  uint32_t* scratch_;
};

}  // namespace mori
