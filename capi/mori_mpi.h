/* Makes a communicator from an MPI_Comm. All of the code is in this header, so that it is compiled
 * with your MPI, of version 3 or later, and the library needs no MPI. */
#ifndef MORI_MPI_H_
#define MORI_MPI_H_

#include <mori.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

/* Not for use: the state of mori_mpi_all_gather(). */
typedef struct mori_mpi_meeting {
  MPI_Comm comm;
  int rank;
  int size;
  double seconds;
} mori_mpi_meeting;

/* Not for use: the mori_all_gather_callback of mori_comm_from_mpi(), with a time limit. */
static inline int32_t mori_mpi_all_gather(void* user, const void* mine, void* all, int64_t bytes) {
  const mori_mpi_meeting* meeting = (const mori_mpi_meeting*)user;
  const size_t each = (size_t)bytes;
  const double end = MPI_Wtime() + meeting->seconds;
  char* buffer = (char*)malloc(each * (size_t)meeting->size);
  MPI_Request request = MPI_REQUEST_NULL;
  int done = 0;
  int code = MPI_ERR_NO_MEM;
  if (!buffer) return code;
  memcpy(buffer + each * (size_t)meeting->rank, mine, each);
  code = MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer, (int)bytes, MPI_BYTE,
                        meeting->comm, &request);
  while (code == MPI_SUCCESS && !done) {
    /* MPI cannot cancel a collective, and may still write to its buffer. */
    if (MPI_Wtime() > end) return MPI_ERR_PENDING;
    code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  }
  if (code == MPI_SUCCESS) memcpy(all, buffer, each * (size_t)meeting->size);
  free(buffer);
  return code;
}

/* Creates a communicator with the ranks of `mpi`, in the same order. It makes collective calls on
 * `mpi` from this thread, each of which may take the communicator's timeout. Once it has returned,
 * mori makes no MPI call. `options` may be null. The other names in mori_mpi.h are not for use.
 * [creates; thread-safe; collective; not capturable] */
static inline mori_status mori_comm_from_mpi(MPI_Comm mpi, const mori_comm_options* options,
                                             mori_comm** comm) {
  mori_mpi_meeting meeting = {mpi, 0, 0, 120.0};
  mori_job_info job = {sizeof(job), 0, 0, 0, 0, 0};
  int started = 0;
  int ended = 0;
  int between_groups = 1;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started && !ended && mpi != MPI_COMM_NULL) MPI_Comm_test_inter(mpi, &between_groups);
  /* If MPI is not running, or `mpi` is null or an intercommunicator, the size stays zero, which
   * mori_comm_from_callback() refuses. */
  if (!between_groups) {
    MPI_Comm_rank(mpi, &meeting.rank);
    MPI_Comm_size(mpi, &meeting.size);
  }
  if (mori_get_job_info(&job) == MORI_OK) meeting.seconds = (double)job.timeout_ms / 1000;
  if (options && options->struct_size >= sizeof(*options) && options->timeout_ms > 0)
    meeting.seconds = (double)options->timeout_ms / 1000;
  return mori_comm_from_callback(mori_mpi_all_gather, &meeting, meeting.rank, meeting.size, options,
                                 comm);
}

#endif /* MORI_MPI_H_ */
