// Kernels that use SHMEM and the primitives as a user's would: in one block of any shape.
#pragma once

#include <cstdint>

#include "mori/shmem/device.h"

namespace mori::testing {

enum class ScopeKind : uint8_t { kThread, kWarp, kBlock };

// Calls body(scope, the number of this thread's scope, how many the block has).
template <Worker W, class Body>
MORI_DEVICE void InScope(ScopeKind kind, Body body) {
  using Lane = typename W::Lane;
  const int id = BlockScopeOf<W>::Id();
  const int lanes = BlockScopeOf<W>::Size();
  if (kind == ScopeKind::kThread) return body(ThreadOf<Lane>(), id, lanes);
  if (kind == ScopeKind::kBlock) return body(BlockScopeOf<W>(), 0, 1);
  body(WorkerScope<W>(), id / Lane::kWidth, DivideUp(lanes, Lane::kWidth));
}

// Each scope moves a part of the bytes. After a barrier, the kernel copies what has come to `seen`.
struct TransferProbe {
  enum class Way : uint8_t {
    kPut,
    kPutNbi,
    kPutTyped,
    kPutValues,
    kGet,
    kGetNbi,
    kGetTyped,
    kGetValues
  };
  struct Triple {
    uint8_t bytes[3];
  };
  struct Args {
    ShmemContext context;
    ScopeKind scope;
    Way way;
    SymmetricPtr<void> remote;
    char* local;
    int64_t bytes;  // a multiple of 3
    int peer;
    char* seen;
  };
  static constexpr char kName[] = "probe_transfer";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    const ShmemContext& context = args.context;
    InScope<W>(args.scope, [&](auto scope, int index, int count) {
      using Scope = decltype(scope);
      const Range part = Part(args.bytes, RoundUp<int64_t>(args.bytes / count + 1, 3), index);
      const SymmetricPtr<void> remote = args.remote + part.begin;
      char* const local = args.local + part.begin;
      const SymmetricPtr<Triple> triples = remote.As<Triple>();
      auto* const own = reinterpret_cast<Triple*>(local);
      const int64_t size = part.size();
      const int peer = args.peer;
      if (args.way == Way::kPut) ShmemPutMem<Scope>(context, remote, local, size, peer);
      if (args.way == Way::kPutNbi) ShmemPutMemNbi<Scope>(context, remote, local, size, peer);
      if (args.way == Way::kPutTyped) ShmemPut<Scope>(context, triples, own, size / 3, peer);
      if (args.way == Way::kGet) ShmemGetMem<Scope>(context, local, remote, size, peer);
      if (args.way == Way::kGetNbi) ShmemGetMemNbi<Scope>(context, local, remote, size, peer);
      if (args.way == Way::kGetTyped) ShmemGetNbi<Scope>(context, own, triples, size / 3, peer);
      for (int64_t i = 0; args.way == Way::kPutValues && i < size / 3; ++i)
        ShmemPutValue<Scope>(context, triples + i, own[i], peer);
      for (int64_t i = 0; args.way == Way::kGetValues && i < size / 3; ++i) {
        const Triple value = ShmemGetValue<Scope>(context, triples + i, peer);
        if (Scope::Id() == Scope::Size() - 1) own[i] = value;
      }
    });
    if (!ShmemBarrier<BlockScopeOf<W>>(context)) return;
    ScopeCopy<BlockScopeOf<W>>(args.seen, args.way < Way::kGet ? args.remote.local() : args.local,
                               args.bytes);
  }
};

