/* mori's C interface, which is its only stable binary one. docs/c.md is the guide.
 *
 * - A call that can fail returns a status. It then leaves a message for its thread, and has not
 *   written its results. A bad argument is refused before anything is sent, so the call can be made
 *   again. What fails later, on a device or on another rank, is the communicator's error.
 * - Set `struct_size` to the size of a struct that has one, and what you do not need to zero. Such
 *   structs grow only at the end. A shorter one gets the defaults for what it lacks, and a
 *   longer one is taken if all that this library does not know of it is zero.
 * - Memory comes with its size in bytes, and may be null if that is zero.
 * - A stream is a CUstream, a cudaStream_t or a hipStream_t, and null is the default one. The CPU
 *   ignores streams: its calls are complete when they return.
 * - Handles can be destroyed in any order, but not while a call uses them. Null is ignored.
 * - A forked child can destroy, close or deregister what it has inherited, which does nothing. Its
 *   other calls on those handles fail.
 *
 * The last line of a function's comment says, in this order:
 *
 *   borrows       It keeps no pointer that it is given. Work that it puts on a stream uses its
 *                 buffers until that has run.
 *   creates       The same, and its result is the caller's to release.
 *   releases      It frees its last argument.
 *   lends         Its result belongs to the library, or to the handle.
 *   keeps         It holds on to a pointer, for as long as the comment says.
 *   thread-safe   Any threads can call at once.
 *   one thread    A call is refused while another such call is under way on the handle, or for
 *                 MoE on the slot.
 *   local         No other rank takes part.
 *   collective    All ranks make the same such calls, in the same order.
 *   capturable    It can be captured in a graph, or else is "not capturable".
 */
#ifndef MORI_H_
#define MORI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Versions and errors ---- */

#define MORI_VERSION "1.0.0"

typedef int32_t mori_status;
#define MORI_OK 0
#define MORI_ERROR_INVALID_ARGUMENT 1
#define MORI_ERROR_TIMEOUT 2             /* a rank was late */
#define MORI_ERROR_PEER_LOST 3           /* a rank has died, or closed its communicator */
#define MORI_ERROR_ABORTED 4             /* an aborted communicator, or a cancelled transfer */
#define MORI_ERROR_RESOURCE_EXHAUSTED 5  /* memory, or the rows of a MoE plan */
#define MORI_ERROR_FAILED_PRECONDITION 6 /* no such GPU, a closed communicator, a busy handle */
#define MORI_ERROR_PERMISSION_DENIED 7
#define MORI_ERROR_INTERRUPTED 8
#define MORI_ERROR_SYSTEM 9       /* any other. Treat a code that you do not know as this one. */
#define MORI_ERROR_UNSUPPORTED 10 /* mori, the hardware or its driver cannot do it */

/* The library's MORI_VERSION.
 * [lends; thread-safe; local; not capturable] */
const char* mori_version(void);

/* What went wrong in this thread's last failed call. It is valid until the next one.
 * [lends; thread-safe; local; not capturable] */
const char* mori_error_message(void);

/* The rank that this thread's last failed call blames, or -1.
 * [borrows; thread-safe; local; not capturable] */
int32_t mori_error_rank(void);

typedef int32_t (*mori_interrupt_check)(void* user);

/* While this thread waits for other ranks, it calls `check` about every 50 ms. An answer other than
 * zero aborts the call's communicator, and the call fails with MORI_ERROR_INTERRUPTED. Both
 * pointers are kept until the thread sets others. Null turns it off.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_set_interrupt_check(mori_interrupt_check check, void* user);

/* ---- Memory and element types ---- */

typedef struct mori_buffer {
  void* data;
  int64_t bytes;
} mori_buffer;

typedef struct mori_const_buffer {
  const void* data;
  int64_t bytes;
} mori_const_buffer;

typedef int32_t mori_dtype;
#define MORI_FLOAT32 1
#define MORI_FLOAT16 2
#define MORI_BFLOAT16 3
#define MORI_FLOAT8_E4M3FN 4   /* NVIDIA's and gfx950's */
#define MORI_FLOAT8_E4M3FNUZ 5 /* gfx942's */
#define MORI_FLOAT8_E5M2 6
#define MORI_INT32 7
#define MORI_INT64 8
#define MORI_UINT8 9 /* also for the bytes of any other type */
#define MORI_FLOAT64 10

/* A dtype for moving the bytes of any other type, such as "int8". Unlike with MORI_UINT8, ranks
 * that name different types are told. Dispatch and the collectives that do not reduce take it.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_opaque_dtype(const char* name, mori_dtype* dtype);

/* Reads a name such as "bfloat16" or "BF16".
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_dtype_parse(const char* name, mori_dtype* dtype);

/* The name that NumPy and PyTorch give it.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_dtype_name(mori_dtype dtype, const char** name);

/* ---- Devices ---- */

/* It lives as long as the process. */
typedef struct mori_device mori_device;

typedef int32_t mori_device_kind;
#define MORI_DEVICE_CPU 1
#define MORI_DEVICE_CUDA 2
#define MORI_DEVICE_HIP 3

typedef struct mori_device_info {
  uint64_t struct_size;
  mori_device_kind kind;
  int32_t ordinal;
  int64_t memory_bytes;
  const char* name; /* such as "cuda:0" */
  const char* model;
} mori_device_info;

/* Where there is none, the error says why.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_device_count(mori_device_kind kind, int32_t* count);

/* `name` is "cpu", "cuda" or "hip" (the thread's current GPU), or "cuda:N" or "hip:N".
 * [lends; thread-safe; local; not capturable] */
mori_status mori_device_open(const char* name, mori_device** device);

/* [lends; thread-safe; local; not capturable] */
mori_status mori_device_get_info(mori_device* device, mori_device_info* info);

/* Aligned to 256 bytes, and not cleared. No bytes give null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_allocate(mori_device* device, int64_t bytes, void** data);

/* On a GPU it waits for all running kernels.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_free(mori_device* device, void* data);

/* Between buffers of one size, each on the host or the device.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_copy(mori_device* device, mori_buffer to, mori_const_buffer from, void* stream);

/* It does not wait for the default stream. On the CPU it may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_stream_create(mori_device* device, void** stream);

/* Work that is on it still runs.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_stream_destroy(mori_device* device, void* stream);

/* Gives 1 if a graph is recording the calls that this thread puts on the stream, and otherwise 0.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_stream_is_capturing(mori_device* device, void* stream, int32_t* capturing);

/* Gives 1 if all work on the stream has ended and no graph is recording it, and otherwise 0. It
 * waits for nothing, and unlike the vendors' query, breaks no graph capture.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_stream_is_idle(mori_device* device, void* stream, int32_t* idle);

/* Waits for a stream. To learn whether its results are good, use mori_comm_synchronize().
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_synchronize(mori_device* device, void* stream);

typedef struct mori_graph mori_graph;
typedef mori_status (*mori_enqueue)(void* user);

/* Records the calls that `enqueue` makes on `stream`, without running them, and passes its failure
 * on. Their buffers must outlive the graph's launches. Once the plan, collectives or SHMEM
 * handle of one is destroyed, a launch is refused.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_graph_capture(mori_device* device, void* stream, mori_enqueue enqueue, void* user,
                               mori_graph** graph);

/* It counts as making the graph's calls, also for their rules on threads and order.
 * [borrows; one thread; local; not capturable] */
