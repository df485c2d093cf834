// How device code finds symmetric memory: by rank and 64-bit offset.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// A place in a region. A negative rank is nowhere.
struct PeerAddress {
  int rank;
  int64_t offset;
};

// Where all ranks' parts of one symmetric memory are mapped. The parts lie one after another, so
// finding one takes no load. The parts of ranks on other nodes are holes.
struct Region {
  char* base = nullptr;
  int64_t stride = 0;
  // Names the region alike on every rank: the number of its first byte, counted through all the
  // symmetric memory that the communicator has had. Zero for the communicator's own memory.
  uint64_t key = 0;

  template <class T = char>
  MORI_HOST_DEVICE T* At(int rank, int64_t offset) const {
    return reinterpret_cast<T*>(base + rank * stride + offset);
  }
};

}  // namespace mori
