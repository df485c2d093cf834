// The bootstrap over an MPI communicator. It is all in this header, so that it is compiled with the
// program's own MPI, of version 3 or later, and the library needs none.
#pragma once

#include <mpi.h>

#include <cstring>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "mori/base/deadline.h"
#include "mori/base/status.h"
#include "mori/bootstrap/bootstrap.h"

namespace mori {
namespace mpi_internal {

inline absl::Status Check(int code, const char* call) {
  if (code == MPI_SUCCESS) return absl::OkStatus();
  char text[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, text, &length);
  return absl::UnknownError(absl::StrCat(call, ": ", text));
}

class Mpi final : public Bootstrap {
 public:
  static absl::StatusOr<std::unique_ptr<Bootstrap>> Create(MPI_Comm comm, int rank, int size) {
    std::unique_ptr<Mpi> mpi(new Mpi(comm, rank, size));
    MORI_ASSIGN_OR_RETURN(
        mpi->callbacks_,
        CallbackBootstrap(rank, size,
                          [self = mpi.get()](const void* mine, void* all, size_t bytes) {
                            return self->GatherEqual(mine, all, bytes);
                          }));
    return mpi;
  }

 private:
  Mpi(MPI_Comm comm, int rank, int size) : Bootstrap(rank, size), comm_(comm) {}

  absl::StatusOr<std::vector<std::string>> Gather(absl::string_view bytes,
                                                  absl::Duration timeout) override {
    timeout_ = timeout;
    return callbacks_->AllGather(bytes, timeout);
  }

  absl::Status GatherEqual(const void* mine, void* all, size_t bytes) const {
    std::vector<char> buffer(bytes * size());
    std::memcpy(&buffer[bytes * rank()], mine, bytes);
    MPI_Request request = MPI_REQUEST_NULL;
    // NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it does not know MPI_Test.
    absl::Status status = Check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer.data(),
                                               static_cast<int>(bytes), MPI_BYTE, comm_, &request),
                                "MPI_Iallgather");
    const Deadline deadline(timeout_);
    for (int done = 0; status.ok(); std::this_thread::yield()) {
      status = Check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0 || !status.ok()) break;
      if (!deadline.passed()) continue;
      // MPI cannot cancel a collective, and may still write to its buffer.
      [[maybe_unused]] const auto* kept = new std::vector<char>(std::move(buffer));
      return absl::DeadlineExceededError(absl::StrCat(
          "not every rank of the MPI communicator came within ", absl::FormatDuration(timeout_)));
    }
    if (status.ok()) std::memcpy(all, buffer.data(), buffer.size());
    return status;
    // NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
  }

  MPI_Comm comm_;
  absl::Duration timeout_;
  std::unique_ptr<Bootstrap> callbacks_;
};

}  // namespace mpi_internal

// A bootstrap among the ranks of `comm`, in its order. Creating a communicator makes collective
// calls on `comm`, from the calling thread. After that, mori makes no MPI call.
inline absl::StatusOr<std::unique_ptr<Bootstrap>> MpiBootstrap(MPI_Comm comm) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0)
    return absl::FailedPreconditionError("MPI must be initialized, and not yet finalized");
  if (comm == MPI_COMM_NULL) return InvalidArgument("the MPI communicator is MPI_COMM_NULL");
  int between_groups = 0;
  MORI_RETURN_IF_ERROR(
      mpi_internal::Check(MPI_Comm_test_inter(comm, &between_groups), "MPI_Comm_test_inter"));
  if (between_groups != 0)
    return InvalidArgument(
        "the MPI communicator joins two groups: merge it with MPI_Intercomm_merge");
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Comm_size(comm, &size);
  return mpi_internal::Mpi::Create(comm, rank, size);
}

}  // namespace mori
