// RDMA devices, regions of arrays, endpoints and their completions.
#include <nanobind/stl/optional.h>

#include <vector>

#include "bindings/python/native/methods.h"
#include "bindings/python/native/module.h"
#include "bindings/python/native/nic_region.h"
#include "bindings/python/native/standalone.h"

namespace mori::python {
namespace {

using RdmaContext = Handle<mori_rdma_context>;
using Queue = Handle<mori_rdma_queue>;
using Endpoint = Handle<mori_rdma_endpoint>;
using Region = NicRegion<mori_rdma_region, mori_rdma_region_deregister>;
using Remote = Handle<mori_rdma_remote>;

nb::list ListPorts(const char* near) {
  mori_device* const device = OpenDevice(near);
  std::vector<mori_rdma_port> ports;
  int64_t count = 32;
  while (count > std::ssize(ports)) {
    ports.resize(count);
    Run([&] {
      return mori_rdma_list_ports(device, ports.data(), count, sizeof(ports[0]), &count);
    });
  }
  nb::list all;
  for (const mori_rdma_port& port : std::span(ports).first(count)) {
    all.append(nb::make_tuple(
        nb::str(port.device), port.number, (port.flags & MORI_RDMA_PORT_ETHERNET) != 0,
        (port.flags & MORI_RDMA_PORT_ATOMICS) != 0, port.megabits_per_second, port.mtu,
        port.max_depth, port.max_endpoints, port.max_message_bytes, port.max_region_bytes));
  }
  return all;
}

RdmaContext Open(const std::optional<nb::str>& name) {
  const char* const text = name ? name->c_str() : nullptr;
  return Make("the context", mori_rdma_context_destroy,
              [&](mori_rdma_context** made) { return mori_rdma_context_open(text, made); });
}

Region Register(const RdmaContext& context, nb::handle array, const char* device,
                mori_rdma_access access) {
  return Region::Create(context, mori_rdma_region_register, array, device, access);
}

nb::bytes DescriptorOf(const Region& region) {
  const auto used = region.Use();
  mori_const_buffer descriptor{};
  Check(mori_rdma_region_descriptor(used->raw, &descriptor));
  return BytesOf(descriptor);
}

Remote Parse(const nb::bytes& descriptor) {
  const mori_const_buffer bytes = BufferOf(descriptor);
  return Make("the remote region", mori_rdma_remote_destroy,
              [&](mori_rdma_remote** made) { return mori_rdma_remote_parse(bytes, made); });
}

int64_t SizeOf(const Remote& remote) {
  int64_t bytes = 0;
  Check(mori_rdma_remote_bytes(remote.Use()->raw, &bytes));
  return bytes;
}

Queue CreateQueue(const RdmaContext& context, int32_t entries) {
  const auto used = context.Use();
  return Make("the queue", mori_rdma_queue_destroy, [&](mori_rdma_queue** made) {
    return mori_rdma_queue_create(used->raw, entries, made);
  });
}

nb::list Poll(const Queue& queue, int64_t limit, int64_t timeout_ms) {
  const auto completions = std::make_unique_for_overwrite<mori_rdma_completion[]>(limit);
  // The messages are copied first: making a Python object can run a finalizer that polls again,
  // which invalidates them.
  std::vector<std::string> messages;
  int64_t count = 0;
  queue([&](mori_rdma_queue* raw) {
    const mori_status status = mori_rdma_queue_poll(raw, completions.get(), limit,
                                                    sizeof(completions[0]), timeout_ms, &count);
    for (int64_t i = 0; i < count; ++i) messages.emplace_back(completions[i].message);
    return status;
  });
  nb::list all;
  for (int64_t i = 0; i < count; ++i) {
    const mori_rdma_completion& own = completions[i];
    std::optional<uint32_t> immediate;
    if ((own.flags & MORI_RDMA_COMPLETION_IMMEDIATE) != 0) immediate = own.immediate;
    all.append(nb::make_tuple(own.id, own.op, own.endpoint, own.bytes, immediate, own.status,
                              nb::bytes(messages[i].c_str())));
  }
  return all;
}

int32_t Arm(const Queue& queue) {
  int32_t fd = -1;
  queue([&](mori_rdma_queue* raw) { return mori_rdma_queue_arm(raw, &fd); });
  return fd;
}

Endpoint CreateEndpoint(const Queue& queue, int64_t timeout_ms, int32_t port, int32_t send_depth,
                        int32_t receive_depth, int32_t inline_bytes,
                        std::optional<int32_t> traffic_class, std::optional<int32_t> service_level,
                        std::optional<int32_t> gid_index) {
  const mori_rdma_endpoint_options options{
      .struct_size = sizeof(options),
      .timeout_ms = timeout_ms,
      .port = port,
      .send_depth = send_depth,
      .receive_depth = receive_depth,
      .inline_bytes = inline_bytes,
      .traffic_class = traffic_class.value_or(0),
      .service_level = service_level.value_or(0),
      .gid_index = gid_index.value_or(0),
      .flags = (gid_index ? MORI_RDMA_ENDPOINT_GID_INDEX : 0U) |
               (traffic_class ? MORI_RDMA_ENDPOINT_TRAFFIC_CLASS : 0U) |
               (service_level ? MORI_RDMA_ENDPOINT_SERVICE_LEVEL : 0U)};
  const auto used = queue.Use();
  return Make("the endpoint", mori_rdma_endpoint_destroy, [&](mori_rdma_endpoint** made) {
    return mori_rdma_endpoint_create(used->raw, &options, made);
  });
}

nb::tuple InfoOf(const Endpoint& endpoint) {
  const auto used = endpoint.Use();
  mori_rdma_endpoint_info info{.struct_size = sizeof(info)};
  Check(mori_rdma_endpoint_get_info(used->raw, &info));
  return nb::make_tuple(BytesOf(info.handle), info.number, info.inline_bytes);
}

void Connect(const Endpoint& endpoint, const nb::bytes& handle) {
  const mori_const_buffer bytes = BufferOf(handle);
  endpoint([&](mori_rdma_endpoint* raw) { return mori_rdma_endpoint_connect(raw, bytes); });
}

// Requests as mori.rdma.Request has checked them, and references that keep their regions open.
struct Batch {
  explicit Batch(const nb::tuple& all) {
    requests.reserve(all.size());
    for (const nb::handle fields : all) Add(nb::borrow<nb::tuple>(fields));
  }

