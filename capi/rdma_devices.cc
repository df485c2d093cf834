// RDMA devices, and the memory that they reach.
#include <cmath>

#include "capi/rdma.h"

using mori::RdmaActivePort;
using mori::RdmaContext;
using mori::capi::Call;
using mori::capi::Give;

namespace {

mori_rdma_port Describe(const RdmaActivePort& active) {
  const mori::RdmaDeviceInfo& device = active.device.info();
  mori_rdma_port port{.number = active.port.number,
                      .megabits_per_second = std::llround(active.port.gigabits_per_second * 1000),
                      .mtu = active.port.mtu,
                      .max_depth = device.max_depth,
                      .max_endpoints = device.max_endpoints,
                      .max_message_bytes = active.port.max_message_bytes,
                      .max_region_bytes = device.max_region_bytes};
  device.name.copy(port.device, sizeof(port.device) - 1);
  if (active.port.ethernet) port.flags |= MORI_RDMA_PORT_ETHERNET;
  if (device.has_atomics) port.flags |= MORI_RDMA_PORT_ATOMICS;
  return port;
}

absl::Status Open(const mori::RdmaDevice& device, int port, mori_rdma_context** context) {
  MORI_ASSIGN_OR_RETURN(mori::RdmaDeviceContext opened, device.CreateRdmaDeviceContext());
  *context = new mori_rdma_context{std::move(opened), port};
  return absl::OkStatus();
}

}  // namespace

mori_status mori_rdma_list_ports(mori_device* near, mori_rdma_port* ports, int64_t length,
                                 int64_t each, int64_t* count) {
  return Call([&] {
    MORI_RETURN_IF_ERROR(mori::capi::CheckArray("ports", ports, length, each));
    MORI_REQUIRE(count);
    MORI_ASSIGN_OR_RETURN(const RdmaContext all, RdmaContext::Create());
    const bool by_gpu = near != nullptr && near->device.info().kind != mori::DeviceKind::kCpu;
    MORI_ASSIGN_OR_RETURN(
        const std::vector<RdmaActivePort> active,
        by_gpu ? all.GetActivePortsNear(near->device.info()) : all.GetActivePorts());
    *count = std::ssize(active);
    for (int64_t i = 0; i < std::min(length, *count); ++i) {
      const mori_rdma_port port = Describe(active[i]);
      mori::capi::CopyElementOut(&port, sizeof(port), ports, i, each);
    }
    return absl::OkStatus();
  });
}

mori_status mori_rdma_context_open(const char* name, mori_rdma_context** context) {
  return Call([&] {
    MORI_REQUIRE(context);
    MORI_ASSIGN_OR_RETURN(const RdmaContext all, RdmaContext::Create());
    if (name != nullptr) {
      MORI_ASSIGN_OR_RETURN(const mori::RdmaDevice device, all.FindRdmaDevice(name));
      return Open(device, 0, context);
    }
    MORI_ASSIGN_OR_RETURN(const std::vector<RdmaActivePort> active, all.GetActivePorts());
    return Open(active[0].device, active[0].port.number, context);
  });
}

mori_status mori_rdma_context_destroy(mori_rdma_context* context) {
  return mori::capi::Destroy(context);
}

mori_status mori_rdma_region_register(mori_rdma_context* context, mori_device* device,
                                      mori_buffer buffer, mori_rdma_access access,
                                      mori_rdma_region** region) {
  return Call([&] {
    MORI_REQUIRE(context);
    MORI_REQUIRE(region);
    MORI_ASSIGN_OR_RETURN(const auto options, mori::capi::RegionOptionsOf(device, buffer, access));
    MORI_ASSIGN_OR_RETURN(mori::RdmaMemoryRegion made, context->context.RegisterRdmaMemoryRegion(
                                                           buffer.data, buffer.bytes, options));
    std::string descriptor = made.Descriptor();
    *region = new mori_rdma_region{context->context, std::move(made), std::move(descriptor)};
    return absl::OkStatus();
  });
}

mori_status mori_rdma_region_descriptor(mori_rdma_region* region, mori_const_buffer* descriptor) {
  return Call([&] {
    MORI_REQUIRE(region);
    return Give("descriptor", descriptor, mori::capi::BufferOf(region->descriptor));
  });
}

mori_status mori_rdma_region_deregister(mori_rdma_region* region) {
  return Call([&] {
    if (region == nullptr || mori::capi::IsInherited(region)) return absl::OkStatus();
    MORI_RETURN_IF_ERROR(region->context.DeregisterRdmaMemoryRegion(region->region));
    delete region;
    return absl::OkStatus();
  });
}

mori_status mori_rdma_remote_parse(mori_const_buffer descriptor, mori_rdma_remote** remote) {
  return Call([&] {
    MORI_REQUIRE(remote);
    MORI_ASSIGN_OR_RETURN(const auto bytes, mori::capi::ViewOf("descriptor", descriptor));
    MORI_ASSIGN_OR_RETURN(mori::RdmaRemoteRegion parsed, mori::RdmaRemoteRegion::Parse(bytes));
    *remote = new mori_rdma_remote{std::move(parsed)};
    return absl::OkStatus();
  });
}

mori_status mori_rdma_remote_bytes(mori_rdma_remote* remote, int64_t* bytes) {
  return Call([&] {
    MORI_REQUIRE(remote);
    return Give("bytes", bytes, remote->region.size());
  });
}

mori_status mori_rdma_remote_destroy(mori_rdma_remote* remote) {
  return mori::capi::Destroy(remote);
}