mori_status mori_graph_launch(mori_graph* graph, void* stream);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_graph_destroy(mori_graph* graph);

/* ---- Communicators ---- */

/* Ranks that share symmetric memory and one error. The first failure sticks, and reaches all. */
typedef struct mori_comm mori_comm;

typedef struct mori_comm_options {
  uint64_t struct_size;
  mori_device* device; /* by default the CPU */
  int64_t timeout_ms;  /* of any one wait for a peer; by default MORI_TIMEOUT, or else 120 s */
} mori_comm_options;

typedef struct mori_job_info {
  uint64_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t local_rank; /* on this machine, for choosing a GPU */
  int32_t reserved;
  int64_t timeout_ms; /* a communicator's by default, for your own waits before it is made */
} mori_job_info;

/* What the launcher has said: `mori run`, mpirun, srun or torchrun. Without one, a single rank.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_get_job_info(mori_job_info* info);

/* Among the ranks of that job. Here and below, `options` may be null.
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_env(const mori_comm_options* options, mori_comm** comm);

#define MORI_UNIQUE_ID_BYTES 256

/* Starts a meeting point, and writes its id: a string that fits in MORI_UNIQUE_ID_BYTES, and a
 * secret. This process need not be a rank, but must live until the ranks have met, once.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_unique_id(char* id, int64_t bytes);

/* The ranks can be processes, threads or both.
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_id(const char* id, int32_t rank, int32_t size,
                              const mori_comm_options* options, mori_comm** comm);

/* Fills `all` with each rank's `bytes` bytes, in the order of ranks, and returns zero. mori cannot
 * interrupt it, so it should have a time limit of its own. */
typedef int32_t (*mori_all_gather_callback)(void* user, const void* mine, void* all, int64_t bytes);

/* It calls `all_gather` a few times, on this thread. mori_mpi.h has one for MPI.
 * [creates; thread-safe; collective; not capturable] */
mori_status mori_comm_from_callback(mori_all_gather_callback all_gather, void* user, int32_t rank,
                                    int32_t size, const mori_comm_options* options,
                                    mori_comm** comm);

/* Ranks with the same `color` get a communicator among them, ordered by `key` and then by rank. A
 * negative color gets null.
 * [creates; one thread; collective; not capturable] */
mori_status mori_comm_split(mori_comm* comm, int32_t color, int32_t key, mori_comm** part);

/* After a failure, makes a communicator of the ranks that call this, in their old order. It writes
 * each one's old rank to `old_ranks`, whose `length` is at least the old size. It works only once,
 * but can be repeated after MORI_ERROR_RESOURCE_EXHAUSTED, which all of them get.
 * [creates; one thread; collective; not capturable] */
mori_status mori_comm_shrink(mori_comm* comm, int32_t* old_ranks, int64_t length,
                             mori_comm** smaller);

/* Kernels that have not finished give up, so synchronize first. A process may also end without
 * this call, once its last one has run.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_comm_destroy(mori_comm* comm);

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_rank(mori_comm* comm, int32_t* rank);

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_size(mori_comm* comm, int32_t* size);

/* [lends; thread-safe; local; not capturable] */
mori_status mori_comm_device(mori_comm* comm, mori_device** device);

/* Gives the communicator's error, and waits for nothing. After a second without a call, that is
 * also a rank that has ended without closing and that no call has missed.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_check(mori_comm* comm);

/* Waits for a stream, and gives any error of its work. MORI_OK means that its results are good.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_synchronize(mori_comm* comm, void* stream);

/* Waits for the other ranks' hosts, and for no stream.
 * [borrows; one thread; collective; not capturable] */
mori_status mori_comm_host_barrier(mori_comm* comm);

/* Fails the communicator on all ranks.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_abort(mori_comm* comm);

/* It also reaches kernels that are running, and graphs.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_set_timeout(mori_comm* comm, int64_t timeout_ms);

/* What has been counted for one peer. docs/diagnosis.md says what counts. */
typedef struct mori_counters {
  uint64_t struct_size;
  int64_t operations;
  int64_t bytes;         /* of payload */
  int64_t network_bytes; /* that went by TCP or RDMA */
  int64_t retries;
  int64_t wait_ns;
} mori_counters;

/* It works after a failure too. It does not synchronize, so it may lack calls still on a stream.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_comm_counters(mori_comm* comm, int32_t peer, mori_counters* counters);

/* ---- Symmetric memory ---- */

/* Memory of one size on every rank, which every rank can reach. */
typedef struct mori_symmetric mori_symmetric;

/* It reads as zeros.
 * [creates; one thread; collective; not capturable] */
mori_status mori_symmetric_allocate(mori_comm* comm, int64_t bytes, mori_symmetric** memory);

/* Makes any slice of your memory on the rank's device symmetric. Keep that until
 * mori_symmetric_free() has succeeded, or every rank has destroyed its handles or ended.
 * [keeps; one thread; collective; not capturable] */
mori_status mori_symmetric_register(mori_comm* comm, mori_buffer buffer, mori_symmetric** memory);

/* Another handle to the same memory. An allocation lives while any of them does.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_symmetric_clone(mori_symmetric* memory, mori_symmetric** clone);

/* Destroys the handle when all ranks have called. Their kernels must be done with the memory, and a
 * registration must have no other handle. If it fails, the handle is still yours.
 * [releases; one thread; collective; not capturable] */
mori_status mori_symmetric_free(mori_comm* comm, mori_symmetric* memory);

/* Peers keep what they have mapped of an allocation.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_symmetric_destroy(mori_symmetric* memory);

/* This rank's part.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_local(mori_symmetric* memory, mori_buffer* part);

/* Any rank's part, on this rank's device. It is empty if that is not mapped here.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_peer(mori_symmetric* memory, int32_t rank, mori_buffer* part);

/* ---- Collectives ---- */

/* One sequence of calls, each of which must follow the last on the device, as on one stream. Their
 * buffers are on the rank's device, and overlap only as a comment allows. */
