// Turns a CallName into text, for errors and traces.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "mori/channel/call.h"

namespace mori {

// The all-reduce algorithms' names, indexed by the enum AllReduceAlgorithm.
inline constexpr absl::string_view kAlgorithmNames[] = {"auto", "one-shot", "two-shot", "ring",
                                                        "recursive-doubling"};

// The call's operation, such as "all_reduce". Bits that name no call give no error, in any function
// of this header.
absl::string_view OperationName(CallName call);
// The call's arguments, such as "1024 float32, sum, ring".
std::string ArgumentsText(CallName call);
// The call's operation and arguments together.
std::string CallText(CallName call);

}  // namespace mori
