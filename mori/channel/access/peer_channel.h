// The path from users' kernels to one peer's part of some symmetric memory. Unlike PeerAccess, it
// checks every access, and works for any scope and for memory that is not mapped.
#pragma once

#include <cstdint>

#include "mori/channel/access/net_channel.h"
#include "mori/channel/context.h"
#include "mori/channel/host_proxy.h"
#include "mori/channel/sync/wait.h"
#include "mori/kernels/scope_ops.h"
#include "mori/memory/symmetric_ptr.h"

namespace mori {

// When a transfer returns: once it has started, or once the local memory is the caller's again.
enum class Completion : uint8_t { kStarted, kLocal };

// An access that is refused touches nothing, and fails the communicator.
template <class Lane>
class PeerChannel {
 public:
  // `pageable` says that local buffers may be host memory that a GPU cannot touch. The peer must
  // then be on another node.
  MORI_DEVICE PeerChannel(const ChannelContext& context, int peer, bool pageable = false)
      : context_(context), peer_(peer), pageable_(pageable) {}

  MORI_DEVICE bool Allows(const SymmetricPtr<void>& at, int64_t bytes) const {
    if (Holds(at, bytes)) [[likely]]
      return true;
    Refuse(context_, peer_, IsOwn(at), at.offset(), bytes, at.view().bytes);
    return false;
  }

  // Allows(), and a check that `word` is aligned. Registered memory can start anywhere, so each
  // rank's part has an alignment of its own. For a part that is not mapped, a proxy checks it.
  template <class T>
  MORI_DEVICE bool AllowsWord(const SymmetricPtr<T>& word) const {
    if (!Allows(word, sizeof(T))) return false;
    if (reinterpret_cast<uintptr_t>(Mapped(word)) % sizeof(T) == 0) [[likely]]
      return true;
    Raise<Lane>(context_, FaultKind::kMisaligned, word.offset(), sizeof(T), peer_);
    return false;
  }

  // Returns nonzero if the communicator is known to have failed, so that an earlier put may be
  // missing. A word that tells the peer of that put must then stay as it is.
  MORI_DEVICE uint64_t Veto() const {
    return Lane::LoadCached(&context_.ControlOf(context_.rank)->failed);
  }

  // A pointer to the peer's copy of `at`, or null if the peer's part is not mapped.
  template <class T>
  MORI_DEVICE T* Pointer(const SymmetricPtr<T>& at) const {
    return IsRank() && IsOwn(at) && !IsInternode() ? Mapped(at) : nullptr;
  }

  // Put(), Get(), Atomic(), Change(), Load() and Store() need an access that Allows() or
  // AllowsWord() has passed. Put() and Get() also need the scope's barrier before them, and another
  // after them to be complete in all of the scope's threads.
  template <class Scope>
  MORI_DEVICE void Put(const SymmetricPtr<void>& to, const void* from, int64_t bytes,
                       Completion completion) const {
    if (IsInternode()) {
      if (Leads<Scope>()) Finish(net().Put(NetAddressOf(to), from, bytes, pageable_), completion);
    } else if (void* place = Mapped(to); IsMapped(place)) {
      scope_internal::Copy<Scope>(place, from, bytes);
    } else if (Scope::Id() == 0) {
      Ask(to, {.kind = Kind::kPut, .bytes = bytes}, const_cast<void*>(from));
    }
  }
  template <class Scope>
  MORI_DEVICE void Get(void* to, const SymmetricPtr<void>& from, int64_t bytes,
                       Completion completion) const {
    if (IsInternode()) {
      if (Leads<Scope>()) Finish(net().Get(to, NetAddressOf(from), bytes, pageable_), completion);
    } else if (const void* place = Mapped(from); IsMapped(place)) {
      scope_internal::Copy<Scope>(to, place, bytes);
    } else if (Scope::Id() == 0) {
      Ask(from, {.kind = Kind::kGet, .bytes = bytes}, to);
    }
  }

