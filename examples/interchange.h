// The host's part of an interchange, for sides in one process or in two.
#pragma once

#include <span>
#include <string>

#include "examples/interchange_kernel.h"
#include "mori/queue/context.h"

namespace example {

// An endpoint, with its registered memory.
struct Party {
  // `number` is 0 or 1. `options` names the device.
  static absl::StatusOr<Party> Create(int number, const mori::QueueEndpointOptions& options);

  // All that the peer must know: the endpoint's handle, and the mailbox's address and key.
  std::string ConnectionInfo() const;
  absl::Status Connect(absl::string_view peers_info);

  int number;
  std::string link;
  mori::Memory mailbox;
  mori::QueueRegion region;
  mori::QueueEndpoint endpoint;
  mori::QueueAddress peers_mailbox;
};

// Runs the kernel for one party or for both, and checks what they have got.
absl::Status Interchange(mori::Device& device, std::span<const Party> parties);

}  // namespace example
