// Memory of the same size on every rank, which every rank can reach.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "mori/memory/symmetric_ptr.h"

namespace mori {

// Copies share the memory. Dropping the last copy is local: of an allocation, peers keep what they
// have mapped, also when this process dies.
class SymmetricMemory {
 public:
  SymmetricMemory() = default;

  int64_t bytes() const { return view().bytes; }
  void* data() const { return view().local; }

  // That rank's part, as an address on this rank's device. Null if there is no such rank, or if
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
    std::vector<bool> internode;  // of an allocation: the ranks on other nodes
    std::vector<char*> parts;     // the host's copy of the view's
    std::shared_ptr<void> owner;
    std::shared_ptr<void> exposure;  // to other nodes, which ends before the memory does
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