  // Applies `op` to a uint32_t or a uint64_t, and returns the old value. One lane calls it.
  template <class T>
  MORI_DEVICE T Atomic(AtomicOp op, const SymmetricPtr<T>& word, T value, T expected = 0) const {
    if (OwnerRunsAtomics())
      return static_cast<T>(net().Fetch(op, NetAddressOf(word), sizeof(T), value, expected));
    return IntranodeAtomic(op, word, value, expected);
  }
  // Atomic() for a caller that does not need the old value, and so need not wait for it.
  template <class T>
  MORI_DEVICE void Change(AtomicOp op, const SymmetricPtr<T>& word, T value) const {
    if (!OwnerRunsAtomics()) return static_cast<void>(IntranodeAtomic(op, word, value));
    net().Change(op, NetAddressOf(word), sizeof(T), value);
    net().Leave();
  }
  template <class T>
  MORI_DEVICE T Load(const SymmetricPtr<T>& word) const {
    if (IsInternode())
      return static_cast<T>(net().Fetch(AtomicOp::kOr, NetAddressOf(word), sizeof(T), 0, 0));
    const T* place = Mapped(word);
    return IsMapped(place) ? Lane::Load(place) : IntranodeAtomic<T>(AtomicOp::kOr, word, 0);
  }
  // On a CPU the store is a release, which costs nothing there, and lets ThreadSanitizer follow a
  // fence and a store.
  template <class T>
  MORI_DEVICE void Store(const SymmetricPtr<T>& word, T value) const {
    if (IsInternode()) {
      net().Store(NetAddressOf(word), sizeof(T), value);
      return net().Leave();
    }
    T* place = Mapped(word);
    if (!IsMapped(place)) return static_cast<void>(IntranodeAtomic(AtomicOp::kSwap, word, value));
    kOnGpu ? Lane::Store(place, value) : Lane::StoreRelease(place, value);
    Wake();
  }

  // Checks and puts, and then has one thread set `signal` or add to it, unless Veto() forbids that.
  template <class Scope>
  MORI_DEVICE void PutSignal(const SymmetricPtr<void>& to, const void* from, int64_t bytes,
                             const SymmetricPtr<uint64_t>& signal, uint64_t value, bool adds,
                             Completion completion) const {
    // A single thread's every instruction adds to a message's latency. So the load of the veto
    // comes first, and the usual case, allocated memory on one node, takes one branch.
    const uint64_t veto = Veto();
    bool usual = context_.network == nullptr;
    usual &= to.view().parts == nullptr;
    usual &= signal.view().parts == nullptr;
    usual &= Holds(to, bytes);
    usual &= Holds(signal, sizeof(uint64_t));
    usual &= signal.offset() % sizeof(uint64_t) == 0;
    void* place = nullptr;
    uint64_t* word = nullptr;
    if (usual) [[likely]] {
      place = to.view().region.At(peer_, to.offset());
      word = signal.view().region.template At<uint64_t>(peer_, signal.offset());
    } else if (!Allows(to, bytes) || !AllowsWord(signal)) {
      return;
    } else if (!IsInternode()) {
      place = Mapped(to);
      word = Mapped(signal);
    } else {
      if (!Leads<Scope>() || veto != 0) return;
      const uint64_t end =
          net().PutSignal(NetAddressOf(to), from, bytes, pageable_, NetAddressOf(signal),
                          adds ? AtomicOp::kAdd : AtomicOp::kSwap, value);
      if (completion == Completion::kLocal) net().AwaitLocal(end);
      return net().Leave();
    }
    kOnGpu ? scope_internal::Copy<Scope>(place, from, bytes)
           : Put<Scope>(to, from, bytes, completion);
    Lane::FlushWrites();
    Scope::Sync();
    // On a CPU, a proxy may have failed since `veto` was loaded.
    if (Scope::Id() != 0 || (kOnGpu ? veto : Veto()) != 0) return;
    if (adds) {
      Lane::Fence();
      Change(AtomicOp::kAdd, signal, value);
    } else {
      kOnGpu ? Lane::StoreRelease(word, value) : Store(signal, value);
    }
  }

 private:
  using Kind = ProxyRequest::Kind;

