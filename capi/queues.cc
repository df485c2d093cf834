// Setting up the endpoints that users' kernels post to.
#include <span>
#include <vector>

#include "capi/agent.h"
#include "capi/layouts.h"
#include "capi/rdma.h"
#include "mori/io/agent_queue.h"
#include "mori/queue/context.h"

using mori::capi::Call;
using mori::capi::Destroy;

struct mori_queue_context {
  mori::QueueContext context;
  mori::Device& device;
  mori::Origin origin = {};
};

struct mori_queue_region {
  mori::QueueContext context;
  mori::QueueRegion region;
  mori::Origin origin = {};
};

struct mori_queue_endpoint {
  explicit mori_queue_endpoint(mori::QueueEndpoint own)
      : endpoint(std::move(own)), handle(endpoint.Handle()) {}

  mori::QueueEndpoint endpoint;
  std::string handle;
  mori::Origin origin = {};
};

namespace {

constexpr int64_t kMaxRegions = 1 << 20;

mori_queue_address AddressOf(mori::QueueAddress address) { return {address.address, address.key}; }

absl::StatusOr<mori::QueueEndpointOptions> OptionsOf(const mori_queue_endpoint_options* given,
                                                     mori::Device& device) {
  constexpr uint32_t kReaders = MORI_QUEUE_ENDPOINT_PROXY | MORI_QUEUE_ENDPOINT_DIRECT;
  MORI_ASSIGN_OR_RETURN(const mori_queue_endpoint_options own,
                        mori::capi::ReadOrDefaults("options", given));
  MORI_RETURN_IF_ERROR(mori::capi::CheckFlags(own.flags, kReaders | MORI_QUEUE_ENDPOINT_GID_INDEX |
                                                             MORI_QUEUE_ENDPOINT_TRAFFIC_CLASS |
                                                             MORI_QUEUE_ENDPOINT_SERVICE_LEVEL));
  if ((own.flags & kReaders) == kReaders)
    return mori::InvalidArgument("flags asks for both the proxy and direct queues");
  mori::QueueEndpointOptions options{
      .on_gpu = &device,
      .traffic_class =
          mori::capi::ChoiceOf(own.traffic_class, own.flags & MORI_QUEUE_ENDPOINT_TRAFFIC_CLASS),
      .service_level =
          mori::capi::ChoiceOf(own.service_level, own.flags & MORI_QUEUE_ENDPOINT_SERVICE_LEVEL)};
  if (own.timeout_ms != 0) options.timeout = absl::Milliseconds(own.timeout_ms);
  if (own.listen != nullptr && *own.listen != 0) options.listen = own.listen;
  if (own.send_depth != 0) options.send_depth = own.send_depth;
  if (own.receive_depth != 0) options.receive_depth = own.receive_depth;
  if ((own.flags & kReaders) != 0) options.direct = (own.flags & MORI_QUEUE_ENDPOINT_DIRECT) != 0;
  MORI_ASSIGN_OR_RETURN(
      options.gid_index,
      mori::capi::GidIndexOf(own.gid_index, own.flags & MORI_QUEUE_ENDPOINT_GID_INDEX,
                             "MORI_QUEUE_ENDPOINT_GID_INDEX"));
  return options;
}

// The regions of an array of handles. A null handle stays null, for the queue to refuse.
template <class Handle>
auto RegionsOf(const char* name, Handle* const* handles, int64_t length)
    -> absl::StatusOr<std::vector<const decltype(Handle::region)*>> {
  MORI_RETURN_IF_ERROR(mori::CheckRange(absl::StrCat(name, "_length"), length, 0, kMaxRegions));
  if (handles == nullptr && length > 0) return mori::InvalidArgument(name, " is null");
  std::vector<const decltype(Handle::region)*> regions;
  for (const Handle* handle : std::span(handles, length))
    regions.push_back(handle == nullptr ? nullptr : &handle->region);
  return regions;
}

}  // namespace

mori_status mori_queue_context_open(mori_device* device, uint64_t flags,
                                    mori_queue_context** context) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_REQUIRE(context);
    MORI_RETURN_IF_ERROR(mori::capi::CheckFlags(flags, MORI_QUEUE_CONTEXT_WITHOUT_NIC));
    MORI_ASSIGN_OR_RETURN(mori::QueueContext made,
                          flags == 0 ? mori::QueueContext::CreateNear(device->device)
                                     : mori::QueueContext::WithoutNic());
    *context = new mori_queue_context{std::move(made), device->device};
    return absl::OkStatus();
  });
}

mori_status mori_queue_context_destroy(mori_queue_context* context) { return Destroy(context); }

