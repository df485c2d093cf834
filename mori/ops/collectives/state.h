// What a Collectives object owns on one rank, and how its calls are launched.
#pragma once

#include <memory>
#include <optional>

#include "mori/base/choice_log.h"
#include "mori/channel/sync/exchange.h"
#include "mori/comm/communicator.h"
#include "mori/comm/state.h"
#include "mori/ops/collectives/internode/calls.h"
#include "mori/ops/collectives/sizing.h"

namespace mori::collectives {

// How a call's algorithm is carried out. On one node, a ring and recursive doubling have only
// kSteps. Across nodes, every call is kHierarchical.
enum class Method : uint8_t { kAllPairs, kFastSum, kHierarchical, kPackets, kSteps };

struct State {
  // Collective.
  static absl::StatusOr<std::shared_ptr<State>> Create(Communicator& communicator,
                                                       const CollectivesOptions& options);

  int rank() const { return communicator->context().rank; }
  int ranks() const { return communicator->context().size; }

  ExchangeCall Call(CallName name, int64_t peer_bytes) const {
    ExchangeCall call{communicator->context(), region, layout, peer_bytes};
    call.context.call = name;
    return call;
  }

  // The allocation of this communicator that holds all of a buffer, if a flag can name its bytes.
  SymmetricView AllocationOf(const void* data, int64_t bytes) const;

  // Logs the first call that has this operation, algorithm and method.
  void Chose(CallName call, Method method) const {
    const int kind = call.operation() == Operation::kAllReduce
                         ? static_cast<int>(Operation::kBarrier) + call.detail() / 8
                         : static_cast<int>(call.operation());
    if (choices.IsNew(12 * static_cast<int>(method) + kind)) LogChoice(call, method);
  }

  // Launches `kernel`. `grid` has the scratch memory that the kernel needs beyond its exchange's.
  absl::Status Launch(Kernel kernel, Grid grid, const void* args, StreamHandle stream) const;

  std::shared_ptr<CommunicatorState> communicator;
  CollectivesOptions options;
  Sizing sizing;  // only for one node
  std::optional<Internode> internode;
  ExchangeLayout layout;
  struct {
    Kernel reduce, fast_sum, copy, ll_all_reduce, ring, doubling, all_to_all, hierarchical;
  } kernels;
  std::unique_ptr<Launcher> launcher;
  SymmetricMemory workspace;
  Region region;
  ChoiceLog choices;

 private:
  // The part of Create() that needs no other rank.
  absl::Status Prepare();
  // Divides the workspace, once the ranks have agreed on the blocks, and sets its size in
  // `options`.
  absl::Status SizeOneNode();
  absl::Status SizeAcrossNodes();
  [[gnu::cold]] void LogChoice(CallName call, Method method) const;
};

}  // namespace mori::collectives
