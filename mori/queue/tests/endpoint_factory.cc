#include "mori/queue/tests/endpoint_factory.h"

#include <array>

#include "mori/base/status.h"
#include "mori/queue/host/view_memory.h"
#include "mori/queue/proxy/net_carrier.h"
#include "mori/queue/proxy/proxy.h"
#include "mori/queue/tests/soft_nic.h"

namespace mori::testing {
namespace {

class Contexts final : public EndpointFactory {
 public:
  explicit Contexts(std::array<QueueContext, 2> sides) : sides_(std::move(sides)) {}

  absl::StatusOr<QueueRegion> Register(int side, const void* data, int64_t bytes,
                                       const RdmaRegionOptions& options) override {
    return sides_[side].Register(data, bytes, options);
  }
  absl::StatusOr<QueueEndpoint> CreateEndpoint(int side,
                                               const QueueEndpointOptions& options) override {
    return sides_[side].CreateEndpoint(options);
  }

 private:
  std::array<QueueContext, 2> sides_;
};

class SoftBackend final : public queue::Backend {
 public:
  SoftBackend(queue::ViewMemory memory, std::unique_ptr<SoftNic> nic)
      : memory_(std::move(memory)), nic_(std::move(nic)) {
    nic_->Run(*memory_.view.control);
  }

  const QueueView& view() const override { return memory_.view; }
  queue::EndpointConnection& connection() override { return nic_->connection(); }

 private:
  queue::ViewMemory memory_;
  std::unique_ptr<SoftNic> nic_;
};

class Networks : public EndpointFactory {
 public:
  explicit Networks(queue::NetworkOptions one = {}, queue::NetworkOptions other = {})
      : sides{queue::Network::Start(std::move(one)).value(),
              queue::Network::Start(std::move(other)).value()} {}

  absl::StatusOr<QueueRegion> Register(int side, const void* data, int64_t bytes,
                                       const RdmaRegionOptions& options) override {
    return sides[side]->Register(data, bytes, options);
  }

  absl::StatusOr<QueueEndpoint> CreateEndpoint(int side,
                                               const QueueEndpointOptions& options) override {
    MORI_ASSIGN_OR_RETURN(auto carrier, queue::NewNetCarrier(sides[side], options));
    MORI_ASSIGN_OR_RETURN(auto proxy, queue::StartProxy(*options.on_gpu, std::move(carrier),
                                                        {options.send_depth, options.receive_depth,
                                                         *options.timeout, sides[side]->loop()}));
    return QueueEndpoint(std::move(proxy));
  }

  const std::array<std::shared_ptr<queue::Network>, 2> sides;
};

class SoftFactory final : public Networks {
 public:
  explicit SoftFactory(ProviderType provider) : provider_(provider) {}

  absl::StatusOr<QueueEndpoint> CreateEndpoint(int side,
                                               const QueueEndpointOptions& options) override {
    MORI_ASSIGN_OR_RETURN(auto nic, SoftNic::Start(*options.on_gpu, sides[side],
                                                   {provider_, ++number_, options.send_depth,
                                                    options.receive_depth}));
    const QueueView view{provider_,
                         {nic->sends(), static_cast<uint32_t>(options.send_depth)},
                         {nic->receives(), static_cast<uint32_t>(options.receive_depth)}};
    MORI_ASSIGN_OR_RETURN(auto memory,
                          queue::ViewMemory::Create(*options.on_gpu, view, *options.timeout));
    return QueueEndpoint(std::make_shared<SoftBackend>(std::move(memory), std::move(nic)));
  }

 private:
  const ProviderType provider_;
  uint32_t number_ = 0x12340;
};

}  // namespace

std::unique_ptr<EndpointFactory> NewFactoryOf(QueueContext one, QueueContext other) {
  return std::make_unique<Contexts>(std::array{std::move(one), std::move(other)});
}

std::unique_ptr<EndpointFactory> NewProxyFactory(queue::NetworkOptions one,
                                                 queue::NetworkOptions other) {
  return std::make_unique<Networks>(std::move(one), std::move(other));
}

std::unique_ptr<EndpointFactory> NewSoftFactory(ProviderType provider) {
  return std::make_unique<SoftFactory>(provider);
}

}  // namespace mori::testing
