// Endpoints that users' kernels post to, and the regions that their requests name.
#include <nanobind/stl/optional.h>

#include <vector>

#include "bindings/python/native/agent.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/module.h"
#include "bindings/python/native/nic_region.h"

namespace mori::python {
namespace {

using QueueContext = Handle<mori_queue_context>;
using Endpoint = Handle<mori_queue_endpoint>;
using Region = NicRegion<mori_queue_region, mori_queue_region_deregister>;

nb::tuple TupleOf(mori_queue_address address) {
  return nb::make_tuple(address.address, address.key);
}

QueueContext Open(const char* device_name, bool nic) {
  mori_device* const device = OpenDevice(device_name);
  return Make("the context", mori_queue_context_destroy, [&](mori_queue_context** made) {
    return mori_queue_context_open(device, nic ? 0 : MORI_QUEUE_CONTEXT_WITHOUT_NIC, made);
  });
}

Region Register(const QueueContext& context, nb::handle array, const char* device,
                mori_rdma_access access) {
  return Region::Create(context, mori_queue_region_register, array, device, access);
}

nb::tuple AddressesOf(const Region& region) {
  mori_queue_address local{};
  mori_queue_address remote{};
  Check(mori_queue_region_addresses(region.Use()->raw, &local, &remote));
  return nb::make_tuple(TupleOf(local), TupleOf(remote));
}

Endpoint CreateEndpoint(const QueueContext& context, int64_t timeout_ms, const nb::str& listen,
                        int32_t send_depth, int32_t receive_depth,
                        std::optional<int32_t> traffic_class, std::optional<int32_t> service_level,
                        std::optional<int32_t> gid_index, std::optional<bool> direct) {
  mori_queue_endpoint_options options{
      .struct_size = sizeof(options),
      .timeout_ms = timeout_ms,
      .listen = listen.c_str(),
      .send_depth = send_depth,
      .receive_depth = receive_depth,
      .traffic_class = traffic_class.value_or(0),
      .service_level = service_level.value_or(0),
      .gid_index = gid_index.value_or(0),
      .flags = (gid_index ? MORI_QUEUE_ENDPOINT_GID_INDEX : 0U) |
               (traffic_class ? MORI_QUEUE_ENDPOINT_TRAFFIC_CLASS : 0U) |
               (service_level ? MORI_QUEUE_ENDPOINT_SERVICE_LEVEL : 0U)};
  if (direct) options.flags |= *direct ? MORI_QUEUE_ENDPOINT_DIRECT : MORI_QUEUE_ENDPOINT_PROXY;
  const auto used = context.Use();
  return Make("the endpoint", mori_queue_endpoint_destroy, [&](mori_queue_endpoint** made) {
    return mori_queue_endpoint_create(used->raw, &options, made);
  });
}

nb::tuple OnRegions(const char* device_name, const nb::list& local, const nb::list& remote,
                    int32_t depth, int64_t timeout_ms) {
  mori_device* const device = OpenDevice(device_name);
  std::vector<mori_region*> ours;
  std::vector<mori_remote_region*> theirs;
  for (const nb::handle region : local) ours.push_back(nb::cast<const LocalRegion&>(region).raw());
  for (const nb::handle region : remote)
    theirs.push_back(nb::cast<const RemoteRegion&>(region).Use()->raw);
  std::vector<mori_queue_address> addresses(ours.size() + theirs.size() + 1);  // never null
  Endpoint endpoint = Make("the endpoint", mori_queue_endpoint_destroy, [&](auto** made) {
    return mori_queue_endpoint_on_regions(device, ours.data(), std::ssize(ours), theirs.data(),
                                          std::ssize(theirs), depth, timeout_ms, addresses.data(),
                                          made);
  });
  addresses.pop_back();
  nb::list all;
  for (const mori_queue_address address : addresses) all.append(TupleOf(address));
  return nb::make_tuple(std::move(endpoint), all);
}

nb::bytes HandleOf(const Endpoint& endpoint) {
  const auto used = endpoint.Use();
  mori_const_buffer handle{};
  Check(mori_queue_endpoint_handle(used->raw, &handle));
  return BytesOf(handle);
}

void Connect(const Endpoint& endpoint, const nb::bytes& handle) {
  const mori_const_buffer bytes = BufferOf(handle);
  endpoint([&](mori_queue_endpoint* raw) { return mori_queue_endpoint_connect(raw, bytes); });
}

nb::bytes ViewOf(const Endpoint& endpoint, uint32_t version) {
  char view[MORI_QUEUE_VIEW_BYTES];
  Check(mori_queue_endpoint_get_view(endpoint.Use()->raw, version, {view, sizeof(view)}));
  return nb::bytes(view, sizeof(view));
}

}  // namespace

void DefineQueues(nb::module_& module) {
  nb::class_<Region>(module, "QueueRegion")
      .def("addresses", AddressesOf)
      .def("close", &Region::Close);
  DefineHandle<Endpoint>(module, "QueueEndpoint")
      .def_static("on_regions", OnRegions)
      .def("handle", HandleOf)
      .def("connect", Connect)
      .def("view", ViewOf)
      .def("check", [](const Endpoint& own) { own(mori_queue_endpoint_check); })
      .def("abort", [](const Endpoint& own) { own(mori_queue_endpoint_abort); });
  auto context = DefineHandle<QueueContext>(module, "QueueContext");
  Define<CreateEndpoint>(context, "endpoint");
  context.def_static("open", Open).def("register", Register);
}

}  // namespace mori::python
