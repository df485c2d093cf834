// SHMEM on the host: the context for kernels, and the kernels' operations as calls that block or go
// on a stream. docs/shmem.md is the manual.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>

#include "mori/base/status.h"
#include "mori/comm/communicator.h"
#include "mori/shmem/command.h"
#include "mori/shmem/shmem_types.h"

namespace mori {
namespace shmem {
class Runner;
}  // namespace shmem

// The last argument of a call. With a stream, the call is enqueued there and can be captured in a
// graph, and it is complete at its peer before that stream's next work starts. Without one, it
// waits for no stream, and returns when it is complete.
using OnStream = std::optional<StreamHandle>;

// Thread-safe. Local buffers are memory of the rank's device or of the host, as Device::Copy()
// takes them. Bad arguments are refused, and leave the communicator as it was.
class Shmem {
 public:
  // Collective.
  static absl::StatusOr<Shmem> Create(Communicator& communicator);

  Shmem(Shmem&&) = default;
  Shmem& operator=(Shmem other) noexcept {
    runner_.swap(other.runner_);
    return *this;
  }
  // Waits for nothing. Graphs, and kernels that were given context(), must have finished.
  ~Shmem();

  const ShmemContext& context() const;

  // The address of `at` on `peer`, as this rank's device maps it. Null if there is no such peer or
  // memory, or it is not mapped.
  template <class T>
  T* PeerPointer(const SymmetricPtr<T>& at, int peer) const {
    return static_cast<T*>(Find(at, peer));
  }

  absl::Status PutMem(const SymmetricPtr<void>& to, const void* from, int64_t bytes, int peer,
                      OnStream stream = {});
  absl::Status GetMem(void* to, const SymmetricPtr<void>& from, int64_t bytes, int peer,
                      OnStream stream = {});
  absl::Status PutMemSignal(const SymmetricPtr<void>& to, const void* from, int64_t bytes,
                            const SymmetricPtr<uint64_t>& signal, uint64_t value, SignalOp op,
                            int peer, OnStream stream = {});

  template <ShmemValue T>
  absl::Status Put(const SymmetricPtr<T>& to, const std::type_identity_t<T>* from, int64_t count,
                   int peer, OnStream stream = {}) {
    return PutMem(to, from, BytesOf<T>(count), peer, stream);
  }
  template <ShmemValue T>
  absl::Status Get(std::type_identity_t<T>* to, const SymmetricPtr<T>& from, int64_t count,
                   int peer, OnStream stream = {}) {
    return GetMem(to, from, BytesOf<T>(count), peer, stream);
  }
  template <ShmemValue T>
  absl::Status PutSignal(const SymmetricPtr<T>& to, const std::type_identity_t<T>* from,
                         int64_t count, const SymmetricPtr<uint64_t>& signal, uint64_t value,
                         SignalOp op, int peer, OnStream stream = {}) {
    return PutMemSignal(to, from, BytesOf<T>(count), signal, value, op, peer, stream);
  }

  // Puts a value of up to 8 bytes. One of 4 or 8 bytes must be aligned.
  template <ShmemValue T>
  absl::Status PutValue(const SymmetricPtr<T>& to, std::type_identity_t<T> value, int peer,
                        OnStream stream = {}) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    shmem::Command command{Kind::kPutValue, to, sizeof(T), peer};
    std::memcpy(&command.value, &value, sizeof(T));
    return Run(command, stream).status();
  }
  template <ShmemValue T>
  absl::StatusOr<T> GetValue(const SymmetricPtr<T>& from, int peer) {
    if constexpr (shmem_internal::kTravelsWhole<T>) {
      return Fetch<T>({Kind::kGetValue, from, sizeof(T), peer});
    } else {
      T value{};
      MORI_RETURN_IF_ERROR(Get(&value, from, 1, peer));
      return value;
    }
  }

