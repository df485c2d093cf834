#include "mori/queue/context.h"

#include <algorithm>
#include <map>

#include "mori/base/mutex.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/queue/bnxt/backend.h"
#include "mori/queue/host/self_test.h"
#include "mori/queue/mlx5/backend.h"
#include "mori/queue/mlx5/devx_backend.h"
#include "mori/queue/proxy/net_carrier.h"
#include "mori/queue/proxy/proxy.h"
#include "mori/queue/proxy/verbs_carrier.h"
#include "mori/verbs/context.h"
#include "mori/verbs/internal/address_map.h"

namespace mori {
namespace {

constexpr absl::Duration kSelfTestTimeout = absl::Seconds(5);
constexpr absl::string_view kUseProxy = "; unset MORI_GPU_QUEUES or `direct` to use the proxy";

absl::StatusOr<RdmaActivePort> NearestPort(const Device& device) {
  MORI_ASSIGN_OR_RETURN(const RdmaContext rdma, RdmaContext::Create());
  MORI_ASSIGN_OR_RETURN(const auto ports, rdma.GetActivePortsNear(device.info()));
  return ports.front();
}

absl::StatusOr<QueueRegion> RegisterWith(const RdmaDeviceContext& nic, const void* data,
                                         int64_t bytes, const RdmaRegionOptions& options) {
  MORI_ASSIGN_OR_RETURN(RdmaMemoryRegion region,
                        nic.RegisterRdmaMemoryRegion(data, bytes, options));
  if (bytes == 0) return QueueRegion{};
  MORI_ASSIGN_OR_RETURN(const auto for_peers, RdmaRemoteRegion::Parse(region.Descriptor()));
  const verbs::MappedRange local = region.At(0).map->At(0);
  const verbs::MappedRange remote = for_peers.At(0).map->At(0);
  if (local.bytes < bytes) {
    return absl::UnimplementedError(absl::StrCat(nic.info().name, " covers only ", local.bytes,
                                                 " of these ", bytes,
                                                 " bytes with one key; register them in parts"));
  }
  const auto kept = std::make_shared<RdmaMemoryRegion>(std::move(region));
  return QueueRegion{{local.address, local.key}, {remote.address, remote.key}, kept, kept.get()};
}

absl::Status CheckDrivable(const std::optional<RdmaDeviceContext>& nic) {
  if (!nic) return absl::UnimplementedError("direct queues need an RDMA device");
  if (queue::IsMlx5(*nic) || queue::IsBnxt(*nic)) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("kernels cannot drive ", nic->info().name,
                   ": it is no mlx5 or bnxt device, or libmlx5 is missing"));
}

// Checks `options`, and fills in what is unset.
absl::StatusOr<QueueEndpointOptions> Settle(QueueEndpointOptions options) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  MORI_RETURN_IF_ERROR(CheckRange("send_depth", options.send_depth, 1, queue::kMaxDepth));
  MORI_RETURN_IF_ERROR(CheckRange("receive_depth", options.receive_depth, 1, queue::kMaxDepth));
  options.timeout = options.timeout.value_or(settings.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(*options.timeout));
  options.direct = options.direct.value_or(settings.direct_queues);
  if (options.on_gpu == nullptr) {
    MORI_ASSIGN_OR_RETURN(options.on_gpu, Device::Open("cpu"));
  }
  return options;
}

// `network` is null for direct queues.
absl::StatusOr<std::unique_ptr<queue::Backend>> OpenOnNic(
    const RdmaDeviceContext& nic, int port, const QueueEndpointOptions& options,
    const std::shared_ptr<queue::Network>& network, queue::GpuRings* rings) {
  const RdmaEndpointOptions shape{.port = port,
                                  .send_depth = options.send_depth,
                                  .receive_depth = options.receive_depth,
                                  .pieces = 1,
                                  .inline_bytes = kMaxInlineBytes,
                                  .timeout = options.timeout,
                                  .gid_index = options.gid_index,
                                  .traffic_class = options.traffic_class,
                                  .service_level = options.service_level};
  if (*options.direct) {
    if (queue::IsBnxt(nic)) return queue::OpenBnxt(*options.on_gpu, nic, shape, rings);
    return rings == nullptr ? queue::OpenMlx5(*options.on_gpu, nic, shape)
                            : queue::OpenMlx5OnGpu(*options.on_gpu, nic, shape, *rings);
  }
  MORI_ASSIGN_OR_RETURN(RdmaEndpoint endpoint, nic.CreateRdmaEndpoint(shape));
  // The depth is at most the endpoint's, so that the proxy never waits for room.
  const int send_depth = std::min(options.send_depth, endpoint.room());
  return queue::StartProxy(*options.on_gpu, queue::NewVerbsCarrier(nic, std::move(endpoint)),
                           {send_depth, options.receive_depth, *options.timeout, network->loop()});
}