typedef struct mori_collectives mori_collectives;

typedef struct mori_collectives_options {
  uint64_t struct_size;
  int64_t blocks;          /* the most thread blocks of a call, or threads on the CPU */
  int64_t workspace_bytes; /* the most symmetric memory to take on each rank; by default 32 MiB */
} mori_collectives_options;

typedef int32_t mori_reduce_op;
#define MORI_SUM 1
#define MORI_PROD 2
#define MORI_MIN 3
#define MORI_MAX 4
#define MORI_AVG 5

typedef int32_t mori_algorithm;
#define MORI_ALGORITHM_AUTO 0
#define MORI_ALGORITHM_ONE_SHOT 1
#define MORI_ALGORITHM_TWO_SHOT 2
#define MORI_ALGORITHM_RING 3
#define MORI_ALGORITHM_RECURSIVE_DOUBLING 4

/* Where each rank's elements lie in a buffer. The arrays are on the host. */
typedef struct mori_portions {
  const int64_t* counts;
  const int64_t* offsets; /* null if the portions follow each other */
  int64_t length;         /* of each array: the number of ranks */
} mori_portions;

/* `options` may be null.
 * [creates; one thread; collective; not capturable] */
mori_status mori_collectives_create(mori_comm* comm, const mori_collectives_options* options,
                                    mori_collectives** collectives);

/* Calls that are queued still run. Launches of graphs must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_collectives_destroy(mori_collectives* collectives);

/* The blocks that the ranks agreed on, and the workspace that was taken.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_collectives_get_options(mori_collectives* collectives,
                                         mori_collectives_options* options);

/* What MORI_ALGORITHM_AUTO stands for in an all-reduce of `bytes`.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_collectives_algorithm_for(mori_collectives* collectives, int64_t bytes,
                                           mori_algorithm* algorithm);

/* `output` may be `input`. The dtype is a half type, float32, float64, int32 or int64.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_reduce(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                            mori_algorithm algorithm, void* stream);

/* `input` has a portion for each rank, and `output` may be this rank's.
 * [borrows; one thread; collective; capturable] */
mori_status mori_reduce_scatter(mori_collectives* collectives, mori_const_buffer input,
                                mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                                void* stream);

/* `output` has a portion from each rank, and `input` may be this rank's.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_gather(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream);

/* [borrows; one thread; collective; capturable] */
mori_status mori_broadcast(mori_collectives* collectives, mori_buffer data, mori_dtype dtype,
                           int32_t root, void* stream);

/* Both buffers have an equal portion for each rank.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_to_all(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream);

/* A rank sends a peer as many elements as that peer receives from it.
 * [borrows; one thread; collective; capturable] */
mori_status mori_all_to_all_v(mori_collectives* collectives, mori_const_buffer input,
                              mori_portions sent, mori_buffer output, mori_portions received,
                              mori_dtype dtype, void* stream);

/* Later work on `stream` starts when every rank's earlier work on its own has ended.
 * [borrows; one thread; collective; capturable] */
mori_status mori_barrier(mori_collectives* collectives, void* stream);

/* ---- Mixture of experts: see docs/moe.md ---- */

/* A plan: the buffers of a MoE exchange, which any number of layers can share. A slot's calls must
 * follow each other on the device, as on one stream. Their buffers are on the rank's device. */
typedef struct mori_moe mori_moe;

typedef int32_t mori_moe_layout;
#define MORI_MOE_LAYOUT_TOKEN 1  /* a token arrives once at each rank with any of its experts */
#define MORI_MOE_LAYOUT_EXPERT 2 /* a row for each used top-k slot, grouped by local expert */

#define MORI_MOE_SPLIT 1        /* calls can be made as a send and a receive */
#define MORI_MOE_ZERO_PADDING 2 /* rows that only fill up an expert's are zeros, and not stale */
/* In the expert layout, the slots of a token that name the same expert share one row. */
#define MORI_MOE_MERGE_REPEATS 4

/* All ranks give the same, except for `blocks`. The five after `struct_size` have no default. */
typedef struct mori_moe_options {
  uint64_t struct_size;
  int32_t num_experts;
  int32_t top_k;
  int64_t max_tokens; /* that one rank dispatches in one call */
  /* For rows as they arrive. A call may use any width and dtype whose rows fit in as many bytes. */
  int64_t hidden;
  mori_dtype dtype;
  mori_dtype combine_dtype; /* `dtype`, or bfloat16 if that is no 16- or 32-bit float */
  int64_t scale_bytes;      /* for each row */
  int32_t slots;            /* independent sets of buffers; by default one */
  int32_t blocks;           /* the most thread blocks of a call, or threads on the CPU */
  mori_moe_layout layout;   /* by default the token layout */
  int32_t local_experts;    /* the most that a placement gives a rank; by default an even share */
  int64_t max_received;     /* the rows that a rank has room for; by default the worst case */
  int64_t alignment;        /* in the expert layout, of each expert's first row */
  int64_t expert_capacity;  /* in the expert layout, a fixed number of rows for each expert */
  uint64_t flags;           /* MORI_MOE_SPLIT, MORI_MOE_ZERO_PADDING and MORI_MOE_MERGE_REPEATS */
} mori_moe_options;

/* The rows that a rank has received: by source rank and token, and in the expert layout first by
 * expert. There, a row has one id and one weight, and in the token layout top_k of each. */
typedef struct mori_moe_received {
  uint64_t struct_size;
  int64_t capacity;           /* the rows that each array has room for */
  mori_buffer count;          /* one int32: where the rows end */
  mori_buffer tokens;         /* rows of the width of the dispatch, with no gaps */
  mori_buffer scales;         /* the same */
  mori_buffer expert_ids;     /* int32; -1 for an unused slot, and in a row that holds no token */
  mori_buffer weights;        /* float32 */
  mori_buffer source_ranks;   /* int32 */
  mori_buffer source_indices; /* int32 */
  mori_buffer expert_counts;  /* int32 [local_experts], in the expert layout */
  mori_buffer expert_offsets; /* int32 [local_experts + 1], in the expert layout */
} mori_moe_received;

#define MORI_DISPATCH_REPLAY 1        /* follow `route` as it is: no ids, weights or placement */
#define MORI_DISPATCH_POWER_OF_TWO 2  /* round the scales that `quantize` makes up to one */
#define MORI_DISPATCH_COLUMN_SCALES 4 /* scales arrive as [32-bit words of a row, rows] */

