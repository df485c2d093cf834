// Carries a proxy's requests as an agent's transfers.
#pragma once

#include <memory>
#include <vector>

#include "mori/io/attachment.h"
#include "mori/queue/proxy/carrier.h"

namespace mori::io {

// A request's keys count these, and its addresses are offsets.
struct CarriedRegions {
  // Far apart, so that a key of the wrong side is refused.
  static constexpr uint32_t kFirstLocalKey = 1;
  static constexpr uint32_t kFirstRemoteKey = uint32_t{1} << 31;

  std::vector<std::shared_ptr<Buffer>> local;
  std::vector<std::shared_ptr<RemoteBuffer>> remote;
  std::vector<std::shared_ptr<const Attachment>> attachments;
};

// `session` has attached the remote regions. An abort waits up to `timeout` for the
// transfer that it has cancelled.
absl::StatusOr<std::unique_ptr<queue::Carrier>> NewCarrier(std::shared_ptr<Initiator> session,
                                                           CarriedRegions regions,
                                                           absl::Duration timeout);

}  // namespace mori::io