absl::StatusOr<std::unique_ptr<queue::Backend>> OpenOnNet(
    const std::shared_ptr<queue::Network>& network, const QueueEndpointOptions& options) {
  MORI_ASSIGN_OR_RETURN(auto carrier, queue::NewNetCarrier(network, options));
  return queue::StartProxy(
      *options.on_gpu, std::move(carrier),
      {options.send_depth, options.receive_depth, *options.timeout, network->loop()});
}

}  // namespace

struct QueueContext::State {
  // The first call starts the network.
  absl::StatusOr<std::shared_ptr<queue::Network>> Network() {
    const MutexLock lock(starting);
    if (network == nullptr) {
      MORI_ASSIGN_OR_RETURN(network, queue::Network::Start(network_options));
    }
    return network;
  }

  std::optional<RdmaDeviceContext> nic;
  int port = 0;
  queue::NetworkOptions network_options;
  Mutex starting;
  std::shared_ptr<queue::Network> network ABSL_GUARDED_BY(starting);
  Mutex mutex;
  // The devices that have passed SelfTest() with direct queues, and with which rings.
  std::map<const Device*, std::unique_ptr<queue::GpuRings>> tested ABSL_GUARDED_BY(mutex);
  Origin origin;
};

absl::StatusOr<QueueContext> QueueContext::CreateNear(const Device& device) {
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  if (settings.transport == Transport::kTcp) return WithoutNic();
  QueueContext context = WithoutNic();
  queue::NetworkOptions& network = context.state_->network_options;
  const absl::StatusOr<net::Nics> nics = net::OpenNics(settings);
  if (!nics.ok()) {
    if (settings.transport != Transport::kAuto || !settings.rdma_devices.empty())
      return nics.status();
    network.why_no_nic = nics.status().message();
    return context;
  }
  if (nics->front()->info().transport != Transport::kVerbs) {
    const auto distance = [gpu = device.info().simt() ? const_cast<Device*>(&device) : nullptr](
                              const auto& nic) { return nic->DistanceFrom(gpu); };
    network.nics = *nics;
    network.near_cores = std::ranges::min(*nics, {}, distance)->info().near_cores;
    return context;
  }
  MORI_ASSIGN_OR_RETURN(const RdmaActivePort nearest, NearestPort(device));
  MORI_ASSIGN_OR_RETURN(RdmaDeviceContext nic, nearest.device.CreateRdmaDeviceContext());
  return On(std::move(nic), nearest.port.number);
}

QueueContext QueueContext::On(RdmaDeviceContext nic, int port) {
  QueueContext context = WithoutNic();
  context.state_->network_options.near_cores = nic.info().near_cores;
  context.state_->nic = std::move(nic);
  context.state_->port = port;
  return context;
}

QueueContext QueueContext::WithoutNic() { return QueueContext(std::make_shared<State>()); }

const std::optional<RdmaDeviceContext>& QueueContext::nic() const { return state_->nic; }

std::string QueueContext::link() const {
  return nic() ? nic()->info().name : state_->network_options.nics.empty() ? "TCP" : "libfabric";
}

absl::StatusOr<QueueRegion> QueueContext::Register(const void* data, int64_t bytes,
                                                   const RdmaRegionOptions& options) const {
  MORI_RETURN_IF_ERROR(state_->origin.Check("a queue context"));
  if (nic()) return RegisterWith(*nic(), data, bytes, options);
  MORI_ASSIGN_OR_RETURN(const auto network, state_->Network());
  return network->Register(data, bytes, options);
}

