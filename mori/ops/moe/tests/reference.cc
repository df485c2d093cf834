#include "mori/ops/moe/tests/reference.h"

#include <algorithm>
#include <random>
#include <set>

#include "tests/support/floats.h"

namespace mori::testing {
namespace {

// A generator that gives the same numbers for the same labels, on any rank.
std::minstd_rand Generator(std::initializer_list<uint64_t> labels) {
  uint64_t seed = 0;
  for (const uint64_t label : labels) seed = (seed + label + 1) * 6364136223846793005 >> 7;
  return std::minstd_rand(seed);
}

Bytes RandomBytes(int64_t count, std::minstd_rand random) {
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random() >> 8);
  return bytes;
}

float RandomFloat(std::minstd_rand random) {
  return static_cast<float>(random() % 30001) / 1e4F - 1;
}

template <class T>
Bytes BytesOf(const std::vector<T>& values) {
  const auto* data = reinterpret_cast<const uint8_t*>(values.data());
  return {data, data + values.size() * sizeof(T)};
}

void Append(Bytes& to, const Bytes& more) { to.insert(to.end(), more.begin(), more.end()); }

// A row of values of very different sizes, so that the order of a sum shows in its bits.
std::vector<uint32_t> ExpertRow(const MoeOptions& shape, std::minstd_rand random) {
  std::vector<uint32_t> codes(shape.hidden);
  for (uint32_t& code : codes) {
    const float value = static_cast<float>(random() % 2000001) / 1e4F - 100;
    code = CodeOf(shape.combine_dtype, value / static_cast<float>(1 << random() % 16));
  }
  return codes;
}

void AppendCodes(Bytes& to, DType dtype, const std::vector<uint32_t>& codes) {
  for (const uint32_t code : codes) {
    for (int i = 0; i < SizeOf(dtype); ++i) to.push_back(static_cast<uint8_t>(code >> 8 * i));
  }
}

// Deals the experts out one at a time to learn how many each rank has, and then lays out the runs.
ExpertLists DefaultPlacement(int experts, int ranks) {
  ExpertLists placement(ranks);
  for (int expert = 0; expert < experts; ++expert) placement[expert % ranks].push_back(0);
  for (int next = 0; std::vector<int>& local : placement) {
    for (int& expert : local) expert = next++;
  }
  return placement;
}

struct Replica {
  int rank = -1;
  int local = 0;
};

// Works out one rank's RoundData, a token at a time.
class Model {
 public:
  Model(const MoeOptions& shape, const Routing& routing, uint64_t seed, const Recipe& recipe)
      : shape_(shape),
        routing_(routing),
        seed_(seed),
        recipe_(recipe),
        replicas_(shape.num_experts) {
    const auto ranks = static_cast<int>(routing.size());
    const ExpertLists placement =
        recipe.placement.empty() ? DefaultPlacement(shape.num_experts, ranks) : recipe.placement;
    for (int rank = 0; rank < ranks; ++rank) {
      for (int local = 0; local < std::ssize(placement[rank]); ++local) {
        if (placement[rank][local] >= 0) replicas_[placement[rank][local]].push_back({rank, local});
      }
    }
  }

  void Visit(uint64_t source, uint64_t token) {
    source_ = source;
    token_ = token;
  }

  void AddOwn(RoundData& to) const {
    Append(to.rows, Row());
    if (!quantizes()) Append(to.scales, RandomBytes(shape_.scale_bytes, Random(1)));
    std::vector<float> sums(shape_.hidden);
    std::set<int> summed_nodes;
    for (int k = 0; k < shape_.top_k; ++k) {
      const bool used = ReplicaOf(k).rank >= 0;
      const float other = RandomFloat(Random(2, k));
      to.weights.push_back(Weight(k));
      to.other_weights.push_back(other);
      to.weight_gradients.push_back(used ? Gradient(ReplicaOf(k).rank, k) : 0);
      if (used) ++to.load[Id(k)];
      if (!MakesRow(k)) continue;
      const int node = NodeOf(ReplicaOf(k).rank);
      if (node == NodeOf(static_cast<int>(source_))) {
        AddRow(k, sums);
      } else if (summed_nodes.insert(node).second) {
        AddSumOf(node, sums);
      }
    }
    std::vector<uint32_t> codes(shape_.hidden);
    for (size_t i = 0; i < codes.size(); ++i) codes[i] = CodeOf(shape_.combine_dtype, sums[i]);
    AppendCodes(to.combined, shape_.combine_dtype, codes);
  }

