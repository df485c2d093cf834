#include "tools/benchmarks/moe_workload.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "mori/kernels/quantize.h"

namespace mori::bench {
namespace {

// Random bytes, fast: the rows come to gigabytes.
void FillRandom(uint64_t seed, char* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 8) {
    uint64_t word = (seed * 0x9e3779b97f4a7c15 + at) * 0xbf58476d1ce4e5b9;
    word = (word ^ word >> 29) * 0x94d049bb133111eb;
    word ^= word >> 32;
    bytes - at >= 8 ? std::memcpy(data + at, &word, 8) : std::memcpy(data + at, &word, bytes - at);
  }
}

uint64_t Seed(int kind, int rank, int64_t token) {
  return (static_cast<uint64_t>(kind + 1) * kMaxRanks + rank) << 32 | token;
}

// Random signs and mantissas, with exponents that are finite and close together in every type.
void FillFloats(uint64_t seed, DType dtype, char* data, int64_t count) {
  const int size = SizeOf(dtype);
  FillRandom(seed, data, count * size);
  for (int64_t top = size - 1; top < count * size; top += size)
    data[top] = static_cast<char>((data[top] & 0x81) | 0x3a);
}

}  // namespace

MoeWorkload::MoeWorkload(const MoePlan& plan, const MoeWire& wire, int rank, int ranks, Nodes nodes)
    : options_(plan.options()), wire_(wire), rank_(rank), nodes_(std::move(nodes)), ids_(ranks) {
  for (int r = 0; r < ranks; ++r) owners_.resize(plan.ExpertsOf(r).end, r);
  std::mt19937_64 random(1);
  std::vector<int64_t> experts(options_.num_experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<std::vector<Origin>> groups(by_expert() ? options_.local_experts : 1);
  for (int r = 0; r < ranks; ++r) {
    for (int64_t token = 0; token < options_.max_tokens; ++token) {
      for (int k = 0; k < options_.top_k; ++k) {
        std::swap(experts[k], experts[k + random() % (experts.size() - k)]);
        ids_[r].push_back(experts[k]);
        if (owners_[experts[k]] != rank || !MakesRow({r, token, k})) continue;
        groups[by_expert() ? experts[k] - plan.ExpertsOf(rank).begin : 0].push_back({r, token, k});
      }
    }
  }
  for (const std::vector<Origin>& group : groups) {
    for (int64_t row = received_; const Origin& origin : group)
      received_rows_.push_back({origin, row++});
    received_ +=
        Max(options_.expert_capacity, RoundUp<int64_t>(std::ssize(group), options_.alignment));
  }
}

bool MoeWorkload::MakesRow(Origin origin) const {
  for (int k = 0; k < origin.k && !by_expert(); ++k) {
    if (owners_[Id({origin.rank, origin.token, k})] == owners_[Id(origin)]) return false;
  }
  return true;
}

int64_t MoeWorkload::sent() const {
  int64_t rows = 0;
  for (int64_t token = 0; token < options_.max_tokens; ++token) {
    for (int k = 0; k < options_.top_k; ++k) rows += MakesRow({rank_, token, k}) ? 1 : 0;
  }
  return rows;
}

int64_t MoeWorkload::crossings() const {
  int64_t crossings = 0;
  for (int64_t token = 0; token < options_.max_tokens; ++token) {
    std::set<int> reached = {nodes_.NodeOf(rank_)};
    for (int k = 0; k < options_.top_k; ++k) reached.insert(NodeOf({rank_, token, k}));
    crossings += std::ssize(reached) - 1;
  }
  return crossings;
}

int64_t MoeWorkload::InputRowBytes(Array array) const {
  if (array == Array::kTokens) return options_.hidden * (quantizes() ? 2 : SizeOf(options_.dtype));
  if (array == Array::kScales) return quantizes() ? 0 : options_.scale_bytes;
  return int64_t{options_.top_k} * (array == Array::kIds ? 8 : 4);
}

int64_t MoeWorkload::ArrivingRowBytes(Array array) const {
  if (array == Array::kTokens) return options_.hidden * SizeOf(options_.dtype);
  if (array == Array::kScales)
    return quantizes() ? 4 * DivideUp<int64_t>(options_.hidden, kScaleGroup) : options_.scale_bytes;
  return int64_t{4} * (by_expert() ? 1 : options_.top_k);
}

void MoeWorkload::FillInputRow(Array array, Origin origin, char* row) const {
  const uint64_t seed = Seed(static_cast<int>(array), origin.rank, origin.token);
  if (array == Array::kIds) {
    std::memcpy(row, &ids_[origin.rank][origin.token * options_.top_k], InputRowBytes(array));
  } else if (array == Array::kWeights) {
    FillFloats(seed, DType::kFloat32, row, options_.top_k);
  } else if (array == Array::kTokens && quantizes()) {
    FillFloats(seed, DType::kBFloat16, row, options_.hidden);
  } else {
    FillRandom(seed, row, InputRowBytes(array));
  }
}

void MoeWorkload::FillArrivingRow(Array array, Origin origin, char* row) const {
  const int first = by_expert() ? origin.k : 0;
  if (array == Array::kIds) {
    for (int64_t i = 0; i < ArrivingRowBytes(array) / 4; ++i) {
      const auto id =
          static_cast<int32_t>(Id({origin.rank, origin.token, first + static_cast<int>(i)}));
      std::memcpy(row + 4 * i, &id, 4);
    }
  } else if (array == Array::kWeights) {
    float all[32];
    FillInputRow(array, origin, reinterpret_cast<char*>(all));
    std::memcpy(row, all + first, ArrivingRowBytes(array));
  } else if (quantizes()) {
    std::vector<uint16_t> values(options_.hidden);
    std::vector<char> codes(options_.hidden);
    std::vector<float> scales(ArrivingRowBytes(Array::kScales) / 4);
    FillInputRow(Array::kTokens, origin, reinterpret_cast<char*>(values.data()));
    const QuantizedRow to{codes.data(), scales.data()};
    WithQuantizedType(wire_.quantize.dtype, [&](auto type) {
      for (int group = 0; group < std::ssize(scales); ++group) {
        QuantizeGroup<decltype(type)::kValue>({.power_of_two = wire_.quantize.power_of_two}, &to, 1,
                                              values.data(), static_cast<int>(options_.hidden),
                                              group);
      }
    });
    std::memcpy(row, array == Array::kTokens ? to.data : to.scales, ArrivingRowBytes(array));
  } else {
    FillInputRow(array, origin, row);
  }
}

std::vector<char> MoeWorkload::Input(Array array) const {
  const int64_t width = InputRowBytes(array);
  std::vector<char> rows(options_.max_tokens * width);
  for (int64_t t = 0; t < options_.max_tokens; ++t)
    FillInputRow(array, {rank_, t, 0}, rows.data() + t * width);
  return rows;
}

int64_t MoeWorkload::ArrivingBytes(Array array) const {
  const bool columns = array == Array::kScales && wire_.scale_layout == ScaleLayout::kColumnMajor;
  return (columns ? options_.max_received : received_) * ArrivingRowBytes(array);
}

bool MoeWorkload::HasArrived(Array array, std::span<const char> bytes) const {
  const int64_t width = ArrivingRowBytes(array);
  const bool columns = array == Array::kScales && wire_.scale_layout == ScaleLayout::kColumnMajor;
  const int64_t block = !columns                       ? 1
                        : options_.expert_capacity > 0 ? options_.expert_capacity
                                                       : options_.max_received;
  const int64_t run = columns ? 4 : width;
  std::vector<char> expected(width);
  for (const auto& [origin, row] : received_rows_) {
    FillArrivingRow(array, origin, expected.data());
    const char* first = bytes.data() + row / block * block * width + row % block * 4;
    for (int64_t at = 0; at < width; at += run) {
      if (std::memcmp(first + at * block, &expected[at], run) != 0) return false;
    }
  }
  return true;
}

void MoeWorkload::FillExpertRow(Origin origin, char* row) const {
  FillFloats(Seed(4 + origin.k, origin.rank, origin.token), options_.combine_dtype, row,
             options_.hidden);
}

std::vector<char> MoeWorkload::ExpertOutput() const {
  const int64_t width = options_.hidden * SizeOf(options_.combine_dtype);
  std::vector<char> rows(received_ * width);
  for (const auto& [origin, row] : received_rows_) FillExpertRow(origin, &rows[row * width]);
  return rows;
}

void MoeWorkload::Sum(std::span<const WeightedRow> rows, char* to) const {
  WithFloatType(options_.combine_dtype, [&](auto type) {
    for (int64_t i = 0; i < options_.hidden; ++i)
      SumElement<decltype(type)::kValue>(to, rows.data(), static_cast<int>(rows.size()), i);
  });
}

std::vector<char> MoeWorkload::Combined(bool by_node) const {
  const int64_t width = options_.hidden * SizeOf(options_.combine_dtype);
  std::vector<char> rows(options_.max_tokens * width);
  std::vector<char> parts(options_.top_k * width);
  std::vector<char> node_sums(nodes_.count() * width);
  std::vector<float> weights(options_.top_k, 1);
  for (int64_t token = 0; token < options_.max_tokens; ++token) {
    if (by_expert())
      FillInputRow(Array::kWeights, {rank_, token, 0}, reinterpret_cast<char*>(weights.data()));
    std::vector<WeightedRow> sources;
    std::map<int, std::vector<WeightedRow>> internode_sources;
    for (int k = 0; k < options_.top_k; ++k) {
      if (!MakesRow({rank_, token, k})) continue;
      FillExpertRow({rank_, token, k}, &parts[k * width]);
      const int node = NodeOf({rank_, token, k});
      const bool is_internode = by_node && node != nodes_.NodeOf(rank_);
      if (is_internode && !internode_sources.contains(node))
        sources.push_back({&node_sums[node * width], 1});
      (is_internode ? internode_sources[node] : sources).push_back({&parts[k * width], weights[k]});
    }
    for (const auto& [node, there] : internode_sources) Sum(there, &node_sums[node * width]);
    Sum(sources, &rows[token * width]);
  }
  return rows;
}

}  // namespace mori::bench
