// Set-up, and the calls in which all ranks have the same count. The rest is in all_to_all_calls.cc.
#include "mori/ops/collectives/collectives.h"

#include "mori/device/retire.h"
#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/arguments.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/reduce_args.h"
#include "mori/ops/collectives/state.h"

namespace mori {
namespace {

using collectives::AllPairsArgs;
using collectives::AllPairsBuffer;
using collectives::BufferArgument;
using collectives::Method;
using collectives::Pattern;
using collectives::State;

// Describes a buffer with a slice every `step` bytes, which peers use in place if they can.
AllPairsBuffer Shared(const State& state, BufferArgument buffer, int64_t step,
                      bool staged = false) {
  char* const data = static_cast<char*>(const_cast<void*>(buffer.data));
  const SymmetricView view = staged ? SymmetricView{} : state.AllocationOf(data, buffer.bytes);
  if (view.region.key == 0) return {data, step};
  return {data, step, view.region.key + (data - view.local), view.region.offsets};
}

AllPairsBuffer Private(const void* data) { return {static_cast<char*>(const_cast<void*>(data))}; }

// Picks and launches the kernel for `args` on one node. A `total_bytes` of zero means that every
// rank's slice is whole.
absl::Status LaunchAllPairs(const State& state, AllPairsArgs args, StreamHandle stream) {
  if (args.total_bytes == 0) args.total_bytes = args.slice_bytes * state.ranks();
  args.call.brief = args.slice_bytes <= ExchangeLayout::kBriefBytes;
  const bool staged = (args.source != AllPairsArgs::kItself && args.input.name == 0) ||
                      (args.spreads && args.output.name == 0);
  args.others = state.sizing.others();
  collectives::Cut cut = state.sizing.CutSlices(args.slice_bytes, staged ? args.others.value() : 1);
  args.shares = cut.shares;
  cut.grid.scratch_bytes = AllPairsArgs::ScratchBytes(state.ranks());
  if (state.sizing.simt() && !state.communicator->needs_internode_kernels() &&
      collectives::FastSumKernel::Takes(args)) {
    state.Chose(args.call.context.call, Method::kFastSum);
    return state.Launch(state.kernels.fast_sum, cut.grid, &args, stream);
  }
  state.Chose(args.call.context.call, Method::kAllPairs);
  return state.Launch(args.source == AllPairsArgs::kAll ? state.kernels.reduce : state.kernels.copy,
                      cut.grid, &args, stream);
}

}  // namespace

absl::StatusOr<Collectives> Collectives::Create(Communicator& communicator,
                                                const CollectivesOptions& options) {
  MORI_ASSIGN_OR_RETURN(auto state, State::Create(communicator, options));
  return Collectives(std::move(state));
}

Collectives::~Collectives() {
  if (state_ == nullptr || state_->communicator->AbandonIfForked(state_)) return;
  Retire([state = std::move(state_)] { return state->launcher->Idle(); });
}

const CollectivesOptions& Collectives::options() const { return state_->options; }

AllReduceAlgorithm Collectives::AlgorithmFor(int64_t bytes) const {
  return state_->internode ? state_->internode->sizing.AlgorithmFor(bytes)
                           : state_->sizing.AlgorithmFor(bytes);
}

absl::Status Collectives::AllReduce(const void* input, void* output, int64_t count, DType dtype,
                                    ReduceOp op, StreamHandle stream,
                                    AllReduceAlgorithm algorithm) {
  using enum AllReduceAlgorithm;
  const State& state = *state_;
  const collectives::Sizing& sizing = state.sizing;
  MORI_ASSIGN_OR_RETURN(const int64_t bytes, collectives::BytesOfCount(count, dtype));
  MORI_ASSIGN_OR_RETURN(const Reduction reduction,
                        collectives::ReductionOf(dtype, op, state.ranks()));
  MORI_RETURN_IF_ERROR(collectives::CheckBuffers({input, bytes}, {output, bytes}, input == output,
                                                 "in place, they start at the same address"));
  if (algorithm > kRecursiveDoubling)
    return InvalidArgument("algorithm is ", static_cast<int>(algorithm), ", which is none");
  if (algorithm == kAuto || state.ranks() == 1) algorithm = AlgorithmFor(bytes);
  const ExchangeCall call =
      state.Call(CallName(Operation::kAllReduce, count, dtype,
                          8 * static_cast<int>(algorithm) + static_cast<int>(op)),
                 bytes);
  if (state.internode) {
    return LaunchHierarchical(state,
                              {.call = call,
                               .pattern = state.internode->sizing.PatternOf(algorithm, bytes),
                               .one_shot = algorithm == kOneShot,
                               .input = input,
                               .output = output,
                               .bytes = bytes,
                               .reduction = reduction},
                              stream);
  }
  const int64_t slice = algorithm == kTwoShot || algorithm == kRing
                            ? collectives::Sizing::SliceOf(bytes, state.ranks())
                            : bytes;

  if (algorithm == kTwoShot) {
    return LaunchAllPairs(state,
                          {.call = call,
                           .input = Shared(state, {input, bytes}, slice),
                           .output = Shared(state, {output, bytes}, slice),
                           .slice_bytes = slice,
                           .total_bytes = bytes,
                           .spreads = true,
                           .reduction = reduction},
                          stream);
  }
  if (algorithm == kOneShot && !sizing.FitsPackets(bytes)) {
    // In place, a rank would overwrite what its peers have yet to read.
    const bool staged = input == output || sizing.StagesAnyway(bytes);
    return LaunchAllPairs(state,
                          {.call = call,
                           .input = Shared(state, {input, bytes}, 0, staged),
                           .output = Private(output),
                           .slice_bytes = bytes,
                           .reduction = reduction},
                          stream);
  }
  const collectives::Cut cut =
      algorithm == kOneShot ? sizing.CutPackets(bytes) : sizing.CutSlices(slice, 1);
  const collectives::ReduceArgs args{call,
                                     static_cast<const char*>(input),
                                     static_cast<char*>(output),
                                     bytes,
                                     slice,
                                     cut.shares,
                                     reduction};
  state.Chose(call.context.call, algorithm == kOneShot ? Method::kPackets : Method::kSteps);
  return state.Launch(algorithm == kOneShot ? state.kernels.ll_all_reduce
                      : algorithm == kRing  ? state.kernels.ring
                                            : state.kernels.doubling,
                      cut.grid, &args, stream);
}

absl::Status Collectives::ReduceScatter(const void* input, void* output, int64_t count, DType dtype,
                                        ReduceOp op, StreamHandle stream) {
  const State& state = *state_;
  MORI_ASSIGN_OR_RETURN(const int64_t bytes, collectives::BytesOfCount(count, dtype));
  MORI_ASSIGN_OR_RETURN(const Reduction reduction,
                        collectives::ReductionOf(dtype, op, state.ranks()));
  const BufferArgument all{input, bytes * state.ranks()};
  MORI_RETURN_IF_ERROR(collectives::CheckBuffers(
      all, {output, bytes}, collectives::IsAt(output, input, state.rank() * bytes),
      "in place, the output is this rank's portion of the input"));
  const ExchangeCall call =
      state.Call(CallName(Operation::kReduceScatter, count, dtype, static_cast<int>(op)), bytes);
  if (state.internode) {
    return LaunchHierarchical(state,
                              {.call = call,
                               .pattern = Pattern::kReduceScatter,
                               .input = input,
                               .output = output,
                               .bytes = bytes,
                               .reduction = reduction},
                              stream);
  }
  return LaunchAllPairs(state,
                        {.call = call,
                         .input = Shared(state, all, bytes, state.sizing.StagesAnyway(bytes)),
                         .output = Private(output),
                         .slice_bytes = bytes,
                         .reduction = reduction},
                        stream);
}

absl::Status Collectives::AllGather(const void* input, void* output, int64_t count, DType dtype,
                                    StreamHandle stream) {
  const State& state = *state_;
  MORI_ASSIGN_OR_RETURN(const int64_t bytes, collectives::BytesOfCount(count, dtype));
  const BufferArgument all{output, bytes * state.ranks()};
  MORI_RETURN_IF_ERROR(collectives::CheckBuffers(
      {input, bytes}, all, collectives::IsAt(input, output, state.rank() * bytes),
      "in place, the input is this rank's portion of the output"));
  const ExchangeCall call = state.Call(CallName(Operation::kAllGather, count, dtype), bytes);
  if (state.internode) {
    return LaunchHierarchical(state,
                              {.call = call,
                               .pattern = Pattern::kAllGather,
                               .input = input,
                               .output = output,
                               .bytes = bytes},
                              stream);
  }
  return LaunchAllPairs(state,
                        {.call = call,
                         .input = Private(input),
                         .output = Shared(state, all, bytes, state.sizing.StagesAnyway(bytes)),
                         .slice_bytes = bytes,
                         .source = AllPairsArgs::kItself,
                         .spreads = true},
                        stream);
}

absl::Status Collectives::Broadcast(void* data, int64_t count, DType dtype, int root,
                                    StreamHandle stream) {
  const State& state = *state_;
  MORI_ASSIGN_OR_RETURN(const int64_t bytes, collectives::BytesOfCount(count, dtype));
  MORI_RETURN_IF_ERROR(CheckRange("root", root, 0, state.ranks() - 1));
  MORI_RETURN_IF_ERROR(collectives::CheckNotNull("data", {data, bytes}));
  const ExchangeCall call = state.Call(CallName(Operation::kBroadcast, count, dtype, root),
                                       root == state.rank() ? bytes : 0);
  if (state.internode) {
    return LaunchHierarchical(
        state,
        {.call = call,
         .pattern = state.internode->sizing.PatternOf(AlgorithmFor(bytes), bytes),
         .input = data,
         .output = data,
         .bytes = bytes,
         .root = root},
        stream);
  }
  // In slices, the root sends each byte once, and the others pass it on.
  const bool sliced = state.ranks() > 2 && AlgorithmFor(bytes) == AllReduceAlgorithm::kTwoShot;
  const int64_t slice = sliced ? collectives::Sizing::SliceOf(bytes, state.ranks()) : bytes;
  const AllPairsBuffer buffer =
      Shared(state, {data, bytes}, sliced ? slice : 0, !sliced && state.sizing.StagesAnyway(bytes));
  return LaunchAllPairs(state,
                        {.call = call,
                         .input = buffer,
                         .output = sliced ? buffer : Private(data),
                         .slice_bytes = slice,
                         .total_bytes = sliced ? bytes : 0,
                         .source = root,
                         .spreads = sliced},
                        stream);
}

absl::Status Collectives::Barrier(StreamHandle stream) {
  const ExchangeCall call = state_->Call(CallName(Operation::kBarrier), 0);
  if (state_->internode) {
    const Pattern pattern = state_->internode->sizing.PatternOf(AlgorithmFor(0), 0);
    return LaunchHierarchical(*state_, {.call = call, .pattern = pattern}, stream);
  }
  return LaunchAllPairs(*state_, {.call = call, .source = 0}, stream);
}

}  // namespace mori
