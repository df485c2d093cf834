// The kernels of the queues' suite.
#pragma once

#include <cstdint>

#include "mori/kernels/images.h"
#include "mori/queue/device.h"

namespace mori::testing {

extern const KernelImages kQueueTestImages;

// One thread makes a list of calls.
struct ScriptKernel {
  enum class Call : uint8_t {
    kPost,  // the request, which may be a receive
    kPostNothing,
    kPostAsOther,  // with another provider than the endpoint's
    kRecord,
    kRing,
    kPoll,  // the ticket `number`
    kPollReceive,
    kRelease,
    kSignal,  // waits until `word` is `number`
  };
  struct Step {
    Call call;
    int side = 0;
    QueueRequest request;
    uint64_t number = 0;
    const uint64_t* word = nullptr;
    // A ticket, a bool or a status. For kPollReceive, the length, or minus the status.
    int64_t result = 0;
  };
  struct Args {
    QueueView sides[2];
    Step* steps;
    int count;
  };
  static constexpr char kName[] = "mori_test_queue_script";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    worker.ForEach(1, [&](int /*i*/) {
      MORI_NO_UNROLL
      for (int i = 0; i < args.count; ++i) {
        const Step step = args.steps[i];
        QueueView view = args.sides[step.side];
        args.steps[i].result = WithProvider(view, [&](auto provider) {
          return Take<decltype(provider)::kValue, ThreadOf<typename W::Lane>>(view, step);
        });
      }
    });
  }

 private:
  template <ProviderType kProvider, class Scope>
  static MORI_DEVICE_COLD int64_t Take(QueueView& view, const Step& step) {
    const QueueRequest& request = step.request;
    switch (step.call) {
      case Call::kRecord:
        return UpdateSendDbrRecord<kProvider, Scope>(view);
      case Call::kRing:
        return RingDoorbell<kProvider, Scope>(view);
      case Call::kPoll:
        return static_cast<int>(PollCq<kProvider, Scope>(view, SendTicket{step.number}));
      case Call::kPollReceive: {
        const QueueReceipt got = PollCq<kProvider, Scope>(view, ReceiveTicket{step.number});
        return got.status == QueueStatus::kOk ? got.bytes : -static_cast<int>(got.status);
      }
      case Call::kRelease:
        return UpdateCqDbrRecord<kProvider, Scope>(view);
      case Call::kSignal:
        return static_cast<int>(WaitForSignal<kProvider, Scope>(view, step.word, step.number));
      default:
        if (request.op == QueueOp::kReceive)
          return PostRecv<kProvider, Scope>(view, request.local, request.bytes).number;
        if (step.call == Call::kPostAsOther) view.provider = {};
        return PostBatch<kProvider, Scope>(view, step.call == Call::kPostNothing ? 0 : 1,
                                           [&](int /*i*/) { return request; })
            .number;
    }
  }
};

// Many producers post to one endpoint at once. Each request has a row of its own on both sides,
// and a producer's requests take these turns:
//
//   0  write the row's first words, which the producer has just filled
//   1  write the first word inline
//   2  add one to a counter, with its old value to the row
//   3  read what turn 0 wrote
struct ProducersKernel {
  static constexpr int kRowWords = 8;
  static constexpr int64_t kRowBytes = int64_t{8} * kRowWords;
  static MORI_HOST_DEVICE uint64_t WordOf(int64_t row, int word) {
    return (row * kRowWords + word + 1) * uint64_t{0x9e3779b97f4a7c15};
  }
  static MORI_HOST_DEVICE int WordsIn(int64_t row) { return 1 + row / 4 % kRowWords; }

  enum class Producer : uint8_t { kThread, kWorker, kBlock };
  struct Args {
    QueueView view;
    uint64_t* rows;
    QueueAddress local;
    QueueAddress remote;
    QueueAddress counter;
    Producer producer;
    int threads;  // how many threads of each worker post
    int rounds;
    int batch;        // requests in a round; rounds * batch is a multiple of 4
    bool polls_each;  // whether every round is polled, or only the last
  };
  static constexpr char kName[] = "mori_test_queue_producers";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const int index = worker.block() * worker.workers_per_block() + worker.index();
    WithProvider(args.view, [&](auto provider) {
      constexpr ProviderType kProvider = decltype(provider)::kValue;
      if (args.producer == Producer::kBlock)
        return Produce<kProvider, BlockScopeOf<W>>(args, worker.block());
      if (args.producer == Producer::kWorker)
        return Produce<kProvider, WorkerScope<W>>(args, index);
      worker.ForEach(args.threads, [&](int i) {
        Produce<kProvider, ThreadOf<typename W::Lane>>(args, index * args.threads + i);
      });
    });
  }

 private:
  static MORI_DEVICE QueueRequest RequestFor(const Args& args, int64_t row) {
    const QueueAddress local = args.local.At(row * kRowBytes);
    const QueueAddress remote = args.remote.At(row * kRowBytes);
    const int64_t bytes = int64_t{8} * WordsIn(row);
    if (row % 4 == 0) return {QueueOp::kWrite, local, remote, bytes};
    if (row % 4 == 1) return {QueueOp::kWriteInline, {}, remote, 8, WordOf(row, 0)};
    if (row % 4 == 2) return {QueueOp::kFetchAdd, local, args.counter, 8, 1};
    return {QueueOp::kRead, local, remote.At(-3 * kRowBytes), bytes};
  }

  template <ProviderType kProvider, class Scope>
  static MORI_DEVICE_COLD void Produce(const Args& args, int64_t producer) {
    MORI_NO_UNROLL
    for (int round = 0; round < args.rounds; ++round) {
      const int64_t first = (producer * args.rounds + round) * args.batch;
      for (int i = Scope::Id(); i < args.batch * kRowWords; i += Scope::Size()) {
        const int64_t row = first + i / kRowWords;
        if (row % 4 == 0) args.rows[first * kRowWords + i] = WordOf(row, i % kRowWords);
      }
      const SendTicket ticket = PostBatch<kProvider, Scope>(
          args.view, args.batch, [&](int i) { return RequestFor(args, first + i); });
      if (args.polls_each || round == args.rounds - 1) PollCq<kProvider, Scope>(args.view, ticket);
    }
  }
};

// Each worker posts a receive on one side and a send on the other, again and again. Message i is
// the word i of `outbox`, and each has a word of `inbox`.
struct MessagesKernel {
  struct Args {
    QueueView sender;
    QueueView receiver;
    QueueAddress outbox;
    QueueAddress inbox;
    int rounds;
  };
  static constexpr char kName[] = "mori_test_queue_messages";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Scope = WorkerScope<W>;
    const int64_t index = worker.block() * worker.workers_per_block() + worker.index();
    WithProvider(args.sender, [&](auto provider) {
      constexpr ProviderType kProvider = decltype(provider)::kValue;
      MORI_NO_UNROLL
      for (int round = 0; round < args.rounds; ++round) {
        const int64_t offset = 8 * (index * args.rounds + round);
        const ReceiveTicket ticket =
            PostRecv<kProvider, Scope>(args.receiver, args.inbox.At(offset), 8);
        PostSend<kProvider, Scope>(args.sender, args.outbox.At(offset), 8);
        RingDoorbell<kProvider, Scope>(args.sender);
        PollCq<kProvider, Scope>(args.receiver, ticket);
      }
    });
  }
};

}  // namespace mori::testing
