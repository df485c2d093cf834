// Kernels that use a handshake or an exchange and nothing else, and log what it gave them.
#pragma once

#include <cstdint>

#include "mori/channel/sync/exchange.h"
#include "mori/channel/sync/split_handshake.h"
#include "mori/channel/sync/whole_handshake.h"
#include "mori/kernels/images.h"

namespace mori::testing {

extern const KernelImages kSyncImages;

// What `from` says or writes in place `index` of a call. It has 20 bits.
MORI_HOST_DEVICE uint32_t Stamp(int call, int from, int index) {
  return static_cast<uint32_t>(call * 7919 + from * 613 + index * 31 + 1) % (1U << 20);
}

// Each rank sends `values` numbers in its opening, and kCells words through one buffer that every
// call uses again: a whole call writes its peers' buffers, and a receive reads them.
struct HandshakeKernel {
  static constexpr int kCells = 4;
  static constexpr char kName[] = "probe_handshake";
  struct Args {
    ChannelContext context;
    Region region;
    HandshakeLayout layout;  // the buffer follows it, with kCells words for each rank
    CallPart part;
    int call;
    int values;
    uint32_t pair;
    uint32_t signature;
    uint32_t* log;  // for each rank, its values and then its cells
  };

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const PeerAccess<W> access(worker, args.context, args.region);
    if (args.part == CallPart::kWhole) return Whole(access, args);
    args.part == CallPart::kSend ? Send(access, args) : Receive(access, args);
  }

 private:
  template <Worker W>
  static MORI_DEVICE void Whole(const PeerAccess<W>& access, const Args& args) {
    W& worker = access.worker();
    const int rank = args.context.rank;
    const WholeHandshake<W> handshake(access, args.layout, Scratch(worker));
    if (!handshake.Begin(handshake.LoadCounters())) return;
    handshake.Open(args.signature, args.values, [&](int i) { return Stamp(args.call, rank, i); });
    if (!handshake.AwaitOpen(args.signature, args.values, Logger{args, worker.block()})) return;
    ForOwnCells(worker, args, [&](int to, int cell) {
      *Cell(args, to, rank, cell) = Stamp(args.call, rank, args.values + cell);
    });
    handshake.Close(AccessKind::kWrote);
    if (worker.block() != 0 || !handshake.AwaitClose()) return;
    worker.BlockForEach(args.context.size * kCells, [&](int i) {
      Log(args, i / kCells, args.values + i % kCells) = *Cell(args, rank, i / kCells, i % kCells);
    });
    handshake.End();
  }

  template <Worker W>
  static MORI_DEVICE void Send(const PeerAccess<W>& access, const Args& args) {
    const int rank = args.context.rank;
    const SendHandshake<W> handshake(access, args.layout, Scratch(access.worker()));
    const auto counters = handshake.LoadCounters();
    if (!handshake.AwaitAcks() || !handshake.Begin(counters)) return;
    handshake.Open(args.pair, args.signature, args.values,
                   [&](int i) { return Stamp(args.call, rank, i); });
    ForOwnCells(access.worker(), args, [&](int to, int cell) {
      *Cell(args, rank, to, cell) = Stamp(args.call, rank, args.values + cell);
    });
    handshake.Close();
    handshake.End();
  }

  template <Worker W>
  static MORI_DEVICE void Receive(const PeerAccess<W>& access, const Args& args) {
    W& worker = access.worker();
    const ReceiveHandshake<W> handshake(access, args.layout, Scratch(worker));
    if (!handshake.Begin(handshake.LoadCounters(), args.pair) ||
        !handshake.AwaitOpen(handshake.sent_signature(), args.values,
                             Logger{args, worker.block()}) ||
        !handshake.AwaitClose()) {
      return;
    }
    ForOwnCells(worker, args, [&](int from, int cell) {
      Log(args, from, args.values + cell) = *Cell(args, from, args.context.rank, cell);
    });
    handshake.Acknowledge();
    handshake.End();
  }

  // Has block 0 log the values of the openings.
  struct Logger {
    MORI_DEVICE void operator()(int from, int i, int32_t value) const {
      if (block == 0) Log(args, from, i) = value;
    }

    const Args& args;
    int block;
  };

  // Calls body(peer, cell) for the cells that fall to this block.
  template <Worker W, class Body>
  static MORI_DEVICE void ForOwnCells(W& worker, const Args& args, Body body) {
    worker.BlockForEach(args.context.size * kCells, [&](int i) {
      if (i % kCells % worker.blocks() == worker.block()) body(i / kCells, i % kCells);
    });
  }
  template <Worker W>
  static MORI_DEVICE uint32_t* Scratch(W& worker) {
    return reinterpret_cast<uint32_t*>(worker.scratch());
  }
  static MORI_DEVICE uint32_t* Cell(const Args& args, int owner, int peer, int cell) {
    const int index = peer * kCells + cell;
    return args.region.At<uint32_t>(owner, args.layout.Opening(args.context.size, 0)) + index;
  }
  static MORI_DEVICE uint32_t& Log(const Args& args, int from, int index) {
    return args.log[from * (args.values + kCells) + index];
  }
};

// In each round, every block sends each of its peers one word in its outbox and one in its flag.
struct ExchangeKernel {
  static constexpr char kName[] = "probe_exchange";
  struct Args {
    ExchangeCall call;
    int number;
    int rounds;
    int left_out;   // a rank that takes part in the first round alone, or -1
    uint32_t* log;  // for each block, round and rank: the outbox's word, and the flag's
  };

  // Tells apart what a call's blocks send in their rounds to each rank.
  static MORI_HOST_DEVICE int IndexOf(int block, int round, int to) {
    return 2 * ((block * 16 + round) * 16 + to);
  }

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    Exchange<W> exchange(worker, args.call);
    if (!exchange.Begin()) return;
    const Peers peers = exchange.Others();
    const int rank = exchange.rank();
    for (int round = 0; round < (rank == args.left_out ? 1 : args.rounds); ++round) {
      const auto takes = [&](int i) {
        return round == 0 || exchange.PeerAt(peers, i) != args.left_out;
      };
      const auto stamp = [&](int to, int word) {
        return Stamp(args.number, rank, IndexOf(worker.block(), round, to) + word);
      };
      const auto log = [&](int from, int word) -> uint32_t& {
        return args
            .log[2 * ((worker.block() * args.rounds + round) * exchange.size() + from) + word];
      };
      worker.BlockForEach(peers.count, [&](int i) {
        const int to = exchange.PeerAt(peers, i);
        if (takes(i)) *reinterpret_cast<uint32_t*>(exchange.Outbox(to)) = stamp(to, 0);
      });
      const auto say = [&](int to, int /*word*/) -> uint64_t { return stamp(to, 1); };
      const auto hear = [&](int from, int word, uint64_t said) {
        if (word == 0) log(from, 1) = static_cast<uint32_t>(said);
        return true;
      };
      if (!exchange.RoundAmong(peers, takes, AccessKind::kWrote, say, hear)) return;
      worker.BlockForEach(peers.count, [&](int i) {
        const int from = exchange.PeerAt(peers, i);
        if (takes(i)) log(from, 0) = *reinterpret_cast<const uint32_t*>(exchange.Inbox(from));
      });
    }
  }
};

}  // namespace mori::testing