  // Adds the token's rows on `rank` to each local expert's list; in the token layout, to the first
  // list.
  void AddReceivedRows(int rank, std::vector<std::vector<ReceivedRow>>& groups) const {
    for (int k = 0; k < shape_.top_k; ++k) {
      if (!MakesRow(k) || ReplicaOf(k).rank != rank) continue;
      ReceivedRow row{.token = Row(),
                      .scales = RandomBytes(shape_.scale_bytes, Random(1)),
                      .source_rank = static_cast<int32_t>(source_),
                      .source_index = static_cast<int32_t>(token_)};
      if (quantizes()) {
        const Quantized small =
            Quantize(Activations(), recipe_.quantize.dtype, recipe_.quantize.power_of_two);
        row.token = small.codes;
        row.scales = BytesOf(small.scales);
      }
      for (int j = by_expert() ? k : 0; j < (by_expert() ? k + 1 : shape_.top_k); ++j) {
        const bool hidden = Id(j) < 0 || (!recipe_.placement.empty() && ReplicaOf(j).rank != rank);
        row.ids.push_back(hidden ? -1 : static_cast<int32_t>(Id(j)));
        row.weights.push_back(Weight(j));
        row.weight_gradients.push_back(Gradient(rank, j));
      }
      AppendCodes(row.answer, shape_.combine_dtype, ExpertRow(shape_, Random(3, k)));
      groups[by_expert() ? ReplicaOf(k).local : 0].push_back(std::move(row));
    }
  }

 private:
  bool by_expert() const { return shape_.layout == MoeLayout::kExpert; }
  bool quantizes() const { return recipe_.quantize.dtype != DType{}; }
  std::minstd_rand Random(uint64_t what, uint64_t which = 0) const {
    return Generator({seed_, source_, token_, what, which});
  }

  int NodeOf(int rank) const { return recipe_.nodes.empty() ? 0 : recipe_.nodes[rank]; }

  void AddRow(int k, std::vector<float>& sums) const {
    float weight = recipe_.weighting == Weighting::kOther ? RandomFloat(Random(2, k)) : Weight(k);
    if (!by_expert() || recipe_.weighting == Weighting::kNone) weight = 1;
    for (size_t i = 0; const uint32_t code : ExpertRow(shape_, Random(3, k)))
      sums[i++] += weight * ValueOf(shape_.combine_dtype, code);
  }
  // Another node's rows are summed and rounded there.
  void AddSumOf(int node, std::vector<float>& sums) const {
    std::vector<float> there(sums.size());
    for (int k = 0; k < shape_.top_k; ++k) {
      if (MakesRow(k) && NodeOf(ReplicaOf(k).rank) == node) AddRow(k, there);
    }
    for (size_t i = 0; i < sums.size(); ++i)
      sums[i] += ValueOf(shape_.combine_dtype, CodeOf(shape_.combine_dtype, there[i]));
  }

  int64_t Id(int k) const { return routing_[source_][token_ * shape_.top_k + k]; }
  float Weight(int k) const {
    return RandomFloat(
        Generator({source_, token_, static_cast<uint64_t>(Id(k)), static_cast<uint64_t>(k)}));
  }
  float Gradient(int rank, int k) const { return RandomFloat(Random(4 + rank, k)); }

