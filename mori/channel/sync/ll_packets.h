// LL (low-latency) packets: small messages that need no flag and no fence. Half of each 64-bit word
// is data, and the other half is the call's number, so no value of the data is special.
//
// A call with packets has one round with every peer. Even and odd calls have buffers of their own,
// which is safe for the reason that exchange.h gives.
#pragma once

#include <cstdint>

#include "mori/channel/sync/exchange.h"

namespace mori {

// One call's packets. Construct it after the exchange's Begin(). Single lanes call the methods
// whose names end in InLane.
template <Worker W>
class LlPackets {
 public:
  using Lane = typename W::Lane;
  // How many ranks' packets a lane polls at once.
  static constexpr int kBatch = 4;

  MORI_DEVICE explicit LlPackets(const Exchange<W>& exchange)
      : access_(exchange.access()),
        layout_(exchange.layout()),
        call_(exchange.packet_calls() + 1) {}

  MORI_DEVICE void SendInLane(int peer, int index, uint64_t data) const {
    const uint64_t tag = uint64_t{this->tag()} << 32;
    access_.PutPairInLane({peer, layout_.Packet(block(), rank(), call_, index)},
                          {{tag | static_cast<uint32_t>(data), tag | data >> 32}});
  }

  // Waits for packet `index` of up to kBatch ranks from `first` on, and gives each one's two words.
  MORI_DEVICE bool ReceiveInLane(int first, int index, uint32_t (&data)[kBatch][2]) const {
    const int count = access_.context().size - first;
    const uint64_t* packets = Local(first, index);
    const int64_t apart = Local(first + 1, index) - packets;
    MORI_NO_UNROLL
    for (int polls = 0;; ++polls) {
      uint32_t strays = 0;
      MORI_UNROLL
      for (int r = 0; r < kBatch; ++r) {
        if (r >= count) break;
        const WordPair pair = Lane::LoadPair(packets + r * apart);
        MORI_UNROLL
        for (int w = 0; w < 2; ++w) {
          data[r][w] = static_cast<uint32_t>(pair.words[w]);
          strays |= static_cast<uint32_t>(pair.words[w] >> 32) ^ tag();
        }
      }
      if (strays == 0) return true;
      if (polls >= kPolls && !Await(access_.context(), packets, apart, first, tag())) return false;
    }
  }

  // Ends a call that has `used` packets from each rank. All workers of the block call it, once.
  //
  // Call numbers repeat, so a packet that later calls were too short to overwrite would pass for a
  // new one. Twice in each period, a call of each parity clears the packets that it does not use.
  MORI_DEVICE void End(int used) const {
    W& worker = access_.worker();
    if (worker.index() == 0) {
      worker.ForEach(1, [&](int) {
        Lane::Store(access_.template Local<uint64_t>(layout_.PacketCalls(block())), call_);
      });
    }
    if (call_ % (kPeriod / 2) >= 2) return;
    MORI_NO_UNROLL
    for (int from = 0; from < access_.context().size; ++from) {
      worker.BlockForEach(layout_.packets() - used,
                          [&](int i) { Lane::StorePair(Local(from, used + i), {}); });
    }
  }

  static constexpr uint32_t kPeriod = 4096;

 private:
  // How often a lane polls before it falls back on Await(), which has a deadline, and sleeps on a
  // CPU.
  static constexpr int kPolls = Lane::kSleeps ? 0 : 256;

  static MORI_DEVICE_COLD bool Await(const ChannelContext& context, const uint64_t* packets,
                                     int64_t apart, int first, uint32_t tag) {
    for (int i = 0; i < 2 * Min(kBatch, context.size - first); ++i) {
      if (!WaitInLane<Lane>(context, {first + i / 2, Step::kBegin, /*timed=*/false},
                            packets + i / 2 * apart + i % 2,
                            [tag](uint64_t seen) { return seen >> 32 == tag; })) {
        return false;
      }
    }
    return true;
  }

  MORI_DEVICE uint32_t tag() const { return call_ % kPeriod + kPeriod; }  // never zero
  MORI_DEVICE int block() const { return access_.worker().block(); }
  MORI_DEVICE int rank() const { return access_.context().rank; }
  MORI_DEVICE uint64_t* Local(int from, int index) const {
    return access_.template Local<uint64_t>(layout_.Packet(block(), from, call_, index));
  }

  PeerAccess<W> access_;
  const ExchangeLayout& layout_;
  uint32_t call_;
};

}  // namespace mori
