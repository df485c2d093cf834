// How a test's ranks are put on nodes, which its flag --nodes chooses.
#pragma once

#include <string>

#include "tests/support/flags.h"

namespace mori::testing {

// Whether the flags put a job's ranks on several nodes.
inline bool AcrossNodes() { return !TheFlags().nodes.empty() || TheFlags().gpus == "isolated"; }

// For a rank of a job, before any shrinking. Negative if the flag names no layout.
inline int NodeOfRank(int rank, int ranks) {
  const std::string& layout = TheFlags().nodes;
  if (layout.empty()) return 0;
  if (layout == "apart") return rank;
  if (layout == "halves") return 2 * rank / ranks;
  if (layout == "last") return rank == ranks - 1 ? 1 : 0;
  if (layout == "dealt") return rank % 3;
  if (layout == "pairs") return rank / 2;
  if (layout == "eights") return rank / 8;
  return -1;
}

}  // namespace mori::testing
