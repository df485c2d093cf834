// What a proxy hands its requests to.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "mori/net/op.h"
#include "mori/net/poller.h"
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

// The proxy calls these methods with its loop locked. After a failure it calls only Close().
class Carrier : public EndpointConnection {
 public:
  // If Poll() can tell when the peer has done something here, it then wakes `control.waiters`.
  virtual void WakeThrough(Control& /*control*/) {}

  // There is at least one request, and the receives come first.
  virtual void Start(std::span<const QueueRequest> requests, Report& report) = 0;
  // It does not wait for the peer.
  virtual void Poll(Report& report) = 0;
  // Abort(), for a caller that has the loop's lock.
  virtual void Close() { Abort(); }

  virtual void Watch(net::Poller& /*poller*/) {}
  // How soon Poll() is due again while requests are under way, or while none is.
  virtual net::Pace pace(bool busy) const { return busy ? net::Pace::kPolling : net::Pace::kIdle; }
};

// Whether `request` can take so long that earlier requests must not share its completion.
inline bool IsSlow(const QueueRequest& request) {
  return request.op == QueueOp::kSend || request.bytes > net::kMaxOpBytes;
}

}  // namespace mori::queue
