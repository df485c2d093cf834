// Makes the two sides of a session, with the link that they have agreed on.
#pragma once

#include "mori/transport/initiator.h"
#include "mori/transport/target.h"

namespace mori::transport {

// Which direct link a session has beside its socket's stream link.
enum class Direct : uint8_t { kNone, kNode, kVerbs };

struct LinkOptions {
  Direct direct = Direct::kNone;
  // For verbs. The NICs must outlive the session.
  std::span<const Nic> nics;
  int queue_depth = 256;
  bool required = false;  // if not, TCP stands in when verbs fail
};

// Makes the target's side, and sends the greeting that MakeInitiator() waits for.
absl::StatusOr<std::unique_ptr<Target>> MakeTarget(SessionSetup setup, const Directory& directory,
                                                   const LinkOptions& options);
// Waits for the target's greeting, and makes the initiator's side.
absl::StatusOr<std::unique_ptr<Initiator>> MakeInitiator(SessionSetup setup,
                                                         const LinkOptions& options);

}  // namespace mori::transport
