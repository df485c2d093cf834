// What a proxy hands its requests to.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "mori/queue/host/backend.h"

namespace mori::queue {

// What has become of requests. In each queue, they end in the order in which they started.
struct Report {
  void Fail(QueueStatus status, absl::string_view why) {
    if (failure != QueueStatus::kOk) return;
    failure = status;
    cause = why;
  }

  int sends = 0;                   // that have succeeded
  std::vector<uint32_t> receives;  // likewise, with their lengths
  bool moved = false;              // whether one that has not ended has got on
  QueueStatus failure = QueueStatus::kOk;
  std::string cause;
};

// One thread calls Start() and Poll(), and neither again after a failure.
class Carrier : public EndpointConnection {
 public:
  // If it can tell when the peer has done something here, it then wakes the Wakers of `control`,
  // until Abort().
  virtual void WakeThrough(Control& /*control*/) {}

  virtual void Start(std::span<const QueueRequest> requests, Report& report) = 0;
  // It does not wait for the peer.
  virtual void Poll(Report& report) = 0;
};

}  // namespace mori::queue
