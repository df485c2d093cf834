#include "mori/comm/faults.h"

#include <map>

#include "mori/bootstrap/rounds.h"
#include "mori/channel/call_text.h"

namespace mori {
namespace {

std::string ProgressText(Operation operation, Step step, int rounds) {
  const bool receives =
      operation == Operation::kDispatchReceive || operation == Operation::kCombineReceive;
  switch (step) {
    case Step::kBegin:
      return receives ? "had not begun to send" : "had not begun it";
    case Step::kRound:
      return absl::StrCat("had done ", rounds, " of its rounds with that rank");
    case Step::kFinish:
      return receives ? "had not finished sending" : "had begun it but not finished";
    case Step::kReceive:
      return "had not received what was last sent";
    case Step::kReturnSums:
      return "had not returned its node's sums";
    case Step::kEnterBarrier:
      return "had not entered the barrier";
    case Step::kAnswer:
      return "had not taken or answered a request";
    default:
      return "had not sent the awaited signal";
  }
}

}  // namespace

std::string DescribeWait(CallName call, std::span<const Missing> ranks) {
  std::map<std::pair<Step, int>, std::vector<int>> by_progress;
  for (int rank = 0; const Missing& missing : ranks) {
    if (missing.step != Step::kNone && missing.call == Missing::Of(call, {}, 0).call)
      by_progress[{missing.step, missing.rounds}].push_back(rank);
    ++rank;
  }
  std::string text = "was in " + CallText(call);
  for (const auto& [progress, lacking] : by_progress) {
    if (text.size() > 1024) return text + ", and so on";
    absl::StrAppend(&text, ", and ", RanksText(lacking), " ",
                    ProgressText(call.operation(), progress.first, progress.second));
  }
  return text;
}

RankError DescribeFault(FaultKind kind, int rank, CallName call, int64_t first, int64_t second,
                        int64_t third) {
  const auto own = [rank](const auto&... parts) {
    return ErrorOfRank(rank, InvalidArgument(parts...));
  };
  const auto disagreement = [&](const auto&... parts) {
    return RankError{absl::StatusCode::kInvalidArgument, -1,
                     absl::StrCat("ranks ", Min<int64_t>(rank, first), " and ",
                                  Max<int64_t>(rank, first), parts...)};
  };
  switch (kind) {
    case FaultKind::kOtherCall:
      return disagreement(
          " made different calls on a plan's slot: the operation, the row width, the dtype, the "
          "scales or their dtype, the expert capacity, the placement or the route differs. Rank ",
          rank, " was in ", CallText(call));
    case FaultKind::kOtherCollective:
      return disagreement(" made different collective calls: rank ", rank, " called ",
                          CallText(call), ", and rank ", first, " called ",
                          CallText(CallName::FromBits(second)));
    case FaultKind::kOtherCounts:
      return disagreement(" disagree about an all-to-all's counts: rank ", rank, " sends ", second,
                          " bytes to the other, and expects ", third);
    case FaultKind::kBadPeer:
      return own("a kernel names peer ", first, ", but the last rank is ", second - 1);
    case FaultKind::kOutOfBounds:
      return own("a kernel accesses ", second, " bytes at offset ", first,
                 " of symmetric memory that has ", third);
    case FaultKind::kMisaligned:
      return own("a kernel accesses a word of ", second, " bytes at offset ", first,
                 ", which is not aligned in rank ", third, "'s memory");
    case FaultKind::kForeignMemory:
      return own("a kernel accesses symmetric memory that is not this communicator's");
    case FaultKind::kNoAtomics:
      return own("a kernel uses an atomic on rank ", first,
                 ", but not all links between the GPUs are known to have atomic operations; "
                 "let each rank see all the GPUs, or give each a MORI_NODE_ID of its own");
    case FaultKind::kWithdrawn:
      return own("rank ", first, " has dropped the registration that was accessed");
    case FaultKind::kBadExpertId:
      return own("an expert id is ", first, ", but the last expert is ", second - 1);
    case FaultKind::kForeignRoute:
      return own("the route was not filled by a dispatch of this plan on this rank");
    case FaultKind::kRouteTokens:
      return own("the call has ", first, " tokens, but the route is for ", second, " tokens");
    case FaultKind::kTooFewRows:
      return own("a buffer has ", first, " rows, but ", second, " were received");
    case FaultKind::kOtherRows:
      return own(
          "the rows to combine are in the slot's views, which hold another dispatch than the "
          "route's: copy rows that must outlast the slot's next dispatch");
    case FaultKind::kUnpaired:
      return own(
          "each send must be followed by its own receive: replay graphs in the pairs in which they "
          "were captured");
    case FaultKind::kForeignPlacement:
      return own("the placement was not written by a plan of this shape");
    case FaultKind::kUnplacedExpert:
      return own("a token names expert ", first, ", which the placement gives to no rank");
    case FaultKind::kRankOverflow:
      return {
          absl::StatusCode::kResourceExhausted, static_cast<int>(first),
          absl::StrCat("rank ", first, " needs ", second, " rows, but max_received is ", third)};
    case FaultKind::kExpertOverflow:
      return {absl::StatusCode::kResourceExhausted, static_cast<int>(first),
              absl::StrCat("an expert of rank ", first, " needs ", second,
                           " rows, but expert_capacity is ", third)};
    default:
      return ErrorOfRank(rank, absl::InternalError("a kernel stopped without giving a reason"));
  }
}

}  // namespace mori
