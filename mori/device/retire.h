// Keeps memory alive for kernels that are still queued, so that a destructor need not wait for
// them.
#pragma once

#include <functional>

namespace mori {

// Destroys `idle`, with all that it has captured, once it returns true: now, or else on a thread
// that runs for as long as anything is waiting.
void Retire(std::function<bool()> idle);

}  // namespace mori
