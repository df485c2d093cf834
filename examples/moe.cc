// A mixture-of-experts layer with its experts spread over several processes:
// route, dispatch, run the experts, combine. It is compared with the same layer in one process.
//
//   tools/bazel run //examples:moe
//   tools/bazel run --config=cuda //examples:moe -- --device cuda --ranks 8
#include "mori/ops/moe/moe.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>

#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "examples/launch.h"
#include "examples/moe_kernels.h"
#include "examples/moe_model.h"
#include "mori/base/status.h"
#include "mori/device/kernel_source.h"

ABSL_FLAG(int, tokens, 256, "Tokens on each rank");

namespace example {

extern const mori::KernelImages kImages;

namespace {

constexpr mori::DType kFloat = mori::DType::kFloat32;

// One rank's part of the layer.
class Layer {
 public:
  Layer(mori::Communicator& comm, mori::MoePlan& plan, mori::StreamHandle stream)
      : device_(comm.device()),
        plan_(plan),
        stream_(stream),
        experts_(plan.ExpertsOf(comm.rank())),
        count_(plan.options().max_tokens) {}

  absl::Status Load(const Model& model, std::span<const float> tokens) {
    const auto own = [this](std::span<const float> all) {
      constexpr size_t kEach = size_t{kHidden} * kInner;
      return all.subspan(experts_.begin * kEach, (experts_.end - experts_.begin) * kEach);
    };
    MORI_ASSIGN_OR_RETURN(tokens_, Upload(tokens));
    MORI_ASSIGN_OR_RETURN(gate_, Upload(model.gate));
    MORI_ASSIGN_OR_RETURN(up_, Upload(own(model.up)));
    MORI_ASSIGN_OR_RETURN(down_, Upload(own(model.down)));
    MORI_ASSIGN_OR_RETURN(ids_, Allocate<int32_t>(count_ * kTopK));
    MORI_ASSIGN_OR_RETURN(weights_, Allocate<float>(count_ * kTopK));
    MORI_ASSIGN_OR_RETURN(out_, Allocate<float>(count_ * kHidden));
    route_.bytes = plan_.RouteBytes(count_);
    MORI_ASSIGN_OR_RETURN(route_.data, Allocate<char>(route_.bytes));
    MORI_ASSIGN_OR_RETURN(router_, device_.Load(mori::SourceOf<RouterKernel>(kImages)));
    MORI_ASSIGN_OR_RETURN(feed_forward_, device_.Load(mori::SourceOf<ExpertsKernel>(kImages)));
    MORI_ASSIGN_OR_RETURN(launcher_, device_.NewLauncher(plan_.options().blocks));
    return device_.Synchronize(stream_);
  }

  absl::Status Route() {
    return Launch(router_, RouterKernel::Args{tokens_, gate_, count_, ids_, weights_});
  }

  absl::Status Dispatch() {
    const mori::DispatchInput input{.tokens = {tokens_, count_, kHidden, kFloat},
                                    .expert_ids = ids_,
                                    .id_dtype = mori::DType::kInt32,
                                    .weights = weights_};
    MORI_ASSIGN_OR_RETURN(received_, plan_.Dispatch(input, route_, {stream_}));
    return absl::OkStatus();
  }

  // The experts write straight into the plan's buffer, so combine has nothing to copy.
  absl::Status RunExperts() {
    return Launch(
        feed_forward_,
        ExpertsKernel::Args{received_.count, static_cast<const float*>(received_.tokens),
                            received_.expert_ids, received_.weights, experts_.begin, experts_.end,
                            up_, down_, static_cast<float*>(plan_.CombineBuffer())});
  }

  absl::Status Combine() {
    return plan_.Combine({plan_.CombineBuffer(), plan_.capacity(), kHidden, kFloat}, route_,
                         {out_, count_, kHidden, kFloat}, {stream_});
  }

  absl::Status Download(std::span<float> result) {
    MORI_RETURN_IF_ERROR(device_.Copy(result.data(), out_, result.size_bytes(), stream_));
    return device_.Synchronize(stream_);
  }

 private:
  template <class T>
  absl::StatusOr<T*> Allocate(int64_t count) {
    MORI_ASSIGN_OR_RETURN(memory_.emplace_back(), device_.Allocate(count * sizeof(T)));
    return reinterpret_cast<T*>(memory_.back().get());
  }

