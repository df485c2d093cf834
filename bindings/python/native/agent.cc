// Binds agents, their regions, and their lists of notifications and lost peers.
#include "bindings/python/native/agent.h"

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/memory.h"
#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

Agent Create(const nb::bytes& name, const char* listen, const nb::bytes& token, int64_t timeout_ms,
             const char* rdma_devices, mori_link_choice link, int32_t queue_depth) {
  const mori_const_buffer bytes = BufferOf(name);
  const mori_agent_options options{.struct_size = sizeof(options),
                                   .listen = listen,
                                   .token = token.c_str(),
                                   .timeout_ms = timeout_ms,
                                   .rdma_devices = rdma_devices,
                                   .link = link,
                                   .queue_depth = queue_depth};
  return Make("the agent", mori_agent_destroy,
              [&](mori_agent** made) { return mori_agent_create(bytes, &options, made); });
}

nb::tuple InfoOf(const Agent& agent) {
  mori_agent_info info{.struct_size = sizeof(info)};
  Check(mori_agent_get_info(agent.Use()->raw, &info));
  return nb::make_tuple(BytesOf(info.name), nb::bytes(info.address), nb::bytes(info.token));
}

uint64_t FlagsOf(bool writable) { return writable ? 0 : MORI_REGION_READ_ONLY; }

LocalRegion Register(const Agent& agent, nb::handle object, const char* device_name,
                     bool writable) {
  mori_device* const device = OpenDevice(device_name);
  const DLDevice place = PlaceOf(device);
  const Array array("array", object, place,
                    Array::kNoAutograd | (writable ? Array::kWrite : Array::kRead));
  nb::object pin = array.Pin();
  auto handle = Make("the region", mori_region_destroy, [&](mori_region** made) {
    return mori_region_register(agent.owned->raw, device, array.output(), FlagsOf(writable), made);
  });
  return {std::move(handle), place, std::move(pin)};
}

LocalRegion Allocate(const Agent& agent, int64_t bytes, const char* device_name, bool writable) {
  mori_device* const device = OpenDevice(device_name);
  auto handle = Make("the region", mori_region_destroy, [&](mori_region** made) {
    return mori_region_allocate(agent.owned->raw, device, bytes, FlagsOf(writable), made);
  });
  return {std::move(handle), PlaceOf(device), nb::object()};
}

Memory MemoryOf(const LocalRegion& region) {
  Memory memory{region.handle.owned, {}, region.place};
  Check(mori_region_buffer(region.raw(), &memory.buffer));
  return memory;
}

nb::bytes DescriptorOf(const LocalRegion& region) {
  CheckPin(region.array);
  mori_const_buffer descriptor{};
  Check(mori_region_descriptor(region.raw(), &descriptor));
  return BytesOf(descriptor);
}

void Deregister(LocalRegion& region) {
  region.handle(mori_region_deregister);
  const nb::object last = std::move(region.array);
}

RemoteRegion Attach(const Agent& agent, const nb::bytes& descriptor) {
  const mori_const_buffer bytes = BufferOf(descriptor);
  return Make("the remote region", mori_remote_region_destroy, [&](mori_remote_region** made) {
    return mori_agent_attach(agent.owned->raw, bytes, made);
  });
}

nb::tuple InfoOfRemote(const RemoteRegion& remote) {
  mori_remote_region_info info{.struct_size = sizeof(info)};
  Check(mori_remote_region_get_info(remote.Use()->raw, &info));
  return nb::make_tuple(BytesOf(info.peer), info.bytes, (info.flags & MORI_REGION_READ_ONLY) == 0);
}

nb::bytes Connect(const Agent& agent, const char* address, const nb::bytes& token) {
  const char* const secret = token.c_str();
  mori_const_buffer peer{};
  agent([&](mori_agent* raw) { return mori_agent_connect(raw, address, secret, &peer); });
  return BytesOf(peer);
}

mori_link LinkOf(const Agent& agent, const LocalRegion& local, const RemoteRegion& remote) {
  mori_link link = 0;
  agent(
      [&](mori_agent* raw) { return mori_agent_link(raw, local.raw(), remote.owned->raw, &link); });
  return link;
}

void Notify(const Agent& agent, const nb::bytes& peer, const nb::bytes& message) {
  const mori_const_buffer name = BufferOf(peer);
  const mori_const_buffer bytes = BufferOf(message);
  agent([&](mori_agent* raw) { return mori_agent_notify(raw, name, bytes); });
}

template <auto kTake>
nb::list TakeNotices(const Agent& agent, int64_t timeout_ms) {
  int64_t count = 0;
  const auto notices = Make("the list", mori_notices_destroy, [&](mori_notices** made) {
    return kTake(agent.owned->raw, timeout_ms, made, &count);
  });
  nb::list all;
  for (int64_t i = 0; i < count; ++i) {
    mori_notice notice{.struct_size = sizeof(notice)};
    Check(mori_notices_get(notices.owned->raw, i, &notice));
    all.append(nb::make_tuple(BytesOf(notice.peer), BytesOf(notice.message), notice.status));
  }
  return all;
}

void Revoke(const Agent& agent, const nb::bytes& peer) {
  const mori_const_buffer name = BufferOf(peer);
  agent([&](mori_agent* raw) { return mori_agent_revoke(raw, name); });
}

nb::tuple CountersOf(const Agent& agent, const nb::bytes& peer) {
  const mori_const_buffer name = BufferOf(peer);
  mori_counters counters{.struct_size = sizeof(counters)};
  agent([&](mori_agent* raw) { return mori_agent_counters(raw, name, &counters); });
  return TupleOf(counters);
}

}  // namespace

void DefineAgent(nb::module_& module) {
  nb::class_<LocalRegion>(module, "Region")
      .def("memory", MemoryOf)
      .def("descriptor", DescriptorOf)
      .def("check", [](const LocalRegion& own, bool written) { CheckPin(own.array, written); })
      .def("deregister", Deregister);
  nb::class_<RemoteRegion>(module, "RemoteRegion").def("info", InfoOfRemote);
  nb::class_<Agent>(module, "Agent")
      .def_static("create", Create)
      .def("info", InfoOf)
      .def("register", Register)
      .def("allocate", Allocate)
      .def("attach", Attach)
      .def("connect", Connect)
      .def("link", LinkOf)
      .def("notify", Notify)
      .def("notifications", TakeNotices<mori_agent_notifications>)
      .def("lost_peers", TakeNotices<mori_agent_lost_peers>)
      .def("revoke", Revoke)
      .def("counters", CountersOf)
      .def("close", [](const Agent& agent) { agent(mori_agent_close); });
}

}  // namespace mori::python
