// What a MoePlan owns on one rank, and how its calls reach their slot.
#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "mori/base/choice_log.h"
#include "mori/base/signature.h"
#include "mori/comm/communicator.h"
#include "mori/comm/state.h"
#include "mori/ops/moe/combine/combine_args.h"
#include "mori/ops/moe/dispatch/dispatch_args.h"
#include "mori/ops/moe/host/sizing.h"

namespace mori::moe {

// The low 32 bits of SignatureOf(), which is as many as a handshake has room for.
template <class... Parts>
uint32_t Signature(Parts... parts) {
  return static_cast<uint32_t>(SignatureOf(parts...));
}

struct SlotState {
  Slot slot;
  std::unique_ptr<Launcher> launcher;
  // The receive that a send has left to do.
  std::variant<std::monostate, DispatchArgs, CombineArgs> pending;
  // Whether peers may still be reading the combine buffer, as far as the order of calls shows.
  bool buffer_lent = false;
};

struct DispatchKernels {
  Kernel whole, send, receive;
};

struct PlanState {
  // Collective.
  static absl::StatusOr<std::shared_ptr<PlanState>> Create(Communicator& communicator,
                                                           const MoeOptions& options);

  int ranks() const { return communicator->context().size; }
  // Whether the ranks are on several nodes.
  bool internode() const { return !communicator->all_mapped(); }
  InternodePlan across_nodes() const {
    return {options, ranks(), node_shape, layout.boxes, communicator->device().info()};
  }
  int workers() const { return communicator->device().info().workers_per_block; }
  // About how many rows a rank sends, and so receives, when it has `tokens` tokens.
  int64_t Copies(int64_t tokens) const {
    return tokens *
           (options.layout == MoeLayout::kExpert ? options.top_k : Min(options.top_k, ranks()));
  }

  // Logs the first dispatch and the first combine that take the fast path, and that do not.
  void Chose(Operation operation, bool fast) const {
    if (choices.IsNew(2 * static_cast<int>(operation) + (fast ? 1 : 0))) LogChoice(operation, fast);
  }

  // The slot for a whole call or a send. Fails if the slot has a receive pending.
  absl::StatusOr<SlotState*> Start(const MoeCall& call, CallPart part);

  // The slot for a receive. Fails unless the receive that it has pending takes `Args`.
  template <class Args>
  absl::StatusOr<SlotState*> Resume(const MoeCall& call) {
    MORI_RETURN_IF_ERROR(CheckRange("slot", call.slot, 0, options.slots - 1));
    if (std::holds_alternative<Args>(slots[call.slot].pending)) return &slots[call.slot];
    return OutOfTurn(call.slot);
  }

  std::shared_ptr<CommunicatorState> communicator;
  MoeOptions options;
  ExpertMap expert_map;  // with no ids and no table
  NodeShape node_shape;
  SlotLayout layout;
  struct {
    DispatchKernels general, fast;
    Kernel copy_out, stage, combine, combine_receive, fast_combine;
    Kernel internode_dispatch, internode_combine;
  } kernels;
  SymmetricMemory memory;
  std::vector<SlotState> slots;
  ChoiceLog choices;

 private:
  // The part of Create() that needs no other rank.
  absl::Status Prepare();
  absl::Status LoadKernels();
  absl::Status OutOfTurn(int slot) const;
  void LogInfo(absl::string_view message) const;
  [[gnu::cold]] void LogChoice(Operation operation, bool fast) const;
};

}  // namespace mori::moe
