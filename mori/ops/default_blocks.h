// How many blocks a MoE plan or a Collectives takes on a GPU, unless its options say.
#pragma once

#include <algorithm>

#include "mori/device/device.h"

namespace mori {

// This many blocks fill an H100's NVLink or a NIC, and leave most of a GPU to other kernels.
inline constexpr int kUsualGpuBlocks = 32;

// How many blocks fill the links of `device`, whether or not the rank has room for them. More
// than the usual number are never above a third of the GPU.
inline int BlocksForLinks(const DeviceInfo& device, bool one_node) {
  // Across nodes the network is the limit.
  if (!one_node) return kUsualGpuBlocks;
  // A compute unit moves less than a multiprocessor does. AMD's own kernels for an MI300X take at
  // least about 80 of its 304.
  if (device.kind == DeviceKind::kHip)
    return std::clamp(device.resident_blocks / 3, kUsualGpuBlocks, 80);
  // Blackwell's NVLink needs about 2 MB of reads in flight, and a block keeps 45 KB. No earlier GPU
  // has as many multiprocessors.
  constexpr int kMostBeforeBlackwell = 144;
  return device.resident_blocks > kMostBeforeBlackwell ? 48 : kUsualGpuBlocks;
}

}  // namespace mori
