// One kernel writes to an agent's region and signals, and another waits for that and sums the
// bytes.
#pragma once

#include <cstdint>

#include "mori/queue/device.h"

namespace example {

// A region starts with this header, and then has the data.
struct alignas(256) Header {
  uint64_t signal;
  uint64_t checksum;
};

inline constexpr mori::ProviderType kProvider = mori::ProviderType::kProxy;

struct WriteKernel {
  struct Args {
    mori::QueueView queue;
    mori::QueueAddress own;
    mori::QueueAddress peers;
    int64_t bytes;
    uint64_t signal;
  };
  static constexpr char kName[] = "example_write_and_signal";

  // After a failure every call returns at once, and the queue's status() says why.
  template <mori::Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    using Block = mori::BlockScope;
    for (int64_t done = 0; done < args.bytes; done += mori::kMaxRequestBytes) {
      const int64_t offset = int64_t{sizeof(Header)} + done;
      mori::PostWrite<kProvider, Block>(
          args.queue, args.own.At(offset), args.peers.At(offset),
          mori::Min(args.bytes - done, int64_t{mori::kMaxRequestBytes}));
    }
    const mori::SendTicket signal =
        mori::PostWriteInline<kProvider, Block>(args.queue, args.signal, args.peers);
    mori::RingDoorbell<kProvider, Block>(args.queue);
    mori::PollCq<kProvider, Block>(args.queue, signal);
  }
};

struct WaitKernel {
  struct Args {
    mori::QueueView queue;
    Header* header;
    int64_t bytes;
  };
  static constexpr char kName[] = "example_wait_and_sum";

  template <mori::Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    using Block = mori::BlockScope;
    if (mori::WaitForSignal<kProvider, Block>(args.queue, &args.header->signal, 1) !=
        mori::QueueStatus::kOk)
      return;
    const auto* const data = reinterpret_cast<const uint8_t*>(args.header + 1);
    uint64_t sum = 0;
    for (int64_t i = Block::Id(); i < args.bytes; i += Block::Size()) sum += data[i];
    sum = mori::ScopeReduce<Block>(mori::ReduceOp::kSum, sum);
    if (Block::Id() == 0) args.header->checksum = sum;
  }
};

}  // namespace example