  Replica ReplicaOf(int k) const {
    if (Id(k) < 0 || Id(k) >= shape_.num_experts || replicas_[Id(k)].empty()) return {};
    return replicas_[Id(k)][(source_ + token_) % replicas_[Id(k)].size()];
  }
  bool MakesRow(int k) const {
    for (int earlier = 0; earlier < k && !by_expert(); ++earlier) {
      if (ReplicaOf(earlier).rank == ReplicaOf(k).rank) return false;
    }
    return ReplicaOf(k).rank >= 0;
  }

  std::vector<uint16_t> Activations() const {
    std::minstd_rand random = Random(0);
    return RandomActivations(shape_.hidden, random);
  }
  Bytes Row() const {
    return quantizes() ? BytesOf(Activations())
                       : RandomBytes(shape_.hidden * SizeOf(shape_.dtype), Random(0));
  }

  const MoeOptions& shape_;
  const Routing& routing_;
  uint64_t seed_;
  const Recipe& recipe_;
  std::vector<std::vector<Replica>> replicas_;
  uint64_t source_ = 0;
  uint64_t token_ = 0;
};

}  // namespace

Routing RandomRouting(const MoeOptions& shape, const std::vector<int64_t>& tokens, Spread spread,
                      uint64_t seed) {
  std::minstd_rand random = Generator({seed});
  const int64_t hot = static_cast<int64_t>(random() % shape.num_experts);
  Routing routing;
  for (const int64_t count : tokens) {
    for (int64_t& id : routing.emplace_back(count * shape.top_k)) {
      id = static_cast<int64_t>(random() % shape.num_experts);
      const uint32_t dice = spread == Spread::kUniform ? 0 : random() % 20;
      if (dice > 2) id = (hot + dice % 3) % shape.num_experts;
      if (dice == 1) id = -1;
      if (dice == 2) id = -2 - id;
    }
  }
  return routing;
}

ExpertLists RandomPlacement(int experts, int ranks, int local_experts, uint64_t seed) {
  std::minstd_rand random = Generator({seed});
  std::vector<int> all(static_cast<size_t>(ranks) * local_experts);
  for (int i = 0; i < std::ssize(all); ++i) {
    all[i] = i < experts ? i : static_cast<int>(random() % std::min(4, experts + 1)) - 1;
  }
  std::ranges::shuffle(all, random);
  ExpertLists placement(ranks);
  for (size_t i = 0; i < all.size(); ++i) placement[i % ranks].push_back(all[i]);
  return placement;
}

RoundData Expect(const MoeOptions& shape, const Routing& routing, int rank, uint64_t seed,
                 const Recipe& recipe) {
  const auto ranks = static_cast<int>(routing.size());
  const int local_experts = std::max(shape.local_experts, (shape.num_experts + ranks - 1) / ranks);
  std::vector<std::vector<ReceivedRow>> groups(shape.layout == MoeLayout::kExpert ? local_experts
                                                                                  : 1);
  RoundData result{.tokens = std::ssize(routing[rank]) / shape.top_k,
                   .ids = routing[rank],
                   .load = std::vector<int64_t>(shape.num_experts)};
  Model model(shape, routing, seed, recipe);
  for (int source = 0; source < ranks; ++source) {
    for (uint64_t token = 0; token < routing[source].size() / shape.top_k; ++token) {
      model.Visit(source, token);
      model.AddReceivedRows(rank, groups);
      if (source == rank) model.AddOwn(result);
    }
  }
  int32_t& next = result.received;
  for (std::vector<ReceivedRow>& group : groups) {
    result.expert_offsets.push_back(next);
    result.expert_counts.push_back(static_cast<int32_t>(group.size()));
    for (ReceivedRow& received_row : group)
      result.received_rows.emplace_back(std::move(received_row)).row = next++;
    while (shape.alignment > 0 && next % shape.alignment != 0)
      result.padding_rows.push_back(next++);
    if (shape.expert_capacity > 0)
      next = result.expert_offsets.back() + static_cast<int32_t>(shape.expert_capacity);
  }
  result.expert_offsets.push_back(next);
  return result;
}

}  // namespace mori::testing
