// A region's descriptor: all that a peer needs to reach the region.
#pragma once

#include "mori/base/address.h"
#include "mori/base/format.h"

namespace mori::io {

struct Descriptor {
  static constexpr Format kFormat{"mori.io", 1, "descriptor"};

  std::string Serialize() const {
    WireWriter writer = kFormat.Start();
    writer.String(address.ToString()).String(token).String(agent_id);
    return writer.Int(static_cast<int64_t>(key)).Int(epoch).Take();
  }

  static absl::StatusOr<Descriptor> Parse(absl::string_view bytes) {
    WireReader reader(bytes);
    MORI_RETURN_IF_ERROR(kFormat.Expect(reader));
    const std::string address = reader.String();
    Descriptor descriptor{
        {}, reader.String(), reader.String(), static_cast<uint64_t>(reader.Int()), reader.Int()};
    MORI_RETURN_IF_ERROR(reader.Finish("the descriptor"));
    MORI_ASSIGN_OR_RETURN(descriptor.address, Address::Parse(address));
    return descriptor;
  }

  Address address;
  std::string token;
  std::string agent_id;
  uint64_t key = 0;
  int64_t epoch = 0;
};

}  // namespace mori::io
