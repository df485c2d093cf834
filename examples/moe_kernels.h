// The model's own kernels: a router and the experts. Written against mori's worker interface, they
// run on the CPU and on both kinds of GPU. A real model would call its matrix library here.
#pragma once

#include <cstdint>

#include "mori/kernels/worker.h"

namespace example {

inline constexpr int kHidden = 256;
inline constexpr int kInner = 64;  // the width inside an expert
inline constexpr int kExperts = 32;
inline constexpr int kTopK = 4;

// Each worker has this much scratch memory.
inline constexpr int kScratchFloats = kInner + kExperts;

// Calls body(row, scratch) for each row below `rows`, sharing them among all workers.
template <mori::Worker W, class Body>
MORI_DEVICE void ForEachRow(W& worker, int64_t rows, Body body) {
  float* scratch = reinterpret_cast<float*>(worker.scratch()) + worker.index() * kScratchFloats;
  const int workers = worker.blocks() * worker.workers_per_block();
  for (int64_t row = worker.index() * worker.blocks() + worker.block(); row < rows;
       row += workers) {
    body(row, scratch);
  }
}

// Sums in eight chains, which a CPU can run side by side.
MORI_DEVICE float Dot(const float* a, const float* b, int size) {
  float sums[8] = {};
  for (int i = 0; i < size; i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += a[i + j] * b[i + j];
  }
  return (sums[0] + sums[1] + sums[2] + sums[3]) + (sums[4] + sums[5] + sums[6] + sums[7]);
}

// e^x for x <= 0, as (1 + x / 2^30)^(2^30): kernels that build for any device have no math library.
MORI_DEVICE float Exp(float x) {
  double excess = x / 0x1p30;
  for (int i = 0; i < 30; ++i) excess *= 2 + excess;
  return static_cast<float>(1 + excess);
}

// Picks each token's best experts, and weighs them by a softmax over their scores.
struct RouterKernel {
  struct Args {
    const float* tokens;  // [count, kHidden]
    const float* gate;    // [kExperts, kHidden]
    int64_t count;
    int32_t* expert_ids;  // [count, kTopK]
    float* weights;
  };
  static constexpr char kName[] = "example_router";

  template <mori::Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    ForEachRow(worker, args.count, [&](int64_t token, float* scores) {
      int32_t* ids = args.expert_ids + token * kTopK;
      worker.ForEach(int64_t{kExperts}, [&](int64_t expert) {
        scores[expert] = Dot(args.tokens + token * kHidden, args.gate + expert * kHidden, kHidden);
      });
      worker.ForEach(kExperts, [&](int expert) {
        int better = 0;
        for (int other = 0; other < kExperts; ++other) {
          if (scores[other] > scores[expert] || (scores[other] == scores[expert] && other < expert))
            ++better;
        }
        if (better < kTopK) ids[better] = expert;
      });
      worker.ForEach(kTopK, [&](int k) {
        float total = 0;
        for (int i = 0; i < kTopK; ++i) total += Exp(scores[ids[i]] - scores[ids[0]]);
        args.weights[token * kTopK + k] = Exp(scores[ids[k]] - scores[ids[0]]) / total;
      });
    });
  }
};

// For each received token, the weighted sum of this rank's experts: down(relu(up(x))).
struct ExpertsKernel {
  struct Args {
    const int32_t* count;  // read on the device, so the host never waits for it
    const float* tokens;
    const int32_t* expert_ids;
    const float* weights;
    int first_expert;
    int end_expert;
    const float* up;    // [local experts, kInner, kHidden]
    const float* down;  // [local experts, kHidden, kInner]
    float* out;
  };
  static constexpr char kName[] = "example_experts";

  template <mori::Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    ForEachRow(worker, *args.count, [&](int64_t row, float* inner) {
      float* out = args.out + row * kHidden;
      worker.ForEach(kHidden, [&](int i) { out[i] = 0; });
      for (int64_t slot = row * kTopK; slot < (row + 1) * kTopK; ++slot) {
        const int expert = args.expert_ids[slot];
        if (expert < args.first_expert || expert >= args.end_expert) continue;
        const int64_t offset = int64_t{expert - args.first_expert} * kHidden * kInner;
        worker.ForEach(int64_t{kInner}, [&](int64_t i) {
          inner[i] = mori::Max(
              0.0F, Dot(args.up + offset + i * kHidden, args.tokens + row * kHidden, kHidden));
        });
        worker.ForEach(int64_t{kHidden}, [&](int64_t i) {
          out[i] += args.weights[slot] * Dot(args.down + offset + i * kInner, inner, kInner);
        });
      }
    });
  }
};

}  // namespace example
