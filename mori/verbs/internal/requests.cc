#include "mori/verbs/internal/requests.h"

namespace mori::verbs {
namespace {

absl::Status CheckPlace(const char* side, const AddressMap* map, int64_t offset, int64_t bytes,
                        bool written) {
  if (map == nullptr)
    return bytes == 0 ? absl::OkStatus() : InvalidArgument("it has no ", side, " region");
  if (offset < 0 || offset > map->size() || bytes > map->size() - offset) {
    return InvalidArgument(bytes, " bytes at offset ", offset, " leave the ", side,
                           " region, which has ", map->size());
  }
  if (written ? map->rights().write : map->rights().read) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "the ", side, " region is ", map->rights().read ? "read-only" : "not open to peers"));
}

absl::Status CheckInline(const RdmaRequest& request, const QueuePair& pair) {
  const RdmaOp op = request.op;
  if (op != RdmaOp::kSend && op != RdmaOp::kWrite && op != RdmaOp::kWriteWithImmediate)
    return InvalidArgument("a ", NameOf(op), " cannot have inline data");
  if (request.local.map != nullptr)
    return InvalidArgument("it has both inline data and a local region");
  return CheckRange("with inline data, bytes", request.bytes, 0, pair.sizes().max_inline_data);
}

absl::Status CheckAtomic(const RdmaRequest& request, const Domain& domain) {
  if (!domain.info.has_atomics)
    return absl::UnimplementedError(absl::StrCat(domain.info.name, " has no atomics"));
  const MappedRange word = request.remote.map->At(request.remote.offset);
  if (word.address % 8 != 0 || word.bytes < 8)
    return InvalidArgument("the remote word is not 8 contiguous bytes at a multiple of 8");
  if (request.local.map->At(request.local.offset).bytes < 8)
    return InvalidArgument("the local word is not 8 contiguous bytes");
  return absl::OkStatus();
}

// The two sides cannot see each other's layouts, so they cut a message by its size alone.
absl::Status CheckMessage(const RdmaRequest& request, const QueuePair& pair) {
  const int pieces = static_cast<int>(pair.sizes().max_send_sge);
  const int64_t part =
      pair.connected() ? pair.max_message_bytes() : pair.handle().max_message_bytes;
  for (int64_t done = 0; done < request.bytes; done += part) {
    const int64_t bytes = std::min(part, request.bytes - done);
    if (Gather(request.local.map, request.local.offset + done, bytes, pieces, nullptr).bytes <
        bytes) {
      return InvalidArgument(
          "a ", NameOf(request.op), " on this endpoint can have ", pieces,
          " pieces, and this one has more; a read or a write can have any number");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckRequest(const RdmaRequest& request, const QueuePair& pair) {
  const RdmaOp op = request.op;
  if (op < RdmaOp::kSend || op > RdmaOp::kCompareSwap)
    return InvalidArgument("op is ", static_cast<int>(op), ", which is no operation");
  const int64_t bytes = BytesOf(request);
  if (bytes < 0) return InvalidArgument("bytes is ", bytes, ", which is negative");
  const bool is_message = op == RdmaOp::kSend || op == RdmaOp::kReceive;
  if (op == RdmaOp::kReceive && pair.sizes().max_recv_wr == 0)
    return InvalidArgument("the endpoint receives through its shared receive queue");
  if (is_message && request.remote.map != nullptr)
    return InvalidArgument("a ", NameOf(op), " has no remote region");
  if (!is_message) {
    MORI_RETURN_IF_ERROR(CheckPlace("remote", request.remote.map, request.remote.offset, bytes,
                                    op != RdmaOp::kRead));
  }
  if (request.inline_data != nullptr) return CheckInline(request, pair);
  MORI_RETURN_IF_ERROR(CheckPlace("local", request.local.map, request.local.offset, bytes,
                                  op == RdmaOp::kReceive || op >= RdmaOp::kRead));
  if (request.local.map != nullptr && request.local.map->domain() != &pair.domain())
    return InvalidArgument("the local region is of another device context than the endpoint");
  if (IsAtomic(op)) return CheckAtomic(request, pair.domain());
  return is_message ? CheckMessage(request, pair) : absl::OkStatus();
}

}  // namespace mori::verbs
