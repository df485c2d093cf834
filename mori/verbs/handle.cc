#include "mori/verbs/handle.h"

#include <bit>

#include "mori/base/format.h"

namespace mori {
namespace {

constexpr Format kHandleFormat{"mori.qp", 1, "endpoint handle"};
constexpr int kLast24Bits = (1 << 24) - 1;
using Halves = std::array<int64_t, 2>;

}  // namespace

std::string RdmaEndpointHandle::Serialize() const {
  WireWriter writer = kHandleFormat.Start();
  writer.String(name).Int(number).Int(first_packet).Int(lid).Int(needs_gids ? 1 : 0);
  writer.Int(mtu).Int(reads_at_once).Int(max_message_bytes).Int(std::ssize(gids));
  for (const RdmaGid& gid : gids) {
    for (const int64_t half : std::bit_cast<Halves>(gid.bytes)) writer.Int(half);
    writer.Int(static_cast<int>(gid.protocol)).Int(gid.index);
  }
  return writer.Take();
}

absl::StatusOr<RdmaEndpointHandle> RdmaEndpointHandle::Parse(absl::string_view bytes) {
  WireReader reader(bytes);
  MORI_RETURN_IF_ERROR(kHandleFormat.Expect(reader));
  RdmaEndpointHandle handle;
  handle.name = reader.String();
  handle.number = reader.Int<uint32_t>(0, UINT32_MAX);
  handle.first_packet = reader.Int<uint32_t>(0, UINT32_MAX);
  handle.lid = reader.Int<uint16_t>(0, UINT16_MAX);
  handle.needs_gids = reader.Int(0, 1) == 1;
  handle.mtu = reader.Int(0, INT32_MAX);
  handle.reads_at_once = reader.Int(0, INT32_MAX);
  handle.max_message_bytes = reader.Int();
  handle.gids.resize(reader.Int(0, 256));
  for (RdmaGid& gid : handle.gids) {
    gid.bytes = std::bit_cast<decltype(gid.bytes)>(Halves{reader.Int(), reader.Int()});
    gid.protocol = static_cast<RdmaProtocol>(reader.Int(1, 3));
    gid.index = reader.Int(0, INT32_MAX);
  }
  MORI_RETURN_IF_ERROR(reader.Finish("the endpoint handle"));
  MORI_RETURN_IF_ERROR(handle.Check());
  return handle;
}

absl::Status RdmaEndpointHandle::Check() const {
  MORI_RETURN_IF_ERROR(CheckRange("the handle's number", number, 1, kLast24Bits));
  MORI_RETURN_IF_ERROR(CheckRange("the handle's first_packet", first_packet, 0, kLast24Bits));
  MORI_RETURN_IF_ERROR(CheckRange("the handle's reads_at_once", reads_at_once, 0, UINT8_MAX));
  MORI_RETURN_IF_ERROR(
      CheckRange("the handle's max_message_bytes", max_message_bytes, 256, INT64_MAX));
  if (mtu >= 256 && mtu <= 4096 && std::has_single_bit(static_cast<unsigned>(mtu)))
    return absl::OkStatus();
  return InvalidArgument("the handle's mtu is ", mtu, ", but must be 256, 512, 1024, 2048 or 4096");
}

}  // namespace mori
