// Finds the first time that a hot path makes each of its choices, for the log.
#pragma once

#include <atomic>
#include <cstdint>

#include "mori/base/log.h"

namespace mori {

// Thread-safe. If it is made while the log is below LogLevel::kInfo, no choice is ever new.
class ChoiceLog {
 public:
  // `choice` is from 0 to 63.
  bool IsNew(int choice) const {
    const uint64_t unlogged = unlogged_.load(std::memory_order_relaxed);
    if (unlogged == 0) [[likely]]
      return false;
    const uint64_t bit = uint64_t{1} << choice;
    return (unlogged & bit) != 0 && (unlogged_.fetch_and(~bit) & bit) != 0;
  }

 private:
  mutable std::atomic<uint64_t> unlogged_ = LogEnabled(LogLevel::kInfo) ? UINT64_MAX : 0;
};

}  // namespace mori
