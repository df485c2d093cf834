#include "tools/benchmarks/moe_workload.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "mori/kernels/float_format.h"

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

}  // namespace

MoeWorkload::MoeWorkload(const MoePlan& plan, int rank, int ranks)
    : options_(plan.options()), rank_(rank), ids_(ranks) {
  for (int r = 0; r < ranks; ++r) owners_.resize(plan.ExpertsOf(r).end, r);
  std::mt19937_64 random(1);
  std::vector<int64_t> experts(options_.num_experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (int r = 0; r < ranks; ++r) {
    for (int64_t token = 0; token < options_.max_tokens; ++token) {
      for (int k = 0; k < options_.top_k; ++k) {
        std::swap(experts[k], experts[k + random() % (experts.size() - k)]);
        ids_[r].push_back(experts[k]);
      }
      if (std::ranges::count(Destinations({r, token}), rank) > 0) arrivals_.push_back({r, token});
    }
  }
}

std::vector<int> MoeWorkload::Destinations(Origin origin) const {
  std::vector<int> ranks;
  for (int k = 0; k < options_.top_k; ++k) {
    const int owner = owners_[ids_[origin.rank][origin.token * options_.top_k + k]];
    if (std::ranges::count(ranks, owner) == 0) ranks.push_back(owner);
  }
  return ranks;
}

int64_t MoeWorkload::sent() const {
  int64_t rows = 0;
  for (int64_t t = 0; t < options_.max_tokens; ++t) rows += std::ssize(Destinations({rank_, t}));
  return rows;
}

int64_t MoeWorkload::RowBytes(Array array) const {
  if (array == Array::kTokens) return options_.hidden * SizeOf(options_.dtype);
  return array == Array::kScales ? options_.scale_bytes : int64_t{4} * options_.top_k;
}

std::vector<char> MoeWorkload::Input(Array array) const {
  const int64_t width = RowBytes(array);
  std::vector<char> rows(options_.max_tokens * width);
  for (int64_t t = 0; t < options_.max_tokens; ++t) {
    FillRandom(Seed(static_cast<int>(array), rank_, t), rows.data() + t * width, width);
  }
  return rows;
}

std::vector<char> MoeWorkload::Arrived(Array array) const {
  const int64_t width = RowBytes(array);
  std::vector<char> rows(received() * width);
  for (int64_t i = 0; const auto& [rank, token] : arrivals_) {
    FillRandom(Seed(static_cast<int>(array), rank, token), rows.data() + i++ * width, width);
  }
  return rows;
}

std::vector<int32_t> MoeWorkload::ArrivedIds() const {
  std::vector<int32_t> ids;
  for (const auto& [rank, token] : arrivals_) {
    const auto first = ids_[rank].begin() + token * options_.top_k;
    ids.insert(ids.end(), first, first + options_.top_k);
  }
  return ids;
}

void MoeWorkload::FillExpertRow(Origin origin, int expert_rank, char* row) const {
  const int size = SizeOf(options_.combine_dtype);
  const int64_t bytes = options_.hidden * size;
  FillRandom(Seed(3 + expert_rank, origin.rank, origin.token), row, bytes);
  // Random signs and mantissas, with exponents that are finite and close together in every type.
  for (int64_t top = size - 1; top < bytes; top += size)
    row[top] = static_cast<char>((row[top] & 0x81) | 0x3a);
}

std::vector<char> MoeWorkload::ExpertOutput() const {
  const int64_t width = options_.hidden * SizeOf(options_.combine_dtype);
  std::vector<char> rows(received() * width);
  for (int64_t i = 0; i < received(); ++i) FillExpertRow(arrivals_[i], rank_, &rows[i * width]);
  return rows;
}

std::vector<char> MoeWorkload::Combined() const {
  const int64_t width = options_.hidden * SizeOf(options_.combine_dtype);
  std::vector<char> rows(options_.max_tokens * width);
  std::vector<char> parts(options_.top_k * width);
  for (int64_t token = 0; token < options_.max_tokens; ++token) {
    std::vector<const void*> sources;
    for (const int owner : Destinations({rank_, token})) {
      char* part = &parts[sources.size() * width];
      FillExpertRow({rank_, token}, owner, part);
      sources.push_back(part);
    }
    WithFloatType(options_.combine_dtype, [&](auto type) {
      for (int64_t i = 0; i < options_.hidden; ++i) {
        SumElement<decltype(type)::kValue>(&rows[token * width], sources.data(),
                                           static_cast<int>(sources.size()), i);
      }
    });
  }
  return rows;
}

}  // namespace mori::bench