// Two ranks pass a message back and forth, and each thread checks words that another one wrote.
struct MessageProbe {
  enum class Way : uint8_t { kSet, kAdd, kFenceAndValue, kQuietAndAtomic, kStoresAndTest };
  struct Args {
    ShmemContext context;
    ScopeKind scope;
    Way way;
    SymmetricPtr<uint64_t> signal;
    SymmetricPtr<uint32_t> inbox;
    uint32_t* outbox;
    int count;
    int round_trips;
    int32_t* right;  // how many of the checked words were right
  };
  static constexpr char kName[] = "probe_message";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    InScope<W>(args.scope, [&](auto scope, int index, int /*count*/) {
      using Scope = decltype(scope);
      if (index != 0) return;
      const int rank = ShmemRank(args.context);
      int32_t right = 0;
      for (uint32_t round_trip = 1; round_trip <= static_cast<uint32_t>(args.round_trips);
           ++round_trip) {
        if (rank == 0) Send<Scope>(args, round_trip);
        if (!Await<Scope>(args, round_trip)) return;
        for (int i = args.count - 1 - Scope::Id(); i >= 0; i -= Scope::Size())
          right += args.inbox.local()[i] == WordOf(1 - rank, round_trip, i) ? 1 : 0;
        if (rank == 1) Send<Scope>(args, round_trip);
      }
      right = ScopeReduce<Scope>(ReduceOp::kSum, right);
      if (Scope::Id() == 0) *args.right = right;
    });
  }

 private:
  static MORI_DEVICE uint32_t WordOf(int rank, uint32_t round_trip, int i) {
    return (round_trip * 2 + rank) * 2654435761U + i;
  }

  template <class Scope>
  static MORI_DEVICE void Send(const Args& args, uint32_t round_trip) {
    const ShmemContext& context = args.context;
    const int peer = 1 - ShmemRank(context);
    uint32_t* mapped = args.way == Way::kStoresAndTest
                           ? ShmemPeerPointer<Scope>(context, args.inbox, peer)
                           : nullptr;
    Scope::Sync();
    for (int i = Scope::Id(); i < args.count; i += Scope::Size())
      (mapped != nullptr ? mapped : args.outbox)[i] = WordOf(1 - peer, round_trip, i);
    if (args.way == Way::kSet) {
      return ShmemPutSignal<Scope>(context, args.inbox, args.outbox, args.count, args.signal,
                                   round_trip, SignalOp::kSet, peer);
    }
    if (args.way == Way::kAdd) {
      ShmemPutSignalNbi<Scope>(context, args.inbox, args.outbox, args.count, args.signal, 1,
                               SignalOp::kAdd, peer);
      return ShmemQuiet<Scope>(context);
    }
    if (mapped == nullptr) ShmemPutNbi<Scope>(context, args.inbox, args.outbox, args.count, peer);
    if (args.way == Way::kQuietAndAtomic) {
      ShmemQuiet<Scope>(context);
      return ShmemAtomicAdd<Scope>(context, args.signal, 1, peer);
    }
    ShmemFence<Scope>(context);
    ShmemPutValue<Scope>(context, args.signal, round_trip, peer);
  }

  template <class Scope>
  static MORI_DEVICE bool Await(const Args& args, uint32_t round_trip) {
    const ShmemContext& context = args.context;
    if (args.way != Way::kStoresAndTest)
      return ShmemWaitUntil<Scope>(context, args.signal, Compare::kEq, round_trip,
                                   1 - ShmemRank(context));
    for (int polls = 0; polls < 100 && !ShmemFailed<Scope>(context); ++polls) {
      if (ShmemTest<Scope>(context, args.signal, Compare::kGt, round_trip - 1)) return true;
    }
    return ShmemWaitUntil<Scope>(context, args.signal, Compare::kGe, round_trip);
  }
};

// Every scope of every rank works on rank 0's words at once, with `rounds` tickets each.
struct AtomicsProbe {
  enum Word : uint8_t { kTickets, kSum, kOr, kAnd, kXor, kSwapped, kSwappedOut, kCounted, kWords };
  struct Args {
    ShmemContext context;
    ScopeKind scope;
    SymmetricPtr<void> words;
    bool wide;
    int rounds;
  };
  static constexpr char kName[] = "probe_atomics";

  // Spreads `ticket` over all bits of a word.
  static MORI_HOST_DEVICE uint64_t Mixed(uint64_t ticket) {
    return (ticket + 1) * 0x9e3779b97f4a7c15;
  }

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    InScope<W>(args.scope, [&](auto scope, int /*index*/, int /*count*/) {
      for (int round = 0; round < args.rounds; ++round) {
        args.wide ? Round<decltype(scope), uint64_t>(args) : Round<decltype(scope), int32_t>(args);
      }
    });
  }

 private:
  template <class Scope, class T>
  static MORI_DEVICE void Round(const Args& args) {
    const ShmemContext& context = args.context;
    const SymmetricPtr<T> words = args.words.As<T>();
    // Had the threads of a scope got different tickets, this would be none of them.
    const T ticket = ScopeReduce<Scope>(
        ReduceOp::kAvg, ShmemAtomicFetchAdd<Scope>(context, words + kTickets, 1, 0));
    const auto mixed = static_cast<T>(Mixed(ticket));
    const auto bit = static_cast<T>(uint64_t{1} << (ticket * 5 % (8 * sizeof(T))));
    ShmemAtomicAdd<Scope>(context, words + kSum, mixed, 0);
    if (ticket % 2 == 0) {
      ShmemAtomicOr<Scope>(context, words + kOr, bit, 0);
      ShmemAtomicAnd<Scope>(context, words + kAnd, ~bit, 0);
      ShmemAtomicXor<Scope>(context, words + kXor, mixed, 0);
    } else {
      ShmemAtomicFetchOr<Scope>(context, words + kOr, bit, 0);
      ShmemAtomicFetchAnd<Scope>(context, words + kAnd, ~bit, 0);
      ShmemAtomicFetchXor<Scope>(context, words + kXor, mixed, 0);
    }
    const T out = ShmemAtomicSwap<Scope>(context, words + kSwapped, mixed, 0);
    ShmemAtomicAdd<Scope>(context, words + kSwappedOut, out, 0);
    T expected = ShmemGetValue<Scope>(context, words + kCounted, 0);
    for (int tries = 0; tries < 1'000'000; ++tries) {
      const T found =
          ShmemAtomicCompareSwap<Scope>(context, words + kCounted, expected, expected + 1, 0);
      if (found == expected) break;
      expected = found;
    }
  }
};

