#include "mori/ops/moe/host/placement.h"

#include <algorithm>

namespace mori::moe {

int64_t PlacementBytes(const MoeOptions& options, int ranks) {
  return int64_t{sizeof(PlacementHeader)} +
         4 * (options.num_experts + 1 + int64_t{ranks} * options.local_experts);
}

absl::StatusOr<std::vector<uint32_t>> EncodePlacement(
    const PlanState& plan, const std::vector<std::vector<int>>& experts_of_ranks) {
  const MoeOptions& options = plan.options;
  if (std::ssize(experts_of_ranks) != plan.ranks()) {
    return InvalidArgument("the placement has lists for ", experts_of_ranks.size(),
                           " ranks, but there are ", plan.ranks());
  }
  std::vector<std::pair<int, int>> physicals;  // pairs of an expert and a physical expert
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const std::vector<int>& experts = experts_of_ranks[rank];
    if (std::ssize(experts) > options.local_experts) {
      return InvalidArgument("the placement gives rank ", rank, " ", experts.size(),
                             " experts, but local_experts is ", options.local_experts);
    }
    for (int local = 0; local < std::ssize(experts); ++local) {
      if (experts[local] < -1 || experts[local] >= options.num_experts) {
        return InvalidArgument("the placement gives rank ", rank, " expert ", experts[local],
                               ", but experts are from 0 to ", options.num_experts - 1);
      }
      if (experts[local] >= 0)
        physicals.emplace_back(experts[local], rank * options.local_experts + local);
    }
  }
  std::ranges::sort(physicals);

  uint32_t contents = 1;
  for (const auto& [expert, physical] : physicals) contents = Signature(contents, expert, physical);
  std::vector<uint32_t> words = {plan.expert_map.shape, contents};
  for (int expert = 0; expert <= options.num_experts; ++expert) {
    words.push_back(std::ranges::lower_bound(physicals, std::pair(expert, 0)) - physicals.begin());
  }
  for (const auto& [expert, physical] : physicals) words.push_back(physical);
  words.resize(PlacementBytes(options, plan.ranks()) / 4);
  return words;
}

}  // namespace mori::moe
