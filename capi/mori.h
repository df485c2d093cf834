/* mori's C interface, which is its only stable binary one. docs/c.md is the guide.
 *
 * - A call that can fail returns a status. A failed call leaves mori_error_message() for its
 *   thread, and has not written its results. A bad argument is refused before anything is sent, so
 *   the call can be made again. What fails later, on a device or on another rank, is the
 *   communicator's error.
 * - Set `struct_size` to the size of a struct that has one, and what you do not need to zero. Such
 *   structs grow only at the end. A shorter struct gets the defaults for what it lacks, and a
 *   longer one is taken if all the fields that this library does not know are zero.
 * - Memory comes with its size in bytes, and may be null if that is zero.
 * - A stream is a CUstream, a cudaStream_t or a hipStream_t, and null is the default one. The CPU
 *   ignores streams: its calls are complete when they return.
 * - Handles can be destroyed in any order, but not while a call uses them. Destroying null does
 *   nothing.
 * - A forked child can destroy, close or deregister what it has inherited, which does nothing. Its
 *   other calls on those handles fail.
 *
 * The last line of a function's comment says, in this order:
 *
 * - `borrows`: The call keeps no pointer that it is given. Work that it puts on a stream uses the
 *   call's buffers until that work has run.
 * - `creates`: The call borrows its arguments, and its result is the caller's to release.
 * - `releases`: The call frees its last argument.
 * - `lends`: The call's result belongs to the library, or to the handle.
 * - `keeps`: The call holds on to a pointer, for as long as its comment says.
 * - `thread-safe`: Any threads can call at once.
 * - `one thread`: A call is refused while another such call is under way on the handle, or for MoE
 *   on the slot.
 * - `local`: No other rank takes part.
 * - `collective`: All ranks make the same such calls, in the same order.
 * - `capturable`: The call can be captured in a graph. Other calls are "not capturable".
 */
#ifndef MORI_H_
#define MORI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions and errors ---- */

/* The release that this header belongs to. */
#define MORI_VERSION "1.0.0"

/* The result of a call: MORI_OK, or one of the MORI_ERROR_... codes. */
typedef int32_t mori_status;
/* The call has succeeded. */
#define MORI_OK 0
/* An argument is bad, or the ranks' arguments disagree. */
#define MORI_ERROR_INVALID_ARGUMENT 1
/* A rank or a peer was late. */
#define MORI_ERROR_TIMEOUT 2
/* A rank or a peer has died, or has closed its communicator or agent. */
#define MORI_ERROR_PEER_LOST 3
/* A communicator or an endpoint was aborted, or a transfer was cancelled. */
#define MORI_ERROR_ABORTED 4
/* A resource has run out, such as memory or the rows of a MoE plan. */
#define MORI_ERROR_RESOURCE_EXHAUSTED 5
/* The call cannot be made in this state: there is no such GPU, the communicator is closed, or the
 * handle is busy. */
#define MORI_ERROR_FAILED_PRECONDITION 6
/* Access was refused, as for a wrong token or a region that is read-only or deregistered. */
#define MORI_ERROR_PERMISSION_DENIED 7
/* The thread's mori_interrupt_check has ended a wait. */
#define MORI_ERROR_INTERRUPTED 8
/* A failure that has no other code. Treat a code that you do not know as MORI_ERROR_SYSTEM. */
#define MORI_ERROR_SYSTEM 9
/* mori, the hardware or its driver cannot do what was asked. */
#define MORI_ERROR_UNSUPPORTED 10

/* Returns the MORI_VERSION of the library that is loaded.
 * [lends; thread-safe; local; not capturable] */
const char* mori_version(void);

/* Returns what went wrong in this thread's last failed call. The string is valid until this
 * thread's next failed call.
 * [lends; thread-safe; local; not capturable] */
const char* mori_error_message(void);

/* Returns the rank that this thread's last failed call blames, or -1 for none.
 * [borrows; thread-safe; local; not capturable] */
int32_t mori_error_rank(void);

/* A callback for mori_set_interrupt_check(). It returns zero to let a wait go on, and any other
 * value to interrupt the wait. */
typedef int32_t (*mori_interrupt_check)(void* user);

/* Makes this thread call `check(user)` about every 50 ms while it waits for other ranks. An answer
 * other than zero aborts the waiting call's communicator, and that call fails with
 * MORI_ERROR_INTERRUPTED. Both pointers are kept until the thread sets others. A null `check` turns
 * the checks off.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_set_interrupt_check(mori_interrupt_check check, void* user);

/* ---- The log ---- */

/* How much is logged: one of MORI_LOG_... Each level includes those before it. */
typedef int32_t mori_log_level;
#define MORI_LOG_DEFAULT 0 /* What MORI_LOG says, or else MORI_LOG_WARNING. */
#define MORI_LOG_OFF 1     /* Nothing. */
#define MORI_LOG_WARNING 2 /* What makes a program slow, or is likely a mistake. */
#define MORI_LOG_INFO 3    /* Also what mori has chosen: devices, links and algorithms. */

/* One line of the log. Its strings are UTF-8 without control characters. */
typedef struct mori_log_record {
  uint64_t struct_size; /* The size of this struct in the library, which sets it. */
  int64_t time_ns;      /* When the line was logged, since the start of 1970 in UTC. */
  mori_log_level level; /* MORI_LOG_WARNING or MORI_LOG_INFO. */
  int32_t rank;         /* The rank that the line is about, or -1 if that is not known. */
  const char* device;   /* The device that it is about, such as "cuda:3", or else empty. */
  const char* message;  /* What has happened. */
  const char* line; /* All of these with the host and the process, as standard error gets them. */
} mori_log_record;

/* A callback for mori_set_log_callback(). The record and its strings are valid during the call. It
 * runs on any thread, one call at a time, and often under mori's locks. So it must return soon, and
 * must not call mori or wait for a thread that does. */
typedef void (*mori_log_callback)(void* user, const mori_log_record* record);

/* Gives the process's log, up to `level`, to `callback(user, record)`. A null `callback` sends it
 * to standard error. Both pointers are kept until the next such call, and when that returns they
 * are no longer in use. A forked child starts without a callback.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_set_log_callback(mori_log_callback callback, void* user, mori_log_level level);

/* ---- Memory and element types ---- */

/* Memory that a call may write, with its size. */
typedef struct mori_buffer {
  void* data;    /* The first byte. It may be null if `bytes` is zero. */
  int64_t bytes; /* The size of the memory in bytes. */
} mori_buffer;

/* Memory that is only read, with its size. */
typedef struct mori_const_buffer {
  const void* data; /* The first byte. It may be null if `bytes` is zero. */
  int64_t bytes;    /* The size of the memory in bytes. */
} mori_const_buffer;

/* An element type: a constant such as MORI_FLOAT32, or a result of mori_opaque_dtype(). */
typedef int32_t mori_dtype;
#define MORI_FLOAT32 1         /* IEEE single precision. */
#define MORI_FLOAT16 2         /* IEEE half precision. */
#define MORI_BFLOAT16 3        /* bfloat16: the upper half of a float32. */
#define MORI_FLOAT8_E4M3FN 4   /* FP8 e4m3, as NVIDIA's GPUs and gfx950 have it. */
#define MORI_FLOAT8_E4M3FNUZ 5 /* FP8 e4m3, as gfx942 has it. */
#define MORI_FLOAT8_E5M2 6     /* FP8 e5m2. */
#define MORI_INT32 7           /* A signed 32-bit integer. */
#define MORI_INT64 8           /* A signed 64-bit integer. */
#define MORI_UINT8 9    /* An unsigned byte. It also serves for the bytes of any other type. */
#define MORI_FLOAT64 10 /* IEEE double precision. */

/* Gives a dtype for moving the bytes of a type that has no constant here, such as "int8". Unlike
 * with MORI_UINT8, ranks that name different types get an error. Dispatch and the collectives that
 * do not reduce take such a dtype.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_opaque_dtype(const char* name, mori_dtype* dtype);

/* Gives the dtype that has a name such as "bfloat16" or "BF16".
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_dtype_parse(const char* name, mori_dtype* dtype);

/* Gives the name that NumPy and PyTorch have for `dtype`.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_dtype_name(mori_dtype dtype, const char** name);

/* ---- Devices ---- */

/* The CPU or one GPU. A device lives as long as the process, and is never destroyed. */
typedef struct mori_device mori_device;

/* What sort of processor a device is: one of MORI_DEVICE_... */
typedef int32_t mori_device_kind;
#define MORI_DEVICE_CPU 1  /* The host's CPU. */
#define MORI_DEVICE_CUDA 2 /* An NVIDIA GPU. */
#define MORI_DEVICE_HIP 3  /* An AMD GPU. */

/* The description of a device, which mori_device_get_info() fills. */
typedef struct mori_device_info {
  uint64_t struct_size;  /* Set it to the size of this struct. */
  mori_device_kind kind; /* Whether the device is the CPU, an NVIDIA GPU or an AMD GPU. */
  int32_t ordinal;       /* The device's number among those of its kind. */
  int64_t memory_bytes;  /* All of the device's memory, used or not. */
  const char* name;      /* The name that mori_device_open() takes, such as "cuda:0". */
  const char* model;     /* The product's name, such as "NVIDIA H100 80GB HBM3". */
} mori_device_info;

