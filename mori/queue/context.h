// Makes endpoints whose requests kernels post, and the regions that those name. docs/queues.md is
// the guide.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "mori/device/device.h"
#include "mori/queue/endpoint.h"
#include "mori/queue/region.h"
#include "mori/verbs/device_context.h"

namespace mori {

namespace queue {
class GpuRings;
}

// Depths are at most 16384, and are lowered to what the NIC has.
struct QueueEndpointOptions {
  // The device whose kernels use the endpoint. Null is the CPU.
  Device* on_gpu = nullptr;
  int send_depth = 256;
  int receive_depth = 256;
  // The limit on a kernel's wait. The default is MORI_TIMEOUT.
  std::optional<absl::Duration> timeout;
  std::optional<bool> direct;  // whether kernels drive the NIC; if unset, MORI_GPU_QUEUES
  // Without verbs, where the endpoint listens for its peer. For a peer on another machine, give one
  // of this machine's addresses, or 0.0.0.0 or [::] for all.
  std::string listen = "127.0.0.1:0";
  // The next three are as in RdmaEndpointOptions.
  std::optional<int> gid_index;
  std::optional<int> traffic_class;
  std::optional<int> service_level;
};

// Thread-safe. Copies share it, and what it makes can outlive it. On a GPU, making an endpoint can
// wait for running kernels, so it belongs in set-up.
class QueueContext {
 public:
  // Makes a context on the verbs NIC that is best for `device`, or else on libfabric's NICs. Where
  // there is no NIC, or MORI_TRANSPORT is tcp, it is like WithoutNic(). It fails if
  // MORI_RDMA_DEVICES or MORI_TRANSPORT asks for a NIC and there is none.
  static absl::StatusOr<QueueContext> CreateNear(const Device& device);
  // Makes a context on a port of `nic`. Port zero is the first that is active.
  static QueueContext On(RdmaDeviceContext nic, int port = 0);
  // Makes a context whose endpoints use TCP, and reach only other endpoints that do.
  static QueueContext WithoutNic();

  // Empty without verbs.
  const std::optional<RdmaDeviceContext>& nic() const;

  // Fails with kUnimplemented if the NIC cannot reach a GPU's memory, or needs several keys for it.
  absl::StatusOr<QueueRegion> Register(const void* data, int64_t bytes,
                                       const RdmaRegionOptions& options = {}) const;

  // Like dropping the last copy of `region`, but fails if the NIC refuses to deregister it. The NIC
  // can then still reach the memory.
  absl::Status Deregister(QueueRegion& region) const;

  // The first direct endpoint for each device runs SelfTest(). If that fails, or mori cannot drive
  // the NIC, this call fails and does not fall back to the proxy. A GPU's rings are in its own
  // memory if the test passes so, and otherwise in the host's.
  absl::StatusOr<QueueEndpoint> CreateEndpoint(const QueueEndpointOptions& options = {}) const;

  // Has a kernel try each operation between two endpoints with `options`, until their rings have
  // wrapped. It fails with kUnimplemented if there can be no such endpoint.
  absl::Status SelfTest(const QueueEndpointOptions& options = {}) const;

  // The rest is for mori's own layers.

  // What the proxy's requests take: the name of a verbs NIC, "libfabric" or "TCP".
  std::string link() const;

 private:
  struct State;

  explicit QueueContext(std::shared_ptr<State> state) : state_(std::move(state)) {}

  // For these, `options` has nothing unset, and null `rings` stand for host memory.
  absl::StatusOr<std::unique_ptr<queue::GpuRings>> ChooseRings(
      const QueueEndpointOptions& options) const;
  absl::Status SelfTestWith(QueueEndpointOptions options, queue::GpuRings* rings) const;
  absl::StatusOr<QueueEndpoint> CreateUntested(const QueueEndpointOptions& options,
                                               queue::GpuRings* rings) const;

  std::shared_ptr<State> state_;
};

}  // namespace mori
