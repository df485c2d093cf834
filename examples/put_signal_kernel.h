// A kernel that sends a message with a signal, and receives one.
#pragma once

#include <cstdint>

#include "mori/shmem/device.h"

namespace example {

inline constexpr int kWords = 1000;

struct GreetKernel {
  struct Args {
    mori::ShmemContext shmem;
    mori::SymmetricPtr<int32_t> inbox;
    mori::SymmetricPtr<uint64_t> signal;
    int32_t* message;
    int32_t* sum;  // the sum of the message that came
  };
  static constexpr char kName[] = "example_greet";

  // This could as well be the body of a __global__ function. On the CPU, a thread is a block.
  template <mori::Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    using Block = mori::BlockScope;
    const int rank = mori::ShmemRank(args.shmem);
    const int ranks = mori::ShmemSize(args.shmem);
    for (int i = Block::Id(); i < kWords; i += Block::Size()) args.message[i] = rank * kWords + i;

    mori::ShmemPutSignal<Block>(args.shmem, args.inbox, args.message, kWords, args.signal, 1,
                                mori::SignalOp::kSet, (rank + 1) % ranks);
    if (!mori::ShmemWaitUntil<Block>(args.shmem, args.signal, mori::Compare::kEq, 1,
                                     /*from=*/(rank + ranks - 1) % ranks)) {
      return;  // Communicator::Check() says why
    }

    int32_t sum = 0;
    for (int i = Block::Id(); i < kWords; i += Block::Size()) sum += args.inbox.local()[i];
    sum = mori::ScopeReduce<Block>(mori::ReduceOp::kSum, sum);
    if (Block::Id() == 0) *args.sum = sum;
  }
};

}  // namespace example
