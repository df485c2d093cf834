// The MoE round trip as a careful MPI program would make it, for the token layout on the CPU.
//
// A token goes to a rank once. It is packed and summed by mori's own SIMD loops, in buffers of the
// kind that mori is given. Tokens arrive where experts read them, and experts' rows are sent from
// where they lie.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "tools/benchmarks/harness.h"
#include "tools/benchmarks/moe_workload.h"
#include "tools/benchmarks/open_mpi.h"

namespace mori::bench {

class MpiMoe {
 public:
  static absl::Status CheckShape(const MoeOptions& shape, const MoeWire& wire);

  // `input` and `expert_output` are the workload's, and the sums go to `out`.
  MpiMoe(const OpenMpi& mpi, const MoePlan& plan, const MoeWorkload& workload, int rank, int ranks,
         const DispatchInput& input, const void* expert_output, char* out);

  absl::Status Prepare(Harness& harness);
  // With `bypass`, the rows that stay on their rank do not go through MPI.
  absl::Status RoundTrip(bool bypass);
  // Whether the last dispatch brought the right tokens, scales, weights and ids.
  bool HasReceived() const;

 private:
  // The number of rows for each rank, and where each rank's rows begin. Rows that bypass MPI count
  // as none.
  struct Counts {
    std::vector<int> rows;
    std::vector<int> first;
  };
  struct Buffers {
    int64_t row_bytes;
    char* packed;
    char* received;
  };

  absl::Status Route();
  absl::Status Dispatch();
  absl::Status Combine();

  const OpenMpi& mpi_;
  const MoeWorkload& workload_;
  MoeOptions shape_;
  int rank_;
  int bypassed_ = -1;  // this rank if its own rows bypass MPI, or -1
  DispatchInput input_;
  const char* expert_output_;
  char* out_;
  std::vector<int> owners_;  // the rank of each expert
  // One rank that a token goes to, and the token's row among the rows for that rank.
  struct Destination {
    int rank;
    int row;
  };
  std::vector<Destination> destinations_;
  std::vector<int> destination_counts_;
  Counts sent_;
  Counts received_;
  std::vector<Buffers> arrays_;  // in the order of MoeWorkload::Array
  char* returned_ = nullptr;
};

}  // namespace mori::bench
