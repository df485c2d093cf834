// Open MPI as a benchmark's peer. It is opened at run time, so that `mori` needs no MPI to build.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "mori/base/dtype.h"

namespace mori::bench {

// All calls are collective over MPI_COMM_WORLD, and use host memory.
class OpenMpi {
 public:
  // Call it once, in a process that Open MPI's mpirun started.
  static absl::StatusOr<std::unique_ptr<OpenMpi>> Start();
  // Finalizes MPI. The destructor does not, because a rank that has failed must not wait for the
  // others.
  absl::Status Finish();

  const std::string& version() const { return version_; }

  static absl::Status CheckSummable(DType dtype);
  absl::Status Sum(const void* input, void* output, int64_t count, DType dtype) const;

  absl::Status AllToAll(const int* input, int* output) const;
  // The input or the output of AllToAllV(). Counts and offsets are in rows.
  struct Side {
    void* data;
    const int* counts;
    const int* offsets;
  };
  absl::Status AllToAllV(Side input, Side output, int64_t row_bytes) const;

 private:
  struct Symbols;

  std::shared_ptr<const Symbols> mpi_;
  std::string version_;
};

}  // namespace mori::bench
