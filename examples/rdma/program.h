// What the RDMA examples start and end with.
#pragma once

#include <iostream>

#include "mori/base/status.h"
#include "mori/verbs/context.h"

namespace example {

inline constexpr absl::Duration kPatience = absl::Seconds(30);

// The first port that is up. MORI_RDMA_DEVICES chooses another.
inline absl::StatusOr<mori::RdmaActivePort> FirstPort() {
  MORI_ASSIGN_OR_RETURN(const auto rdma,
                        mori::RdmaContext::Create(mori::RdmaBackendType::kIbVerbs));
  MORI_ASSIGN_OR_RETURN(const auto ports, rdma.GetActivePorts());
  return ports.front();
}

inline int ExitCode(const absl::Status& status) {
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

}  // namespace example