/* A rank with no tokens gives empty buffers for them, and all else as the others do. */
typedef struct mori_dispatch_args {
  uint64_t struct_size;
  mori_const_buffer tokens; /* [tokens, hidden] */
  int64_t hidden;           /* by default the plan's */
  mori_dtype dtype;         /* by default the plan's, or with `quantize`, bfloat16 */
  mori_dtype id_dtype;      /* MORI_INT32 or MORI_INT64 */
  /* [tokens, top_k] global ids. A negative id is an unused slot. */
  mori_const_buffer expert_ids;
  mori_const_buffer weights; /* float32 [tokens, top_k]; by default all 1 */
  /* Of mori_moe_route_bytes(), aligned to 8. It is filled with all that combine needs. */
  mori_buffer route;
  mori_const_buffer scales; /* [tokens, scale_bytes], which travel as they are */
  int64_t scale_bytes;
  mori_const_buffer placement; /* from mori_moe_write_placement() */
  mori_buffer load;            /* int64 [num_experts]: each grows by its expert's slots */
  mori_dtype quantize;         /* an FP8 e4m3 type, with a float32 scale for every 128 values */
  uint32_t flags;              /* MORI_DISPATCH_... */
  mori_dtype scale_dtype;      /* only for the ranks to compare; by default float32 */
  /* At most the plan's, which is the default. Rows arrive as in a plan with this capacity. */
  int32_t expert_capacity;
} mori_dispatch_args;

#define MORI_COMBINE_UNWEIGHTED 1       /* the expert layout multiplies by no weights */
#define MORI_COMBINE_WEIGHT_GRADIENTS 2 /* the last two buffers are given, on all ranks */

typedef struct mori_combine_args {
  uint64_t struct_size;
  /* Row i answers received row i. It costs no copy if it starts at mori_moe_combine_buffer(). */
  mori_const_buffer expert_output;
  mori_const_buffer route;
  mori_buffer out;  /* [the route's tokens, hidden] */
  int64_t hidden;   /* by default the plan's */
  mori_dtype dtype; /* by default the plan's combine_dtype */
  uint32_t flags;   /* MORI_COMBINE_... */
  /* float32 [tokens, top_k], in place of those that the expert layout has dispatched */
  mori_const_buffer weights;
  /* float32: the weights' gradients for each row of expert output, and their way back */
  mori_const_buffer weight_gradient_rows;
  mori_buffer weight_gradients; /* [tokens, top_k] */
} mori_combine_args;

/* [creates; one thread; collective; not capturable] */
mori_status mori_moe_create(mori_comm* comm, const mori_moe_options* options, mori_moe** moe);

/* Calls that are queued still run. Launches of graphs must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_moe_destroy(mori_moe* moe);

/* With the defaults filled in, and `blocks` lowered to what fits on the device.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_get_options(mori_moe* moe, mori_moe_options* options);

/* The device memory that each slot of such a plan would take on each rank.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_slot_bytes(const mori_moe_options* options, int32_t ranks, int64_t* bytes);

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_route_bytes(mori_moe* moe, int64_t tokens, int64_t* bytes);

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_placement_bytes(mori_moe* moe, int64_t* bytes);

/* Without a placement, `rank` has the experts from `begin` up to before `end`.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_experts_of(mori_moe* moe, int32_t rank, int32_t* begin, int32_t* end);

/* Fills `placement`, aligned to 8, from `experts`: [ranks, local_experts] on the host, where -1 is
 * none and an expert that comes twice has replicas. It waits for the stream.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_moe_write_placement(mori_moe* moe, const int32_t* experts, int64_t length,
                                     mori_buffer placement, void* stream);

/* Where a slot's dispatches put their rows. These stay until this rank's stream reaches the slot's
 * next dispatch or receive of one. A combine from there must have that dispatch's route.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_moe_get_received(mori_moe* moe, int32_t slot, mori_moe_received* received);

/* Room for a slot's expert output. After mori_moe_combine_send(), do not write there until the slot
 * has received its next dispatch.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_moe_combine_buffer(mori_moe* moe, int32_t slot, mori_buffer* buffer);

/* Sends each token to its experts' ranks. If `out` is not null, what arrives is also copied to
 * those of its buffers that are not empty.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_dispatch(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                              const mori_moe_received* out, void* stream);

/* Sums, for each token of the route, the rows that the ranks have made for it.
 * [borrows; one thread; collective; capturable] */
mori_status mori_moe_combine(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                             void* stream);

/* The first half of a dispatch, which waits for no rank. The receive is the slot's next call, and
 * the route is kept until that has run.
 * [keeps; one thread; collective; capturable] */
mori_status mori_moe_dispatch_send(mori_moe* moe, int32_t slot, const mori_dispatch_args* args,
                                   void* stream);

/* [borrows; one thread; collective; capturable] */
mori_status mori_moe_dispatch_receive(mori_moe* moe, int32_t slot, const mori_moe_received* out,
                                      void* stream);

/* The first half of a combine. The receive is the slot's next call. The route, the weights and the
 * two outputs are kept until that has run.
 * [keeps; one thread; collective; capturable] */
mori_status mori_moe_combine_send(mori_moe* moe, int32_t slot, const mori_combine_args* args,
                                  void* stream);

/* [borrows; one thread; collective; capturable] */
mori_status mori_moe_combine_receive(mori_moe* moe, int32_t slot, void* stream);

/* ---- SHMEM: see docs/shmem.md ---- */

/* Local buffers are on the rank's device or the host. A call on a stream is complete at its peer
 * before the stream's next work starts. */
typedef struct mori_shmem mori_shmem;

/* In place of a stream: the call waits for none, and returns when it is complete. */
#define MORI_BLOCKING ((void*)(intptr_t)-1)

/* For a wait that does not know which rank will end it. */
#define MORI_ANY_RANK (-1)

/* The same offset, in bytes, on every rank. */
typedef struct mori_place {
  mori_symmetric* memory;
  int64_t offset;
} mori_place;

/* Words are aligned to their size. A 32-bit one uses the low half of a value. */
typedef int32_t mori_word_type;
#define MORI_WORD_INT32 1
#define MORI_WORD_UINT32 2
#define MORI_WORD_INT64 3
#define MORI_WORD_UINT64 4

typedef struct mori_word {
  mori_place place;
  mori_word_type type;
  int32_t reserved; /* zero */
} mori_word;

typedef int32_t mori_signal_op;
#define MORI_SIGNAL_SET 1
#define MORI_SIGNAL_ADD 2

typedef int32_t mori_atomic_op;
#define MORI_ATOMIC_ADD 1
#define MORI_ATOMIC_AND 2
#define MORI_ATOMIC_OR 3
#define MORI_ATOMIC_XOR 4
#define MORI_ATOMIC_SWAP 5

