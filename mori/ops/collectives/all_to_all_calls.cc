#include <algorithm>

#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/arguments.h"
#include "mori/ops/collectives/collectives.h"
#include "mori/ops/collectives/state.h"

namespace mori {
namespace {

using collectives::AllToAllArgs;
using collectives::State;

// Launches the kernel once for each kMaxPeers ranks. `args` has all but the peers, whose spans come
// from spans_of(peer).
template <class SpansOf>
absl::Status LaunchAllToAll(const State& state, AllToAllArgs& args, const SymmetricView& allocation,
                            collectives::Cut cut, SpansOf spans_of, StreamHandle stream) {
  const int ranks = state.ranks();
  state.Chose(args.call.context.call, collectives::Method::kAllPairs);
  args.key = allocation.region.key;
  args.allocation = allocation.region;
  args.piece_bytes = cut.shares.piece_bytes;
  for (int sum = 0; sum < ranks; sum += AllToAllArgs::kMaxPeers) {
    args.peers = {(sum + ranks - state.rank()) % ranks, Min(AllToAllArgs::kMaxPeers, ranks - sum)};
    args.peer_count = Divisor(args.peers.count);
    for (int i = 0; i < args.peers.count; ++i)
      args.spans[i] = spans_of((args.peers.first + i) % ranks);
    cut.grid.scratch_bytes = AllToAllArgs::ScratchBytes(args.peers.count);
    MORI_RETURN_IF_ERROR(state.Launch(state.kernels.all_to_all, cut.grid, &args, stream));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Collectives::AllToAll(const void* input, void* output, int64_t count, DType dtype,
                                   StreamHandle stream) {
  const State& state = *state_;
  MORI_ASSIGN_OR_RETURN(const int64_t bytes, collectives::BytesOfCount(count, dtype));
  const int64_t all = bytes * state.ranks();
  MORI_RETURN_IF_ERROR(collectives::CheckBuffers({input, all}, {output, all}, false,
                                                 "an all-to-all does not work in place"));
  const ExchangeCall call = state.Call(CallName(Operation::kAllToAll, count, dtype), -1);
  if (state.internode) return LaunchGatewayAllToAll(state, call, input, output, bytes, stream);
  AllToAllArgs args{call, static_cast<const char*>(input), static_cast<char*>(output)};
  const auto spans_of = [&](int peer) {
    return collectives::PairSpans{Part(all, bytes, peer), Part(all, bytes, peer)};
  };
  return LaunchAllToAll(
      state, args,
      state.sizing.StagesAnyway(bytes) ? SymmetricView{} : state.AllocationOf(input, all),
      state.sizing.CutSlices(bytes, state.ranks()), spans_of, stream);
}

absl::Status Collectives::AllToAllV(const void* input, const Portions& sent, void* output,
                                    const Portions& received, DType dtype, StreamHandle stream) {
  const State& state = *state_;
  const int rank = state.rank();
  MORI_ASSIGN_OR_RETURN(const auto from, collectives::RangesOf("sent", sent, dtype, state.ranks()));
  MORI_ASSIGN_OR_RETURN(const auto to,
                        collectives::RangesOf("received", received, dtype, state.ranks()));
  if (sent.counts[rank] != received.counts[rank]) {
    return InvalidArgument("rank ", rank, " sends ", sent.counts[rank],
                           " elements to itself, but receives ", received.counts[rank]);
  }
  MORI_RETURN_IF_ERROR(collectives::CheckApart(input, from, output, to));
  const ExchangeCall call = state.Call(CallName(Operation::kAllToAllV, 0, dtype), -1);
  if (state.internode) return LaunchGatewayAllToAll(state, call, input, from, output, to, stream);
  const int64_t largest = Max(std::ranges::max(from, {}, &Range::size).size(),
                              std::ranges::max(to, {}, &Range::size).size());
  AllToAllArgs args{call, static_cast<const char*>(input), static_cast<char*>(output)};
  const auto spans_of = [&](int peer) { return collectives::PairSpans{from[peer], to[peer]}; };
  return LaunchAllToAll(
      state, args,
      state.sizing.StagesAnyway(largest)
          ? SymmetricView{}
          : state.AllocationOf(input, std::ranges::max(from, {}, &Range::end).end),
      state.sizing.CutForAnySize(largest), spans_of, stream);
}

}  // namespace mori
