// All-reduce and the other collectives. docs/collectives.md is their manual.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "mori/base/dtype.h"
#include "mori/base/reduce_op.h"
#include "mori/comm/communicator.h"
#include "mori/ops/collectives/collective_types.h"

namespace mori {
namespace collectives {
struct State;
}  // namespace collectives

// One sequence of collective calls: all ranks make the same ones in the same order, and each call
// must follow the last on the device, as it does on one stream. Not thread-safe. Other objects and
// MoE plans can run on other streams, if all of their blocks fit on the GPU together. By default,
// any two do.
//
// Buffers are any memory of the rank's device, at any alignment, and `count` is in elements. A call
// takes no device memory, does not wait for the GPU, and can be captured in a graph. When it is
// complete on its stream with no error, no peer uses its buffers any more. On the CPU it is
// complete when it returns.
//
// A call that is refused has done nothing, so peers go on waiting for it. Ranks that make different
// calls fail the communicator.
class Collectives {
 public:
  // Collective.
  static absl::StatusOr<Collectives> Create(Communicator& communicator,
                                            const CollectivesOptions& options = {});

  Collectives(Collectives&&) = default;
  Collectives& operator=(Collectives other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  // Waits for nothing: calls that are queued keep the workspace alive. Graphs do not.
  ~Collectives();

  // The options in effect: the blocks that the ranks agreed on, and the workspace that was taken.
  const CollectivesOptions& options() const;

  // `output` may be `input`. The dtype is a half type, float32, float64, int32 or int64.
  absl::Status AllReduce(const void* input, void* output, int64_t count, DType dtype, ReduceOp op,
                         StreamHandle stream = nullptr,
                         AllReduceAlgorithm algorithm = AllReduceAlgorithm::kAuto);
  // What kAuto stands for in an all-reduce of `bytes`.
  AllReduceAlgorithm AlgorithmFor(int64_t bytes) const;

  // The input has `count` elements for each rank, and rank r gets the reduction of all portions r.
  // `output` may be this rank's portion of `input`.
  absl::Status ReduceScatter(const void* input, void* output, int64_t count, DType dtype,
                             ReduceOp op, StreamHandle stream = nullptr);

  // The output has `count` elements from each rank. `input` may be this rank's portion of it.
  absl::Status AllGather(const void* input, void* output, int64_t count, DType dtype,
                         StreamHandle stream = nullptr);

  absl::Status Broadcast(void* data, int64_t count, DType dtype, int root,
                         StreamHandle stream = nullptr);

  // Both buffers have `count` elements for each rank, and must not overlap.
  absl::Status AllToAll(const void* input, void* output, int64_t count, DType dtype,
                        StreamHandle stream = nullptr);
  // What a rank sends to a peer must be as many elements as that peer receives from it.
  absl::Status AllToAllV(const void* input, const Portions& sent, void* output,
                         const Portions& received, DType dtype, StreamHandle stream = nullptr);

  // Later work on `stream` starts when every rank's earlier work on its own has ended.
  absl::Status Barrier(StreamHandle stream = nullptr);

 private:
  explicit Collectives(std::shared_ptr<collectives::State> state) : state_(std::move(state)) {}

  std::shared_ptr<collectives::State> state_;
};

}  // namespace mori
