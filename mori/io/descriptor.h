// A region's descriptor: all that a peer needs to reach the region, and no other.
#pragma once

#include "mori/base/address.h"
#include "mori/base/format.h"
#include "mori/io/session/directory.h"

namespace mori::io {

struct Descriptor {
  static constexpr Format kFormat{"mori.io", 2, "descriptor"};

  std::string Serialize() const {
    WireWriter writer = kFormat.Start();
    writer.String(address.ToString()).String(agent_id);
    return writer.Int(static_cast<int64_t>(pass.key)).Int(pass.epoch).String(pass.secret).Take();
  }

  static absl::StatusOr<Descriptor> Parse(absl::string_view bytes) {
    WireReader reader(bytes);
    MORI_RETURN_IF_ERROR(kFormat.Expect(reader));
    const std::string address = reader.String();
    Descriptor descriptor{{},
                          reader.String(),
                          {static_cast<uint64_t>(reader.Int<int64_t>(0, Buffer::kMaxKey)),
                           reader.Int(), reader.String()}};
    MORI_RETURN_IF_ERROR(reader.Finish("the descriptor"));
    MORI_ASSIGN_OR_RETURN(descriptor.address, Address::Parse(address));
    return descriptor;
  }

  Address address;
  std::string agent_id;
  Pass pass;
};

}  // namespace mori::io
