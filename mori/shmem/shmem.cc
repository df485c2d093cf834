#include "mori/shmem/shmem.h"

#include "mori/device/retire.h"
#include "mori/shmem/runner.h"

namespace mori {
namespace {

using shmem::Command;

// The symmetric memory that holds `at`, or an empty one if that is not the communicator's.
SymmetricMemory MemoryOf(CommunicatorState& communicator, const SymmetricPtr<void>& at) {
  if (at.view().communicator != communicator.context().health) return {};
  return communicator.catalog().WithKey(at.view().region.key);
}

absl::Status CheckOperation(const Command& command) {
  const auto check = [](const char* name, auto value, auto last) {
    if (static_cast<int>(value) >= 1 && value <= last) return absl::OkStatus();
    return InvalidArgument(name, " is ", static_cast<int>(value), ", which is no such operation");
  };
  switch (command.kind) {
    case Command::Kind::kSignal:
      return check("op", command.signal, SignalOp::kAdd);
    case Command::Kind::kAtomic:
      if (command.atomic == AtomicOp::kCompareSwap)
        return InvalidArgument(
            "op is kCompareSwap, which needs a value to expect: call CompareSwap()");
      return check("op", command.atomic, AtomicOp::kSwap);
    case Command::Kind::kTest:
    case Command::Kind::kWait:
      return check("compare", command.compare, Compare::kLe);
    default:
      return absl::OkStatus();
  }
}

// Checks a transfer's local buffer. A copy onto itself is allowed: it changes nothing, and is what
// a loop over all ranks does in place.
absl::Status CheckLocalBuffer(const Command& command, const SymmetricMemory& memory) {
  if (command.bytes == 0) return absl::OkStatus();
  if (command.local == nullptr)
    return InvalidArgument("the local buffer is null, but must hold ", command.bytes, " bytes");
  const auto part = reinterpret_cast<uintptr_t>(memory.PeerPointer(command.peer));
  const auto local = reinterpret_cast<uintptr_t>(command.local);
  const uintptr_t remote = part + command.at.offset();
  const uintptr_t apart = Max(local, remote) - Min(local, remote);
  if (part == 0 || apart == 0 || apart >= static_cast<uintptr_t>(command.bytes))
    return absl::OkStatus();
  return InvalidArgument("the local buffer overlaps the ", command.bytes, " bytes at offset ",
                         command.at.offset(), " of rank ", command.peer,
                         "'s memory; copy through another buffer");
}

absl::Status Check(CommunicatorState& communicator, const Command& command) {
  using enum Command::Kind;
  if (command.kind == kQuiet || command.kind == kBarrier) return absl::OkStatus();
  MORI_RETURN_IF_ERROR(CheckOperation(command));
  const ChannelContext& context = communicator.context();
  const bool own = command.kind == kTest || command.kind == kWait;
  if (!own || command.peer != kAnyRank)
    MORI_RETURN_IF_ERROR(CheckRange(own ? "from" : "peer", command.peer, 0, context.size - 1));
  const SymmetricMemory memory = MemoryOf(communicator, command.at);
  if (memory.state() == nullptr && (command.bytes != 0 || command.at.view().bytes != 0))
    return InvalidArgument("the symmetric memory has been freed, or is not this communicator's");
  const int64_t offset = command.at.offset();
  if (command.bytes < 0) return InvalidArgument("the size is negative, or too large");
  if (offset < 0 || offset > memory.bytes() - command.bytes) {
    return InvalidArgument("cannot access ", command.bytes, " bytes at offset ", offset,
                           " of symmetric memory that has ", memory.bytes());
  }
  if (command.kind == kPut || command.kind == kGet) {
    return CheckLocalBuffer(command, memory);
  }
  const int owner = own ? context.rank : command.peer;
  const void* part = memory.PeerPointer(owner);
  // Any allocation starts at a page. Only its owner knows where an unmapped registration starts.
  if ((part == nullptr && memory.registered()) || (command.bytes != 4 && command.bytes != 8) ||
      (reinterpret_cast<uintptr_t>(part) + offset) % command.bytes == 0) {
    return absl::OkStatus();
  }
  return InvalidArgument("the word of ", command.bytes, " bytes at offset ", offset,
                         " is not aligned in rank ", owner, "'s memory");
}

absl::StatusOr<uint64_t> CheckAndRun(shmem::Runner& runner, std::initializer_list<Command> commands,
                                     OnStream stream) {
  for (const Command& command : commands)
    MORI_RETURN_IF_ERROR(Check(runner.communicator(), command));
  return runner.Run(commands, stream);
}

}  // namespace

absl::StatusOr<Shmem> Shmem::Create(Communicator& communicator) {
  MORI_ASSIGN_OR_RETURN(auto runner, shmem::Runner::Create(communicator));
  return Shmem(std::move(runner));
}

Shmem::~Shmem() {
  if (runner_ == nullptr || runner_->communicator().AbandonIfForked(runner_)) return;
  Retire([runner = std::move(runner_)] { return runner->Idle(); });
}

const ShmemContext& Shmem::context() const { return runner_->context(); }

void* Shmem::Find(const SymmetricPtr<void>& at, int peer) const {
  auto* part = static_cast<char*>(MemoryOf(runner_->communicator(), at).PeerPointer(peer));
  return part == nullptr ? nullptr : part + at.offset();
}

absl::StatusOr<uint64_t> Shmem::Run(const Command& command, OnStream stream) {
  return CheckAndRun(*runner_, {command}, stream);
}

absl::Status Shmem::PutMem(const SymmetricPtr<void>& to, const void* from, int64_t bytes, int peer,
                           OnStream stream) {
  return Run({Kind::kPut, to, bytes, peer, const_cast<void*>(from)}, stream).status();
}

absl::Status Shmem::GetMem(void* to, const SymmetricPtr<void>& from, int64_t bytes, int peer,
                           OnStream stream) {
  return Run({Kind::kGet, from, bytes, peer, to}, stream).status();
}

absl::Status Shmem::PutMemSignal(const SymmetricPtr<void>& to, const void* from, int64_t bytes,
                                 const SymmetricPtr<uint64_t>& signal, uint64_t value, SignalOp op,
                                 int peer, OnStream stream) {
  const Command put{Kind::kPut, to, bytes, peer, const_cast<void*>(from)};
  const Command change{.kind = Kind::kSignal,
                       .at = signal,
                       .bytes = sizeof(uint64_t),
                       .peer = peer,
                       .value = value,
                       .signal = op};
  return CheckAndRun(*runner_, {put, change}, stream).status();
}

}  // namespace mori
