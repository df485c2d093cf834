// The kernel behind the host's SHMEM calls: one warp makes one call of device.h.
#pragma once

#include <cstdint>

#include "mori/channel/access/peer_access.h"
#include "mori/shmem/command.h"
#include "mori/shmem/device.h"

namespace mori::shmem {

struct CommandKernel {
  struct Args {
    ShmemContext context;
    Command command;
    bool last;  // whether the command ends a call, which is complete when this kernel is
  };
  static constexpr const char* kName = "mori_shmem_command";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    using Scope = WorkerScope<W>;
    using enum Command::Kind;
    const Command::Kind kind = args.command.kind;
    if (ShmemFailed<Scope>(args.context)) return;
    Execute<Scope>(args.context, args.command);
    if (args.context.channel.network != nullptr && args.last &&
        (kind == kPut || kind == kSignal || kind == kPutValue)) {
      ShmemQuiet<Scope>(args.context);
    }
    if (kind == kBarrier) FlushToOtherNodes(worker, args.context.channel);
  }

 private:
  template <class Scope>
  static MORI_DEVICE void Execute(const ShmemContext& context, const Command& command) {
    using enum Command::Kind;
    // Puts and gets come here only for a peer that is not mapped. For others, the host uses the
    // device's own copy.
    const PeerChannel<typename Scope::Lane> unmapped(context.channel, command.peer,
                                                     command.on_host);
    switch (command.kind) {
      case kPut:
        if (!unmapped.Allows(command.at, command.bytes)) return;
        return unmapped.template Put<Scope>(command.at, command.local, command.bytes,
                                            Completion::kLocal);
      case kGet:
        if (!unmapped.Allows(command.at, command.bytes)) return;
        return unmapped.template Get<Scope>(command.local, command.at, command.bytes,
                                            Completion::kLocal);
      case kSignal:
        return ShmemPutMemSignal<Scope>(context, command.at, nullptr, 0, command.at.As<uint64_t>(),
                                        command.value, command.signal, command.peer);
      case kQuiet:
        return ShmemQuiet<Scope>(context);
      case kBarrier:
        return static_cast<void>(ShmemBarrier<Scope>(context));
      default:
        if (Scope::Id() != 0) return;
        using Thread = ThreadOf<typename Scope::Lane>;
        if (command.bytes == 8) return OnWord<Thread, uint64_t>(context, command);
        if (command.bytes == 4) return OnWord<Thread, uint32_t>(context, command);
        // Shorter values are only ever put.
        return ShmemPutMem<Thread>(context, command.at, &command.value, command.bytes,
                                   command.peer);
    }
  }

  template <class Thread, class T>
  static MORI_DEVICE void OnWord(const ShmemContext& context, const Command& command) {
    using enum Command::Kind;
    const SymmetricPtr<T> word = command.at.As<T>();
    const auto value = static_cast<T>(command.value);
    const auto compare = [&](auto as) {
      const auto typed = word.template As<decltype(as)>();
      return command.kind == kTest
                 ? ShmemTest<Thread>(context, typed, command.compare, as)
                 : ShmemWaitUntil<Thread>(context, typed, command.compare, as, command.peer);
    };
    T result = 0;
    if (command.kind == kPutValue) {
      ShmemPutValue<Thread>(context, word, value, command.peer);
    } else if (command.kind == kGetValue) {
      result = ShmemGetValue<Thread>(context, word, command.peer);
    } else if (command.kind == kAtomic || command.kind == kCompareSwap) {
      result = shmem_internal::Fetch<Thread>(context, command.atomic, word, value, command.peer,
                                             static_cast<T>(command.expected));
    } else {
      result =
          command.is_signed ? compare(static_cast<std::make_signed_t<T>>(value)) : compare(value);
    }
    if (command.local != nullptr) StoreAnywhere(command.local, 0, result);
  }
};

}  // namespace mori::shmem
