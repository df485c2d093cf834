// The link that reaches any memory: it turns works into the ops of a connection.
#pragma once

#include "mori/io/session/link.h"
#include "mori/net/connection.h"

namespace mori::io {

class NetLink final : public Link {
 public:
  // `connection` is the session's, and becomes null once that has closed.
  explicit NetLink(const std::unique_ptr<net::Connection>& connection) : connection_(connection) {}

  absl::StatusOr<Pace> Progress(int64_t slice) override;
  // Says that the connection is about to go. Works then keep their memory until it has gone.
  void Close() { is_closed_ = true; }

 private:
  // A work that has posted ops, whose tag is its number.
  struct Flight {
    WorkPtr work;
    uint64_t last_op;
  };

  void PostNext(const WorkPtr& work);
  void Collect();
  void Abandon(const WorkPtr& work) override;
  void ReleaseStopped();

  const std::unique_ptr<net::Connection>& connection_;
  bool is_closed_ = false;
  std::deque<Flight> flights_;
  // Works that have been stopped, before and after the connection's Release().
  std::vector<WorkPtr> stopped_;
  std::vector<WorkPtr> released_;
};

}  // namespace mori::io
