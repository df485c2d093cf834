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

  // Where this rank's received rows end.
  int64_t received() const { return received_; }
  // How many rows this rank's tokens make on all ranks.
  int64_t sent() const;
  // The number of other nodes that a token goes to, summed over this rank's tokens.
  int64_t crossings() const;

  enum class Array : uint8_t { kTokens, kScales, kWeights, kIds };
  int64_t InputRowBytes(Array array) const;
  int64_t ArrivingRowBytes(Array array) const;

  std::vector<char> Input(Array array) const;
  // How many bytes of a received array there are to check.
  int64_t ArrivingBytes(Array array) const;
  // Whether the ArrivingBytes() of a received array are right.
  bool HasArrived(Array array, std::span<const char> bytes) const;

  std::vector<char> ExpertOutput() const;
  // What combine should give. With `by_node`, as in mori, another node's rows are summed and
  // rounded there first.
  std::vector<char> Combined(bool by_node) const;

 private:
  struct Origin {
    int rank;
    int64_t token;
    int k;
  };
  struct ReceivedRow {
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
  std::vector<ReceivedRow> received_rows_;
  int64_t received_ = 0;
};

}  // namespace mori::bench
