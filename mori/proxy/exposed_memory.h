// The symmetric memory of one communicator that other nodes can reach.
#pragma once

#include <list>
#include <map>

#include "mori/proxy/ring_reader.h"
#include "mori/proxy/runtime.h"

namespace mori::proxy {

// It belongs to the runtime's loop. A region's address is its key in the communicator's catalog.
class ExposedMemory {
 public:
  ExposedMemory(Runtime& runtime, const std::vector<RingReader>& rings)
      : runtime_(runtime), rings_(rings) {}

  void Add(const KeptRegion& kept);
  // Says that the stores to the memory at `address` are all flags: see net::Op::is_flag.
  void NoteOnlyFlags(uint64_t address) { by_address_.at(address).has_only_flags = true; }
  bool HasOnlyFlags(uint64_t address) const;
  // The region that has all of `bytes` at `data`, or null.
  net::Region* Holding(const char* data, int64_t bytes) const;

  // Takes a region out of the table. It is retired once the commands in the rings that name its
  // memory are done.
  void Remove(const net::Region& region);
  bool IsRemoving(const net::Region& region) const;
  void RetireThoseDone();
  // Removes and retires all regions at once.
  void Clear();

 private:
  struct Entry {
    KeptRegion kept;
    bool has_only_flags = false;
  };
  struct Removed {
    KeptRegion kept;
    std::vector<uint64_t> ends;  // for each ring, how many commands must be done
  };

  void Retire(KeptRegion kept);

  Runtime& runtime_;
  const std::vector<RingReader>& rings_;
  std::map<uint64_t, Entry> by_address_;
  std::multimap<uintptr_t, net::Region*> by_data_;  // with those that are being removed
  uintptr_t largest_ = 0;
  std::list<Removed> removed_;
};

}  // namespace mori::proxy
