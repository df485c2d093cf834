// What the binding remembers of a plan's slot from call to call. The GIL guards it.
#pragma once

#include <array>

#include "bindings/python/native/boundary.h"
#include "bindings/python/native/torch_api.h"

namespace mori::python {

struct MoeSlot {
  // The indices of `counters`, as in mori._moe_received.
  static constexpr Py_ssize_t kCombineCounter = 4;
  static constexpr Py_ssize_t kCounters = 5;

  MoeSlot() {
    for (Py_ssize_t i = 0; i < kCounters; ++i) counters.append(nb::none());
  }

  // The two Mark functions tell autograd that the slot's views have been overwritten.
  void MarkReceivedWritten() const {
    for (Py_ssize_t i = 0; i < kCombineCounter; ++i) Increment(i);
  }
  void MarkCombineBufferWritten() const { Increment(kCombineCounter); }

  // Whether `rows` are the received tokens, and surely those of another route than `route`.
  bool HoldsOtherRows(const void* rows, const void* route) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(rows) - reinterpret_cast<uintptr_t>(tokens.data);
    return offset < static_cast<uintptr_t>(tokens.bytes) && !captured && last_route != nullptr &&
           last_route != route;
  }

  mori_buffer tokens{};
  mori_buffer combine_buffer{};
  // Tensors that share their version counters with the slot's views, or None until there are any.
  nb::list counters;
  // The route memory of the last dispatch or replay; null if the caller made that Route, which may
  // be a copy.
  const void* last_route = nullptr;
  // Whether a graph has a dispatch on this slot, whose replays the binding does not see.
  bool captured = false;
  // Where the receive of a combine finds `out`, `weights` and `weight_gradients`.
  std::array<const void*, 3> awaited{};

 private:
  void Increment(Py_ssize_t index) const {
    PyObject* const counter = PyList_GetItem(counters.ptr(), index);
    if (counter != Py_None) TorchApi::Get().IncrementCounter(counter);
  }
};

}  // namespace mori::python
