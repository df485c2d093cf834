// What ranks must agree on, mixed into a word that a kernel can send and compare.
#pragma once

#include <cstdint>

#include "mori/base/portable.h"

namespace mori {

// Hashes `parts`. The hash's low bits are as good as its high ones, so it can be cut short.
template <class... Parts>
MORI_HOST_DEVICE uint64_t SignatureOf(Parts... parts) {
  uint64_t hash = 0;
  ((hash = (hash + static_cast<uint64_t>(parts) + 1) * 0x9e3779b97f4a7c15, hash ^= hash >> 32),
   ...);
  return hash;
}

}  // namespace mori
