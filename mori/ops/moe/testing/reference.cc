#include "mori/ops/moe/testing/reference.h"

#include <algorithm>
#include <random>

#include "tests/support/floats.h"

namespace mori::testing {
namespace {

// The same stream for the same labels, on any rank.
std::minstd_rand Generator(std::initializer_list<uint64_t> labels) {
  uint64_t seed = 0;
  for (const uint64_t label : labels) seed = (seed + label + 1) * 6364136223846793005 >> 7;
  return std::minstd_rand(seed);
}

void AppendRandom(Bytes& to, int64_t count, std::minstd_rand random) {
  for (int64_t i = 0; i < count; ++i) to.push_back(static_cast<uint8_t>(random() >> 8));
}

// Of very different sizes, so that the order of a sum shows in its bits.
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
std::vector<int> Owners(int experts, int ranks) {
  std::vector<int> owners(experts);
  for (int expert = 0; expert < experts; ++expert) owners[expert] = expert % ranks;
  std::ranges::sort(owners);
  return owners;
}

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

Exchange Expect(const MoeOptions& shape, const Routing& routing, int rank, uint64_t seed) {
  const std::vector<int> owners = Owners(shape.num_experts, static_cast<int>(routing.size()));
  Exchange result{.tokens = std::ssize(routing[rank]) / shape.top_k, .ids = routing[rank]};
  for (uint64_t source = 0; source < routing.size(); ++source) {
    for (uint64_t token = 0; token < routing[source].size() / shape.top_k; ++token) {
      const std::span ids(&routing[source][token * shape.top_k], shape.top_k);
      std::vector<int> visited;
      for (const int64_t id : ids) {
        if (id < 0 || id >= shape.num_experts) continue;
        if (std::ranges::find(visited, owners[id]) == visited.end()) visited.push_back(owners[id]);
      }
      const auto append = [&](Bytes& rows, Bytes& scales, Bytes& weights) {
        AppendRandom(rows, shape.hidden * SizeOf(shape.dtype), Generator({seed, source, token, 0}));
        AppendRandom(scales, shape.scale_bytes, Generator({seed, source, token, 1}));
        AppendRandom(weights, int64_t{4} * shape.top_k, Generator({seed, source, token, 2}));
      };
      const auto answer = [&](uint64_t owner) {
        return ExpertRow(shape, Generator({seed, source, token, 3 + owner}));
      };
      if (std::ranges::find(visited, rank) != visited.end()) {
        ++result.received;
        append(result.received_rows, result.received_scales, result.received_weights);
        for (const int64_t id : ids)
          result.received_ids.push_back(id < 0 ? -1 : static_cast<int32_t>(id));
        result.source_ranks.push_back(static_cast<int32_t>(source));
        result.source_indices.push_back(static_cast<int32_t>(token));
        AppendCodes(result.expert_output, shape.combine_dtype, answer(rank));
      }
      if (source != static_cast<uint64_t>(rank)) continue;
      append(result.rows, result.scales, result.weights);
      std::vector<float> sums(shape.hidden);
      for (const int owner : visited) {
        for (size_t i = 0; const uint32_t code : answer(owner))
          sums[i++] += ValueOf(shape.combine_dtype, code);
      }
      std::vector<uint32_t> codes(shape.hidden);
      for (size_t i = 0; i < codes.size(); ++i) codes[i] = CodeOf(shape.combine_dtype, sums[i]);
      AppendCodes(result.combined, shape.combine_dtype, codes);
    }
  }
  return result;
}

}  // namespace mori::testing
