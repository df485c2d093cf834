// Lets kernels write and read agents' regions, with the calls of mori/queue/device.h.
// docs/queues.md is the guide.
#pragma once

#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "mori/io/region.h"
#include "mori/queue/endpoint.h"

namespace mori {

struct AgentQueueOptions {
  Device* on_gpu = nullptr;  // the GPU whose kernels use the queue; null is the CPU
  int depth = 256;           // at most 16384
  // The limit on a kernel's wait. The default is the agent's timeout.
  std::optional<absl::Duration> timeout;
};

// A thread runs each request as a transfer, in order, over the link that the agent would take. It
// has no sends and receives. Thread-safe. Copies share it, and one must outlive the kernels that
// use it. On a GPU, making and destroying it can wait for running kernels.
class AgentQueue {
 public:
  // The regions are one agent's. There is at least one remote region, and all are of one peer.
  static absl::StatusOr<AgentQueue> Create(const std::vector<const LocalRegion*>& local,
                                           const std::vector<const RemoteRegion*>& remote,
                                           const AgentQueueOptions& options = {});

  // The first byte of the region that had this index in Create().
  static QueueAddress Local(int index);
  static QueueAddress Remote(int index);

  // The queue's endpoint, which is connected already and has no handle.
  const QueueEndpoint& endpoint() const { return endpoint_; }
  // The view that kernels take. Its provider is kProxy.
  const QueueView& view() const { return endpoint_.view(); }
  // The first failure that a kernel has met, or an abort. It does not wait for kernels.
  absl::Status status() const { return endpoint_.status(); }
  // Fails the queue, so that kernels stop waiting, and cancels the transfer that is under way.
  void Abort() const { endpoint_.Abort(); }

 private:
  explicit AgentQueue(QueueEndpoint endpoint) : endpoint_(std::move(endpoint)) {}

  QueueEndpoint endpoint_;
};

}  // namespace mori
