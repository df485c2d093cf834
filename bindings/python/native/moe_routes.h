// The memory of a dropped route goes to a later dispatch on the same stream. PyTorch's allocator
// would do the same, but takes as long as a kernel's launch. The GIL guards all of this.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "bindings/python/native/boundary.h"

namespace mori::python {

struct RouteMemory {
  nb::object array;
  mori_buffer buffer{};
};

using SpareRoutes = std::vector<RouteMemory>;

// The memory of one mori.Route. When the loan ends, the memory returns to `spares` unless that is
// null. The loan is held in a capsule, which is quicker to make than an instance of a bound class.
struct RouteLoan {
  static nb::capsule Make(RouteMemory memory, std::shared_ptr<SpareRoutes> spares) {
    return {new RouteLoan{std::move(memory), std::move(spares)}, [](void* data) noexcept {
              const std::unique_ptr<RouteLoan> loan(static_cast<RouteLoan*>(data));
              if (loan->spares != nullptr) loan->spares->push_back(std::move(loan->memory));
            }};
  }

  // Keeps the loan's memory from ever returning to the spares.
  static void Keep(const nb::capsule& loan) {
    static_cast<RouteLoan*>(loan.data())->spares = nullptr;
  }

  RouteMemory memory;
  std::shared_ptr<SpareRoutes> spares;
};

}  // namespace mori::python
