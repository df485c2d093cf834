// Checks requests, and turns their bytes into scatter lists.
#pragma once

#include "mori/verbs/internal/address_map.h"
#include "mori/verbs/internal/queue_pair.h"

namespace mori::verbs {

inline bool IsAtomic(RdmaOp op) { return op >= RdmaOp::kFetchAdd; }
inline int64_t BytesOf(const RdmaRequest& request) {
  return IsAtomic(request.op) ? 8 : request.bytes;
}

// Whether a request can skip CheckRequest(): it is a read or write within regions that allow it.
// Most posts check only this, so it is inline.
inline bool FitsFastPath(const RdmaRequest& request, const Domain& domain) {
  const AddressMap* const local = request.local.map;
  const AddressMap* const remote = request.remote.map;
  const bool reads = request.op == RdmaOp::kRead;
  return (reads || request.op == RdmaOp::kWrite) && request.inline_data == nullptr &&
         local != nullptr && remote != nullptr && local->domain() == &domain &&
         (request.bytes | request.local.offset | request.remote.offset) >= 0 &&
         request.bytes <= local->size() - request.local.offset &&
         request.bytes <= remote->size() - request.remote.offset &&
         (reads ? local->rights().write && remote->rights().read : remote->rights().write);
}

absl::Status CheckRequest(const RdmaRequest& request, const QueuePair& pair);

struct Gathered {
  int pieces = 0;
  int64_t bytes = 0;
};

// Lists as much of `bytes` at `offset` as fits in `most` pieces.
inline Gathered Gather(const AddressMap* map, int64_t offset, int64_t bytes, int most,
                       ibv_sge* list) {
  Gathered result;
  while (result.bytes < bytes && result.pieces < most) {
    const MappedRange piece = map->At(offset + result.bytes);
    const int64_t length = std::min(piece.bytes, bytes - result.bytes);
    if (list != nullptr)
      list[result.pieces] = {piece.address, static_cast<uint32_t>(length), piece.key};
    ++result.pieces;
    result.bytes += length;
  }
  return result;
}

// A send over the largest message goes in parts of that size. All but the last carry this
// immediate, which no other send of ours has.
inline constexpr uint32_t kMoreFollows = 0x6d6f7265;

}  // namespace mori::verbs