  absl::StatusOr<float*> Upload(std::span<const float> values) {
    MORI_ASSIGN_OR_RETURN(float* data, Allocate<float>(std::ssize(values)));
    MORI_RETURN_IF_ERROR(device_.Copy(data, values.data(), values.size_bytes(), stream_));
    return data;
  }

  template <class Args>
  absl::Status Launch(mori::Kernel kernel, const Args& args) {
    const int64_t scratch = int64_t{4} * kScratchFloats * device_.info().workers_per_block;
    return launcher_->Launch(kernel, {plan_.options().blocks, scratch}, &args, stream_);
  }

  mori::Device& device_;
  mori::MoePlan& plan_;
  mori::StreamHandle stream_;
  mori::ExpertRange experts_;
  int64_t count_;
  std::vector<mori::Memory> memory_;
  float *tokens_{}, *gate_{}, *up_{}, *down_{}, *weights_{}, *out_{};
  int32_t* ids_{};
  mori::Route route_;
  mori::Received received_;
  mori::Kernel router_, feed_forward_;
  std::unique_ptr<mori::Launcher> launcher_;
};

// Runs the layer a few times, and describes the median time of each step. Only the timing needs the
// barriers and the waits: a model just makes the four calls.
absl::StatusOr<std::string> RunAndTime(mori::Communicator& comm, Layer& layer,
                                       mori::StreamHandle stream) {
  constexpr int kRounds = 5;
  struct Step {
    const char* name;
    absl::Status (Layer::*run)();
    std::array<double, kRounds> microseconds;
  };
  Step steps[] = {{"router", &Layer::Route},
                  {"dispatch", &Layer::Dispatch},
                  {"experts", &Layer::RunExperts},
                  {"combine", &Layer::Combine}};
  for (int round = 0; round < kRounds; ++round) {
    for (Step& step : steps) {
      MORI_RETURN_IF_ERROR(comm.HostBarrier());
      const auto start = std::chrono::steady_clock::now();
      MORI_RETURN_IF_ERROR(std::invoke(step.run, layer));
      MORI_RETURN_IF_ERROR(comm.device().Synchronize(stream));
      step.microseconds[round] =
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
              .count();
    }
  }
  MORI_RETURN_IF_ERROR(comm.Check());
  std::string text;
  for (Step& step : steps) {
    std::ranges::sort(step.microseconds);
    absl::StrAppendFormat(&text, ", %s %.0f us", step.name, step.microseconds[kRounds / 2]);
  }
  return text;
}

absl::Status RunRank(mori::Communicator& comm) {
  const int count = absl::GetFlag(FLAGS_tokens);
  MORI_RETURN_IF_ERROR(mori::CheckRange("--tokens", count, 0, 1 << 20));
  MORI_ASSIGN_OR_RETURN(mori::MoePlan plan, mori::MoePlan::Create(comm, {.num_experts = kExperts,
                                                                         .top_k = kTopK,
                                                                         .max_tokens = count,
                                                                         .hidden = kHidden,
                                                                         .dtype = kFloat}));
  MORI_ASSIGN_OR_RETURN(const mori::Stream stream, comm.device().NewStream());

  const Model model;
  const std::vector<float> tokens = RandomTokens(count, comm.rank());
  std::vector<float> result(tokens.size());
  Layer layer(comm, plan, stream.get());
  MORI_RETURN_IF_ERROR(layer.Load(model, tokens));
  MORI_ASSIGN_OR_RETURN(const std::string timings, RunAndTime(comm, layer, stream.get()));
  MORI_RETURN_IF_ERROR(layer.Download(result));

  const double error = RelativeError(model, tokens, result);
  for (int turn = 0; turn < comm.size(); ++turn) {
    if (turn == comm.rank())
      absl::PrintF("rank %d on %s: error %.1e%s\n", turn, comm.device().name(), error, timings);
    std::fflush(stdout);
    MORI_RETURN_IF_ERROR(comm.HostBarrier());
  }
  if (error > 1e-5) return absl::DataLossError("the result differs from the layer in one process");
  MORI_RETURN_IF_ERROR(comm.HostBarrier());
  if (comm.rank() == 0) {
    absl::PrintF(
        "OK: %d ranks x %d tokens, top-%d of %d experts, match the layer in one process.\n",
        comm.size(), count, kTopK, kExperts);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  return example::RunOnRanks(argc, argv, "runs a MoE layer: [--tokens N]", example::RunRank);
}
