// Making and connecting RDMA endpoints, and their completion queues.
#include "capi/rdma.h"

using mori::capi::Call;

namespace {

absl::StatusOr<mori::RdmaEndpointOptions> OptionsOf(const mori_rdma_endpoint_options* given,
                                                    const mori_rdma_queue& queue) {
  MORI_ASSIGN_OR_RETURN(const mori_rdma_endpoint_options own,
                        mori::capi::ReadOrDefaults("options", given));
  MORI_RETURN_IF_ERROR(mori::capi::CheckFlags(own.flags, MORI_RDMA_ENDPOINT_GID_INDEX |
                                                             MORI_RDMA_ENDPOINT_TRAFFIC_CLASS |
                                                             MORI_RDMA_ENDPOINT_SERVICE_LEVEL));
  mori::RdmaEndpointOptions options{
      .port = own.port == 0 ? queue.owner.port : own.port,
      .completion_queue = queue.queue,
      .traffic_class =
          mori::capi::ChoiceOf(own.traffic_class, own.flags & MORI_RDMA_ENDPOINT_TRAFFIC_CLASS),
      .service_level =
          mori::capi::ChoiceOf(own.service_level, own.flags & MORI_RDMA_ENDPOINT_SERVICE_LEVEL)};
  if (own.timeout_ms != 0) options.timeout = absl::Milliseconds(own.timeout_ms);
  if (own.send_depth != 0) options.send_depth = own.send_depth;
  if (own.receive_depth != 0) options.receive_depth = own.receive_depth;
  if (own.inline_bytes != 0) options.inline_bytes = own.inline_bytes;
  MORI_ASSIGN_OR_RETURN(
      options.gid_index,
      mori::capi::GidIndexOf(own.gid_index, own.flags & MORI_RDMA_ENDPOINT_GID_INDEX,
                             "MORI_RDMA_ENDPOINT_GID_INDEX"));
  return options;
}

}  // namespace

mori_status mori_rdma_queue_create(mori_rdma_context* context, int32_t entries,
                                   mori_rdma_queue** queue) {
  return Call([&] {
    MORI_REQUIRE(context);
    MORI_REQUIRE(queue);
    const mori::RdmaDeviceContext& own = context->context;
    MORI_ASSIGN_OR_RETURN(mori::RdmaCompletionQueue made, entries == 0
                                                              ? own.CreateCompletionQueue()
                                                              : own.CreateCompletionQueue(entries));
    *queue = new mori_rdma_queue{*context, std::move(made)};
    return absl::OkStatus();
  });
}

mori_status mori_rdma_queue_destroy(mori_rdma_queue* queue) { return mori::capi::Destroy(queue); }

mori_status mori_rdma_queue_arm(mori_rdma_queue* queue, int32_t* fd) {
  return Call([&] {
    MORI_REQUIRE(queue);
    MORI_REQUIRE(fd);
    MORI_ASSIGN_OR_RETURN(*fd, queue->queue.Arm());
    return absl::OkStatus();
  });
}

mori_status mori_rdma_endpoint_create(mori_rdma_queue* queue,
                                      const mori_rdma_endpoint_options* options,
                                      mori_rdma_endpoint** endpoint) {
  return Call([&] {
    MORI_REQUIRE(queue);
    MORI_REQUIRE(endpoint);
    const mori::RdmaDeviceContext& context = queue->owner.context;
    MORI_ASSIGN_OR_RETURN(const mori::RdmaEndpointOptions own, OptionsOf(options, *queue));
    MORI_ASSIGN_OR_RETURN(const mori::RdmaEndpoint made, context.CreateRdmaEndpoint(own));
    *endpoint = new mori_rdma_endpoint{context, made, made.handle().Serialize()};
    return absl::OkStatus();
  });
}

mori_status mori_rdma_endpoint_destroy(mori_rdma_endpoint* endpoint) {
  return mori::capi::Destroy(endpoint);
}

mori_status mori_rdma_endpoint_get_info(mori_rdma_endpoint* endpoint,
                                        mori_rdma_endpoint_info* info) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    return mori::capi::Write("info",
                             {.handle = mori::capi::BufferOf(endpoint->handle),
                              .number = endpoint->endpoint.handle().number,
                              .inline_bytes = endpoint->endpoint.inline_bytes()},
                             info);
  });
}

mori_status mori_rdma_endpoint_connect(mori_rdma_endpoint* endpoint, mori_const_buffer handle) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    MORI_ASSIGN_OR_RETURN(const auto bytes, mori::capi::ViewOf("handle", handle));
    MORI_ASSIGN_OR_RETURN(const auto peer, mori::RdmaEndpointHandle::Parse(bytes));
    return endpoint->context.ConnectEndpoint(endpoint->endpoint, peer);
  });
}

mori_status mori_rdma_endpoint_check(mori_rdma_endpoint* endpoint) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    return endpoint->endpoint.status();
  });
}

mori_status mori_rdma_endpoint_abort(mori_rdma_endpoint* endpoint) {
  return Call([&] {
    MORI_REQUIRE(endpoint);
    endpoint->endpoint.Abort();
    return absl::OkStatus();
  });
}
