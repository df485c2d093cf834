// Counts this thread's calls of operator new, in a program that links it.
#pragma once

#include <cstdint>

namespace mori::testing {

int64_t Allocations();

}  // namespace mori::testing
