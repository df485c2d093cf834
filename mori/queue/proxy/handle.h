// The handle of an endpoint whose requests mori/net carries.
#pragma once

#include <string>

#include "mori/base/format.h"
#include "mori/base/settings.h"

namespace mori::queue {

struct NetHandle {
  static constexpr mori::Format kFormat{"mori.queue", 2, "handle of an endpoint without verbs"};

  std::string Serialize() const {
    WireWriter writer = kFormat.Start();
    return writer.String(address)
        .String(node)
        .Int(static_cast<int>(transport))
        .String(token)
        .Take();
  }

  static absl::StatusOr<NetHandle> Parse(absl::string_view bytes) {
    WireReader reader(bytes);
    MORI_RETURN_IF_ERROR(kFormat.Expect(reader));
    NetHandle handle{reader.String(), reader.String(),
                     static_cast<Transport>(reader.Int(static_cast<int>(Transport::kTcp),
                                                       static_cast<int>(Transport::kLibfabric))),
                     reader.String()};
    MORI_RETURN_IF_ERROR(reader.Finish("the handle"));
    return handle;
  }

  std::string address;  // where the endpoint listens
  std::string node;     // the same for the endpoints of one machine
  Transport transport = Transport::kTcp;
  std::string token;  // the secret of this listener alone
};

}  // namespace mori::queue
