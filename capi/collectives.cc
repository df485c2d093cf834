// All-reduce and the other collectives.
#include "mori/ops/collectives/collectives.h"

#include "capi/graphs.h"
#include "capi/handles.h"
#include "capi/moved_dtype.h"

using mori::Collectives;
using mori::DType;
using mori::capi::Bytes;
using mori::capi::Call;
using mori::capi::CheckSize;

struct mori_collectives {
  Collectives collectives;
  std::shared_ptr<mori::CommunicatorState> communicator;
  int64_t ranks;
  mori::capi::Turn turn;
  mori::capi::GraphTie graphs;
};

namespace {

mori_status Enqueue(mori_collectives* collectives, void* stream, mori::capi::Work work) {
  return mori::capi::CallOn("collectives", collectives, [&] {
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    collectives->graphs.TieCapturingGraph("mori_collectives");
    return collectives->turn.Take("these collectives", work);
  });
}

// `work` gets the type, and how many elements the buffer `name` has.
mori_status Enqueue(mori_collectives* collectives, void* stream, mori_dtype dtype, const char* name,
                    Bytes buffer,
                    absl::FunctionRef<absl::Status(Collectives&, DType, int64_t)> work) {
  return Enqueue(collectives, stream, [&] {
    MORI_ASSIGN_OR_RETURN(const DType type, mori::capi::MovedDTypeOf("dtype", dtype));
    MORI_ASSIGN_OR_RETURN(const int64_t count,
                          mori::capi::CountOf(name, buffer, MovedSizeOf(type), "elements"));
    return work(collectives->collectives, type, count);
  });
}

absl::StatusOr<mori::ReduceOp> OpOf(mori_reduce_op op) {
  return mori::capi::ConstantOf("op", op, mori::ReduceOp::kAvg);
}

// Refuses portions that do not lie within the `elements` of their buffer.
absl::StatusOr<mori::Portions> PortionsOf(const char* name, mori_portions given, int64_t ranks,
                                          int64_t elements) {
  if (given.length != ranks) {
    return mori::InvalidArgument(name, " has ", given.length, " portions, but there are ", ranks,
                                 " ranks");
  }
  if (given.counts == nullptr) return mori::InvalidArgument(name, ".counts is null");
  for (int64_t rank = 0, next = 0; rank < ranks; ++rank) {
    const int64_t count = given.counts[rank];
    const int64_t offset = given.offsets == nullptr ? next : given.offsets[rank];
    if (count < 0 || offset < 0 || count > elements - offset) {
      return mori::InvalidArgument(name, " has ", count, " elements at offset ", offset,
                                   " for rank ", rank, ", but its buffer has ", elements);
    }
    next = offset + count;
  }
  const auto length = static_cast<size_t>(ranks);
  return mori::Portions{{given.counts, length},
                        {given.offsets, given.offsets == nullptr ? 0 : length}};
}

}  // namespace

mori_status mori_opaque_dtype(const char* name, mori_dtype* dtype) {
  return Call([&] {
    MORI_REQUIRE(name);
    return mori::capi::Give("dtype", dtype, static_cast<mori_dtype>(mori::OpaqueDType(name)));
  });
}

mori_status mori_collectives_create(mori_comm* comm, const mori_collectives_options* options,
                                    mori_collectives** collectives) {
  return mori::capi::CallOnHosts(comm, [&] {
    MORI_REQUIRE(collectives);
    MORI_ASSIGN_OR_RETURN(const mori_collectives_options given,
                          mori::capi::ReadOrDefaults("options", options));
    MORI_RETURN_IF_ERROR(mori::CheckRange("blocks", given.blocks, 0, INT32_MAX));
    mori::CollectivesOptions own{.blocks = static_cast<int>(given.blocks)};
    if (given.workspace_bytes != 0) own.workspace_bytes = given.workspace_bytes;
    mori::Communicator& communicator = comm->communicator;
    MORI_ASSIGN_OR_RETURN(Collectives made, Collectives::Create(communicator, own));
    *collectives = new mori_collectives{std::move(made), communicator.state(), communicator.size()};
    return absl::OkStatus();
  });
}

mori_status mori_collectives_destroy(mori_collectives* collectives) {
  return mori::capi::Destroy(collectives);
}

