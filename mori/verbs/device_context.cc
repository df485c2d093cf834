#include "mori/verbs/device_context.h"

#include "mori/verbs/internal/endpoint_state.h"
#include "mori/verbs/internal/registration.h"

namespace mori {
namespace {

absl::Status CheckOwn(const char* what, const verbs::Domain& its, const verbs::Domain& own) {
  MORI_RETURN_IF_ERROR(own.CheckOrigin());
  return &its == &own ? absl::OkStatus() : InvalidArgument(what, " is of another device context");
}

}  // namespace

const RdmaDeviceInfo& RdmaDeviceContext::info() const { return domain_->info; }

absl::StatusOr<RdmaEndpoint> RdmaDeviceContext::CreateRdmaEndpoint(
    const RdmaEndpointOptions& options) const {
  std::shared_ptr<verbs::ReceivePool> pool;
  if (options.shared_receive_queue) {
    pool = options.shared_receive_queue->pool_;
    MORI_RETURN_IF_ERROR(CheckOwn("the shared receive queue", pool->domain(), *domain_));
  }
  std::shared_ptr<verbs::Poller> poller;
  if (options.completion_queue) {
    poller = options.completion_queue->poller_;
    MORI_RETURN_IF_ERROR(CheckOwn("the completion queue", poller->domain(), *domain_));
  } else {
    const auto capped = [&](int depth) { return std::clamp(depth, 1, info().max_depth); };
    MORI_ASSIGN_OR_RETURN(
        poller,
        verbs::Poller::Create(domain_, capped(options.send_depth) + capped(options.receive_depth)));
  }
  MORI_ASSIGN_OR_RETURN(auto state,
                        verbs::EndpointState::Create(std::move(poller), std::move(pool), options));
  return RdmaEndpoint(LeftToParent(std::move(state)));
}

absl::Status RdmaDeviceContext::ConnectEndpoint(const RdmaEndpoint& endpoint,
                                                const RdmaEndpointHandle& peer) const {
  MORI_RETURN_IF_ERROR(CheckOwn("the endpoint", endpoint.state_->pair.domain(), *domain_));
  return endpoint.state_->Connect(peer);
}

absl::StatusOr<RdmaMemoryRegion> RdmaDeviceContext::RegisterRdmaMemoryRegion(
    const void* data, int64_t bytes, const RdmaRegionOptions& options) const {
  MORI_RETURN_IF_ERROR(domain_->CheckOrigin());
  return verbs::Registration::Register(domain_, data, bytes, options);
}

absl::Status RdmaDeviceContext::DeregisterRdmaMemoryRegion(RdmaMemoryRegion& region) const {
  return verbs::Registration::Deregister(*domain_, region);
}

absl::StatusOr<RdmaCompletionQueue> RdmaDeviceContext::CreateCompletionQueue(int entries) const {
  MORI_RETURN_IF_ERROR(CheckRange("entries", entries, 1, INT32_MAX));
  MORI_ASSIGN_OR_RETURN(auto poller, verbs::Poller::Create(domain_, entries));
  return RdmaCompletionQueue(std::move(poller));
}

absl::StatusOr<RdmaSharedReceiveQueue> RdmaDeviceContext::CreateSharedReceiveQueue(
    const RdmaSharedReceiveOptions& options) const {
  MORI_ASSIGN_OR_RETURN(auto pool,
                        verbs::ReceivePool::Create(domain_, options.buffers, options.buffer_bytes));
  MORI_RETURN_IF_ERROR(pool->StartShared());
  return RdmaSharedReceiveQueue(std::move(pool));
}

absl::StatusOr<std::optional<RdmaEvent>> RdmaDeviceContext::NextEvent(
    absl::Duration timeout) const {
  MORI_RETURN_IF_ERROR(domain_->CheckOrigin());
  return domain_->NextEvent(timeout);
}

}  // namespace mori
