// The host's side of a communicator's direct queues: an endpoint to each peer in use, and the
// allocations that the NICs reach. The proxy does what direct queues cannot.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/bootstrap/group.h"
#include "mori/channel/access/direct_network.h"
#include "mori/channel/context.h"
#include "mori/channel/topology.h"
#include "mori/memory/symmetric_memory.h"
#include "mori/proxy/hooks.h"
#include "mori/proxy/pairwise.h"

namespace mori::proxy {

class DirectLinks {
 public:
  // Collective. The queues are on the NIC that `open_nic` gives. If that is null, they are on the
  // one nearest to `device`, or the result is null if MORI_GPU_QUEUES does not ask for them.
  // `context` must outlive the result, and have its network before the next call.
  static absl::StatusOr<std::unique_ptr<DirectLinks>> Start(Group& group, Device& device,
                                                            const ChannelContext& context,
                                                            DirectNic (*open_nic)());

  // The table by which kernels find the queues, in device memory.
  DirectNetwork* network() const { return network_; }

  // Collective. Makes queues to the rank's gateways and rail peers, which is all that MoE and the
  // collectives need while they keep to their rails.
  absl::Status ConnectRails(const Topology& topology);
  // Collective. Makes queues to the rest of the ranks on other nodes. Kernels may be running.
  absl::Status ConnectAll();

  // Collective. Registers `memory` with the NICs, unless it is empty. The ranks must meet before
  // they use it. The call also lets go of the allocations that all ranks have dropped: a NIC that
  // is refused a write gives up its connection, so each stays until no write to it can come.
  absl::Status Update(const SymmetricMemory& memory);

  // Waits for what was posted to arrive, and fails the group if that takes a second. Thread-safe.
  void Drain();
  // Fails all endpoints, so that kernels stop waiting for them. Thread-safe.
  void Abort();
  // The status of the endpoint to `peer`, which must have one. Thread-safe.
  absl::Status StatusOf(int peer) const;

 private:
  using Endpoints = std::map<int, QueueEndpoint>;  // by peer
  struct Area {
    std::weak_ptr<SymmetricMemory::State> handle;
    std::shared_ptr<void> memory;
    QueueRegion region;
  };

  DirectLinks(Group& group, Device& device, const ChannelContext& context)
      : group_(group), device_(device), context_(context) {}

  absl::Status Open(DirectNic (*open_nic)());
  // Collective. Makes the missing queues to the peers that are `wanted`, which must want this rank.
  absl::Status Connect(absl::FunctionRef<bool(int peer)> wanted);
  absl::StatusOr<BytesByPeer> OpenEndpoints(absl::FunctionRef<bool(int peer)> wanted,
                                            Endpoints& opened) const;
  absl::Status PublishQueues(const std::map<int, DirectPeer>& peers);
  absl::Status Publish(int index, const SymmetricView& view, const QueueRegion& region,
                       const std::vector<QueueAddress>& remotes);
  absl::Status Write(void* to, const void* from, size_t bytes) const;
  absl::Status Settle();

  Group& group_;
  Device& device_;
  const ChannelContext& context_;
  DirectNic nic_;
  SymmetricMemory tables_;
  DirectNetwork* network_ = nullptr;
  // The tables that `network_` points to.
  DirectPeer* peers_ = nullptr;
  QueueAddress* remotes_ = nullptr;
  uint32_t* connected_ = nullptr;
  uint32_t* numbers_ = nullptr;
  uint64_t connected_count_ = 0;
  bool has_all_ = false;
  QueueRegion probes_;
  std::map<int, Area> areas_;  // by index in the table, the same on all ranks
  uint64_t area_count_ = 0;
  mutable Mutex mutex_;
  Endpoints endpoints_ ABSL_GUARDED_BY(mutex_);
  bool aborted_ ABSL_GUARDED_BY(mutex_) = false;
  Stream stream_;
  Kernel settle_;
  Mutex settling_;
  std::unique_ptr<Launcher> launcher_ ABSL_PT_GUARDED_BY(settling_);
};

}  // namespace mori::proxy
