// The handle of a MoE plan. moe_plan.cc makes it, moe_calls.cc has dispatch and combine, and
// moe_dispatcher.cc has what a dispatch keeps from call to call.
#pragma once

#include <vector>

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/handles.h"
#include "bindings/python/native/memory.h"
#include "bindings/python/native/moe_slot.h"

namespace mori::python {

struct Moe : Handle<mori_moe> {
  using Handle::Handle;

  mori_moe_options options{.struct_size = sizeof(options)};
  mutable std::vector<MoeSlot> slots;
  // The expert capacity of later dispatches, or zero for the plan's. Views keep the plan's shape.
  int32_t call_capacity = 0;
};

// The arrays of what is received, in the order of the fields of mori.Received.
inline constexpr mori_buffer mori_moe_received::* kReceivedArrays[] = {
    &mori_moe_received::tokens,         &mori_moe_received::scales,
    &mori_moe_received::count,          &mori_moe_received::expert_counts,
    &mori_moe_received::expert_offsets, &mori_moe_received::expert_ids,
    &mori_moe_received::weights,        &mori_moe_received::source_ranks,
    &mori_moe_received::source_indices};

struct DispatchCall {
  int32_t slot;
  const Array& tokens;
  nb::handle ids;
  nb::handle weights;
  const Array& scales;
  mori_buffer route;
  const Memory* placement;
  nb::handle load;
  mori_dtype quantize;
  uint32_t flags;
  nb::handle copy;  // None, or the arrays for a copy of what is received
  bool only_send;
  uintptr_t stream;
};

void RequireRows(const Array& rows);

// Checks the call's arrays and dispatches. `call.tokens` must have passed RequireRows().
void Dispatch(const Moe& moe, const DispatchCall& call);

void DefineMoeCalls(nb::class_<Moe>& type);
void DefineDispatcher(nb::module_& module);

}  // namespace mori::python