  void Add(const nb::tuple& fields) {
    mori_rdma_request request{.op = nb::cast<mori_rdma_op>(fields[0]),
                              .flags = nb::cast<uint32_t>(fields[1]),
                              .id = nb::cast<uint64_t>(fields[2]),
                              .bytes = nb::cast<int64_t>(fields[3]),
                              .local_offset = nb::cast<int64_t>(fields[5]),
                              .remote_offset = nb::cast<int64_t>(fields[7]),
                              .operand = nb::cast<uint64_t>(fields[8]),
                              .expected = nb::cast<uint64_t>(fields[9]),
                              .immediate = nb::cast<uint32_t>(fields[10])};
    if (const nb::object local = fields[4]; nb::isinstance<nb::bytes>(local)) {
      request.inline_data = nb::borrow<nb::bytes>(local).c_str() + request.local_offset;
    } else if (!local.is_none()) {
      request.local = Keep(nb::cast<const Region&>(local).Use());
    }
    if (const nb::object remote = fields[6]; !remote.is_none())
      request.remote = Keep(nb::cast<const Remote&>(remote).Use());
    requests.push_back(request);
  }

  template <class Owner>
  decltype(Owner::raw) Keep(const std::shared_ptr<Owner>& owner) {
    kept.push_back(owner);
    return owner->raw;
  }

  std::vector<mori_rdma_request> requests;
  std::vector<std::shared_ptr<void>> kept;
};

void Post(const Endpoint& endpoint, const nb::tuple& all) {
  const Batch batch(all);
  endpoint([&](mori_rdma_endpoint* raw) {
    return mori_rdma_endpoint_post(raw, batch.requests.data(), std::ssize(batch.requests),
                                   sizeof(mori_rdma_request));
  });
}

void Execute(const Endpoint& endpoint, const nb::tuple& fields) {
  const Batch batch(nb::make_tuple(fields));
  endpoint([&](mori_rdma_endpoint* raw) {
    return mori_rdma_endpoint_execute(raw, batch.requests.data(), sizeof(mori_rdma_request));
  });
}

}  // namespace

void DefineRdma(nb::module_& module) {
  module.def("rdma_ports", ListPorts);
  nb::class_<Region>(module, "RdmaRegion")
      .def_ro("nbytes", &Region::bytes)
      .def("descriptor", DescriptorOf)
      .def("close", &Region::Close);
  DefineHandle<RdmaContext>(module, "RdmaContext")
      .def_static("open", Open, nb::arg().none())
      .def("register", Register);
  DefineHandle<Remote>(module, "RdmaRemote").def(nb::new_(&Parse)).def("nbytes", SizeOf);
  auto queue = DefineHandle<Queue>(module, "RdmaQueue");
  auto endpoint = DefineHandle<Endpoint>(module, "RdmaEndpoint");
  Define<CreateEndpoint>(queue, "endpoint");
  queue.def(nb::new_(&CreateQueue)).def("poll", Poll).def("arm", Arm);
  endpoint.def("info", InfoOf)
      .def("connect", Connect)
      .def("post", Post)
      .def("execute", Execute)
      .def("check", [](const Endpoint& own) { own(mori_rdma_endpoint_check); })
      .def("abort", [](const Endpoint& own) { own(mori_rdma_endpoint_abort); });
}

}  // namespace mori::python