typedef int32_t mori_compare;
#define MORI_COMPARE_EQ 1
#define MORI_COMPARE_NE 2
#define MORI_COMPARE_GT 3
#define MORI_COMPARE_GE 4
#define MORI_COMPARE_LT 5
#define MORI_COMPARE_LE 6

/* [creates; one thread; collective; not capturable] */
mori_status mori_shmem_create(mori_comm* comm, mori_shmem** shmem);

/* Launches of graphs, and kernels that were given its context, must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_shmem_destroy(mori_shmem* shmem);

/* [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put(mori_shmem* shmem, mori_place to, mori_const_buffer from, int32_t peer,
                           void* stream);

/* [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_get(mori_shmem* shmem, mori_buffer to, mori_place from, int32_t peer,
                           void* stream);

/* Puts, and then sets or adds to the unsigned 64-bit word at `signal` on the same peer.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put_signal(mori_shmem* shmem, mori_place to, mori_const_buffer from,
                                  mori_place signal, uint64_t value, mori_signal_op op,
                                  int32_t peer, void* stream);

/* Writes a word whole.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_put_value(mori_shmem* shmem, mori_word to, uint64_t value, int32_t peer,
                                 void* stream);

/* Reads a word whole, and blocks. A signed one is extended with its sign.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_shmem_get_value(mori_shmem* shmem, mori_word from, int32_t peer, uint64_t* value);

/* Unless `fetched` is empty, it gets the word's old value, and has that word's size. It is on the
 * host for MORI_BLOCKING, and otherwise on the device.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_atomic(mori_shmem* shmem, mori_atomic_op op, mori_word word, uint64_t value,
                              int32_t peer, mori_buffer fetched, void* stream);

/* The same, for a swap that happens only if the word holds `expected`.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_compare_swap(mori_shmem* shmem, mori_word word, uint64_t expected,
                                    uint64_t value, int32_t peer, mori_buffer fetched,
                                    void* stream);

/* Waits until this rank's own word compares so with `value`. A timeout blames the rank `from`.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_wait_until(mori_shmem* shmem, mori_word word, mori_compare compare,
                                  uint64_t value, int32_t from, void* stream);

/* Makes that comparison once, and gives 1 or 0.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_shmem_test(mori_shmem* shmem, mori_word word, mori_compare compare, uint64_t value,
                            int32_t* holds);

/* At each peer, the puts and atomics of earlier kernels arrive before later ones.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_fence(mori_shmem* shmem, void* stream);

/* Completes those of earlier kernels.
 * [borrows; thread-safe; local; capturable] */
mori_status mori_shmem_quiet(mori_shmem* shmem, void* stream);

/* A quiet, and a wait for every rank's. A handle has one barrier at a time.
 * [borrows; one thread; collective; capturable] */
mori_status mori_shmem_barrier(mori_shmem* shmem, void* stream);

/* What your own kernels take, in the layout of these headers. mori_device.h has the types. */
#define MORI_LAYOUT_VERSION 1
#define MORI_SHMEM_CONTEXT_BYTES 144
#define MORI_SYMMETRIC_PTR_BYTES 72

/* Writes a mori::ShmemContext to host memory. A version that the library cannot give is refused.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_shmem_get_context(mori_shmem* shmem, uint32_t layout_version, mori_buffer context);

/* The same for a mori::SymmetricPtr.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_symmetric_get_pointer(mori_place place, uint32_t layout_version,
                                       mori_buffer pointer);

/* ---- Transfers: see docs/transfers.md ---- */

/* Reads and writes between programs that come and go. These calls need no communicator. Names and
 * messages are any bytes. A `timeout_ms` argument of zero does not wait. An interrupt ends only
 * the call, and cancels no transfer. */

/* It listens for peers, and connects to them. */
typedef struct mori_agent mori_agent;
/* Memory of an agent, and of one of its peers. */
typedef struct mori_region mori_region;
typedef struct mori_remote_region mori_remote_region;
/* Checked and merged pieces, which can be posted any number of times, also at once. */
typedef struct mori_batch mori_batch;
/* A posted batch. Once it has ended, in any way, its local memory is not touched again. */
typedef struct mori_transfer mori_transfer;
/* A list of notifications, or of lost peers. */
typedef struct mori_notices mori_notices;

/* A link that is named is the only one used, also within a node. */
typedef int32_t mori_link_choice;
#define MORI_LINK_CHOICE_AUTO 0
#define MORI_LINK_CHOICE_LOCAL 1 /* those of one node */
#define MORI_LINK_CHOICE_VERBS 2
#define MORI_LINK_CHOICE_TCP 3

typedef struct mori_agent_options {
  uint64_t struct_size;
  const char* listen; /* by default "127.0.0.1:0": a free port, for this machine alone */
  const char* token;  /* that peers must present; by default MORI_TOKEN, or else a random one */
  int64_t timeout_ms; /* for a peer that makes no progress; by default MORI_TIMEOUT or 120 s */
  const char* rdma_devices; /* as MORI_RDMA_DEVICES, which is the default */
  mori_link_choice link;
  int32_t queue_depth; /* of each RDMA connection; by default 256 */
} mori_agent_options;

typedef struct mori_agent_info {
  uint64_t struct_size;
  mori_const_buffer name;
  const char* address; /* where peers reach it */
  const char* token;
} mori_agent_info;

/* Peers know it by `name`, so give each agent its own, of 1 to 256 bytes. `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_create(mori_const_buffer name, const mori_agent_options* options,
                              mori_agent** agent);

/* [lends; thread-safe; local; not capturable] */
mori_status mori_agent_get_info(mori_agent* agent, mori_agent_info* info);

/* Fails its transfers and other threads' waits, and ends all access to its regions.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_close(mori_agent* agent);

/* It waits for the agent's transfers, and closes it.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_agent_destroy(mori_agent* agent);

#define MORI_REGION_READ_ONLY 1 /* no peer writes it, and no read of this agent does */

/* `buffer` is on `device`, or for null on the host. Keep it until the region is deregistered.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_region_register(mori_agent* agent, mori_device* device, mori_buffer buffer,
                                 uint64_t flags, mori_region** region);

/* Zeroed memory, which lives until the region is destroyed and no batch, transfer or queue has it.
 * On the host, peers of this node copy it fastest.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_region_allocate(mori_agent* agent, mori_device* device, int64_t bytes,
                                 uint64_t flags, mori_region** region);

/* [lends; thread-safe; local; not capturable] */
mori_status mori_region_buffer(mori_region* region, mori_buffer* buffer);

