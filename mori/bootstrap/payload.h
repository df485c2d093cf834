// What one rank sends to others outside of kernels.
#pragma once

#include <memory>
#include <string>

#include "mori/base/fd.h"

namespace mori {

struct Payload {
  std::string bytes;
  std::shared_ptr<const Fd> fd;  // arrives only within a node, and if there is room for it
  std::shared_ptr<void> object;  // arrives only within a process
};

}  // namespace mori
