#include "mori/net/fabric/format.h"

#include "mori/base/wire.h"

namespace mori::net::fabric {

absl::StatusOr<Key> Key::Parse(absl::string_view text, int64_t bytes) {
  WireReader reader(text);
  Key parsed;
  parsed.key = reader.Int();
  parsed.start = reader.Int<int64_t>(0, INT64_MAX);
  parsed.bytes = reader.Int<int64_t>(0, INT64_MAX);
  MORI_RETURN_IF_ERROR(reader.Finish("a key"));
  if (parsed.bytes != bytes) return InvalidArgument("a key is not for its region");
  return parsed;
}

std::string Key::Serialize() const {
  WireWriter writer;
  for (const uint64_t word : {key, start, static_cast<uint64_t>(bytes)})
    writer.Int(static_cast<int64_t>(word));
  return writer.Take();
}

absl::StatusOr<Handle> Handle::Parse(absl::string_view text, const Handle& own) {
  WireReader reader(text);
  Handle parsed{reader.String(), reader.String(), static_cast<uint64_t>(reader.Int()),
                reader.Int(0, 1) == 1};
  MORI_RETURN_IF_ERROR(reader.Finish("a handle"));
  if (parsed.network != own.network)
    return InvalidArgument("the peer uses ", Quoted(parsed.network), ", and not ", own.network);
  if (parsed.name.size() != own.name.size())
    return InvalidArgument("the peer's address has another length than ", own.network, " gives");
  return parsed;
}

std::string Handle::Serialize() const {
  WireWriter writer;
  writer.String(network).String(name).Int(static_cast<int64_t>(salt)).Int(is_shared ? 1 : 0);
  return writer.Take();
}

}  // namespace mori::net::fabric
