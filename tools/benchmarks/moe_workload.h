// Random data for the MoE benchmark, which any rank can work out for any other, and the right
// answers for it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "mori/ops/moe/moe.h"

namespace mori::bench {

class MoeWorkload {
 public:
  // Every rank has max_tokens tokens, each with top_k different experts chosen uniformly.
  MoeWorkload(const MoePlan& plan, int rank, int ranks);

  int64_t received() const { return std::ssize(arrivals_); }
  // The copies of this rank's tokens.
  int64_t sent() const;

  std::span<const int64_t> expert_ids() const { return ids_[rank_]; }

  enum class Array : uint8_t { kTokens, kScales, kWeights };
  std::vector<char> Input(Array array) const;
  std::vector<char> Arrived(Array array) const;
  std::vector<int32_t> ArrivedIds() const;

  std::vector<char> ExpertOutput() const;
  std::vector<char> Combined() const;

 private:
  struct Origin {
    int rank;
    int64_t token;
  };

  int64_t RowBytes(Array array) const;
  // The ranks that a token goes to, in the order in which its ids name them.
  std::vector<int> Destinations(Origin origin) const;
  void FillExpertRow(Origin origin, int expert_rank, char* row) const;

  MoeOptions options_;
  int rank_;
  std::vector<int> owners_;
  std::vector<std::vector<int64_t>> ids_;
  std::vector<Origin> arrivals_;
};

}  // namespace mori::bench
