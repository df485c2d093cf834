// A place in symmetric memory, which names the same offset on every rank. Kernels take it by value.
#pragma once

#include <cstdint>
#include <type_traits>

#include "mori/base/portable.h"
#include "mori/memory/region.h"

namespace mori {

class HostProxy;

// One allocation or registration, as one rank sees it. For mori's own layers.
struct SymmetricView {
  char* local = nullptr;
  int64_t bytes = 0;
  // The communicator's ChannelContext::health, which no other communicator has.
  const void* communicator = nullptr;
  Region region;
  // Registered memory uses this in place of the region's addresses: each rank's part, or null if it
  // is not mapped. Within a node, `proxy` serves a part that is not mapped.
  char* const* parts = nullptr;
  HostProxy* proxy = nullptr;

  MORI_HOST_DEVICE char* PartOf(int rank) const {
    return parts == nullptr ? region.At(rank, 0) : parts[rank];
  }
};

// A typed place in symmetric memory, from SymmetricMemory::At(). It does not keep the memory alive.
template <class T>
class SymmetricPtr {
 public:
  SymmetricPtr() = default;
  MORI_HOST_DEVICE SymmetricPtr(const SymmetricView& view, int64_t offset)
      : view_(view), offset_(offset) {}

  // This place in this rank's own part, as an ordinary pointer.
  MORI_HOST_DEVICE T* local() const { return reinterpret_cast<T*>(view_.local + offset_); }

  // Advances by `count` elements, which for void are bytes.
  MORI_HOST_DEVICE SymmetricPtr operator+(int64_t count) const {
    return {view_,
            offset_ + count * int64_t{sizeof(std::conditional_t<std::is_void_v<T>, char, T>)}};
  }

  template <class U>
  MORI_HOST_DEVICE SymmetricPtr<U> As() const {
    return {view_, offset_};
  }
  template <class U, class = std::enable_if_t<std::is_void_v<U>>>
  MORI_HOST_DEVICE operator SymmetricPtr<U>() const {  // NOLINT(google-explicit-constructor)
    return As<U>();
  }

  // The distance in bytes from the start of the memory.
  MORI_HOST_DEVICE int64_t offset() const { return offset_; }
  MORI_HOST_DEVICE const SymmetricView& view() const { return view_; }

 private:
  SymmetricView view_;
  int64_t offset_ = 0;
};

// The size of `count` elements, or -1 if `count` is negative or the size overflows.
template <class T>
MORI_HOST_DEVICE int64_t BytesOf(int64_t count) {
  return count >= 0 && count <= INT64_MAX / int64_t{sizeof(T)} ? count * int64_t{sizeof(T)} : -1;
}

}  // namespace mori
