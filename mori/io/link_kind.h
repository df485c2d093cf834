// The ways that bytes travel to a peer.
#pragma once

#include <cstdint>

namespace mori {

enum class LinkKind : uint8_t {
  kMapped = 1,       // a copy, by the CPU or a kernel, to the peer's memory in this process
  kCrossMemory = 2,  // a copy by the operating system, between two processes
  kVerbs = 3,
  kTcp = 4,
  kLocalSocket = 5,  // on one node, where neither kMapped nor kCrossMemory reaches
  kLibfabric = 6,
};

inline const char* LinkName(LinkKind kind) {
  constexpr const char* kNames[] = {"mapped", "cross-memory", "verbs",
                                    "tcp",    "local-socket", "libfabric"};
  return kNames[static_cast<int>(kind) - 1];
}

}  // namespace mori