// One call, which a test makes a bad one, then signals, and a wait for `word` to be zero.
struct FaultProbe {
  enum class Call : uint8_t { kPut, kGet, kSignal, kAtomic, kWait, kBarrier };
  struct Args {
    ShmemContext context;
    Call call;
    SymmetricPtr<void> at;
    int64_t bytes;
    int peer;
    SymmetricPtr<uint64_t> word;
    char* local;
    uint8_t* went_on;
  };
  static constexpr char kName[] = "probe_fault";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    using Scope = BlockScopeOf<W>;
    const ShmemContext& context = args.context;
    const SymmetricPtr<uint64_t> at = args.at.As<uint64_t>();
    bool good = true;
    if (args.call == Call::kPut) ShmemPutMem<Scope>(context, at, args.local, args.bytes, args.peer);
    if (args.call == Call::kGet) ShmemGetMem<Scope>(context, args.local, at, args.bytes, args.peer);
    if (args.call == Call::kSignal) {
      ShmemPutMemSignal<Scope>(context, args.word, args.local, args.bytes, at, 1, SignalOp::kSet,
                               args.peer);
    }
    if (args.call == Call::kAtomic) ShmemAtomicAdd<Scope>(context, at, 1, args.peer);
    if (args.call == Call::kWait)
      good = ShmemWaitUntil<Scope>(context, at, Compare::kNe, 0, args.peer);
    if (args.call == Call::kBarrier) good = ShmemBarrier<Scope>(context);
    // None of the following writes may reach the next rank after a failure.
    const int next = (ShmemRank(context) + 1) % ShmemSize(context);
    ShmemFence<Scope>(context);
    ShmemPutValue<Scope>(context, args.word + 1, 1, next);
    ShmemAtomicOr<Scope>(context, args.word + 2, 1, next);
    ShmemPutMemSignal<Scope>(context, args.word, nullptr, 0, args.word + 3, 1, SignalOp::kSet,
                             next);
    good = good && ShmemWaitUntil<Scope>(context, args.word, Compare::kEq, 0);
    if (Scope::Id() == Scope::Size() - 1) *args.went_on = good ? 1 : 0;
  }
};

// Thread i reduces values[i] with its scope, and the first scope converts `count` floats.
struct PrimitivesProbe {
  struct Results {
    int64_t wide;
    float narrow;
    int32_t scope;
  };
  struct Args {
    ScopeKind scope;
    ReduceOp op;
    const int32_t* values;
    Results* results;
    const void* floats;
    void* halves;  // bfloat16 of `floats`
    void* bytes;   // FP8 of `halves`
    int64_t count;
  };
  static constexpr char kName[] = "probe_primitives";

  template <Worker W>
  static MORI_DEVICE void Run(W& /*worker*/, const Args& args) {
    InScope<W>(args.scope, [&](auto scope, int index, int /*count*/) {
      using Scope = decltype(scope);
      const int id = BlockScopeOf<W>::Id();
      args.results[id] = {ScopeReduce<Scope>(args.op, int64_t{args.values[id]} * 0x100000001),
                          ScopeReduce<Scope>(args.op, static_cast<float>(args.values[id])), index};
      if (index != 0) return;
      ScopeConvert<Scope, DType::kBFloat16, DType::kFloat32>(args.halves, args.floats, args.count);
      ScopeConvert<Scope, DType::kFloat8E4M3, DType::kBFloat16>(args.bytes, args.halves,
                                                                args.count);
    });
  }
};

}  // namespace mori::testing