absl::Status QueueContext::Deregister(QueueRegion& region) const {
  if (region.registration.use_count() > 1)
    return absl::FailedPreconditionError("the region has other copies; destroy those first");
  if (region.on_nic != nullptr) {
    if (!nic()) return InvalidArgument("the region is of another context");
    MORI_RETURN_IF_ERROR(nic()->DeregisterRdmaMemoryRegion(*region.on_nic));
  }
  region = {};
  return absl::OkStatus();
}

absl::StatusOr<QueueEndpoint> QueueContext::CreateEndpoint(
    const QueueEndpointOptions& options) const {
  MORI_RETURN_IF_ERROR(state_->origin.Check("a queue context"));
  MORI_ASSIGN_OR_RETURN(const QueueEndpointOptions settled, Settle(options));
  queue::GpuRings* rings = nullptr;
  if (*settled.direct) {
    const MutexLock lock(state_->mutex);
    if (!state_->tested.contains(settled.on_gpu)) {
      auto chosen = ChooseRings(settled);
      if (const absl::Status& status = chosen.status(); !status.ok())
        return absl::Status(status.code(), absl::StrCat(status.message(), kUseProxy));
      state_->tested[settled.on_gpu] = *std::move(chosen);
    }
    rings = state_->tested[settled.on_gpu].get();
  }
  return CreateUntested(settled, rings);
}

absl::Status QueueContext::SelfTest(const QueueEndpointOptions& options) const {
  MORI_ASSIGN_OR_RETURN(const QueueEndpointOptions settled, Settle(options));
  return *settled.direct ? ChooseRings(settled).status() : SelfTestWith(settled, nullptr);
}

absl::StatusOr<std::unique_ptr<queue::GpuRings>> QueueContext::ChooseRings(
    const QueueEndpointOptions& options) const {
  MORI_RETURN_IF_ERROR(CheckDrivable(nic()));
  return queue::GpuRings::Choose(
      *options.on_gpu, [&](queue::GpuRings* rings) { return SelfTestWith(options, rings); });
}

absl::Status QueueContext::SelfTestWith(QueueEndpointOptions options,
                                        queue::GpuRings* rings) const {
  using Kernel = queue::SelfTestKernel;
  options.send_depth = options.receive_depth = Kernel::kDepth;
  options.timeout = std::min(*options.timeout, kSelfTestTimeout);
  Device& device = *options.on_gpu;
  MORI_ASSIGN_OR_RETURN(const Memory words, device.Allocate(sizeof(Kernel::Words)));
  MORI_ASSIGN_OR_RETURN(const QueueRegion region,
                        Register(words.get(), sizeof(Kernel::Words), {.device = &device}));
  MORI_ASSIGN_OR_RETURN(const QueueEndpoint one, CreateUntested(options, rings));
  MORI_ASSIGN_OR_RETURN(const QueueEndpoint other, CreateUntested(options, rings));
  MORI_RETURN_IF_ERROR(one.Connect(other.Handle()));
  MORI_RETURN_IF_ERROR(other.Connect(one.Handle()));
  const absl::Status result = queue::RunSelfTest(
      device, {one.view(), other.view(), reinterpret_cast<Kernel::Words*>(words.get()),
               region.local, region.remote, !nic() || nic()->info().has_atomics});
  absl::Status status = one.status();
  status.Update(other.status());
  status.Update(result);
  if (status.ok()) return status;
  return Annotate(status, absl::StrCat("the self-test of ", device.name(), " on ", link()));
}

absl::StatusOr<QueueEndpoint> QueueContext::CreateUntested(const QueueEndpointOptions& options,
                                                           queue::GpuRings* rings) const {
  std::shared_ptr<queue::Network> network;
  if (!*options.direct) {
    MORI_ASSIGN_OR_RETURN(network, state_->Network());
  }
  MORI_ASSIGN_OR_RETURN(auto backend, nic()
                                          ? OpenOnNic(*nic(), state_->port, options, network, rings)
                                          : OpenOnNet(network, options));
  return QueueEndpoint(std::move(backend));
}

}  // namespace mori