/* Gives the number of devices of a kind. Where there is none, the call fails and the error says
 * why.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_device_count(mori_device_kind kind, int32_t* count);

/* Opens a device. `name` is "cpu", "cuda:N" or "hip:N", or just "cuda" or "hip". That is the GPU
 * that the program has chosen on this thread, or else the local rank's, which becomes current.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_device_open(const char* name, mori_device** device);

/* Fills `info` with the description of a device.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_device_get_info(mori_device* device, mori_device_info* info);

/* Allocates memory on `device`, aligned to 256 bytes and not cleared. Zero bytes give null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_allocate(mori_device* device, int64_t bytes, void** data);

/* Frees memory from mori_allocate(). On a GPU, the call waits for all running kernels.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_free(mori_device* device, void* data);

/* Queues a copy on `stream` between two buffers of one size, each on the host or on `device`.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_copy(mori_device* device, mori_buffer to, mori_const_buffer from, void* stream);

/* Creates a stream that does not wait for the default stream. On the CPU, the result may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_stream_create(mori_device* device, void** stream);

/* Destroys a stream from mori_stream_create(). Work that is queued on the stream still runs.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_stream_destroy(mori_device* device, void* stream);

/* Gives 1 if a graph is recording the calls that this thread puts on the stream, and otherwise 0.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_stream_is_capturing(mori_device* device, void* stream, int32_t* capturing);

/* Gives 1 if all work on the stream has ended and no graph is recording the stream, and otherwise
 * 0. The call waits for nothing, and unlike the vendors' query, breaks no graph capture.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_stream_is_idle(mori_device* device, void* stream, int32_t* idle);

/* Waits for the work on a stream. To learn whether that work's results are good, use
 * mori_comm_synchronize() instead.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_synchronize(mori_device* device, void* stream);

/* Calls that mori_graph_capture() has recorded, which can be launched any number of times. */
typedef struct mori_graph mori_graph;
/* A callback for mori_graph_capture(). It makes the calls to record, and returns MORI_OK or its
 * failure. */
typedef mori_status (*mori_enqueue)(void* user);

/* Records the calls that `enqueue(user)` makes on `stream` as a graph, without running them. If
 * `enqueue` fails, the capture passes that failure on. The recorded calls' buffers must outlive the
 * graph's launches. Once the plan, collectives or SHMEM handle of a recorded call is destroyed, a
 * launch is refused.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_graph_capture(mori_device* device, void* stream, mori_enqueue enqueue, void* user,
                               mori_graph** graph);

/* Queues a graph's calls on `stream`. A launch counts as making those calls, also for their rules
 * on threads and order.
 * [borrows; one thread; local; not capturable] */
mori_status mori_graph_launch(mori_graph* graph, void* stream);

/* Destroys a graph.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_graph_destroy(mori_graph* graph);

/* ---- Communicators ---- */

/* A communicator: ranks that share symmetric memory and one error. The first failure on any rank
 * becomes that error for good, and reaches all ranks. */
typedef struct mori_comm mori_comm;

/* How a communicator is made. */
typedef struct mori_comm_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  mori_device* device;  /* This rank's device. By default the CPU. */
  /* The longest that any one wait for a peer lasts. By default MORI_TIMEOUT, or else 120 s. */
  int64_t timeout_ms;
} mori_comm_options;

/* This process's place in its job, which mori_get_job_info() fills. */
typedef struct mori_job_info {
  uint64_t struct_size; /* Set it to the size of this struct. */
  int32_t rank;         /* This process's rank in the job. */
  int32_t size;         /* The number of ranks in the job. */
  int32_t local_rank;   /* This process's rank on its machine, for choosing a GPU. */
  int32_t reserved;     /* Not used. */
  /* A communicator's default timeout, for your own waits before the communicator is made. */
  int64_t timeout_ms;
} mori_job_info;

/* Fills `info` with what the launcher has told this process: `mori run`, mpirun, srun or torchrun.
 * Without a launcher, the job is a single rank.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_get_job_info(mori_job_info* info);

/* Creates a communicator among the ranks of the job that mori_get_job_info() describes. `options`
 * may be null.
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_env(const mori_comm_options* options, mori_comm** comm);

/* The room that an id from mori_unique_id() needs. */
#define MORI_UNIQUE_ID_BYTES 256

/* Starts a rendezvous for mori_comm_from_id(), and writes its id to `id`, which has room for
 * `bytes` bytes. The id is a string that fits in MORI_UNIQUE_ID_BYTES, and is a secret. The
 * rendezvous serves once. This process need not be a rank, but must live until the ranks have met.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_unique_id(char* id, int64_t bytes);

/* Creates a communicator among the `size` ranks that give the same `id` from mori_unique_id(). The
 * ranks can be processes, threads or both. `options` may be null.
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_id(const char* id, int32_t rank, int32_t size,
                              const mori_comm_options* options, mori_comm** comm);

/* A callback for mori_comm_from_callback(). It fills `all` with the `bytes` bytes at each rank's
 * `mine`, in the order of ranks, and returns zero for success. mori cannot interrupt the callback,
 * so it should have a time limit of its own. */
typedef int32_t (*mori_all_gather_callback)(void* user, const void* mine, void* all, int64_t bytes);

/* Creates a communicator among ranks that have an all-gather of their own. It calls `all_gather` a
 * few times, on this thread. `options` may be null. For MPI, mori_mpi.h has mori_comm_from_mpi().
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_callback(mori_all_gather_callback all_gather, void* user, int32_t rank,
                                    int32_t size, const mori_comm_options* options,
                                    mori_comm** comm);

/* Splits a communicator. Ranks with the same `color` get a communicator among them in `part`,
 * ordered by `key` and then by rank. A rank with a negative color gets null.
 * [creates; one thread; collective; not capturable] */
mori_status mori_comm_split(mori_comm* comm, int32_t color, int32_t key, mori_comm** part);

/* After a failure, makes a communicator of the ranks that call this, in their old order. It writes
 * each new rank's old rank to `old_ranks`, whose `length` is at least the old size. A communicator
 * can be shrunk only once, but the call can be repeated after MORI_ERROR_RESOURCE_EXHAUSTED, which
 * all of the calling ranks get.
 * [creates; one thread; collective; not capturable] */
mori_status mori_comm_shrink(mori_comm* comm, int32_t* old_ranks, int64_t length,
                             mori_comm** smaller);

/* Destroys this rank's communicator. Kernels that have not finished give up, so synchronize first.
 * A process may also end without destroying its communicator, once its last call on that has run.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_comm_destroy(mori_comm* comm);

/* Gives this rank's number in the communicator, from zero.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_rank(mori_comm* comm, int32_t* rank);

/* Gives the number of ranks in the communicator.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_size(mori_comm* comm, int32_t* size);

/* Gives this rank's device.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_comm_device(mori_comm* comm, mori_device** device);

/* Returns the communicator's error, or MORI_OK, and waits for nothing. After a second without a
 * call, it also reports a rank that has ended without closing, even if no call has missed that
 * rank.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_check(mori_comm* comm);

/* Waits for the work on a stream, and returns any error of that work. MORI_OK means that the work's
 * results are good.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_synchronize(mori_comm* comm, void* stream);

/* Blocks this thread until every rank's host has called. It waits for no stream.
 * [borrows; one thread; collective; not capturable] */
mori_status mori_comm_host_barrier(mori_comm* comm);

/* Fails the communicator on all ranks.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_abort(mori_comm* comm);

/* Sets how long any one wait for a peer lasts. The new timeout also applies to kernels that are
 * running, and to graphs.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_set_timeout(mori_comm* comm, int64_t timeout_ms);

/* What a communicator or an agent has counted for one peer. docs/diagnosis.md says what counts. */
typedef struct mori_counters {
  uint64_t struct_size;  /* Set it to the size of this struct. */
  int64_t operations;    /* The number of calls or transfers. */
  int64_t bytes;         /* The bytes of payload. */
  int64_t network_bytes; /* The bytes that went by TCP or RDMA. */
  int64_t retries;       /* How often a send was repeated, for a full link or a failed rail. */
  int64_t wait_ns;       /* The nanoseconds spent waiting for the peer. */
} mori_counters;

/* Fills `counters` with what this rank has counted for the rank `peer`, also after a failure. The
 * call does not synchronize, so the counts may lack calls that are still on a stream.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_counters(mori_comm* comm, int32_t peer, mori_counters* counters);

/* ---- Symmetric memory ---- */

/* Symmetric memory: a part of one size on every rank, which every rank can reach. */
typedef struct mori_symmetric mori_symmetric;

/* Allocates `bytes` of symmetric memory on every rank. The memory reads as zeros.
 * [creates; one thread; collective; not capturable] */
mori_status mori_symmetric_allocate(mori_comm* comm, int64_t bytes, mori_symmetric** memory);

/* Makes `buffer`, any slice of your memory on the rank's device, symmetric. Keep the buffer until
 * mori_symmetric_free() has succeeded, or every rank has destroyed its handles or ended.
 * [keeps; one thread; collective; not capturable] */
mori_status mori_symmetric_register(mori_comm* comm, mori_buffer buffer, mori_symmetric** memory);

/* Gives another handle to the same symmetric memory. An allocation lives while any of its handles
 * does.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_symmetric_clone(mori_symmetric* memory, mori_symmetric** clone);

/* Destroys a handle to symmetric memory when all ranks have called. All ranks' kernels must be done
 * with the memory, and registered memory must have no other handle. If the call fails, the handle
 * is still yours.
 * [releases; one thread; collective; not capturable] */
mori_status mori_symmetric_free(mori_comm* comm, mori_symmetric* memory);

