// A CallName in words.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "mori/channel/call.h"

namespace mori {

// By their numbers in the enum AllReduceAlgorithm.
inline constexpr absl::string_view kAlgorithmNames[] = {"auto", "one-shot", "two-shot", "ring",
                                                        "recursive-doubling"};

// Such as "all_reduce", "1024 float32, sum, ring", and both together. A word that names no call
// gives no error.
absl::string_view OperationName(CallName call);
std::string ArgumentsText(CallName call);
std::string CallText(CallName call);

}  // namespace mori
