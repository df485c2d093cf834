// Two sides of 2^32 + 1 bytes, which are one tile over and over but for their last byte.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "mori/device/cpu_device.h"
#include "tests/support/random_bytes.h"

namespace mori::testing {

struct HugeSides {
  static constexpr int64_t kTile = 16 << 20;
  static constexpr int64_t kBytes = (int64_t{1} << 32) + 1;

  HugeSides() {
    RandomBytes(kTile).copy(from.get(), kTile);
    from.get()[kBytes - 1] = from.get()[kBytes] = 42;
  }

  // Whether all of the bytes were copied, and not the one after them.
  bool Copied() const {
    return std::equal(from.get(), from.get() + kTile, to.get()) && to.get()[kBytes - 1] == 42 &&
           to.get()[kBytes] == 0;
  }

  static Memory Tiled() {
    Device& cpu = CpuDevice::Instance();
    const Segment tile = cpu.NewSegment(kTile).value();
    const Segment last = cpu.NewSegment(kTile).value();
    std::vector<int> fds(kBytes / kTile, tile.fd->get());
    fds.push_back(last.fd->get());
    Memory side = cpu.MapSegments(fds, kTile, {}).value();
    // MADV_POPULATE_READ, as a million faults take longer than the copy.
    std::memset(side.get(), 0, kTile);
    madvise(side.get(), kBytes, 22);
    return side;
  }

  Memory from = Tiled();
  Memory to = Tiled();
};

}  // namespace mori::testing