/* Destroys a handle to symmetric memory without waiting for other ranks. Peers keep what they have
 * mapped of an allocation.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_symmetric_destroy(mori_symmetric* memory);

/* Gives this rank's part of symmetric memory.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_local(mori_symmetric* memory, mori_buffer* part);

/* Gives the part of symmetric memory that `rank` has, at an address on this rank's device. `part`
 * is empty if that rank's memory is not mapped here.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_peer(mori_symmetric* memory, int32_t rank, mori_buffer* part);

/* ---- Collectives ---- */

/* One sequence of collective calls, each of which must follow the last on the device, as on one
 * stream. The calls' buffers are on the rank's device, and overlap only as a call's comment
 * allows. */
typedef struct mori_collectives mori_collectives;

/* How a mori_collectives is made. */
typedef struct mori_collectives_options {
  uint64_t struct_size;    /* Set it to the size of this struct. */
  int64_t blocks;          /* The most thread blocks that a call uses, or threads on the CPU. */
  int64_t workspace_bytes; /* The most symmetric memory to take on each rank. By default 32 MiB. */
} mori_collectives_options;

/* How a reduction combines the ranks' elements: MORI_SUM, MORI_PROD, MORI_MIN, MORI_MAX or
 * MORI_AVG. */
typedef int32_t mori_reduce_op;
#define MORI_SUM 1  /* The sum of the ranks' elements. */
#define MORI_PROD 2 /* The product of the ranks' elements. */
#define MORI_MIN 3  /* The least of the ranks' elements. */
#define MORI_MAX 4  /* The greatest of the ranks' elements. */
#define MORI_AVG 5  /* The sum of the ranks' elements, divided by the number of ranks. */

/* How an all-reduce is done: one of MORI_ALGORITHM_... */
typedef int32_t mori_algorithm;
/* mori chooses by the size. mori_collectives_algorithm_for() tells its choice. */
#define MORI_ALGORITHM_AUTO 0
/* Every rank reduces all of every input. */
#define MORI_ALGORITHM_ONE_SHOT 1
/* Each rank reduces one slice, and hands that to all. */
#define MORI_ALGORITHM_TWO_SHOT 2
/* Slices pass between neighbours in a ring. */
#define MORI_ALGORITHM_RING 3
/* Ranks exchange in pairs, at doubling distances. */
#define MORI_ALGORITHM_RECURSIVE_DOUBLING 4

/* Where each rank's elements lie in a buffer of mori_all_to_all_v(). The arrays are on the host. */
typedef struct mori_portions {
  const int64_t* counts;  /* The number of elements in each rank's portion. */
  const int64_t* offsets; /* Each portion's first element, or null if portions follow each other. */
  int64_t length;         /* The length of each array, which is the number of ranks. */
} mori_portions;

/* Creates a sequence of collective calls among the ranks of `comm`. `options` may be null.
 * [creates; one thread; collective; not capturable] */
mori_status mori_collectives_create(mori_comm* comm, const mori_collectives_options* options,
                                    mori_collectives** collectives);

/* Destroys a sequence of collective calls. Calls that are queued still run. Launches of graphs that
 * have its calls must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_collectives_destroy(mori_collectives* collectives);

/* Fills `options` with the blocks that the ranks agreed on, and the workspace that was taken.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_collectives_get_options(mori_collectives* collectives,
                                         mori_collectives_options* options);

/* Gives the algorithm that MORI_ALGORITHM_AUTO stands for in an all-reduce of `bytes`.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_collectives_algorithm_for(mori_collectives* collectives, int64_t bytes,
                                           mori_algorithm* algorithm);

/* Gives every rank the reduction of all ranks' inputs. `output` has the size of `input`, and may be
 * `input`. The dtype is float16, bfloat16, float32, float64, int32 or int64.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_reduce(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                            mori_algorithm algorithm, void* stream);

/* Gives each rank the reduction of its portion of all ranks' inputs. `input` has an equal portion
 * for each rank, and `output` may be this rank's portion of `input`.
 * [borrows; one thread; collective; capturable] */
mori_status mori_reduce_scatter(mori_collectives* collectives, mori_const_buffer input,
                                mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                                void* stream);

/* Gives every rank all ranks' inputs. `output` has a portion from each rank, in the order of ranks,
 * and `input` may be this rank's portion of `output`.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_gather(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream);

/* Copies the `data` of the rank `root` to every other rank's `data`.
 * [borrows; one thread; collective; capturable] */
mori_status mori_broadcast(mori_collectives* collectives, mori_buffer data, mori_dtype dtype,
                           int32_t root, void* stream);

/* Sends each rank its portion of `input`, and receives a portion from each rank in `output`. Both
 * buffers have an equal portion for each rank.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_to_all(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream);

/* Does an all-to-all with portions of any size: `sent` describes `input`, and `received` describes
 * `output`. A rank sends a peer as many elements as that peer receives from it.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_to_all_v(mori_collectives* collectives, mori_const_buffer input,
                              mori_portions sent, mori_buffer output, mori_portions received,
                              mori_dtype dtype, void* stream);

/* Queues a barrier: later work on `stream` starts when every rank's earlier work on its own stream
 * has ended.
 * [borrows; one thread; collective; capturable] */
mori_status mori_barrier(mori_collectives* collectives, void* stream);

/* ---- Mixture of experts: see docs/moe.md ---- */

/* A plan: the buffers of a MoE exchange, which any number of layers can share. A plan has one or
 * more slots, which are independent sets of buffers. A slot's calls must follow each other on the
 * device, as on one stream. The calls' buffers are on the rank's device. */
typedef struct mori_moe mori_moe;

/* How a dispatch arranges the rows that it delivers: one of MORI_MOE_LAYOUT_... */
typedef int32_t mori_moe_layout;
/* The token layout: a token arrives once at each rank that has any of its experts. */
#define MORI_MOE_LAYOUT_TOKEN 1
/* The expert layout: a row arrives for each used top-k slot, grouped by local expert. */
#define MORI_MOE_LAYOUT_EXPERT 2

/* A plan's flag: each dispatch and combine can be made as a send and a receive. */
#define MORI_MOE_SPLIT 1
/* A plan's flag: the rows that pad an expert's rows to the alignment are zeros, and not stale. */
#define MORI_MOE_ZERO_PADDING 2
/* A plan's flag: in the expert layout, a token's top-k slots that name the same expert share one
 * row. */
#define MORI_MOE_MERGE_REPEATS 4

/* How a MoE plan is made. All ranks give the same options, except for `blocks`. `num_experts`,
 * `top_k`, `max_tokens`, `hidden` and `dtype` have no default. */
typedef struct mori_moe_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  int32_t num_experts;  /* The number of experts on all ranks together. */
  int32_t top_k;        /* The most experts that one token names. */
  int64_t max_tokens;   /* The most tokens that one rank dispatches in one call. */
  /* The elements of a row as it arrives. A call may use any width and dtype whose rows fit in as
   * many bytes. */
  int64_t hidden;
  mori_dtype dtype; /* The element type of rows as they arrive. */
  /* The element type of the rows that a combine returns. By default `dtype`, or bfloat16 if `dtype`
   * is no 16- or 32-bit float. */
  mori_dtype combine_dtype;
  int64_t scale_bytes;    /* The bytes of scales beside each row. */
  int32_t slots;          /* The number of independent sets of buffers. By default one. */
  int32_t blocks;         /* The most thread blocks that a call uses, or threads on the CPU. */
  mori_moe_layout layout; /* How received rows are arranged. By default the token layout. */
  /* The most experts that a placement gives a rank. By default an even share. */
  int32_t local_experts;
  int64_t max_received; /* The rows that a rank has room for. By default the worst case. */
  /* In the expert layout, each expert's first row is a multiple of this number. */
  int64_t alignment;
  int64_t expert_capacity; /* In the expert layout, a fixed number of rows for each expert. */
  uint64_t flags; /* Any of MORI_MOE_SPLIT, MORI_MOE_ZERO_PADDING and MORI_MOE_MERGE_REPEATS. */
} mori_moe_options;

/* The rows that a rank has received in a dispatch. They are ordered by source rank and token, and
 * in the expert layout first by expert. A row has one id and one weight in the expert layout, and
 * top_k of each in the token layout. */
typedef struct mori_moe_received {
  uint64_t struct_size; /* Set it to the size of this struct. */
  int64_t capacity;     /* The rows that each array has room for. */
  mori_buffer count;    /* One int32: where the rows end, padding included. */
  mori_buffer tokens;   /* The rows, of the width that the dispatch gave, with no gaps. */
  mori_buffer scales;   /* The rows' scales, of the width that the dispatch gave, with no gaps. */
  /* The rows' global expert ids, as int32. An id is -1 for an unused top-k slot, and in a row that
   * holds no token. */
  mori_buffer expert_ids;
  mori_buffer weights;        /* The rows' routing weights, as float32. */
  mori_buffer source_ranks;   /* The rank that each row came from, as int32. */
  mori_buffer source_indices; /* Each row's index among its source rank's tokens, as int32. */
  /* In the expert layout, int32 [local_experts]: each local expert's rows, without padding. */
  mori_buffer expert_counts;
  /* In the expert layout, int32 [local_experts + 1]: each local expert's first row, and then the
   * count. */
  mori_buffer expert_offsets;
} mori_moe_received;

/* A dispatch's flag: follow a `route` that is already filled, and take no ids, weights or
 * placement. */
#define MORI_DISPATCH_REPLAY 1
/* A dispatch's flag: round the scales that `quantize` makes up to a power of two. */
#define MORI_DISPATCH_POWER_OF_TWO 2
/* A dispatch's flag: scales arrive column-major, as [32-bit words of a row, rows]. */
#define MORI_DISPATCH_COLUMN_SCALES 4

