#include "mori/memory/catalog.h"

namespace mori {

void Catalog::Add(const SymmetricMemory& memory, const void* communicator) {
  const MutexLock lock(mutex_);
  if (by_key_.size() >= sweep_at_) {
    const auto dropped = [](const auto& item) { return item.second.expired(); };
    std::erase_if(by_address_, dropped);
    std::erase_if(by_key_, dropped);
    sweep_at_ = 2 * by_key_.size();
  }
  memory.state()->view.region.key = next_key_;
  memory.state()->view.communicator = communicator;
  by_key_.emplace(next_key_, memory.state());
  by_address_.emplace(reinterpret_cast<uintptr_t>(memory.data()), memory.state());
  next_key_ += memory.bytes() + 1;
  largest_ = Max<uintptr_t>(largest_, memory.bytes());
}

SymmetricMemory Catalog::Containing(const void* data, int64_t bytes, Among among) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const MutexLock lock(mutex_);
  // Registrations can overlap, so the nearest start may not be the memory that holds the range.
  for (auto it = std::make_reverse_iterator(by_address_.upper_bound(address));
       it != by_address_.rend() && address - it->first <= largest_; ++it) {
    SymmetricMemory memory(it->second.lock());
    if (memory.state() == nullptr || (among == kAllocations && memory.registered())) continue;
    if (static_cast<int64_t>(address - it->first) <= memory.bytes() - bytes) return memory;
  }
  return {};
}

SymmetricMemory Catalog::WithKey(uint64_t key) const {
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? SymmetricMemory() : SymmetricMemory(found->second.lock());
}

}  // namespace mori
