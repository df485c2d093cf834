// A kernel that drives its own endpoint: it writes to its peer, and then the two swap messages.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mori/queue/device.h"

namespace example {

// What each side registers.
struct Mailbox {
  static constexpr int kWords = 1000;
  static constexpr int64_t kBytes = kWords * int64_t{sizeof(int32_t)};

  int32_t outgoing[kWords];
  int32_t written[kWords];   // by the peer's write
  int32_t received[kWords];  // from the peer's send
};

struct InterchangeKernel {
  struct Side {
    int number;
    mori::QueueView queue;
    Mailbox* mailbox;
    mori::QueueAddress own;  // the mailbox, as requests name it
    mori::QueueAddress peers;
  };
  struct Args {
    Side sides[2];  // one for each block
  };
  static constexpr char kName[] = "example_interchange";

  // Round 0 is the write, and round 1 the send.
  static MORI_HOST_DEVICE int32_t Word(int side, int round, int i) {
    return (2 * side + round) * Mailbox::kWords + i + 1;
  }

  template <mori::Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Side& side = args.sides[worker.block()];
    mori::WithProvider(side.queue, [&](auto provider) { Play<decltype(provider)::kValue>(side); });
  }

 private:
  // On the CPU, a thread is a block.
  using Block = mori::BlockScope;

  static MORI_DEVICE void Fill(const Side& side, int round) {
    for (int i = Block::Id(); i < Mailbox::kWords; i += Block::Size())
      side.mailbox->outgoing[i] = Word(side.number, round, i);
  }

  // After a failure every call returns at once, and the endpoint's status() says why.
  template <mori::ProviderType kProvider>
  static MORI_DEVICE void Play(const Side& side) {
    const mori::QueueView& queue = side.queue;
    const mori::QueueAddress outgoing = side.own.At(offsetof(Mailbox, outgoing));

    Fill(side, 0);
    const mori::SendTicket write = mori::PostWrite<kProvider, Block>(
        queue, outgoing, side.peers.At(offsetof(Mailbox, written)), Mailbox::kBytes);
    mori::UpdateSendDbrRecord<kProvider, Block>(queue);
    mori::RingDoorbell<kProvider, Block>(queue);
    if (mori::PollCq<kProvider, Block>(queue, write) != mori::QueueStatus::kOk) return;
    mori::UpdateCqDbrRecord<kProvider, Block>(queue);

    Fill(side, 1);  // the write has completed, so its source is free
    const mori::ReceiveTicket receive = mori::PostRecv<kProvider, Block>(
        queue, side.own.At(offsetof(Mailbox, received)), Mailbox::kBytes);
    const mori::SendTicket send =
        mori::PostSend<kProvider, Block>(queue, outgoing, Mailbox::kBytes);
    mori::RingDoorbell<kProvider, Block>(queue);
    mori::PollCq<kProvider, Block>(queue, receive);
    mori::PollCq<kProvider, Block>(queue, send);
  }
};

}  // namespace example
