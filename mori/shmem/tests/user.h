// One rank of a user's program: a Shmem, the probe kernels, and each kind of symmetric memory.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "mori/shmem/shmem.h"
#include "mori/shmem/tests/probes.h"
#include "tests/support/rank.h"

namespace mori::testing {

inline constexpr ScopeKind kScopes[] = {ScopeKind::kThread, ScopeKind::kWarp, ScopeKind::kBlock};

enum class MemoryKind : uint8_t {
  kAllocated,
  // Both registered kinds are slices, which start at another offset on each rank.
  kRegistered,
  kRegisteredInAllocation,
};
inline constexpr MemoryKind kMemoryKinds[] = {MemoryKind::kAllocated, MemoryKind::kRegistered,
                                              MemoryKind::kRegisteredInAllocation};

// One rank's Shmem and probe kernels. A failure in one of its methods fails the test.
class User {
 public:
  // Collective.
  explicit User(Rank& rank);

  Shmem& shmem() { return *shmem_; }
  const ShmemContext& context() const { return shmem_->context(); }

  // Collective. Returns zeroed memory. A slice starts at a multiple of `alignment`, and has 64
  // zeros on each side.
  SymmetricMemory NewMemory(MemoryKind kind, int64_t bytes, int alignment = 8);

  // The threads in a probe's block, and how many scopes they make.
  int lanes() const { return lanes_; }
  int CountOf(ScopeKind scope) const;

  // Launches a probe. On a GPU, that goes through the driver, with a block of three dimensions that
  // ends in a part of a warp.
  template <class K>
  absl::Status Launch(const typename K::Args& args) {
    return Launch(kernels_.at(K::kName), &args);
  }

 private:
  absl::Status SetUp();
  absl::Status Launch(Kernel kernel, const void* args);

  Rank& rank_;
  int width_ = 1;
  int lanes_ = 1;
  std::optional<Shmem> shmem_;
  std::unique_ptr<Launcher> launcher_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace mori::testing