/* The arguments of a dispatch. A rank with no tokens gives empty buffers for its tokens' arrays,
 * and all else as the other ranks do. */
typedef struct mori_dispatch_args {
  uint64_t struct_size;     /* Set it to the size of this struct. */
  mori_const_buffer tokens; /* The rows to send: [tokens, hidden]. */
  int64_t hidden;           /* The elements of a row. By default the plan's `hidden`. */
  /* The element type of `tokens`. By default the plan's `dtype`, or with `quantize`, bfloat16. */
  mori_dtype dtype;
  mori_dtype id_dtype; /* The element type of `expert_ids`: MORI_INT32 or MORI_INT64. */
  /* Each token's experts: [tokens, top_k] global ids. A negative id is an unused top-k slot. */
  mori_const_buffer expert_ids;
  mori_const_buffer weights; /* The routing weights: float32 [tokens, top_k]. By default all 1. */
  /* Memory that the dispatch fills with all that a combine needs. It has the size that
   * mori_moe_route_bytes() gives, and is aligned to 8 bytes. */
  mori_buffer route;
  /* The tokens' scales, which travel as they are: [tokens, scale_bytes]. */
  mori_const_buffer scales;
  int64_t scale_bytes; /* The bytes of `scales` for each token. */
  /* Which rank has which experts, from mori_moe_write_placement(). By default, as
   * mori_moe_experts_of() says. */
  mori_const_buffer placement;
  /* Optional counters, int64 [num_experts]. Each grows by the number of this rank's top-k slots
   * that name its expert. */
  mori_buffer load;
  /* An FP8 e4m3 type to quantize the tokens to, with a float32 scale for every 128 values. By
   * default they are not quantized. */
  mori_dtype quantize;
  uint32_t flags; /* Any of MORI_DISPATCH_... */
  /* The element type of `scales`, which serves only to check that the ranks agree. By default
   * float32. */
  mori_dtype scale_dtype;
  /* The rows for each expert in this dispatch: at most the plan's `expert_capacity`, which is the
   * default. Rows arrive as in a plan with this capacity. */
  int32_t expert_capacity;
} mori_dispatch_args;

/* A combine's flag: in the expert layout, sum the rows without multiplying them by weights. */
#define MORI_COMBINE_UNWEIGHTED 1
/* A combine's flag: `weight_gradient_rows` and `weight_gradients` are given, on all ranks. */
#define MORI_COMBINE_WEIGHT_GRADIENTS 2

/* The arguments of a combine. */
typedef struct mori_combine_args {
  uint64_t struct_size; /* Set it to the size of this struct. */
  /* The experts' results, where row i answers received row i. They cost no copy if they start at
   * mori_moe_combine_buffer(). */
  mori_const_buffer expert_output;
  mori_const_buffer route; /* The route that the dispatch of these tokens has filled. */
  mori_buffer out;         /* Gets each token's sum: [the route's tokens, hidden]. */
  int64_t hidden;          /* The elements of a row. By default the plan's `hidden`. */
  /* The element type of `expert_output` and `out`. By default the plan's `combine_dtype`. */
  mori_dtype dtype;
  uint32_t flags; /* Any of MORI_COMBINE_... */
  /* In the expert layout, weights to use in place of the dispatched ones: float32
   * [tokens, top_k]. */
  mori_const_buffer weights;
  /* With MORI_COMBINE_WEIGHT_GRADIENTS, the gradients of the weights of each row of
   * `expert_output`, as float32. The combine returns them to their tokens' ranks. */
  mori_const_buffer weight_gradient_rows;
  /* With MORI_COMBINE_WEIGHT_GRADIENTS, gets the gradients of this rank's weights: float32
   * [tokens, top_k]. */
  mori_buffer weight_gradients;
} mori_combine_args;

/* Creates a MoE plan among the ranks of `comm`.
 * [creates; one thread; collective; not capturable] */
mori_status mori_moe_create(mori_comm* comm, const mori_moe_options* options, mori_moe** moe);

/* Destroys a MoE plan. Calls that are queued still run. Launches of graphs that have the plan's
 * calls must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_moe_destroy(mori_moe* moe);

/* Gives a plan's options, with the defaults filled in and `blocks` lowered to what fits on the
 * device.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_get_options(mori_moe* moe, mori_moe_options* options);

/* Gives the device memory that each slot of a plan with `options` would take on each of `ranks`
 * ranks of one node.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_slot_bytes(const mori_moe_options* options, int32_t ranks, int64_t* bytes);

/* Gives what mori_moe_slot_bytes() does, for nodes of `ranks_per_node` ranks, of which the last has
 * the rest. Zero means one node.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_slot_bytes_on_nodes(const mori_moe_options* options, int32_t ranks,
                                         int32_t ranks_per_node, int64_t* bytes);

/* Gives the size of the route that a dispatch of up to `tokens` tokens needs.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_route_bytes(mori_moe* moe, int64_t tokens, int64_t* bytes);

/* Gives the size of the placement that mori_moe_write_placement() fills.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_placement_bytes(mori_moe* moe, int64_t* bytes);

/* Gives the experts that `rank` has in a dispatch without a placement: those from `begin` up to
 * before `end`.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_experts_of(mori_moe* moe, int32_t rank, int32_t* begin, int32_t* end);

/* Fills `placement`, device memory that is aligned to 8 bytes, with each rank's list of experts.
 * `experts` is [ranks, local_experts] on the host, with `length` elements in all. There, -1 is no
 * expert, and an expert that comes twice has replicas. The call waits for the stream.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_write_placement(mori_moe* moe, const int32_t* experts, int64_t length,
                                     mori_buffer placement, void* stream);

/* Gives the arrays where a slot's dispatches put their rows. The rows stay until this rank's stream
 * reaches the slot's next dispatch, or the receive of one. A combine that takes its rows from these
 * arrays must have the route of the dispatch that filled them.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_moe_get_received(mori_moe* moe, int32_t slot, mori_moe_received* received);

/* Gives a slot's room for expert output, which a combine reads with no copy. After
 * mori_moe_combine_send(), do not write there until the slot has received its next dispatch.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_moe_combine_buffer(mori_moe* moe, int32_t slot, mori_buffer* buffer);

/* Sends each token to its experts' ranks, where it arrives in the arrays of
 * mori_moe_get_received(). If `out` is not null, what arrives is also copied to those buffers of
 * `out` that are not empty.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_dispatch(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                              const mori_moe_received* out, void* stream);

/* Sums, for each token of the route, the rows that the ranks' experts have made for that token.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_combine(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                             void* stream);

/* Makes the first half of a dispatch, which waits for no rank. The plan needs MORI_MOE_SPLIT. The
 * slot's next call is mori_moe_dispatch_receive(), and the route is kept until that has run.
 * [keeps; one thread; collective; capturable] */
mori_status mori_moe_dispatch_send(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                                   void* stream);

/* Makes the second half of the dispatch that mori_moe_dispatch_send() has begun on the slot. If
 * `out` is not null, what arrives is also copied to those buffers of `out` that are not empty.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_dispatch_receive(mori_moe* moe, int32_t slot, const mori_moe_received* out,
                                      void* stream);

/* Makes the first half of a combine. The plan needs MORI_MOE_SPLIT. The slot's next call is
 * mori_moe_combine_receive(), and `route`, `weights`, `out` and `weight_gradients` are kept until
 * that has run.
 * [keeps; one thread; collective; capturable] */
mori_status mori_moe_combine_send(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                                  void* stream);

/* Makes the second half of the combine that mori_moe_combine_send() has begun on the slot, and
 * writes the outputs that the send was given.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_combine_receive(mori_moe* moe, int32_t slot, void* stream);

/* ---- SHMEM: see docs/shmem.md ---- */

/* A handle for one-sided puts, gets, atomics and waits on symmetric memory. The calls' local
 * buffers are on the rank's device or the host. A call on a stream is complete at its peer before
 * the stream's next work starts. */
typedef struct mori_shmem mori_shmem;

/* In place of a SHMEM call's stream: the call waits for no stream, and returns when it is
 * complete. */
#define MORI_BLOCKING ((void*)(intptr_t)-1)

/* The `from` of a mori_shmem_wait_until() that does not know which rank will end it. */
#define MORI_ANY_RANK (-1)

/* An address in symmetric memory: the same offset in every rank's part. */
typedef struct mori_place {
  mori_symmetric* memory; /* The symmetric memory that the address is in. */
  int64_t offset;         /* The bytes from the start of a rank's part. */
} mori_place;

/* The integer type of a mori_word: one of MORI_WORD_... A word is aligned to its size. A 32-bit
 * word uses the low half of a call's 64-bit value. */
typedef int32_t mori_word_type;
#define MORI_WORD_INT32 1  /* A signed 32-bit word. */
#define MORI_WORD_UINT32 2 /* An unsigned 32-bit word. */
#define MORI_WORD_INT64 3  /* A signed 64-bit word. */
#define MORI_WORD_UINT64 4 /* An unsigned 64-bit word. */

/* An integer in symmetric memory, which is read and written whole. */
typedef struct mori_word {
  mori_place place;    /* The word's address, aligned to its size. */
  mori_word_type type; /* The word's size, and whether it is signed. */
  int32_t reserved;    /* Must be zero. */
} mori_word;

/* How mori_shmem_put_signal() changes its signal word: one of MORI_SIGNAL_... */
typedef int32_t mori_signal_op;
#define MORI_SIGNAL_SET 1 /* Sets the signal word to the value. */
#define MORI_SIGNAL_ADD 2 /* Adds the value to the signal word, atomically. */