/* Makes one for a peer's mori_agent_attach(). It has the agent's token, so it is a secret. The
 * bytes are valid until this thread makes another.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_region_descriptor(mori_region* region, mori_const_buffer* descriptor);

/* Ends all transfers from and to it. Once it has succeeded, the memory is not touched again. It
 * can time out on a peer of this node that has stopped in a copy, and can then be tried again.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_region_deregister(mori_region* region);

/* It ends peers' access, but waits for a stopped one only for a few seconds. This agent's transfers
 * go on: for registered memory, it waits for them and then deregisters it.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_region_destroy(mori_region* region);

/* Connects to the descriptor's agent, unless it is connected.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_attach(mori_agent* agent, mori_const_buffer descriptor,
                              mori_remote_region** remote);

typedef struct mori_remote_region_info {
  uint64_t struct_size;
  mori_const_buffer peer;
  int64_t bytes;
  uint64_t flags; /* MORI_REGION_... */
} mori_remote_region_info;

/* [lends; thread-safe; local; not capturable] */
mori_status mori_remote_region_get_info(mori_remote_region* remote, mori_remote_region_info* info);

/* It is unmapped once its batches and transfers have gone too.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_remote_region_destroy(mori_remote_region* remote);

/* For notifications. This user's agents on this node need no token. For others, a null `token`
 * stands for the one that this agent was given. The name in `peer` is valid until this thread
 * connects again.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_agent_connect(mori_agent* agent, const char* address, const char* token,
                               mori_const_buffer* peer);

typedef int32_t mori_link;
#define MORI_LINK_MAPPED 1       /* a copy, by the CPU or a kernel, through a mapping */
#define MORI_LINK_CROSS_MEMORY 2 /* a copy by the operating system */
#define MORI_LINK_VERBS 3
#define MORI_LINK_TCP 4
#define MORI_LINK_LOCAL_SOCKET 5 /* on one node, where neither of the first two reaches */

/* The link that a transfer between the two takes now.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_link(mori_agent* agent, mori_region* local, mori_remote_region* remote,
                            mori_link* link);

typedef int32_t mori_direction;
#define MORI_DIRECTION_WRITE 1
#define MORI_DIRECTION_READ 2

/* Pieces between one pair of regions. The arrays are of int64_t on the host, and count bytes. */
typedef struct mori_pieces {
  mori_region* local;
  mori_remote_region* remote;
  mori_const_buffer local_offsets;
  mori_const_buffer remote_offsets;
  mori_const_buffer sizes; /* or one for all */
} mori_pieces;

/* `parts` has `length` elements, whose remote regions are all of one peer. `each` is the size of
 * one, and has the rules of a `struct_size`. Pieces move in any order, and so do transfers.
 * Within one process, a batch that overwrites its own sources reads them first.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_batch_prepare(mori_agent* agent, mori_direction direction,
                               const mori_pieces* parts, int64_t length, int64_t each,
                               mori_batch** batch);

typedef struct mori_batch_info {
  uint64_t struct_size;
  int64_t bytes;
  int64_t pieces; /* after merging */
} mori_batch_info;

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_batch_get_info(mori_batch* batch, mori_batch_info* info);

/* Its transfers go on.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_batch_destroy(mori_batch* batch);

#define MORI_POST_NOTIFY 1       /* send `notification` even if it is empty */
#define MORI_POST_AFTER_STREAM 2 /* start after `stream` even if it is null, the default one */

typedef struct mori_post_options {
  uint64_t struct_size;
  uint64_t flags; /* MORI_POST_... */
  /* It reaches the peer once, after all of the bytes are in place. The transfer succeeds only when
   * the peer has it, and fails if the peer has left too many unread. */
  mori_const_buffer notification;
  void* stream; /* the transfer starts after what is on it now, */
  void* event;  /* or after this CUevent or hipEvent_t, which must stay until the transfer ends */
  mori_device* device; /* of those two; by default the first GPU that a local region is on */
} mori_post_options;

/* A peer that is lost or a region that is gone fails the transfer, and not this call. `options`
 * may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_batch_post(mori_batch* batch, const mori_post_options* options,
                            mori_transfer** transfer);

/* Once all have ended, it returns the first failure among them, or else gives a `done` of 1: the
 * bytes are readable at their destinations. After `timeout_ms` it gives 0, and cancels nothing.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait_all(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int32_t* done);

/* The same for one.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait(mori_transfer* transfer, int64_t timeout_ms, int32_t* done);

/* Gives the index of one that has ended, in any way, or -1 after `timeout_ms`.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_wait_any(mori_transfer* const* transfers, int64_t length,
                                   int64_t timeout_ms, int64_t* index);

/* Makes it end soon with MORI_ERROR_ABORTED and no notification, unless it has ended. Bytes that
 * have been sent can still land at the peer. If its notification has been sent, it succeeds once
 * the peer has that, or else is cancelled after a second.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_transfer_cancel(mori_transfer* transfer);

/* The transfer goes on.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_transfer_destroy(mori_transfer* transfer);

/* Sends up to 1 MiB to a peer that either side has connected to, and waits until the peer has
 * it. It fails with MORI_ERROR_RESOURCE_EXHAUSTED if the peer has left too many unread.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_notify(mori_agent* agent, mori_const_buffer peer, mori_const_buffer message);

/* Takes all that have come, once there is one. After `timeout_ms`, `count` is zero and `notices`
 * is null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_notifications(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                     int64_t* count);

/* The same for peers that have died or closed. By then, nothing more of theirs lands here.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_agent_lost_peers(mori_agent* agent, int64_t timeout_ms, mori_notices** notices,
                                  int64_t* count);

typedef struct mori_notice {
  uint64_t struct_size;
  mori_const_buffer peer;
  mori_const_buffer message; /* the notification, or text that says why the peer was lost */
  mori_status status;        /* of a loss */
  int32_t reserved;
} mori_notice;

/* [lends; thread-safe; local; not capturable] */
mori_status mori_notices_get(mori_notices* notices, int64_t index, mori_notice* notice);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_notices_destroy(mori_notices* notices);

/* Once it has succeeded, no agent of that name reads or writes this one's memory until it attaches
 * a descriptor that was made after this call. It can time out as mori_region_deregister() can.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_revoke(mori_agent* agent, mori_const_buffer peer);

/* Of this agent's transfers with a peer that is connected, since it has been.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_agent_counters(mori_agent* agent, mori_const_buffer peer, mori_counters* counters);

/* ---- RDMA: see docs/verbs.md ---- */

/* These calls need no communicator. Where RDMA is unavailable, the first two fail with
 * MORI_ERROR_FAILED_PRECONDITION and say why.
 *
 * Ports, requests and completions come in arrays of `length` elements. `each` is the size of one,
 * and has the rules of a `struct_size`. */

