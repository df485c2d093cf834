// The main() of an example: it reads --device and --ranks, and runs its work on every rank.
#pragma once

#include <functional>

#include "mori/comm/communicator.h"

namespace example {

// Started by hand, the program starts itself once for each rank, as `mori run` would.
int RunOnRanks(int argc, char** argv, const char* usage,
               const std::function<absl::Status(mori::Communicator&)>& work);

}  // namespace example