/* How mori_shmem_atomic() changes a word: one of MORI_ATOMIC_... */
typedef int32_t mori_atomic_op;
#define MORI_ATOMIC_ADD 1  /* Adds the value to the word. */
#define MORI_ATOMIC_AND 2  /* Sets the word to its bitwise and with the value. */
#define MORI_ATOMIC_OR 3   /* Sets the word to its bitwise or with the value. */
#define MORI_ATOMIC_XOR 4  /* Sets the word to its bitwise exclusive or with the value. */
#define MORI_ATOMIC_SWAP 5 /* Replaces the word with the value. */

/* How a wait or a test compares a word with a value: one of MORI_COMPARE_... */
typedef int32_t mori_compare;
#define MORI_COMPARE_EQ 1 /* The word equals the value. */
#define MORI_COMPARE_NE 2 /* The word differs from the value. */
#define MORI_COMPARE_GT 3 /* The word is greater than the value. */
#define MORI_COMPARE_GE 4 /* The word is at least the value. */
#define MORI_COMPARE_LT 5 /* The word is less than the value. */
#define MORI_COMPARE_LE 6 /* The word is at most the value. */

/* Creates a handle for SHMEM calls among the ranks of `comm`.
 * [creates; one thread; collective; not capturable] */
mori_status mori_shmem_create(mori_comm* comm, mori_shmem** shmem);

/* Destroys a SHMEM handle. Launches of graphs that have its calls, and kernels that were given its
 * context, must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_shmem_destroy(mori_shmem* shmem);

/* Copies the local buffer `from` to the place `to` on the rank `peer`.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put(mori_shmem* shmem, mori_place to, mori_const_buffer from, int32_t peer,
                           void* stream);

/* Fills the local buffer `to` from the place `from` on the rank `peer`.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_get(mori_shmem* shmem, mori_buffer to, mori_place from, int32_t peer,
                           void* stream);

/* Copies the local buffer `from` to the place `to` on the rank `peer`, and then sets or adds
 * `value` to the unsigned 64-bit word at `signal` on the same peer.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put_signal(mori_shmem* shmem, mori_place to, mori_const_buffer from,
                                  mori_place signal, uint64_t value, mori_signal_op op,
                                  int32_t peer, void* stream);

/* Writes `value` to a word on the rank `peer`, whole.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put_value(mori_shmem* shmem, mori_word to, uint64_t value, int32_t peer,
                                 void* stream);

/* Reads a word on the rank `peer` whole, and blocks until it has the value. A signed word is
 * extended with its sign.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_shmem_get_value(mori_shmem* shmem, mori_word from, int32_t peer, uint64_t* value);

/* Applies `op` with `value` to a word on the rank `peer`, atomically. Unless `fetched` is empty, it
 * gets the word's old value, and has the word's size. `fetched` is on the host for MORI_BLOCKING,
 * and otherwise on the device.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_atomic(mori_shmem* shmem, mori_atomic_op op, mori_word word, uint64_t value,
                              int32_t peer, mori_buffer fetched, void* stream);

/* Sets a word on the rank `peer` to `value` if the word holds `expected`, atomically. Unless
 * `fetched` is empty, it gets the word's old value, and has the word's size. `fetched` is on the
 * host for MORI_BLOCKING, and otherwise on the device.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_compare_swap(mori_shmem* shmem, mori_word word, uint64_t expected,
                                    uint64_t value, int32_t peer, mori_buffer fetched,
                                    void* stream);

/* Waits until this rank's own `word` compares with `value` as `compare` says. A timeout blames the
 * rank `from`, which may be MORI_ANY_RANK.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_wait_until(mori_shmem* shmem, mori_word word, mori_compare compare,
                                  uint64_t value, int32_t from, void* stream);

/* Compares this rank's own `word` with `value` once, without waiting. `holds` gets 1 if they
 * compare as `compare` says, and otherwise 0.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_shmem_test(mori_shmem* shmem, mori_word word, mori_compare compare, uint64_t value,
                            int32_t* holds);

/* Orders puts and atomics: at each peer, those of earlier kernels arrive before later ones.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_fence(mori_shmem* shmem, void* stream);

/* Completes the puts and atomics of earlier kernels.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_quiet(mori_shmem* shmem, void* stream);

/* Does a mori_shmem_quiet(), and waits until every rank has done its own. A handle has one barrier
 * at a time.
 * [borrows; one thread; collective; capturable] */
mori_status mori_shmem_barrier(mori_shmem* shmem, void* stream);

/* The version of the layout that these headers give to the structs that your own kernels take.
 * mori_device.h has those types. */
#define MORI_LAYOUT_VERSION 2
/* The size of a mori::ShmemContext. */
#define MORI_SHMEM_CONTEXT_BYTES 144
/* The size of a mori::SymmetricPtr. */
#define MORI_SYMMETRIC_PTR_BYTES 72

/* Writes the mori::ShmemContext that your own kernels take to `context`, which is host memory. Pass
 * MORI_LAYOUT_VERSION as `layout_version`. A version that the library cannot give is refused.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_shmem_get_context(mori_shmem* shmem, uint32_t layout_version, mori_buffer context);

/* Writes the mori::SymmetricPtr by which your own kernels reach `place` to `pointer`, which is host
 * memory. Pass MORI_LAYOUT_VERSION as `layout_version`. A version that the library cannot give is
 * refused.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_get_pointer(mori_place place, uint32_t layout_version,
                                       mori_buffer pointer);

/* ---- Transfers: see docs/transfers.md ---- */

/* Transfers are reads and writes between programs that come and go, and need no communicator. Names
 * and messages are any bytes. A `timeout_ms` argument of zero does not wait. An interrupt ends only
 * the call, and cancels no transfer. */

/* One party to transfers. An agent listens for peers, and connects to them. */
typedef struct mori_agent mori_agent;
/* Memory of an agent, which its own transfers and its peers' can reach. */
typedef struct mori_region mori_region;
/* A peer's region, which an agent has attached. */
typedef struct mori_remote_region mori_remote_region;
/* The pieces of a read or a write, checked and merged. A batch can be posted any number of times,
 * also at once. */
typedef struct mori_batch mori_batch;
/* A posted batch. Once a transfer has ended, in any way, it does not touch its local memory
 * again. */
typedef struct mori_transfer mori_transfer;
/* A list of notifications, or of lost peers. */
typedef struct mori_notices mori_notices;

/* The links that an agent may use: one of MORI_LINK_CHOICE_... A link that is named is the only one
 * used, also within a node. */
typedef int32_t mori_link_choice;
#define MORI_LINK_CHOICE_AUTO 0  /* The fastest link that reaches each peer. */
#define MORI_LINK_CHOICE_LOCAL 1 /* Only the links within one node. */
#define MORI_LINK_CHOICE_VERBS 2 /* Only RDMA through verbs. */
#define MORI_LINK_CHOICE_TCP 3   /* Only TCP. */
/* Only RDMA through libfabric. */
#define MORI_LINK_CHOICE_LIBFABRIC 4

/* How an agent is made. */
typedef struct mori_agent_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  /* The address to listen on. By default "127.0.0.1:0": a free port, for this machine alone. */
  const char* listen;
  /* The secret that peers must present. By default MORI_TOKEN, or else a random one. */
  const char* token;
  /* How long to wait for a peer that makes no progress. By default MORI_TIMEOUT, or else 120 s. */
  int64_t timeout_ms;
  /* The RDMA devices to use, written as for MORI_RDMA_DEVICES, which is the default. */
  const char* rdma_devices;
  mori_link_choice link; /* The links that the agent may use. */
  int32_t queue_depth;   /* The depth of each RDMA connection's queue. By default 256. */
} mori_agent_options;

/* The description of an agent, which mori_agent_get_info() fills. */
typedef struct mori_agent_info {
  uint64_t struct_size;   /* Set it to the size of this struct. */
  mori_const_buffer name; /* The name that peers know the agent by. */
  const char* address;    /* The address where peers reach the agent. */
  const char* token;      /* The secret that peers must present. */
} mori_agent_info;

/* Creates an agent, which starts to listen. Peers know the agent by `name`, of 1 to 256 bytes, so
 * give each agent its own. `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_create(mori_const_buffer name, const mori_agent_options* options,
                              mori_agent** agent);

/* Fills `info` with an agent's name, address and token.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_agent_get_info(mori_agent* agent, mori_agent_info* info);

/* Closes an agent: fails its transfers and other threads' waits on it, and ends all access to its
 * regions.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_close(mori_agent* agent);

/* Waits for an agent's transfers, and then closes and destroys the agent.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_agent_destroy(mori_agent* agent);

/* A region's flag: no peer writes the region, and no read by its own agent does. */
#define MORI_REGION_READ_ONLY 1

