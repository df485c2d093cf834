// Keeps memory alive for kernels that are still queued, so that a destructor need not wait for
// them.
#pragma once

#include <functional>

namespace mori {

// Calls `idle` now and then, and destroys it, with all that it has captured, once it returns true.
void Retire(std::function<bool()> idle);

// Looks at what has been retired. Every open communicator does so many times a second.
void ReleaseRetired();

}  // namespace mori
