// Two connected endpoints on the guest's first cable, each with registered memory.
#pragma once

#include <string>
#include <vector>

#include "mori/verbs/context.h"
#include "tests/support/matchers.h"
#include "tests/support/random_bytes.h"

namespace mori::testing {

inline constexpr absl::Duration kPatience = absl::Seconds(30);

// Makes Soft-RoCE claim less than it can do. Zero leaves a limit alone.
struct LowerLimits {
  uint64_t region_bytes = 0;
  uint32_t message_bytes = 0;
};
RdmaDeviceContext OpenSoftRoce(int number, LowerLimits limits = {});

// How many of a NIC's interrupts have been taken, on devices with lower limits.
int Interrupts();

void Shell(const std::string& command);
// How much memory the kernel says that this process has pinned.
int64_t PinnedKilobytes();
// How many file descriptors this process has open.
int64_t OpenDescriptors();

struct Side {
  Side(RdmaDeviceContext opened, int64_t bytes, const RdmaEndpointOptions& options = {});

  // Waits for the next completion. If none comes, the result is a failed completion.
  RdmaCompletion Next() const;
  bool Idle() const;
  RdmaRequest Request(RdmaOp op, int64_t offset, int64_t peer_offset, int64_t bytes) const;

  RdmaDeviceContext context;
  std::string memory;  // random at first
  RdmaMemoryRegion region;
  RdmaEndpoint end;
  RdmaRemoteRegion peer;
};

void Connect(Side& one, Side& other);

struct ConnectedPair {
  explicit ConnectedPair(int64_t bytes, const RdmaEndpointOptions& options = {},
                         LowerLimits limits = {})
      : a(OpenSoftRoce(0, limits), bytes, options), b(OpenSoftRoce(1, limits), bytes, options) {
    Connect(a, b);
  }
  Side a;
  Side b;
};

}  // namespace mori::testing