/* Makes `buffer` a region of the agent. `buffer` is on `device`, or on the host if `device` is
 * null. Keep the buffer until the region is deregistered. `flags` is zero or MORI_REGION_READ_ONLY.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_region_register(mori_agent* agent, mori_device* device, mori_buffer buffer,
                                 uint64_t flags, mori_region** region);

/* Allocates zeroed memory as a region of the agent. The memory lives until the region is destroyed
 * and no batch, transfer or queue uses it. On the host, this is the memory that peers of this node
 * copy fastest. `flags` is zero or MORI_REGION_READ_ONLY.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_region_allocate(mori_agent* agent, mori_device* device, int64_t bytes,
                                 uint64_t flags, mori_region** region);

/* Gives a region's memory.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_region_buffer(mori_region* region, mori_buffer* buffer);

/* Makes a descriptor of a region, for a peer's mori_agent_attach(). It opens this region and no
 * other, and is a secret. Its bytes are valid until this thread makes another descriptor.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_region_descriptor(mori_region* region, mori_const_buffer* descriptor);

/* Ends all transfers from and to a region. Once the call has succeeded, the region's memory is not
 * touched again. The call can time out on a peer of this node that has stopped in a copy, and can
 * then be tried again.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_region_deregister(mori_region* region);

/* Destroys a region's handle. That ends peers' access, but waits for a stopped peer only for a few
 * seconds. This agent's transfers go on: for registered memory, the call waits for them and then
 * deregisters the memory.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_region_destroy(mori_region* region);

/* Gives the peer's region that a descriptor from mori_region_descriptor() names. The agent connects
 * to that peer, unless it is connected already.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_attach(mori_agent* agent, mori_const_buffer descriptor,
                              mori_remote_region** remote);

/* The description of a peer's region, which mori_remote_region_get_info() fills. */
typedef struct mori_remote_region_info {
  uint64_t struct_size;   /* Set it to the size of this struct. */
  mori_const_buffer peer; /* The name of the agent that has the region. */
  int64_t bytes;          /* The size of the region. */
  uint64_t flags;         /* The region's MORI_REGION_... flags. */
} mori_remote_region_info;

/* Fills `info` with the owner, the size and the flags of a peer's region.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_remote_region_get_info(mori_remote_region* remote, mori_remote_region_info* info);

/* Destroys the handle of a peer's region. The region is unmapped once its batches and transfers
 * have gone too.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_remote_region_destroy(mori_remote_region* remote);

/* Connects to the agent at `address`, for notifications, and gives that agent's name in `peer`.
 * This user's agents on this node need no token. For other agents, a null `token` stands for the
 * one that this agent was given. The name is valid until this thread connects again.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_agent_connect(mori_agent* agent, const char* address, const char* token,
                               mori_const_buffer* peer);

/* The way that a transfer's bytes travel, as mori_agent_link() gives it. */
typedef int32_t mori_link;
/* A copy, by the CPU or a kernel, through a mapping of the peer's memory. */
#define MORI_LINK_MAPPED 1
/* A copy between two processes by the operating system. */
#define MORI_LINK_CROSS_MEMORY 2
/* RDMA, through a NIC. */
#define MORI_LINK_VERBS 3
/* A TCP connection. */
#define MORI_LINK_TCP 4
/* A socket within one node, where neither MORI_LINK_MAPPED nor MORI_LINK_CROSS_MEMORY reaches. */
#define MORI_LINK_LOCAL_SOCKET 5
/* RDMA, through a NIC that libfabric drives. */
#define MORI_LINK_LIBFABRIC 6

/* Gives the link that a transfer between `local` and `remote` takes now.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_link(mori_agent* agent, mori_region* local, mori_remote_region* remote,
                            mori_link* link);

/* Which way a batch's bytes go: one of MORI_DIRECTION_... */
typedef int32_t mori_direction;
#define MORI_DIRECTION_WRITE 1 /* From the local regions to the peer's. */
#define MORI_DIRECTION_READ 2  /* From the peer's regions to the local ones. */

/* The byte ranges to move between one pair of regions. The arrays are of int64_t on the host, and
 * count bytes. */
typedef struct mori_pieces {
  mori_region* local;               /* This agent's region. */
  mori_remote_region* remote;       /* The peer's region. */
  mori_const_buffer local_offsets;  /* Where each piece starts in `local`. */
  mori_const_buffer remote_offsets; /* Where each piece starts in `remote`. */
  mori_const_buffer sizes;          /* Each piece's size, or one size for all pieces. */
} mori_pieces;

/* Checks and merges pieces into a batch, for mori_batch_post(). `parts` has `length` elements,
 * whose remote regions are all of one peer. `each` is the size of one element, and has the rules of
 * a `struct_size`. Pieces move in any order, and so do transfers. Within one process, a batch that
 * overwrites its own sources reads them first.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_batch_prepare(mori_agent* agent, mori_direction direction,
                               const mori_pieces* parts, int64_t length, int64_t each,
                               mori_batch** batch);

/* The description of a batch, which mori_batch_get_info() fills. */
typedef struct mori_batch_info {
  uint64_t struct_size; /* Set it to the size of this struct. */
  int64_t bytes;        /* The sum of the sizes of the batch's pieces. */
  int64_t pieces;       /* The number of pieces after merging. */
} mori_batch_info;

/* Fills `info` with a batch's bytes and its number of pieces.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_batch_get_info(mori_batch* batch, mori_batch_info* info);

/* Destroys a batch. Transfers that were posted from it go on.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_batch_destroy(mori_batch* batch);

/* A post's flag: send `notification` even if it is empty. */
#define MORI_POST_NOTIFY 1
/* A post's flag: start after `stream` even if that is null, the default stream. */
#define MORI_POST_AFTER_STREAM 2

/* When a transfer starts, and what it tells the peer. */
typedef struct mori_post_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  uint64_t flags;       /* Any of MORI_POST_... */
  /* A message that reaches the peer once, after all of the transfer's bytes are in place. The
   * transfer succeeds only when the peer has the message, and fails if the peer has left too many
   * notifications unread. */
  mori_const_buffer notification;
  void* stream; /* A stream whose work, as queued at the post, the transfer starts after. */
  /* In place of `stream`, a CUevent or hipEvent_t that the transfer starts after. The event must
   * stay until the transfer ends. */
  void* event;
  /* The device of `stream` or `event`. By default the first GPU that a local region is on. */
  mori_device* device;
} mori_post_options;

/* Starts a transfer of a batch's pieces. A peer that is lost or a region that is gone fails the
 * transfer, and not this call. `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_batch_post(mori_batch* batch, const mori_post_options* options,
                            mori_transfer** transfer);

/* Waits for `length` transfers. Once all have ended, it returns the first failure among them, or
 * else gives a `done` of 1: the bytes are readable at their destinations. After `timeout_ms` it
 * gives a `done` of 0, and cancels nothing.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait_all(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int32_t* done);

/* Waits for one transfer. Once that has ended, it returns the transfer's failure, or else gives a
 * `done` of 1: the bytes are readable at their destination. After `timeout_ms` it gives a `done` of
 * 0, and cancels nothing.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait(mori_transfer* transfer, int64_t timeout_ms, int32_t* done);

/* Waits until one of `length` transfers has ended, in any way, and gives that transfer's index.
 * After `timeout_ms` it gives -1.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait_any(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int64_t* index);

/* Makes a transfer end soon with MORI_ERROR_ABORTED and no notification, unless it has ended. Bytes
 * that have been sent can still land at the peer. If the notification has been sent, the transfer
 * succeeds once the peer has that, or else is cancelled after a second.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_cancel(mori_transfer* transfer);

/* Destroys a transfer's handle. The transfer itself goes on.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_transfer_destroy(mori_transfer* transfer);

/* Sends a notification of up to 1 MiB to the agent named `peer`, and waits until the peer has it.
 * One of the two agents must have connected to the other. The call fails with
 * MORI_ERROR_RESOURCE_EXHAUSTED if the peer has left too many notifications unread.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_notify(mori_agent* agent, mori_const_buffer peer, mori_const_buffer message);

/* Waits until a notification has come, and takes all that have, as a list of `count` notices. After
 * `timeout_ms`, `count` is zero and `notices` is null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_notifications(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                     int64_t* count);

/* Waits until a peer has died or closed, and takes all such peers, as a list of `count` notices. By
 * then, nothing more of those peers' transfers lands here. After `timeout_ms`, `count` is zero and
 * `notices` is null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_lost_peers(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                  int64_t* count);

/* One notification or one lost peer, which mori_notices_get() fills. */
typedef struct mori_notice {
  uint64_t struct_size;   /* Set it to the size of this struct. */
  mori_const_buffer peer; /* The name of the agent that has sent the notification, or was lost. */
  mori_const_buffer message; /* The notification, or text that says why the peer was lost. */
  mori_status status;        /* For a lost peer, the error that it was lost with. */
  int32_t reserved;          /* Not used. */
} mori_notice;

/* Fills `notice` with the entry `index` of a list. The entry's bytes live as long as the list.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_notices_get(mori_notices* notices, int64_t index, mori_notice* notice);

/* Destroys a list of notices.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_notices_destroy(mori_notices* notices);

/* Takes a peer's access away. Once the call has succeeded, no agent named `peer` reads or writes
 * this agent's memory until it attaches a descriptor that was made after this call. The call can
 * time out on a peer of this node that has stopped in a copy, as mori_region_deregister() can.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_revoke(mori_agent* agent, mori_const_buffer peer);

/* Fills `counters` for this agent's transfers with a connected peer, counted since that peer
 * connected.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_counters(mori_agent* agent, mori_const_buffer peer, mori_counters* counters);

/* ---- RDMA: see docs/verbs.md ---- */

/* The RDMA calls need no communicator. Where RDMA is unavailable, mori_rdma_list_ports() and
 * mori_rdma_context_open() fail with MORI_ERROR_FAILED_PRECONDITION and say why.
 *
 * Ports, requests and completions come in arrays of `length` elements. `each` is the size of one
 * element, and has the rules of a `struct_size`. */

/* An opened RDMA device. A context's regions work with that context's endpoints. */
typedef struct mori_rdma_context mori_rdma_context;
/* A completion queue, where the completions of any number of endpoints wait. It never overflows. */
typedef struct mori_rdma_queue mori_rdma_queue;
/* One end of a reliable RDMA connection. An endpoint's first failure is permanent, and fails all
 * its requests. */
