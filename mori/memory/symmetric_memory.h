// An allocation of the same size on every rank, which every rank can reach.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "mori/memory/region.h"

namespace mori {

// Copies share the memory. Dropping the last copy is local: peers keep what they have mapped, also
// when this process dies.
class SymmetricMemory {
 public:
  SymmetricMemory() = default;
  SymmetricMemory(std::shared_ptr<char> window, int64_t stride, int64_t bytes, int rank, int size)
      : window_(std::move(window)), stride_(stride), bytes_(bytes), rank_(rank), size_(size) {}

  int64_t bytes() const { return bytes_; }
  void* data() const { return PeerPointer(rank_); }

  // That rank's part, as an address on this rank's device. Null if there is no such rank.
  void* PeerPointer(int rank) const {
    return window_ != nullptr && rank >= 0 && rank < size_ ? region().At(rank, 0) : nullptr;
  }

  Region region() const { return {window_.get(), stride_}; }

 private:
  std::shared_ptr<char> window_;
  int64_t stride_ = 0;
  int64_t bytes_ = 0;
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace mori
