// The handles of the RDMA calls, and the arguments that those share with the queues' calls.
#pragma once

#include <optional>
#include <string>

#include "capi/handles.h"
#include "mori/verbs/context.h"

struct mori_rdma_context {
  mori::RdmaDeviceContext context;
  int port;  // the default of its endpoints, or zero for the first port that is up
  mori::Origin origin = {};
};

struct mori_rdma_queue {
  mori_rdma_context owner;
  mori::RdmaCompletionQueue queue;
  mori::Origin origin = {};
};

struct mori_rdma_endpoint {
  mori::RdmaDeviceContext context;
  mori::RdmaEndpoint endpoint;
  std::string handle;
  mori::Origin origin = {};
};

struct mori_rdma_region {
  mori::RdmaDeviceContext context;
  mori::RdmaMemoryRegion region;
  std::string descriptor;
  mori::Origin origin = {};
};

struct mori_rdma_remote {
  mori::RdmaRemoteRegion region;
};

namespace mori::capi {

// The options for registering `buffer`, which this also checks.
inline absl::StatusOr<RdmaRegionOptions> RegionOptionsOf(mori_device* device, mori_buffer buffer,
                                                         mori_rdma_access access) {
  MORI_RETURN_IF_ERROR(CheckBuffer("buffer", buffer));
  RdmaRegionOptions options{.device = device == nullptr ? nullptr : &device->device};
  MORI_ASSIGN_OR_RETURN(options.access, ConstantOf("access", access, RdmaAccess::kLocal, 0));
  return options;
}

// The traffic class or service level that the caller has chosen, if any. Zero is a choice only with
// its flag.
inline std::optional<int> ChoiceOf(int32_t value, uint32_t flag) {
  return value != 0 || flag != 0 ? std::optional<int>(value) : std::nullopt;
}

// The GID index that the caller has chosen, if any. Zero is a valid index, so a flag says that
// there is a choice.
inline absl::StatusOr<std::optional<int>> GidIndexOf(int32_t index, uint32_t flag,
                                                     const char* flag_name) {
  if (flag != 0) return index;
  if (index == 0) return std::nullopt;
  return InvalidArgument("gid_index is ", index, ", but flags lacks ", flag_name);
}

}  // namespace mori::capi
