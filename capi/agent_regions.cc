// The memory of an agent, and of its peers.
#include "capi/agent.h"

using mori::capi::BufferOf;
using mori::capi::Call;
using mori::capi::CallAndWait;

namespace {

absl::StatusOr<mori::RegionOptions> OptionsOf(mori_device* device, uint64_t flags) {
  MORI_RETURN_IF_ERROR(mori::capi::CheckFlags(flags, MORI_REGION_READ_ONLY));
  return mori::RegionOptions{.device = device == nullptr ? nullptr : &device->device,
                             .writable = (flags & MORI_REGION_READ_ONLY) == 0};
}

}  // namespace

mori_status mori_region_register(mori_agent* agent, mori_device* device, mori_buffer buffer,
                                 uint64_t flags, mori_region** region) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(region);
    MORI_RETURN_IF_ERROR(mori::capi::CheckBuffer("buffer", buffer));
    MORI_ASSIGN_OR_RETURN(const auto options, OptionsOf(device, flags));
    MORI_ASSIGN_OR_RETURN(auto made, agent->agent.Register(buffer.data, buffer.bytes, options));
    *region = new mori_region{std::move(made)};
    return absl::OkStatus();
  });
}

mori_status mori_region_allocate(mori_agent* agent, mori_device* device, int64_t bytes,
                                 uint64_t flags, mori_region** region) {
  return Call([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(region);
    MORI_ASSIGN_OR_RETURN(const auto options, OptionsOf(device, flags));
    MORI_ASSIGN_OR_RETURN(auto made, agent->agent.Allocate(bytes, options));
    *region = new mori_region{std::move(made)};
    return absl::OkStatus();
  });
}

mori_status mori_region_buffer(mori_region* region, mori_buffer* buffer) {
  return Call([&] {
    MORI_REQUIRE(region);
    return mori::capi::Give("buffer", buffer, {region->region.data(), region->region.size()});
  });
}

mori_status mori_region_descriptor(mori_region* region, mori_const_buffer* descriptor) {
  return Call([&] {
    MORI_REQUIRE(region);
    MORI_REQUIRE(descriptor);
    // The handle cannot keep the descriptor, because a revocation changes it.
    thread_local std::string lent;
    lent = region->region.Descriptor();
    *descriptor = BufferOf(lent);
    return absl::OkStatus();
  });
}

mori_status mori_region_deregister(mori_region* region) {
  return CallAndWait([&] {
    if (mori::capi::IsInherited(region)) return absl::OkStatus();
    MORI_REQUIRE(region);
    return region->region.Deregister();
  });
}

mori_status mori_region_destroy(mori_region* region) { return mori::capi::Destroy(region); }

mori_status mori_agent_attach(mori_agent* agent, mori_const_buffer descriptor,
                              mori_remote_region** remote) {
  return CallAndWait([&] {
    MORI_REQUIRE(agent);
    MORI_REQUIRE(remote);
    MORI_ASSIGN_OR_RETURN(const auto bytes, mori::capi::ViewOf("descriptor", descriptor));
    MORI_ASSIGN_OR_RETURN(auto attached, agent->agent.Attach(bytes));
    *remote = new mori_remote_region{std::move(attached)};
    return absl::OkStatus();
  });
}

mori_status mori_remote_region_get_info(mori_remote_region* remote, mori_remote_region_info* info) {
  return Call([&] {
    MORI_REQUIRE(remote);
    const mori::RemoteRegion& own = remote->region;
    return mori::capi::Write("info",
                             {.peer = BufferOf(own.peer()),
                              .bytes = own.size(),
                              .flags = own.writable() ? 0 : uint64_t{MORI_REGION_READ_ONLY}},
                             info);
  });
}

mori_status mori_remote_region_destroy(mori_remote_region* remote) {
  return mori::capi::Destroy(remote);
}