mori_status mori_queue_region_register(mori_queue_context* context, mori_device* device,
                                       mori_buffer buffer, mori_rdma_access access,
                                       mori_queue_region** region) {
  return Call([&] {
    MORI_REQUIRE(context);
    MORI_REQUIRE(region);
    MORI_ASSIGN_OR_RETURN(const auto options, mori::capi::RegionOptionsOf(device, buffer, access));
    MORI_ASSIGN_OR_RETURN(mori::QueueRegion made,
                          context->context.Register(buffer.data, buffer.bytes, options));
    *region = new mori_queue_region{context->context, std::move(made)};
    return absl::OkStatus();
  });
}

mori_status mori_queue_region_addresses(mori_queue_region* region, mori_queue_address* local,
                                        mori_queue_address* remote) {
  return Call([&] {
    MORI_REQUIRE(region);
    MORI_REQUIRE(local);
    MORI_REQUIRE(remote);
    *local = AddressOf(region->region.local);
    *remote = AddressOf(region->region.remote);
    return absl::OkStatus();
  });
}

mori_status mori_queue_region_deregister(mori_queue_region* region) {
  return Call([&] {
    if (region == nullptr || mori::capi::IsInherited(region)) return absl::OkStatus();
    MORI_RETURN_IF_ERROR(region->context.Deregister(region->region));
    delete region;
    return absl::OkStatus();
  });
}

mori_status mori_queue_endpoint_create(mori_queue_context* context,
                                       const mori_queue_endpoint_options* options,
                                       mori_queue_endpoint** endpoint) {
  return Call([&] {
    MORI_REQUIRE(context);
    MORI_REQUIRE(endpoint);
    MORI_ASSIGN_OR_RETURN(const auto own, OptionsOf(options, context->device));
    MORI_ASSIGN_OR_RETURN(mori::QueueEndpoint made, context->context.CreateEndpoint(own));
    *endpoint = new mori_queue_endpoint(std::move(made));
    return absl::OkStatus();
  });
}

mori_status mori_queue_endpoint_on_regions(mori_device* device, mori_region* const* local,
                                           int64_t local_length, mori_remote_region* const* remote,
                                           int64_t remote_length, int32_t depth, int64_t timeout_ms,
                                           mori_queue_address* addresses,
                                           mori_queue_endpoint** endpoint) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_REQUIRE(addresses);
    MORI_REQUIRE(endpoint);
    MORI_ASSIGN_OR_RETURN(const auto ours, RegionsOf("local", local, local_length));
    MORI_ASSIGN_OR_RETURN(const auto theirs, RegionsOf("remote", remote, remote_length));
    mori::AgentQueueOptions options{.on_gpu = &device->device};
    if (depth != 0) options.depth = depth;
    if (timeout_ms != 0) options.timeout = absl::Milliseconds(timeout_ms);
    MORI_ASSIGN_OR_RETURN(const auto made, mori::AgentQueue::Create(ours, theirs, options));
    *endpoint = new mori_queue_endpoint(made.endpoint());
    for (int i = 0; i < local_length; ++i) addresses[i] = AddressOf(mori::AgentQueue::Local(i));
    for (int i = 0; i < remote_length; ++i)
      addresses[local_length + i] = AddressOf(mori::AgentQueue::Remote(i));
    return absl::OkStatus();
  });
}

mori_status mori_queue_endpoint_destroy(mori_queue_endpoint* endpoint) { return Destroy(endpoint); }

mori_status mori_queue_endpoint_handle(mori_queue_endpoint* endpoint, mori_const_buffer* handle) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    return mori::capi::Give("handle", handle, mori::capi::BufferOf(endpoint->handle));
  });
}

mori_status mori_queue_endpoint_connect(mori_queue_endpoint* endpoint, mori_const_buffer handle) {
  return mori::capi::CallAndWait([&] {
    MORI_REQUIRE(endpoint);
    MORI_ASSIGN_OR_RETURN(const auto bytes, mori::capi::ViewOf("handle", handle));
    return endpoint->endpoint.Connect(bytes);
  });
}

mori_status mori_queue_endpoint_get_view(mori_queue_endpoint* endpoint, uint32_t layout_version,
                                         mori_buffer view) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    return mori::capi::HandOver("view", endpoint->endpoint.view(), layout_version, view);
  });
}

mori_status mori_queue_endpoint_check(mori_queue_endpoint* endpoint) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    return endpoint->endpoint.status();
  });
}

mori_status mori_queue_endpoint_abort(mori_queue_endpoint* endpoint) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    endpoint->endpoint.Abort();
    return absl::OkStatus();
  });
}