/* An RDMA device, opened. Its regions work with its endpoints. */
typedef struct mori_rdma_context mori_rdma_context;
/* Where the completions of any number of endpoints wait. It never overflows. */
typedef struct mori_rdma_queue mori_rdma_queue;
/* One end of a reliable connection. Its first failure sticks, and fails all its requests. */
typedef struct mori_rdma_endpoint mori_rdma_endpoint;
/* Registered memory of this process, and of a peer. */
typedef struct mori_rdma_region mori_rdma_region;
typedef struct mori_rdma_remote mori_rdma_remote;

#define MORI_RDMA_PORT_ETHERNET 1 /* RoCE, and not InfiniBand */
#define MORI_RDMA_PORT_ATOMICS 2

typedef struct mori_rdma_port {
  char device[64]; /* a string, such as "mlx5_0" */
  int32_t number;  /* from 1 */
  uint32_t flags;  /* MORI_RDMA_PORT_... */
  int64_t megabits_per_second;
  int32_t mtu;
  int32_t max_depth; /* of an endpoint's sends, and of its receives */
  int64_t max_endpoints;
  int64_t max_message_bytes; /* mori splits a longer request, */
  int64_t max_region_bytes;  /* and a larger region */
} mori_rdma_port;

/* The ports that are up and that MORI_RDMA_DEVICES allows. If `near` is a GPU, the best for it come
 * first. It writes as many as fit, and `count` is how many there are: one or more.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_list_ports(mori_device* near, mori_rdma_port* ports, int64_t length,
                                 int64_t each, int64_t* count);

/* A null `name` stands for the first of those ports.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_context_open(const char* name, mori_rdma_context** context);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_context_destroy(mori_rdma_context* context);

typedef int32_t mori_rdma_access;
#define MORI_RDMA_ACCESS_READ_WRITE 0 /* peers can read it, write it and do atomics */
#define MORI_RDMA_ACCESS_READ_ONLY 1  /* no request writes it, so it may be constant */
#define MORI_RDMA_ACCESS_LOCAL 2      /* only this side's requests reach it */

/* `buffer` is on `device`, or for null on the host. Keep it until the region is deregistered. If
 * the NIC cannot reach a GPU's memory, it fails with MORI_ERROR_UNSUPPORTED.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_rdma_region_register(mori_rdma_context* context, mori_device* device,
                                      mori_buffer buffer, mori_rdma_access access,
                                      mori_rdma_region** region);

/* For a peer's mori_rdma_remote_parse(). It lets any connected peer in, so it is a secret.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_region_descriptor(mori_rdma_region* region, mori_const_buffer* descriptor);

/* After it, no request of either side reaches the memory. If it fails, the handle is still yours.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_region_deregister(mori_rdma_region* region);

/* [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_parse(mori_const_buffer descriptor, mori_rdma_remote** remote);

/* [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_bytes(mori_rdma_remote* remote, int64_t* bytes);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_remote_destroy(mori_rdma_remote* remote);

typedef int32_t mori_rdma_op;
#define MORI_RDMA_SEND 1
#define MORI_RDMA_RECEIVE 2
#define MORI_RDMA_WRITE 3
#define MORI_RDMA_WRITE_WITH_IMMEDIATE 4 /* also completes one of the peer's receives */
#define MORI_RDMA_READ 5
#define MORI_RDMA_FETCH_ADD 6 /* on an aligned 64-bit word, whose old value goes to `local` */
#define MORI_RDMA_COMPARE_SWAP 7

#define MORI_RDMA_REQUEST_UNSIGNALED 1 /* only a failure or a receive gives a completion */
#define MORI_RDMA_REQUEST_FENCED 2     /* it starts when earlier reads and atomics have completed */

/* Its memory is the NIC's until it has completed, or a later request on the endpoint has. */
typedef struct mori_rdma_request {
  mori_rdma_op op;
  uint32_t flags; /* MORI_RDMA_REQUEST_... */
  uint64_t id;    /* for its completion */
  int64_t bytes;  /* of an atomic, 8 or zero */
  mori_rdma_region* local;
  int64_t local_offset;
  mori_rdma_remote* remote; /* null for a send or a receive */
  int64_t remote_offset;
  /* In place of `local`, for a send or write of up to the endpoint's inline_bytes. It is host
   * memory that need not be registered, and is free again when the call returns. */
  const void* inline_data;
  uint64_t operand;  /* to add, or to swap in */
  uint64_t expected; /* by a compare-swap */
  uint32_t immediate;
  uint32_t reserved; /* zero */
} mori_rdma_request;

#define MORI_RDMA_COMPLETION_IMMEDIATE 1 /* a receive that a write with immediate has completed */

typedef struct mori_rdma_completion {
  uint64_t id;
  mori_status status;
  mori_rdma_op op;
  const char* message; /* why it has failed, or else empty. Valid until this thread polls again. */
  int64_t bytes;       /* that were moved, which for a receive is the length of the message */
  uint32_t endpoint;   /* its number */
  uint32_t flags;      /* MORI_RDMA_COMPLETION_... */
  uint32_t immediate;
  uint32_t reserved;
} mori_rdma_completion;

/* `entries` is by default 4096. Where the device can, it grows with its endpoints' depths.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_create(mori_rdma_context* context, int32_t entries,
                                   mori_rdma_queue** queue);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_destroy(mori_rdma_queue* queue);

/* Takes the completions that are ready, as many as fit. If there is none, it waits up to
 * `timeout_ms` for one, which for zero is not at all, and then gives a `count` of zero. An
 * interrupt ends only the wait. A failed request is a completion, and no failure of this call.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_poll(mori_rdma_queue* queue, mori_rdma_completion* completions,
                                 int64_t length, int64_t each, int64_t timeout_ms, int64_t* count);

/* For an event loop. It gives a file descriptor, always the same, that becomes readable when there
 * may be a completion, also one from before this call. Then poll, and arm again.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_queue_arm(mori_rdma_queue* queue, int32_t* fd);

#define MORI_RDMA_ENDPOINT_GID_INDEX 1 /* use `gid_index`, not the best that the peer reaches */

/* Sizes are lowered to what the device has. */
typedef struct mori_rdma_endpoint_options {
  uint64_t struct_size;
  int64_t timeout_ms;    /* of a wait for the peer; by default MORI_TIMEOUT, or else 120 s */
  int32_t port;          /* by default the first that is up */
  int32_t send_depth;    /* by default 256 */
  int32_t receive_depth; /* by default 256 */
  int32_t inline_bytes;  /* by default 64 */
  int32_t traffic_class; /* for RoCE, four times the DSCP */
  int32_t service_level;
  int32_t gid_index;
  uint32_t flags; /* MORI_RDMA_ENDPOINT_... */
} mori_rdma_endpoint_options;

