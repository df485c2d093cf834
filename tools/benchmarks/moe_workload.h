// Random data for the MoE benchmark, which any rank can work out for any other, and the right
// answers for it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "mori/bootstrap/nodes.h"
#include "mori/kernels/row_lists.h"
#include "mori/kernels/worker.h"
#include "mori/ops/moe/moe.h"

namespace mori::bench {

// What a dispatch does to its rows on the way.
struct MoeWire {
  Quantization quantize;
  ScaleLayout scale_layout{};
};

class MoeWorkload {
 public:
  // Every rank has max_tokens tokens, each with top_k different experts chosen uniformly.
  MoeWorkload(const MoePlan& plan, const MoeWire& wire, int rank, int ranks, Nodes nodes);

  // Where this rank's received rows end, and the rows that its tokens make on all ranks.
  int64_t received() const { return received_; }
  int64_t sent() const;
  // For each of its tokens, the other nodes that it goes to.
  int64_t crossings() const;

  enum class Array : uint8_t { kTokens, kScales, kWeights, kIds };
  int64_t InputRowBytes(Array array) const;
  int64_t ArrivingRowBytes(Array array) const;

  std::vector<char> Input(Array array) const;
  // How much of a received array there is to check, and whether those bytes are right.
  int64_t ArrivingBytes(Array array) const;
  bool HasArrived(Array array, std::span<const char> bytes) const;

  std::vector<char> ExpertOutput() const;
  // mori sums `by_node`: another node's rows are summed and rounded there.
  std::vector<char> Combined(bool by_node) const;

 private:
  struct Origin {
    int rank;
    int64_t token;
    int k;
  };
  struct Arrival {
    Origin origin;
    int64_t row;
  };

  bool by_expert() const { return options_.layout == MoeLayout::kExpert; }
  bool quantizes() const { return wire_.quantize.dtype != DType{}; }
  int64_t Id(Origin origin) const {
    return ids_[origin.rank][origin.token * options_.top_k + origin.k];
  }
  bool MakesRow(Origin origin) const;
  int NodeOf(Origin origin) const { return nodes_.NodeOf(owners_[Id(origin)]); }
  void Sum(std::span<const WeightedRow> rows, char* to) const;

  void FillInputRow(Array array, Origin origin, char* row) const;
  void FillArrivingRow(Array array, Origin origin, char* row) const;
  void FillExpertRow(Origin origin, char* row) const;

  MoeOptions options_;
  MoeWire wire_;
  int rank_;
  Nodes nodes_;
  std::vector<int> owners_;
  std::vector<std::vector<int64_t>> ids_;
  std::vector<Arrival> arrivals_;
  int64_t received_ = 0;
};

}  // namespace mori::bench
