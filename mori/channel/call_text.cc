#include "mori/channel/call_text.h"

#include <span>

#include "absl/strings/str_cat.h"
#include "mori/channel/opaque_dtype.h"

namespace mori {
namespace {

constexpr absl::string_view kOperations[] = {
    "a user's kernel", "all_reduce",   "reduce_scatter", "all_gather",   "broadcast",
    "all_to_all",      "all_to_all_v", "barrier",        "dispatch",     "dispatch_send",
    "dispatch_recv",   "combine",      "combine_send",   "combine_recv", "a SHMEM call"};
static_assert(std::size(kOperations) == static_cast<int>(Operation::kShmem) + 1);
constexpr absl::string_view kReductions[] = {"sum", "prod", "min", "max", "avg"};

absl::string_view Pick(std::span<const absl::string_view> names, size_t index) {
  return index < names.size() ? names[index] : "unknown";
}

}  // namespace

absl::string_view OperationName(CallName call) {
  return Pick(kOperations, static_cast<size_t>(call.operation()));
}

std::string ArgumentsText(CallName call) {
  using enum Operation;
  std::string elements = absl::StrCat(call.count(), " ", MovedDTypeName(call.dtype()));
  const absl::string_view reduction = Pick(kReductions, call.detail() % 8 - 1);
  switch (call.operation()) {
    case kAllReduce:
      return absl::StrCat(elements, ", ", reduction, ", ",
                          Pick(kAlgorithmNames, call.detail() / 8));
    case kReduceScatter:
      return absl::StrCat(elements, ", ", reduction);
    case kAllGather:
    case kAllToAll:
      return elements;
    case kBroadcast:
      return absl::StrCat(elements, ", root ", call.detail());
    case kAllToAllV:
      return MovedDTypeName(call.dtype());
    case kUsersKernel:
    case kBarrier:
    case kShmem:
      return "";
    default:
      return absl::StrCat(call.count(), call.count() == 1 ? " token of " : " tokens of ",
                          MovedDTypeName(call.dtype()), ", slot ", call.detail());
  }
}

std::string CallText(CallName call) {
  const std::string arguments = ArgumentsText(call);
  return absl::StrCat(OperationName(call), arguments.empty() ? "" : " (" + arguments + ")");
}

}  // namespace mori