  // Applies `op`, which is any but kCompareSwap, and returns the word's old value.
  template <ShmemWord T>
  absl::StatusOr<T> Atomic(AtomicOp op, const SymmetricPtr<T>& word, std::type_identity_t<T> value,
                           int peer) {
    return Fetch<T>(AtomicCommand<T>(op, word, value, peer, nullptr));
  }
  // Writes `value` if the word is `expected`, and returns the word's old value.
  template <ShmemWord T>
  absl::StatusOr<T> CompareSwap(const SymmetricPtr<T>& word, std::type_identity_t<T> expected,
                                std::type_identity_t<T> value, int peer) {
    return Fetch<T>(CompareSwapCommand<T>(word, expected, value, peer, nullptr));
  }
  // Atomic() on a stream. The old value goes to `fetched`, which is device memory or null.
  template <ShmemWord T>
  absl::Status AtomicOnStream(AtomicOp op, const SymmetricPtr<T>& word,
                              std::type_identity_t<T> value, int peer, StreamHandle stream,
                              std::type_identity_t<T>* fetched = nullptr) {
    return Run(AtomicCommand<T>(op, word, value, peer, fetched), stream).status();
  }
  // CompareSwap() on a stream. The old value goes to `fetched`, which is device memory or null.
  template <ShmemWord T>
  absl::Status CompareSwapOnStream(const SymmetricPtr<T>& word, std::type_identity_t<T> expected,
                                   std::type_identity_t<T> value, int peer, StreamHandle stream,
                                   std::type_identity_t<T>* fetched = nullptr) {
    return Run(CompareSwapCommand<T>(word, expected, value, peer, fetched), stream).status();
  }

  // Waits until this rank's own `word` compares with `value` as `compare` says. A timeout blames
  // `from`: see ShmemWaitUntil().
  template <ShmemWord T>
  absl::Status WaitUntil(const SymmetricPtr<T>& word, Compare compare,
                         std::type_identity_t<T> value, int from = kAnyRank, OnStream stream = {}) {
    return Run(CompareCommand<T>(Kind::kWait, word, compare, value, from), stream).status();
  }
  template <ShmemWord T>
  absl::StatusOr<bool> Test(const SymmetricPtr<T>& word, Compare compare,
                            std::type_identity_t<T> value) {
    MORI_ASSIGN_OR_RETURN(const T held,
                          Fetch<T>(CompareCommand<T>(Kind::kTest, word, compare, value, kAnyRank)));
    return held != 0;
  }

  // Quiet() and Fence() complete what earlier kernels on `stream` have left incomplete, or without
  // a stream, what kernels that have ended have. The host's own calls need neither.
  absl::Status Quiet(OnStream stream = {}) { return Run({Kind::kQuiet}, stream).status(); }
  absl::Status Fence(OnStream stream = {}) { return Quiet(stream); }

  // Collective. It is the barrier of ShmemBarrier(), so a rank may make it in either way.
  absl::Status Barrier(OnStream stream = {}) { return Run({Kind::kBarrier}, stream).status(); }

 private:
  using Kind = shmem::Command::Kind;

  explicit Shmem(std::shared_ptr<shmem::Runner> runner) : runner_(std::move(runner)) {}

  void* Find(const SymmetricPtr<void>& at, int peer) const;
  // Checks and runs `command`. A call that blocks gets its result.
  absl::StatusOr<uint64_t> Run(const shmem::Command& command, OnStream stream);

  template <class T>
  absl::StatusOr<T> Fetch(const shmem::Command& command) {
    MORI_ASSIGN_OR_RETURN(const uint64_t bits, Run(command, {}));
    return BitCast<T>(static_cast<UnsignedOf<sizeof(T)>>(bits));
  }
  template <class T>
  static shmem::Command AtomicCommand(AtomicOp op, const SymmetricPtr<T>& word, T value, int peer,
                                      T* fetched) {
    return {Kind::kAtomic, word, sizeof(T), peer, fetched, static_cast<uint64_t>(value), 0, op};
  }
  template <class T>
  static shmem::Command CompareSwapCommand(const SymmetricPtr<T>& word, T expected, T value,
                                           int peer, T* fetched) {
    return {Kind::kCompareSwap,
            word,
            sizeof(T),
            peer,
            fetched,
            static_cast<uint64_t>(value),
            static_cast<uint64_t>(expected),
            AtomicOp::kCompareSwap};
  }
  template <class T>
  static shmem::Command CompareCommand(Kind kind, const SymmetricPtr<T>& word, Compare compare,
                                       T value, int from) {
    return {.kind = kind,
            .at = word,
            .bytes = sizeof(T),
            .peer = from,
            .value = static_cast<uint64_t>(value),
            .compare = compare,
            .is_signed = std::is_signed_v<T>};
  }

  std::shared_ptr<shmem::Runner> runner_;
};

}  // namespace mori
