// A reliable queue pair: its states, its path and its failure.
#pragma once

#include <functional>

#include "mori/verbs/endpoint.h"
#include "mori/verbs/internal/poller.h"

namespace mori::verbs {

const char* NameOf(RdmaOp op);

// A QueuePair is not thread-safe. Once it is made, its owner's mutex guards what changes, which is
// the connection and the failure. For an RdmaEndpoint, that is the poller's mutex.
class QueuePair {
 public:
  // Where receives come from, if they are shared, and where they complete, if not with the sends.
  struct SharedReceives {
    ibv_srq* queue = nullptr;
    ibv_cq* completions = nullptr;
  };

  static absl::StatusOr<QueuePair> Create(Poller& poller, const RdmaEndpointOptions& options,
                                          SharedReceives shared);

  // Takes over a queue pair that a vendor's own verbs have just made, and that only `modify` can
  // change. The result has no poller and no sizes, and is only for Connect() and Fail().
  using Modifier = std::function<int(ibv_qp*, ibv_qp_attr*, int mask)>;
  static absl::StatusOr<QueuePair> Adopt(const Domain& domain, std::shared_ptr<ibv_qp> qp,
                                         Modifier modify, const RdmaEndpointOptions& options);

  // Calls `before_traffic` once the two sides' limits are known.
  absl::Status Connect(const RdmaEndpointHandle& peer, absl::FunctionRef<void()> before_traffic);

  absl::StatusOr<RdmaEndpointHandle> HandleOnPort(int port) const;
  absl::Status LoadAlternatePath(int port, const RdmaEndpointHandle& peer);
  absl::Status SetMigrationState(ibv_mig_state state);
  absl::StatusOr<RdmaMigrationState> QueryMigrationState() const;

  // Puts the pair in the error state, in which the NIC gives back every work request. The first
  // cause stays.
  void Fail(absl::Status cause);
  // Fails the pair if the NIC has put it in the error state. The caller holds the poller's mutex.
  void Inspect();
  // Fails the pair for a completion that is no success, and returns the error of that completion's
  // request.
  absl::Status Blame(const ibv_wc& entry, RdmaOp op, int64_t bytes);
  // The error of a request that the pair's failure has ended.
  absl::Status Abandoned(RdmaOp op, int64_t bytes) const;
  // Names a request, as in "the write of 8 bytes to endpoint 17 of 'node mlx5_0:1'".
  std::string Describe(RdmaOp op, int64_t bytes) const;

  ibv_qp* get() const { return qp_.get(); }
  const Domain& domain() const { return *domain_; }
  const ibv_qp_cap& sizes() const { return sizes_; }
  const RdmaEndpointHandle& handle() const { return handle_; }
  const std::string& peer() const { return peer_; }
  bool connected() const { return connected_; }
  const absl::Status& failure() const { return failure_; }
  // The lesser of the two sides' limits, once the pair is connected.
  int64_t max_message_bytes() const { return max_message_bytes_; }

 private:
  absl::StatusOr<ibv_ah_attr> PathTo(const RdmaEndpointHandle& peer, int port,
                                     const RdmaEndpointHandle& own) const;
  absl::Status Modify(ibv_qp_attr attributes, int mask, const char* doing);
  absl::Status Migrate(const ibv_qp_attr& attributes, int mask, const char* doing);

  const Domain* domain_ = nullptr;
  Poller* poller_ = nullptr;
  std::shared_ptr<ibv_qp> qp_;
  Modifier modify_;
  ibv_qp_cap sizes_{};
  int port_ = 0;
  uint8_t traffic_class_ = 0;
  uint8_t service_level_ = 0;
  uint8_t ack_timeout_ = 0;
  uint8_t retries_ = 0;
  std::optional<int> partition_index_;  // the program's own choice
  RdmaEndpointHandle handle_;
  std::string peer_ = "no peer yet";
  bool connected_ = false;
  bool has_alternate_path_ = false;
  int64_t max_message_bytes_ = 0;
  absl::Status failure_;
};

}  // namespace mori::verbs