mori_status mori_collectives_get_options(mori_collectives* collectives,
                                         mori_collectives_options* options) {
  return Call([&] {
    MORI_REQUIRE(collectives);
    const mori::CollectivesOptions& own = collectives->collectives.options();
    return mori::capi::Write(
        "options", {.blocks = own.blocks, .workspace_bytes = own.workspace_bytes}, options);
  });
}

mori_status mori_collectives_algorithm_for(mori_collectives* collectives, int64_t bytes,
                                           mori_algorithm* algorithm) {
  return Call([&] {
    MORI_REQUIRE(collectives);
    MORI_RETURN_IF_ERROR(mori::CheckRange("bytes", bytes, 0, INT64_MAX));
    return mori::capi::Give("algorithm", algorithm,
                            static_cast<int32_t>(collectives->collectives.AlgorithmFor(bytes)));
  });
}

mori_status mori_all_reduce(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                            mori_algorithm algorithm, void* stream) {
  return Enqueue(
      collectives, stream, dtype, "input", input, [&](Collectives& own, DType type, int64_t count) {
        MORI_RETURN_IF_ERROR(CheckSize("output", output, input.bytes));
        MORI_ASSIGN_OR_RETURN(const mori::ReduceOp reduce, OpOf(op));
        MORI_ASSIGN_OR_RETURN(
            const mori::AllReduceAlgorithm chosen,
            mori::capi::ConstantOf("algorithm", algorithm,
                                   mori::AllReduceAlgorithm::kRecursiveDoubling, 0));
        return own.AllReduce(input.data, output.data, count, type, reduce, stream, chosen);
      });
}

mori_status mori_reduce_scatter(mori_collectives* collectives, mori_const_buffer input,
                                mori_buffer output, mori_dtype dtype, mori_reduce_op op,
                                void* stream) {
  return Enqueue(
      collectives, stream, dtype, "output", output,
      [&](Collectives& own, DType type, int64_t count) {
        MORI_RETURN_IF_ERROR(CheckSize("input", input, output.bytes * collectives->ranks));
        MORI_ASSIGN_OR_RETURN(const mori::ReduceOp reduce, OpOf(op));
        return own.ReduceScatter(input.data, output.data, count, type, reduce, stream);
      });
}

mori_status mori_all_gather(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream) {
  return Enqueue(
      collectives, stream, dtype, "input", input, [&](Collectives& own, DType type, int64_t count) {
        MORI_RETURN_IF_ERROR(CheckSize("output", output, input.bytes * collectives->ranks));
        return own.AllGather(input.data, output.data, count, type, stream);
      });
}

mori_status mori_broadcast(mori_collectives* collectives, mori_buffer data, mori_dtype dtype,
                           int32_t root, void* stream) {
  return Enqueue(collectives, stream, dtype, "data", data,
                 [&](Collectives& own, DType type, int64_t count) {
                   return own.Broadcast(data.data, count, type, root, stream);
                 });
}

mori_status mori_all_to_all(mori_collectives* collectives, mori_const_buffer input,
                            mori_buffer output, mori_dtype dtype, void* stream) {
  return Enqueue(
      collectives, stream, dtype, "input", input, [&](Collectives& own, DType type, int64_t count) {
        MORI_RETURN_IF_ERROR(CheckSize("output", output, input.bytes));
        if (count % collectives->ranks != 0) {
          return mori::InvalidArgument("input has ", count, " elements, which do not divide among ",
                                       collectives->ranks, " ranks");
        }
        return own.AllToAll(input.data, output.data, count / collectives->ranks, type, stream);
      });
}

mori_status mori_all_to_all_v(mori_collectives* collectives, mori_const_buffer input,
                              mori_portions sent, mori_buffer output, mori_portions received,
                              mori_dtype dtype, void* stream) {
  return Enqueue(
      collectives, stream, dtype, "input", input, [&](Collectives& own, DType type, int64_t count) {
        const int64_t ranks = collectives->ranks;
        MORI_ASSIGN_OR_RETURN(const int64_t room,
                              mori::capi::CountOf("output", output, MovedSizeOf(type), "elements"));
        MORI_ASSIGN_OR_RETURN(const mori::Portions from, PortionsOf("sent", sent, ranks, count));
        MORI_ASSIGN_OR_RETURN(const mori::Portions to,
                              PortionsOf("received", received, ranks, room));
        return own.AllToAllV(input.data, from, output.data, to, type, stream);
      });
}

mori_status mori_barrier(mori_collectives* collectives, void* stream) {
  return Enqueue(collectives, stream, [&] { return collectives->collectives.Barrier(stream); });
}