  static MORI_DEVICE_COLD bool Refuse(const ChannelContext& context, int peer, bool own,
                                      int64_t offset, int64_t bytes, int64_t size) {
    if (peer < 0 || peer >= context.size)
      return Raise<Lane>(context, FaultKind::kBadPeer, peer, context.size);
    return Raise<Lane>(context, own ? FaultKind::kOutOfBounds : FaultKind::kForeignMemory, offset,
                       bytes, size);
  }

  MORI_DEVICE bool IsRank() const {
    return static_cast<unsigned>(peer_) < static_cast<unsigned>(context_.size);
  }
  MORI_DEVICE bool IsOwn(const SymmetricPtr<void>& at) const {
    return at.view().communicator == context_.health;
  }
  // Whether the peer is a rank and the `bytes` at `at` lie in this communicator's memory. It has no
  // branch.
  MORI_DEVICE bool Holds(const SymmetricPtr<void>& at, int64_t bytes) const {
    const auto size = static_cast<uint64_t>(at.view().bytes);
    bool good = IsRank();
    good &= IsOwn(at);
    good &= static_cast<uint64_t>(bytes) <= size;
    good &= static_cast<uint64_t>(at.offset()) <= size - bytes;
    return good;
  }
  static MORI_DEVICE bool IsMapped(const void* place) { return kOnGpu || place != nullptr; }
  template <class T>
  MORI_DEVICE T* Mapped(const SymmetricPtr<T>& at) const {
    char* part = at.view().PartOf(peer_);
    return IsMapped(part) ? reinterpret_cast<T*>(part + at.offset()) : nullptr;
  }
  template <class T>
  MORI_DEVICE T IntranodeAtomic(AtomicOp op, const SymmetricPtr<T>& word, T value,
                                T expected = 0) const {
    T* place = Mapped(word);
    if (!IsMapped(place)) {
      return Ask(word, {Kind::kAtomic, op, 0, 0, sizeof(T), value, expected}, nullptr);
    }
    const T before = Lane::Atomic(op, place, value, expected);
    Wake();
    return before;
  }

  MORI_DEVICE bool IsInternode() const {
    return context_.network != nullptr && !context_.network->topology.IsIntranode(peer_);
  }
  MORI_DEVICE bool OwnerRunsAtomics() const {
    return context_.network != nullptr && (context_.network->serializes_atomics || IsInternode());
  }
  // Each warp keeps to one ring.
  MORI_DEVICE NetChannel<Lane> net() const {
    if constexpr (Lane::kWidth == 1) {
      return {context_, 0};
    } else {
      return {context_, Lane::Block() + Lane::FlatId() / Lane::kWidth};
    }
  }
  MORI_DEVICE NetAddress NetAddressOf(const SymmetricPtr<void>& at) const {
    const uint64_t mark = at.view().parts == nullptr ? 0 : Network::kRegistered;
    return {peer_, (at.view().region.key + at.offset()) | mark};
  }
  // Synchronizes the scope, and returns whether this thread posts for it. That thread's commands
  // then follow all of the scope's accesses.
  template <class Scope>
  static MORI_DEVICE bool Leads() {
    Lane::FlushWrites();
    Scope::Sync();
    return Scope::Id() == 0;
  }
  MORI_DEVICE void Finish(uint64_t end, Completion completion) const {
    if (completion == Completion::kLocal) net().AwaitLocal(end);
    net().Nudge();
  }

  MORI_DEVICE void Wake() const { Lane::Wake(&context_.ControlOf(peer_)->waker); }

  MORI_DEVICE uint64_t Ask([[maybe_unused]] const SymmetricPtr<void>& at, ProxyRequest request,
                           [[maybe_unused]] void* data) const {
    if (request.bytes == 0) return 0;
#if !MORI_ON_GPU
    request.key = at.view().region.key;
    request.offset = at.offset();
    return at.view().proxy->Call(peer_, request, data);
#else
    return 0;  // a GPU maps every peer of its node
#endif
  }

  const ChannelContext& context_;
  int peer_;
  bool pageable_;
};

}  // namespace mori
