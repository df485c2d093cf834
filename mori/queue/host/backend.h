// What runs an endpoint's requests: a proxy, or a NIC that reads the rings itself.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "mori/queue/view.h"

namespace mori::queue {

// The part of a backend that connects an endpoint to its peer. Thread-safe.
class EndpointConnection {
 public:
  virtual ~EndpointConnection() = default;

  virtual std::string Handle() const = 0;
  virtual absl::Status Connect(absl::string_view peer) = 0;
  // Names the peer, for error messages.
  virtual std::string peer() const = 0;
  // Ends all requests. Once it returns, none of them reaches memory.
  virtual void Abort() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const QueueView& view() const = 0;
  virtual EndpointConnection& connection() = 0;
  // Details of a failure that the backend has reported as `status`, or an empty string.
  // Thread-safe.
  virtual std::string Explain(QueueStatus /*status*/) const { return ""; }
};

}  // namespace mori::queue
