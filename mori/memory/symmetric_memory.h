// Memory of the same size on every rank, which every rank can reach.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "mori/memory/symmetric_ptr.h"

namespace mori {

// Owns an allocation or a registration. Copies share the memory. Dropping the last copy is local:
// peers keep what they have mapped of an allocation, also when this process dies.
class SymmetricMemory {
 public:
  SymmetricMemory() = default;

  int64_t bytes() const { return view().bytes; }
  void* data() const { return view().local; }

  // The part of `rank`, as an address on this rank's device. Null if there is no such rank, or if
  // its part is not mapped here.
  void* PeerPointer(int rank) const {
    if (state_ == nullptr || rank < 0 || rank >= state_->ranks) return nullptr;
    if (registered()) return state_->parts[rank];
    return rank < std::ssize(state_->internode) && state_->internode[rank] ? nullptr
                                                                           : region().At(rank, 0);
  }

  // The place `offset` bytes in, for the calls of SHMEM.
  template <class T = void>
  SymmetricPtr<T> At(int64_t offset = 0) const {
    return {view(), offset};
  }

  // The rest is for mori's own layers.
  struct State {
    SymmetricView view;
    int ranks = 0;
    std::vector<bool> internode;  // for an allocation: whether each rank is on another node
    std::vector<char*> parts;     // the host's copy of SymmetricView::parts
    std::shared_ptr<void> owner;
    // Keeps the memory open to other nodes. It comes after `owner`, so that it ends first.
    std::shared_ptr<void> exposure;
  };
  explicit SymmetricMemory(std::shared_ptr<State> state) : state_(std::move(state)) {}

  const std::shared_ptr<State>& state() const { return state_; }
  bool registered() const { return state_ != nullptr && !state_->parts.empty(); }
  SymmetricView view() const { return state_ == nullptr ? SymmetricView{} : state_->view; }
  Region region() const { return view().region; }

 private:
  std::shared_ptr<State> state_;
};

}  // namespace mori
