// The options and arguments of a MoePlan. docs/moe.md is the guide.
#pragma once

#include <cstdint>
#include <optional>

#include "mori/base/dtype.h"
#include "mori/device/kernel.h"

namespace mori {

enum class MoeLayout : uint8_t {
  kToken,   // a token arrives once at each rank that serves any of its experts
  kExpert,  // a row for each used top-k slot, grouped by local expert
};

// All ranks give the same values, except for `blocks`. Zero picks a default.
struct MoeOptions {
  int num_experts = 0;
  int top_k = 0;           // 1 to 32
  int64_t max_tokens = 0;  // the most that one rank dispatches in one call

  // `hidden`, the dtypes and `scale_bytes` size the buffers, for rows as they arrive. A call may
  // use any width and dtype whose rows fit in as many bytes.
  int64_t hidden = 0;
  DType dtype{};
  DType combine_dtype{};    // by default `dtype`, or bfloat16 if that is no 16- or 32-bit float
  int64_t scale_bytes = 0;  // the size of one row's scales

  // Independent sets of buffers: one for each micro-batch in flight.
  int slots = 1;
  // The most thread blocks (on the CPU, threads) that a call uses.
  int blocks = 0;

  MoeLayout layout = MoeLayout::kToken;
  // The most experts that a placement gives one rank. By default, as many as an even share.
  int local_experts = 0;
  // The rows that a rank has room for, padding included. By default, the worst case.
  int64_t max_received = 0;
  // Whether calls can be split into a send and a receive. It costs an outbox of max_tokens rows.
  bool split = false;

  // In the expert layout, each expert's rows start at a multiple of `alignment`. They follow the
  // previous expert's rows, or with an `expert_capacity`, start that many rows after their start.
  int64_t alignment = 0;
  int64_t expert_capacity = 0;
  // Whether the rows that pad an expert's rows to the alignment are zeros, and not stale.
  bool zero_padding = false;
  // Whether the slots of a token that name the same expert share one row, whose weight is the sum
  // of theirs. Then no expert gets more rows than there are tokens.
  bool merge_repeats = false;
};

// A dense matrix on the communicator's device. `data` may be null if there are no rows.
template <class Data>
struct BasicRows {
  Data* data = nullptr;
  int64_t count = 0;
  int64_t hidden = 0;
  DType dtype{};
};
using Rows = BasicRows<const void>;
using MutableRows = BasicRows<void>;

// Device memory that the caller owns, aligned to 8 bytes. Dispatch fills it, and combine reads it.
struct Route {
  void* data = nullptr;
  int64_t bytes = 0;
};

// Device memory that the caller owns, aligned to 8 bytes, for MoePlan::WritePlacement().
struct Placement {
  void* data = nullptr;
  int64_t bytes = 0;
};

// Turns bfloat16 tokens into FP8 on their way, with a float32 scale for every 128 values.
struct Quantization {
  DType dtype{};  // kFloat8E4M3 or kFloat8E4M3Fnuz; by default, none
  bool power_of_two = false;
};

enum class ScaleLayout : uint8_t {
  kRowMajor,
  // [32-bit words of a row, rows]; with an expert capacity, one such matrix for each expert
  kColumnMajor,
};

// All ranks agree on everything here but the tokens and what goes with them, `id_dtype` and `load`.
struct DispatchInput {
  Rows tokens;
  // [tokens, top_k] global ids. A negative id is an unused slot.
  const void* expert_ids = nullptr;
  DType id_dtype{};  // kInt32 or kInt64
  // [tokens, top_k] router weights. If null, every weight is 1.
  const float* weights = nullptr;
  // [tokens, scale_bytes] scales, which travel as they are.
  const void* scales = nullptr;
  int64_t scale_bytes = 0;
  DType scale_dtype{};  // only for the ranks to compare; by default float32

  Quantization quantize;
  ScaleLayout scale_layout = ScaleLayout::kRowMajor;  // the layout of the scales that arrive

  // Without a placement, experts lie as MoePlan::ExpertsOf() says.
  Placement placement;
  // [num_experts] counters, each of which grows by the slots of `expert_ids` that name its expert.
  int64_t* load = nullptr;

  // Sends the tokens to the rows that the route was filled with, and leaves it as it is. Such a
  // call takes no ids, weights, placement or load, and only rows, scales and counts arrive.
  bool replay = false;

  // The rows for each expert in this call: at most the plan's `expert_capacity`, which is the
  // default. The rows then arrive at the start of the slot's arrays, as in a plan with this
  // capacity. A replay must give the capacity of its route's dispatch.
  int64_t expert_capacity = 0;
};

// The rows that a rank has received, on its device: by source rank and then by token, and in the
// expert layout, first by expert.
struct Received {
  int64_t capacity = 0;      // the rows that each array has room for
  int32_t* count = nullptr;  // where the rows end; in the expert layout, with their padding
  void* tokens = nullptr;
  void* scales = nullptr;
  // `expert_ids` and `weights` are [rows, top_k] in the token layout, and [rows] in the expert
  // layout. An id is -1 for an unused slot, and in every row that holds no token.
  int32_t* expert_ids = nullptr;
  float* weights = nullptr;
  int32_t* source_ranks = nullptr;
  int32_t* source_indices = nullptr;

  // Only the expert layout has `expert_counts` and `expert_offsets`.
  int32_t* expert_counts = nullptr;   // [local_experts]
  int32_t* expert_offsets = nullptr;  // [local_experts + 1]: their first rows, and then `count`
};

// The way back for the gradients of router weights.
struct WeightGradients {
  // The gradients for each row of expert output, shaped like Received::weights.
  const float* rows = nullptr;
  float* out = nullptr;  // [tokens, top_k]; zero for an unused slot
};

struct CombineOptions {
  // In the expert layout, combine multiplies each row by the weight that was dispatched with it.
  // With `unweighted` it uses no weights, and with `weights`, [tokens, top_k], it uses those.
  bool unweighted = false;
  const float* weights = nullptr;
  // All ranks give weight gradients, or none does.
  std::optional<WeightGradients> weight_gradients;
};

struct MoeCall {
  StreamHandle stream = nullptr;
  int slot = 0;
};

struct ExpertRange {
  int begin = 0;
  int end = 0;
};

}  // namespace mori
