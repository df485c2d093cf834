// A kernel that tries each operation between two connected endpoints, until their rings have
// wrapped.
#pragma once

#include <cstddef>
#include <cstdint>

#include "mori/queue/device.h"

namespace mori::queue {

struct SelfTestKernel {
  static constexpr int kDepth = 4;  // the depth of the self-test's queues

  enum class Step : uint8_t { kNone, kWrite, kInlineWrite, kAtomics, kMessage };

  struct Words {
    uint64_t source;
    uint64_t target;
    uint64_t result;
    uint64_t failed;  // a Step
  };
  struct Args {
    QueueView one;
    QueueView other;
    Words* words;  // `local` and `remote` are their registered addresses
    QueueAddress local;
    QueueAddress remote;
    bool has_atomics;
  };
  static constexpr char kName[] = "mori_queue_self_test";

  // Launch this kernel with one worker.
  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Lane = typename W::Lane;
    worker.ForEach(1, [&](int /*i*/) {
      Step failed = Step::kNone;
      // A round has at least six sends and a receive, so every ring and table wraps.
      const uint64_t rounds = 36 + args.one.sends.rings.work.size;
      MORI_NO_UNROLL
      for (uint64_t round = 1; round <= rounds && failed == Step::kNone; ++round) {
        // The value's bytes all differ, so that a wrong byte order shows.
        const uint64_t value = 0x0102030405060708 + (round << 60) + (round << 8);
        failed = WithProvider(args.one, [&](auto provider) {
          return Round<decltype(provider)::kValue, ThreadOf<Lane>>(args, value);
        });
      }
      Lane::Store(&args.words->failed, uint64_t{static_cast<uint8_t>(failed)});
    });
  }

 private:
  // Whether `request` completes, and the result is then `expected`.
  template <ProviderType kProvider, class Scope>
  static MORI_DEVICE_COLD bool Gives(const Args& args, const QueueRequest& request,
                                     uint64_t expected) {
    const SendTicket ticket = PostRequest<kProvider, Scope>(args.one, request);
    return RingDoorbell<kProvider, Scope>(args.one) &&
           PollCq<kProvider, Scope>(args.one, ticket) == QueueStatus::kOk &&
           Scope::Lane::Load(&args.words->result) == expected;
  }

  template <ProviderType kProvider, class Scope>
  static MORI_DEVICE Step Round(const Args& args, uint64_t value) {
    const QueueAddress source = args.local.At(offsetof(Words, source));
    const QueueAddress target = args.remote.At(offsetof(Words, target));
    const QueueAddress result = args.local.At(offsetof(Words, result));
    const auto gives = [&](const QueueRequest& request, uint64_t expected) {
      return Gives<kProvider, Scope>(args, request, expected);
    };
    const QueueRequest read{QueueOp::kRead, result, target, 8};

    Scope::Lane::Store(&args.words->source, value);
    PostWrite<kProvider, Scope>(args.one, source, target, 8);
    if (!gives(read, value)) return Step::kWrite;
    PostWriteInline<kProvider, Scope>(args.one, value + 1, target);
    if (!gives(read, value + 1)) return Step::kInlineWrite;
    if (args.has_atomics &&
        !(gives({QueueOp::kFetchAdd, result, target, 8, 2}, value + 1) &&
          gives({QueueOp::kCompareSwap, result, target, 8, ~value, value + 3}, value + 3) &&
          gives(read, ~value)))
      return Step::kAtomics;

    const ReceiveTicket receive = PostRecv<kProvider, Scope>(args.other, result, 8);
    PostSend<kProvider, Scope>(args.one, source, 8);
    const bool received = RingDoorbell<kProvider, Scope>(args.one) &&
                          PollCq<kProvider, Scope>(args.other, receive).bytes == 8;
    // The read's completion also frees the source for the next round.
    return received && Scope::Lane::Load(&args.words->result) == value &&
                   gives({QueueOp::kRead, result, target, 0}, value)
               ? Step::kNone
               : Step::kMessage;
  }
};

}  // namespace mori::queue