typedef struct mori_rdma_endpoint_info {
  uint64_t struct_size;
  mori_const_buffer handle; /* for the peer's mori_rdma_endpoint_connect() */
  uint32_t number;          /* as in its completions */
  int32_t inline_bytes;
} mori_rdma_endpoint_info;

/* It is on the context of `queue`, and its completions go there. `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_create(mori_rdma_queue* queue,
                                      const mori_rdma_endpoint_options* options,
                                      mori_rdma_endpoint** endpoint);

/* The NIC lets go of its requests' memory, and they give no more completions.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_destroy(mori_rdma_endpoint* endpoint);

/* [lends; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_get_info(mori_rdma_endpoint* endpoint,
                                        mori_rdma_endpoint_info* info);

/* Both sides call it, each with the other's handle. It does not wait for the peer: a request that
 * arrives before that has connected is repeated for about 2 s.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_connect(mori_rdma_endpoint* endpoint, mori_const_buffer handle);

/* Starts the requests in order. An error means that none has started. While the send queue is full
 * it waits, and a timeout or an interrupt then fails the endpoint and with it the requests.
 * Receives never wait, and can be posted before connecting.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_post(mori_rdma_endpoint* endpoint, const mori_rdma_request* requests,
                                    int64_t length, int64_t each);

/* Posts any one request but a receive, waits for it as above, and returns its status. It gives the
 * queue no completion.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_execute(mori_rdma_endpoint* endpoint,
                                       const mori_rdma_request* request, int64_t each);

/* Gives the endpoint's failure, and waits for nothing.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_check(mori_rdma_endpoint* endpoint);

/* Fails it, so that its requests complete without waiting for the peer.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_rdma_endpoint_abort(mori_rdma_endpoint* endpoint);

/* ---- Queues that kernels drive: see docs/queues.md ---- */

/* These calls set up endpoints, and need no communicator. Kernels post the requests, with the calls
 * of mori_device.h. On a GPU, making or destroying an endpoint can wait for running kernels. */

/* A device with its nearest NIC, or with TCP. Its regions work with its endpoints. */
typedef struct mori_queue_context mori_queue_context;
typedef struct mori_queue_region mori_queue_region;
/* One end of a reliable connection. Its first failure sticks. */
typedef struct mori_queue_endpoint mori_queue_endpoint;

#define MORI_QUEUE_CONTEXT_WITHOUT_NIC 1 /* TCP, which reaches only others that use it */

/* For the kernels of `device`. Where there is no NIC, or MORI_TRANSPORT is tcp, it is without one.
 * If MORI_RDMA_DEVICES or MORI_TRANSPORT asks for a NIC, that there is none is an error.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_context_open(mori_device* device, uint64_t flags,
                                    mori_queue_context** context);

/* [releases; thread-safe; local; not capturable] */
mori_status mori_queue_context_destroy(mori_queue_context* context);

/* A mori::QueueAddress: registered memory, as a request names it. Add offsets to `address`. */
typedef struct mori_queue_address {
  uint64_t address;
  uint32_t key;
  uint32_t reserved;
} mori_queue_address;

/* `buffer` is on `device`, or for null on the host. Keep it until the region is deregistered. If
 * the NIC cannot reach it with one key, it fails with MORI_ERROR_UNSUPPORTED.
 * [keeps; thread-safe; local; not capturable] */
mori_status mori_queue_region_register(mori_queue_context* context, mori_device* device,
                                       mori_buffer buffer, mori_rdma_access access,
                                       mori_queue_region** region);

/* Its first byte, for this side's requests and for a peer's. `remote` is a secret.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_region_addresses(mori_queue_region* region, mori_queue_address* local,
                                        mori_queue_address* remote);

/* After it, no request of either side reaches the memory. If it fails, the handle is still yours.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_queue_region_deregister(mori_queue_region* region);

/* Without either of the first two, MORI_GPU_QUEUES chooses. */
#define MORI_QUEUE_ENDPOINT_PROXY 1     /* a host thread reads the queues */
#define MORI_QUEUE_ENDPOINT_DIRECT 2    /* the NIC does, or else making the endpoint fails */
#define MORI_QUEUE_ENDPOINT_GID_INDEX 4 /* use `gid_index` */

/* Depths are at most 16384, and are lowered to what the NIC has. */
typedef struct mori_queue_endpoint_options {
  uint64_t struct_size;
  int64_t timeout_ms;    /* of a kernel's wait; by default MORI_TIMEOUT, or else 120 s */
  const char* listen;    /* without a NIC, where it waits for its peer; by default on loopback */
  int32_t send_depth;    /* by default 256 */
  int32_t receive_depth; /* by default 256 */
  int32_t traffic_class; /* these three as for an RDMA endpoint */
  int32_t service_level;
  int32_t gid_index;
  uint32_t flags; /* MORI_QUEUE_ENDPOINT_... */
} mori_queue_endpoint_options;

/* `options` may be null.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_create(mori_queue_context* context,
                                       const mori_queue_endpoint_options* options,
                                       mori_queue_endpoint** endpoint);

/* Lets the kernels of `device` reach an agent's regions, and one or more of one peer's. It is
 * connected, and has no sends or receives. `addresses` gets the first byte of each local region,
 * and then of each remote one. Zero stands for a `depth` of 256, and for the agent's timeout.
 * [creates; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_on_regions(mori_device* device, mori_region* const* local,
                                           int64_t local_length, mori_remote_region* const* remote,
                                           int64_t remote_length, int32_t depth, int64_t timeout_ms,
                                           mori_queue_address* addresses,
                                           mori_queue_endpoint** endpoint);

/* Its requests end. The kernels that have its view must have ended.
 * [releases; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_destroy(mori_queue_endpoint* endpoint);

/* For the peer's mori_queue_endpoint_connect(). It is a secret. One on regions has no bytes.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_handle(mori_queue_endpoint* endpoint, mori_const_buffer* handle);

/* Both sides call it, each with the other's handle, before their kernels post.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_connect(mori_queue_endpoint* endpoint, mori_const_buffer handle);

#define MORI_QUEUE_VIEW_BYTES 304

/* Writes a mori::QueueView to host memory, as mori_shmem_get_context() does a context.
 * [lends; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_get_view(mori_queue_endpoint* endpoint, uint32_t layout_version,
                                         mori_buffer view);

/* Gives the first failure that a kernel has met, or an abort. It does not wait for kernels.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_check(mori_queue_endpoint* endpoint);

/* Fails it, so that kernels stop waiting.
 * [borrows; thread-safe; local; not capturable] */
mori_status mori_queue_endpoint_abort(mori_queue_endpoint* endpoint);

#ifdef __cplusplus
}
#endif

#endif /* MORI_H_ */
