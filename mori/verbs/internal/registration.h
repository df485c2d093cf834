// Registers memory with a NIC, in as many chunks as that takes.
#pragma once

#include "mori/verbs/internal/domain.h"
#include "mori/verbs/memory_region.h"

namespace mori::verbs {

// Zeroed memory for a buffer that mori registers. It shares no page with other data, since a forked
// child may get none of a registered page.
absl::StatusOr<std::shared_ptr<char>> AllocatePages(int64_t bytes);

struct Registration {
  static absl::StatusOr<RdmaMemoryRegion> Register(const std::shared_ptr<const Domain>& domain,
                                                   const void* data, int64_t bytes,
                                                   const RdmaRegionOptions& options);
  static absl::Status Deregister(const Domain& domain, RdmaMemoryRegion& region);

  Registration() = default;
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { Release().IgnoreError(); }

  absl::Status Release();

  std::shared_ptr<const Domain> domain;
  RdmaMemoryKind kind = RdmaMemoryKind::kHost;
  std::vector<ibv_mr*> chunks;
};

}  // namespace mori::verbs
