// Mixture-of-experts dispatch and combine. docs/moe.md is the guide.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "mori/base/dtype.h"
#include "mori/comm/communicator.h"

namespace mori {

// All ranks give the same values, except for `blocks`.
struct MoeOptions {
  int num_experts = 0;
  int top_k = 0;           // 1 to 32
  int64_t max_tokens = 0;  // that one rank dispatches in one call

  // These size the buffers. A call may use any width and dtype whose rows fit in as many bytes.
  int64_t hidden = 0;
  DType dtype{};
  DType combine_dtype{};    // by default `dtype`, or bfloat16 if that is no 16- or 32-bit float
  int64_t scale_bytes = 0;  // for each row

  // Independent sets of buffers: one for each micro-batch in flight.
  int slots = 1;
  // The most thread blocks (on the CPU, threads) that a call uses. Zero picks a default.
  int blocks = 0;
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

struct DispatchInput {
  Rows tokens;
  // [tokens, top_k] global ids. A negative id is an unused slot.
  const void* expert_ids = nullptr;
  DType id_dtype{};  // kInt32 or kInt64
  // [tokens, top_k]. Without them, received weights read 1.
  const float* weights = nullptr;
  // [tokens, scale_bytes], which travel as they are.
  const void* scales = nullptr;
  int64_t scale_bytes = 0;
};

// The rows that a rank has received, on its device: dense, by source rank and then by token.
struct Received {
  int64_t capacity = 0;      // the rows that each array has room for
  int32_t* count = nullptr;  // how many are there
  void* tokens = nullptr;
  void* scales = nullptr;
  int32_t* expert_ids = nullptr;  // all of each token's; -1 for an unused slot and past the count
  float* weights = nullptr;
  int32_t* source_ranks = nullptr;
  int32_t* source_indices = nullptr;
};

struct MoeCall {
  StreamHandle stream = nullptr;
  int slot = 0;
};

struct ExpertRange {
  int begin = 0;
  int end = 0;
};

// The buffers of one MoE exchange. Any number of layers can share it.
//
// Dispatch and combine are collective: all ranks make the same calls on a slot, in the same order.
// Each slot needs one thread at a time, and its calls must be ordered on the device, as they are on
// one stream. They allocate nothing, do not synchronize, and can be captured in a graph.
//
// A bad argument is refused before anything is sent, and the call can be made again. Any other
// error is the communicator's. On a GPU it may show only later, in Communicator::Check().
class MoePlan {
 public:
  // Collective.
  static absl::StatusOr<MoePlan> Create(Communicator& communicator, const MoeOptions& options);

  // The device memory that each slot takes on each rank, before rounding up to a page.
  static absl::StatusOr<int64_t> SlotBytes(const MoeOptions& options, int ranks);

  MoePlan(MoePlan&&) = default;
  MoePlan& operator=(MoePlan other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  // Waits for nothing. Calls that are queued still run. But it cannot see a graph's replays, which
  // must have ended.
  ~MoePlan();

  // With the defaults filled in, and `blocks` lowered to what fits on the device.
  const MoeOptions& options() const;

  // The most rows that a rank can receive.
  int64_t capacity() const;

  // Experts lie in contiguous runs. If they do not divide evenly, the first ranks have one more.
  ExpertRange ExpertsOf(int rank) const;

  // The size of a route for `tokens` tokens.
  int64_t RouteBytes(int64_t tokens) const;

  // Sends each token once to each rank that has any of its experts.
  //
  // Returns views of the slot, which are valid until this rank's stream reaches the slot's next
  // dispatch. Its count and ids are read-only. With `out`, it also copies the rows to those of its
  // arrays that are not null, and returns `*out`.
  absl::StatusOr<Received> Dispatch(const DispatchInput& input, Route route,
                                    const MoeCall& call = {}, const Received* out = nullptr);

  // Room for capacity() rows of expert output, which combine reads with no copy. The stream may
  // write there at any time between this slot's calls. Null if there is no such slot.
  void* CombineBuffer(int slot = 0) const;

  // Sums, for each token of `route`, the rows that the ranks made for it, into `out`.
  //
  // Row i of `expert_output` answers received row i. It starts at CombineBuffer(), or is any other
  // device memory, which costs a copy and overwrites that buffer. It needs only the received rows.
  absl::Status Combine(Rows expert_output, Route route, MutableRows out, const MoeCall& call = {});

 private:
  struct State;
  explicit MoePlan(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

}  // namespace mori
