// Which symmetric memory an address lies in.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "mori/base/mutex.h"
#include "mori/memory/symmetric_memory.h"

namespace mori {

// A communicator's allocations and registrations, by address and by key. Thread-safe. It keeps no
// memory alive.
class Catalog {
 public:
  // Gives `memory` its key, so all ranks must add the same sizes in the same order.
  void Add(const SymmetricMemory& memory, const void* communicator);

  enum Among : uint8_t { kAll, kAllocations };
  // The memory that holds all `bytes` at `data`, or empty memory if there is none.
  SymmetricMemory Containing(const void* data, int64_t bytes, Among among = kAll) const;
  // The memory whose Region::key is `key`, or empty memory if there is none.
  SymmetricMemory WithKey(uint64_t key) const;

 private:
  using Entry = std::weak_ptr<SymmetricMemory::State>;

  mutable Mutex mutex_;
  std::multimap<uintptr_t, Entry> by_address_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Entry> by_key_ ABSL_GUARDED_BY(mutex_);
  uint64_t next_key_ ABSL_GUARDED_BY(mutex_) = 1;
  uintptr_t largest_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t sweep_at_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace mori