typedef struct mori_rdma_endpoint mori_rdma_endpoint;
/* Memory of this process that is registered with an RDMA device. */
typedef struct mori_rdma_region mori_rdma_region;
/* A peer's registered memory, as mori_rdma_remote_parse() gives it. */
typedef struct mori_rdma_remote mori_rdma_remote;

#define MORI_RDMA_PORT_ETHERNET 1 /* A port's flag: the port is RoCE, and not InfiniBand. */
#define MORI_RDMA_PORT_ATOMICS 2  /* A port's flag: its device does fetch-add and compare-swap. */

/* A port of an RDMA device, and that device's limits, as mori_rdma_list_ports() gives them. */
typedef struct mori_rdma_port {
  char device[64];             /* The device's name, as a string such as "mlx5_0". */
  int32_t number;              /* The port's number on its device, from 1. */
  uint32_t flags;              /* Any of MORI_RDMA_PORT_... */
  int64_t megabits_per_second; /* The speed of the port's link. */
  int32_t mtu;                 /* The most bytes of payload in a packet. */
  int32_t max_depth; /* The greatest depth of an endpoint's send queue, and of its receive queue. */
  int64_t max_endpoints;     /* The most endpoints that the device can have. */
  int64_t max_message_bytes; /* The device's longest message. mori splits a longer request. */
  int64_t max_region_bytes;  /* The device's largest region. mori splits a larger one. */
} mori_rdma_port;

/* Lists the RDMA ports that are up and that MORI_RDMA_DEVICES allows. If `near` is a GPU, the best
 * ports for that GPU come first. The call writes as many as fit in `ports`, which has `length`
 * elements of `each` bytes. `count` is how many ports there are: one or more.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_list_ports(mori_device* near, mori_rdma_port* ports, int64_t length,
                                 int64_t each, int64_t* count);

/* Opens the RDMA device `name`, such as "mlx5_0". A null `name` stands for the device of the first
 * port that mori_rdma_list_ports() gives.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_context_open(const char* name, mori_rdma_context** context);

/* Destroys the handle of an RDMA context. Its regions, queues and endpoints can outlive the handle.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_context_destroy(mori_rdma_context* context);

/* Whose requests can reach registered memory: one of MORI_RDMA_ACCESS_... */
typedef int32_t mori_rdma_access;
/* Peers can read the region, write it and do atomics on it. */
#define MORI_RDMA_ACCESS_READ_WRITE 0
/* No request writes the region, so it may be constant. */
#define MORI_RDMA_ACCESS_READ_ONLY 1
/* Only this side's requests reach the region. */
#define MORI_RDMA_ACCESS_LOCAL 2

/* Registers `buffer` with an RDMA device. `buffer` is on `device`, or on the host if `device` is
 * null. Keep the buffer until the region is deregistered. If the NIC cannot reach a GPU's memory,
 * the call fails with MORI_ERROR_UNSUPPORTED.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_rdma_region_register(mori_rdma_context* context, mori_device* device,
                                      mori_buffer buffer, mori_rdma_access access,
                                      mori_rdma_region** region);

/* Gives a region's descriptor, for a peer's mori_rdma_remote_parse(). The descriptor lets any
 * connected peer reach the region, so it is a secret.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_region_descriptor(mori_rdma_region* region, mori_const_buffer* descriptor);

/* Deregisters and destroys an RDMA region. Afterwards, no request of either side reaches the
 * memory. If the call fails, the handle is still yours.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_region_deregister(mori_rdma_region* region);

/* Gives the peer's region that a descriptor from mori_rdma_region_descriptor() names.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_parse(mori_const_buffer descriptor, mori_rdma_remote** remote);

/* Gives the size of a peer's RDMA region.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_bytes(mori_rdma_remote* remote, int64_t* bytes);

/* Destroys the handle of a peer's RDMA region.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_destroy(mori_rdma_remote* remote);

/* What an RDMA request does: a constant from MORI_RDMA_SEND to MORI_RDMA_COMPARE_SWAP. */
typedef int32_t mori_rdma_op;
/* Sends a message to the peer's next receive. */
#define MORI_RDMA_SEND 1
/* Takes the peer's next send, or its next write with immediate. */
#define MORI_RDMA_RECEIVE 2
/* Writes local bytes to the peer's region. */
#define MORI_RDMA_WRITE 3
/* Writes local bytes to the peer's region, and also completes one of the peer's receives with
 * `immediate`. */
#define MORI_RDMA_WRITE_WITH_IMMEDIATE 4
/* Reads the peer's region into the local one. */
#define MORI_RDMA_READ 5
/* Adds `operand` to an aligned 64-bit word of the peer's. The word's old value goes to `local`. */
#define MORI_RDMA_FETCH_ADD 6
/* Sets an aligned 64-bit word of the peer's to `operand` if the word holds `expected`. The word's
 * old value goes to `local`. */
#define MORI_RDMA_COMPARE_SWAP 7

/* A request's flag: it gives a completion only if it fails or is a receive. */
#define MORI_RDMA_REQUEST_UNSIGNALED 1
/* A request's flag: it starts when earlier reads and atomics have completed. */
#define MORI_RDMA_REQUEST_FENCED 2

/* One operation to post to an RDMA endpoint. A request's memory belongs to the NIC until the
 * request has completed, or a later request on the endpoint has. */
typedef struct mori_rdma_request {
  mori_rdma_op op;          /* What the request does. */
  uint32_t flags;           /* Any of MORI_RDMA_REQUEST_... */
  uint64_t id;              /* A number of your choice, which the request's completion repeats. */
  int64_t bytes;            /* The bytes to move. For an atomic, 8 or zero. */
  mori_rdma_region* local;  /* The region that has this side's bytes. */
  int64_t local_offset;     /* Where the bytes start in `local`. */
  mori_rdma_remote* remote; /* The peer's region, or null for a send or a receive. */
  int64_t remote_offset;    /* Where the bytes start in `remote`. */
  /* The bytes of a send or write of up to the endpoint's `inline_bytes`, in place of `local`. They
   * are host memory that need not be registered, and is free again when the post returns. */
  const void* inline_data;
  uint64_t operand;   /* The value that a fetch-add adds, or that a compare-swap stores. */
  uint64_t expected;  /* The value that a compare-swap must find in the word. */
  uint32_t immediate; /* The value that a write with immediate gives the peer's receive. */
  uint32_t reserved;  /* Must be zero. */
} mori_rdma_request;

/* A completion's flag: a write with immediate has completed this receive, and `immediate` has its
 * value. */
#define MORI_RDMA_COMPLETION_IMMEDIATE 1

/* How an RDMA request has ended, as mori_rdma_queue_poll() gives it. */
typedef struct mori_rdma_completion {
  uint64_t id;        /* The request's `id`. */
  mori_status status; /* MORI_OK, or the request's failure. */
  mori_rdma_op op;    /* The request's `op`. */
  /* Why the request has failed, or else an empty string. The string is valid until this thread
   * polls again. */
  const char* message;
  int64_t bytes; /* The bytes that were moved, which for a receive is the length of the message. */
  uint32_t endpoint;  /* The `number` of the request's endpoint. */
  uint32_t flags;     /* Any of MORI_RDMA_COMPLETION_... */
  uint32_t immediate; /* With MORI_RDMA_COMPLETION_IMMEDIATE, the value that the peer has sent. */
  uint32_t reserved;  /* Not used. */
} mori_rdma_completion;

/* Creates a completion queue of `entries` entries, where zero stands for 4096. Where the device can
 * resize a queue, the queue grows with its endpoints' depths.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_create(mori_rdma_context* context, int32_t entries,
                                   mori_rdma_queue** queue);

/* Destroys the handle of a completion queue.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_destroy(mori_rdma_queue* queue);

/* Takes the completions that are ready, as many as fit in `completions`, which has `length`
 * elements of `each` bytes. If none is ready, the call waits up to `timeout_ms` for one, which for
 * zero is not at all, and then gives a `count` of zero. An interrupt ends only the wait. A failed
 * request is a completion, and no failure of this call.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_poll(mori_rdma_queue* queue, mori_rdma_completion* completions,
                                 int64_t length, int64_t each, int64_t timeout_ms, int64_t* count);

/* Arms a completion queue for an event loop. It gives a file descriptor, always the same, that
 * becomes readable when there may be a completion, also one from before this call. Then poll the
 * queue, and arm it again.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_arm(mori_rdma_queue* queue, int32_t* fd);

/* An RDMA endpoint's flag: use `gid_index`, and not MORI_RDMA_GID_INDEX or the best GID. */
#define MORI_RDMA_ENDPOINT_GID_INDEX 1
/* An RDMA endpoint's flag: a `traffic_class` of zero means zero, and not MORI_RDMA_TC. */
#define MORI_RDMA_ENDPOINT_TRAFFIC_CLASS 2
/* An RDMA endpoint's flag: a `service_level` of zero means zero, and not MORI_RDMA_SL. */
#define MORI_RDMA_ENDPOINT_SERVICE_LEVEL 4

/* How an RDMA endpoint is made. Sizes are lowered to what the device has. */
typedef struct mori_rdma_endpoint_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  /* The longest that a wait for the peer lasts. By default MORI_TIMEOUT, or else 120 s. */
  int64_t timeout_ms;
  int32_t port; /* The number of the device's port to use. By default the first port that is up. */
  int32_t send_depth;    /* The depth of the send queue. By default 256. */
  int32_t receive_depth; /* The depth of the receive queue. By default 256. */
  int32_t inline_bytes;  /* The longest `inline_data` of a request. By default 64. */
  int32_t traffic_class; /* The packets' traffic class: for RoCE, four times the DSCP. */
  int32_t service_level; /* The packets' service level, from 0 to 15. */
  int32_t gid_index; /* With MORI_RDMA_ENDPOINT_GID_INDEX, the index of the port's GID to use. */
  uint32_t flags;    /* Any of MORI_RDMA_ENDPOINT_... */
} mori_rdma_endpoint_options;

