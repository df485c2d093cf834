// Naming a kernel on the host, and launching it.
#pragma once

#include <cstdint>

#include "absl/status/status.h"

namespace mori {

class CpuWorker;
struct KernelImages;

// A CUstream or a hipStream_t; null is the default stream. The CPU ignores it.
using StreamHandle = void*;

using CpuEntry = void (*)(CpuWorker& worker, const void* args);

// A kernel's code for every device. SourceOf() in kernel_source.h makes one.
struct KernelSource {
  const char* name;
  const KernelImages* images;
  CpuEntry run_on_cpu;
  int64_t args_bytes;
};

// A kernel that is loaded on one device. It stays valid while the process lives.
struct Kernel {
  void* entry = nullptr;
  int64_t args_bytes = 0;
};

// The most scratch memory that every device gives a block, beside its BlockWords().
inline constexpr int64_t kMaxScratchBytes = (48 << 10) - 256;

struct Grid {
  int blocks = 1;
  int64_t scratch_bytes = 0;
  // About how much the kernel writes. The CPU bypasses its cache when that is a lot.
  int64_t written_bytes = 0;
  // The workers in each block, up to DeviceInfo::workers_per_block. Zero means that maximum.
  int workers = 0;
};

// Runs one sequence of kernels, and owns what they need, so that a launch allocates nothing. On the
// CPU a launch returns when the kernel has run, with each block after the first on a helper thread.
// Not thread-safe.
class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual absl::Status Launch(Kernel kernel, const Grid& grid, const void* args,
                              StreamHandle stream) = 0;

  // Whether every launch has finished. Replays of a graph do not count.
  virtual bool Idle() = 0;
};

}  // namespace mori