/* The description of an RDMA endpoint, which mori_rdma_endpoint_get_info() fills. */
typedef struct mori_rdma_endpoint_info {
  uint64_t struct_size;     /* Set it to the size of this struct. */
  mori_const_buffer handle; /* The bytes to give to the peer's mori_rdma_endpoint_connect(). */
  uint32_t number;          /* The number that names the endpoint in its completions. */
  int32_t inline_bytes;     /* The longest `inline_data` that the endpoint takes. */
} mori_rdma_endpoint_info;

/* Creates an RDMA endpoint on the context of `queue`. The endpoint's completions go to `queue`.
 * `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_create(mori_rdma_queue* queue,
                                      const mori_rdma_endpoint_options* options,
                                      mori_rdma_endpoint** endpoint);

/* Destroys an RDMA endpoint. The NIC lets go of the memory of the endpoint's requests, and they
 * give no more completions.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_destroy(mori_rdma_endpoint* endpoint);

/* Fills `info` with an RDMA endpoint's handle, number and inline size.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_get_info(mori_rdma_endpoint* endpoint,
                                        mori_rdma_endpoint_info* info);

/* Connects an RDMA endpoint. Both sides call it, each with the other's handle from
 * mori_rdma_endpoint_get_info(). The call does not wait for the peer: a request that arrives before
 * the peer has connected is repeated for about 2 s.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_connect(mori_rdma_endpoint* endpoint, mori_const_buffer handle);

/* Starts `length` requests of `each` bytes, in order. An error means that none has started. While
 * the send queue is full the call waits, and a timeout or an interrupt then fails the endpoint and
 * with it the requests. Receives never wait, and can be posted before connecting.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_post(mori_rdma_endpoint* endpoint, const mori_rdma_request* requests,
                                    int64_t length, int64_t each);

/* Posts any one request but a receive, waits for it, and returns its status. A timeout or an
 * interrupt fails the endpoint. The request gives the queue no completion. `each` is the size of a
 * mori_rdma_request.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_execute(mori_rdma_endpoint* endpoint,
                                       const mori_rdma_request* request, int64_t each);

/* Returns an RDMA endpoint's failure, or MORI_OK, and waits for nothing.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_check(mori_rdma_endpoint* endpoint);

/* Fails an RDMA endpoint, so that its requests complete without waiting for the peer.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_abort(mori_rdma_endpoint* endpoint);

/* ---- Queues that kernels drive: see docs/queues.md ---- */

/* The queue calls set up endpoints, and need no communicator. Kernels post the requests, with the
 * calls of mori_device.h. On a GPU, making or destroying an endpoint can wait for running
 * kernels. */

/* A device with its nearest NIC, or with TCP, for queues that kernels drive. A context's regions
 * work with that context's endpoints. */
typedef struct mori_queue_context mori_queue_context;
/* Memory that is registered with a mori_queue_context, for kernels' requests to name. */
typedef struct mori_queue_region mori_queue_region;
/* One end of a reliable connection that kernels post to. An endpoint's first failure is
 * permanent. */
typedef struct mori_queue_endpoint mori_queue_endpoint;

/* A queue context's flag: its endpoints use TCP, and reach only other endpoints that use TCP. */
#define MORI_QUEUE_CONTEXT_WITHOUT_NIC 1

/* Opens a queue context for the kernels of `device`, on a NIC of verbs or of libfabric. Where
 * there is none, or MORI_TRANSPORT is tcp, the context is as with MORI_QUEUE_CONTEXT_WITHOUT_NIC.
 * But if MORI_RDMA_DEVICES or MORI_TRANSPORT asks for a NIC and there is none, the call fails.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_context_open(mori_device* device, uint64_t flags,
                                    mori_queue_context** context);

/* Destroys the handle of a queue context. Its regions and endpoints can outlive the handle.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_queue_context_destroy(mori_queue_context* context);

/* A mori::QueueAddress: registered memory, as a kernel's request names it. */
typedef struct mori_queue_address {
  uint64_t address;  /* The address of a byte. Add offsets to it. */
  uint32_t key;      /* The key of the region that the byte is in. */
  uint32_t reserved; /* Not used. */
} mori_queue_address;

/* Registers `buffer` for kernels' requests. `buffer` is on `device`, or on the host if `device` is
 * null. Keep the buffer until the region is deregistered. If the NIC cannot reach the buffer with
 * one key, the call fails with MORI_ERROR_UNSUPPORTED.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_queue_region_register(mori_queue_context* context, mori_device* device,
                                       mori_buffer buffer, mori_rdma_access access,
                                       mori_queue_region** region);

/* Gives the address of a region's first byte: `local` for this side's requests, and `remote` for a
 * peer's. `remote` is a secret.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_region_addresses(mori_queue_region* region, mori_queue_address* local,
                                        mori_queue_address* remote);

/* Deregisters and destroys a queue's region. Afterwards, no request of either side reaches the
 * memory. If the call fails, the handle is still yours.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_queue_region_deregister(mori_queue_region* region);

/* A queue endpoint's flag: a host thread reads the queues. With neither this flag nor
 * MORI_QUEUE_ENDPOINT_DIRECT, MORI_GPU_QUEUES chooses. */
#define MORI_QUEUE_ENDPOINT_PROXY 1
/* A queue endpoint's flag: the NIC reads the queues. If it cannot, making the endpoint fails. */
#define MORI_QUEUE_ENDPOINT_DIRECT 2
/* A queue endpoint's flag: use `gid_index`, and not MORI_RDMA_GID_INDEX or the best GID. */
#define MORI_QUEUE_ENDPOINT_GID_INDEX 4
/* A queue endpoint's flag: a `traffic_class` of zero means zero, and not MORI_RDMA_TC. */
#define MORI_QUEUE_ENDPOINT_TRAFFIC_CLASS 8
/* A queue endpoint's flag: a `service_level` of zero means zero, and not MORI_RDMA_SL. */
#define MORI_QUEUE_ENDPOINT_SERVICE_LEVEL 16

/* How a queue endpoint is made. Depths are at most 16384, and are lowered to what the NIC has. */
typedef struct mori_queue_endpoint_options {
  uint64_t struct_size; /* Set it to the size of this struct. */
  /* The longest that a kernel's wait lasts. By default MORI_TIMEOUT, or else 120 s. */
  int64_t timeout_ms;
  /* Without a NIC, the address where the endpoint waits for its peer. By default on loopback. */
  const char* listen;
  int32_t send_depth;    /* The depth of the send queue. By default 256. */
  int32_t receive_depth; /* The depth of the receive queue. By default 256. */
  int32_t traffic_class; /* The packets' traffic class: for RoCE, four times the DSCP. */
  int32_t service_level; /* The packets' service level, from 0 to 15. */
  int32_t gid_index; /* With MORI_QUEUE_ENDPOINT_GID_INDEX, the index of the port's GID to use. */
  uint32_t flags;    /* Any of MORI_QUEUE_ENDPOINT_... */
} mori_queue_endpoint_options;

/* Creates an endpoint for the kernels of the context's device. `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_create(mori_queue_context* context,
                                       const mori_queue_endpoint_options* options,
                                       mori_queue_endpoint** endpoint);

/* Creates an endpoint by which the kernels of `device` reach an agent's `local` regions, and one or
 * more `remote` regions of one peer. The endpoint is connected, and has no sends or receives.
 * `addresses` gets the first byte of each local region, and then of each remote one. A `depth` of
 * zero stands for 256, and a `timeout_ms` of zero for the agent's timeout.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_on_regions(mori_device* device, mori_region* const* local,
                                           int64_t local_length, mori_remote_region* const* remote,
                                           int64_t remote_length, int32_t depth, int64_t timeout_ms,
                                           mori_queue_address* addresses,
                                           mori_queue_endpoint** endpoint);

/* Destroys a queue endpoint, which ends its requests. The kernels that have its view must have
 * ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_destroy(mori_queue_endpoint* endpoint);

/* Gives a queue endpoint's handle, for the peer's mori_queue_endpoint_connect(). The handle is a
 * secret. For an endpoint from mori_queue_endpoint_on_regions(), it has no bytes.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_handle(mori_queue_endpoint* endpoint, mori_const_buffer* handle);

/* Connects a queue endpoint. Both sides call it, each with the other's handle from
 * mori_queue_endpoint_handle(), before their kernels post.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_connect(mori_queue_endpoint* endpoint, mori_const_buffer handle);

/* The size of a mori::QueueView. */
#define MORI_QUEUE_VIEW_BYTES 304

/* Writes the mori::QueueView that your own kernels take to `view`, which is host memory. Pass
 * MORI_LAYOUT_VERSION as `layout_version`. A version that the library cannot give is refused.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_get_view(mori_queue_endpoint* endpoint, uint32_t layout_version,
                                         mori_buffer view);

/* Returns the first failure that a kernel has met on a queue endpoint, or its abort, or else
 * MORI_OK. The call does not wait for kernels.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_check(mori_queue_endpoint* endpoint);

/* Fails a queue endpoint, so that kernels stop waiting on it.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_abort(mori_queue_endpoint* endpoint);

#ifdef __cplusplus
}
#endif

#endif /* MORI_H_ */
