// Trains four MoE layers on one plan, with the experts spread over several processes. At every
// step, the loss and the gradients are compared with those of the same training in one process.
//
//   tools/bazel run //examples:train
//   tools/bazel run --config=cuda //examples:train -- --device cuda --ranks 4
//
// To stay short, it computes on the host, and copies rows to and from the device around each call.
#include "absl/flags/flag.h"
#include "absl/strings/str_format.h"
#include "examples/launch.h"
#include "examples/train_model.h"
#include "mori/base/status.h"
#include "mori/ops/moe/moe.h"

ABSL_FLAG(int, tokens, 64, "Tokens on each rank");
ABSL_FLAG(int, steps, 20, "Steps of gradient descent");

namespace example::train {
namespace {

constexpr mori::DType kFloat = mori::DType::kFloat32;

// One rank's part of a training step.
class Step {
 public:
  Step(mori::Communicator& comm, mori::MoePlan& plan, const std::vector<Layer>& model)
      : comm_(comm), plan_(plan), model_(model), tokens_(plan.options().max_tokens) {}

  // The result has the gradients of this rank's experts, and all ranks' loss and gradients of the
  // gates.
  absl::StatusOr<Gradient> Run(const std::vector<Row>& input, const mori::SymmetricMemory& shared) {
    std::vector<Row> rows = input;
    for (int l = 0; l < kLayers; ++l) MORI_RETURN_IF_ERROR(Forward(l, rows));
    for (int t = 0; t < tokens_; ++t)
      rows[t] = Loss(input[t], rows[t], static_cast<int>(tokens_ * comm_.size()), gradient_.loss);
    for (int l = kLayers - 1; l >= 0; --l) MORI_RETURN_IF_ERROR(Backward(l, rows));
    MORI_RETURN_IF_ERROR(AddUp({&gradient_.loss, 1}, shared));
    for (LayerGradient& layer : gradient_.layers) {
      for (LayerGradient::Vector& row : layer.gate) MORI_RETURN_IF_ERROR(AddUp(row, shared));
    }
    return std::move(gradient_);
  }

 private:
  // What a layer keeps for its backward pass. The plan's views last only until the next dispatch.
  struct Saved {
    mori::Route route;
    std::vector<Row> tokens;
    std::vector<Row> rows;
    std::vector<int32_t> experts;
    std::vector<float> weights;
  };

  absl::Status Forward(int l, std::vector<Row>& x) {
    Saved& saved = saved_[l];
    saved.tokens = x;
    std::vector<Ids> ids(tokens_);
    std::vector<Weights> weights(tokens_);
    for (int t = 0; t < tokens_; ++t) Route(model_[l], x[t], ids[t], weights[t]);

    saved.route.bytes = plan_.RouteBytes(tokens_);
    MORI_ASSIGN_OR_RETURN(saved.route.data, Upload(std::vector<char>(saved.route.bytes)));
    mori::DispatchInput input{.tokens = {nullptr, tokens_, kHidden, kFloat},
                              .id_dtype = mori::DType::kInt32};
    MORI_ASSIGN_OR_RETURN(input.tokens.data, Upload(x));
    MORI_ASSIGN_OR_RETURN(input.expert_ids, Upload(ids));
    MORI_ASSIGN_OR_RETURN(input.weights, Upload<float>(weights));
    MORI_ASSIGN_OR_RETURN(const mori::Received got, plan_.Dispatch(input, saved.route));
    MORI_ASSIGN_OR_RETURN(const std::vector<int32_t> count, Download<int32_t>(got.count, 1));
    MORI_ASSIGN_OR_RETURN(saved.rows, Download<Row>(got.tokens, count[0]));
    MORI_ASSIGN_OR_RETURN(saved.experts, Download<int32_t>(got.expert_ids, count[0]));
    MORI_ASSIGN_OR_RETURN(saved.weights, Download<float>(got.weights, count[0]));

    std::vector<Row> outputs(count[0]);
    for (int r = 0; r < count[0]; ++r)
      outputs[r] = RunExpert(model_[l].experts[saved.experts[r]], saved.rows[r]);
    return CombineInto(x, outputs, saved.route, {});  // which applies the weights
  }

  // Each call's gradient is the other call: dy follows the route to the experts, and dx is summed.
  absl::Status Backward(int l, std::vector<Row>& dy) {
    const Saved& saved = saved_[l];
    mori::DispatchInput input{.tokens = {nullptr, tokens_, kHidden, kFloat}, .replay = true};
    MORI_ASSIGN_OR_RETURN(input.tokens.data, Upload(dy));
    MORI_ASSIGN_OR_RETURN(const mori::Received got, plan_.Dispatch(input, saved.route));
    MORI_ASSIGN_OR_RETURN(std::vector<Row> rows, Download<Row>(got.tokens, std::ssize(saved.rows)));

    std::vector<float> row_dweights(rows.size());
    for (size_t r = 0; r < rows.size(); ++r) {
      const int expert = saved.experts[r];
      const ExpertBackward back =
          BackThroughExpert(model_[l].experts[expert], saved.rows[r], saved.weights[r], rows[r],
                            gradient_.layers[l].experts[expert]);
      rows[r] = back.dx;
      row_dweights[r] = back.dweight;
    }

    mori::WeightGradients returned;
    MORI_ASSIGN_OR_RETURN(returned.rows, Upload<float>(row_dweights));
    MORI_ASSIGN_OR_RETURN(returned.out, Upload<float>(std::vector<Weights>(tokens_)));
    MORI_RETURN_IF_ERROR(
        CombineInto(dy, rows, saved.route, {.unweighted = true, .weight_gradients = returned}));
    MORI_ASSIGN_OR_RETURN(const std::vector<Weights> dweights,
                          Download<Weights>(returned.out, tokens_));
    for (int t = 0; t < tokens_; ++t) {
      AddScaled(dy[t], 1,
                BackThroughRouter(model_[l], saved.tokens[t], dweights[t], gradient_.layers[l]));
    }
    return absl::OkStatus();
  }

  absl::Status CombineInto(std::vector<Row>& residual, const std::vector<Row>& rows,
                           mori::Route route, const mori::CombineOptions& options) {
    MORI_ASSIGN_OR_RETURN(const void* from, Upload(rows));
    MORI_ASSIGN_OR_RETURN(void* out, Upload(std::vector<Row>(tokens_)));
    MORI_RETURN_IF_ERROR(plan_.Combine({from, std::ssize(rows), kHidden, kFloat}, route,
                                       {out, tokens_, kHidden, kFloat}, {}, options));
    MORI_ASSIGN_OR_RETURN(const std::vector<Row> sums, Download<Row>(out, tokens_));
    for (int t = 0; t < tokens_; ++t) AddScaled(residual[t], 1, sums[t]);
    return absl::OkStatus();
  }

  // Replaces `values` with their sums over the ranks, which read each other's symmetric memory.
  absl::Status AddUp(std::span<double> values, const mori::SymmetricMemory& shared) {
    MORI_RETURN_IF_ERROR(
        Copy(shared.PeerPointer(comm_.rank()), values.data(), values.size_bytes()));
    MORI_RETURN_IF_ERROR(comm_.HostBarrier());
    std::ranges::fill(values, 0);
    for (int rank = 0; rank < comm_.size(); ++rank) {
      MORI_ASSIGN_OR_RETURN(const std::vector<double> part,
                            Download<double>(shared.PeerPointer(rank), std::ssize(values)));
      std::ranges::transform(values, part, values.begin(), std::plus());
    }
    return comm_.HostBarrier();
  }

  absl::Status Copy(void* to, const void* from, int64_t bytes) {
    MORI_RETURN_IF_ERROR(comm_.device().Copy(to, from, bytes, nullptr));
    MORI_RETURN_IF_ERROR(comm_.device().Synchronize(nullptr));
    return comm_.Check();
  }

  template <class As = void, class T>
  absl::StatusOr<As*> Upload(const std::vector<T>& values) {
    MORI_ASSIGN_OR_RETURN(memory_.emplace_back(),
                          comm_.device().Allocate(values.size() * sizeof(T)));
    MORI_RETURN_IF_ERROR(Copy(memory_.back().get(), values.data(), values.size() * sizeof(T)));
    return reinterpret_cast<As*>(memory_.back().get());
  }

  template <class T>
  absl::StatusOr<std::vector<T>> Download(const void* data, int64_t count) {
    std::vector<T> values(count);
    MORI_RETURN_IF_ERROR(Copy(values.data(), data, count * sizeof(T)));
    return values;
  }

  mori::Communicator& comm_;
  mori::MoePlan& plan_;
  const std::vector<Layer>& model_;
  int64_t tokens_;
  Saved saved_[kLayers];
  Gradient gradient_;
  std::vector<mori::Memory> memory_;
};

absl::Status Train(mori::Communicator& comm) {
  const int tokens = absl::GetFlag(FLAGS_tokens);
  const int steps = absl::GetFlag(FLAGS_steps);
  MORI_RETURN_IF_ERROR(mori::CheckRange("--tokens", tokens, 1, 1 << 16));
  MORI_RETURN_IF_ERROR(mori::CheckRange("--steps", steps, 1, 1 << 16));
  MORI_ASSIGN_OR_RETURN(mori::MoePlan plan,
                        mori::MoePlan::Create(comm, {.num_experts = kExperts,
                                                     .top_k = kTopK,
                                                     .max_tokens = tokens,
                                                     .hidden = kHidden,
                                                     .dtype = kFloat,
                                                     .layout = mori::MoeLayout::kExpert}));
  MORI_ASSIGN_OR_RETURN(const mori::SymmetricMemory shared,
                        comm.Allocate(sizeof(LayerGradient::Vector)));
  const mori::ExpertRange own = plan.ExpertsOf(comm.rank());
  std::vector<Row> all_tokens;
  for (int rank = 0; rank < comm.size(); ++rank)
    std::ranges::copy(RandomTokens(tokens, rank), std::back_inserter(all_tokens));

  // A rank's copy of another rank's experts gets no gradient, and is never used.
  std::vector<Layer> model = RandomModel();
  std::vector<Layer> single = model;
  for (int step = 0; step < steps; ++step) {
    MORI_ASSIGN_OR_RETURN(const Gradient got,
                          Step(comm, plan, model).Run(RandomTokens(tokens, comm.rank()), shared));
    const Gradient wanted = GradientInOneProcess(single, all_tokens);
    const double error = RelativeError(got, wanted, own.begin, own.end);
    if (comm.rank() == 0)
      absl::PrintF("step %2d: loss %8.4f, in one process %8.4f, error %.1e\n", step, got.loss,
                   wanted.loss, error);
    if (!(error < 1e-5))
      return absl::DataLossError(
          absl::StrCat("rank ", comm.rank(), " differs from the run in one process"));
    Descend(model, got);
    Descend(single, wanted);
  }
  MORI_RETURN_IF_ERROR(comm.HostBarrier());
  if (comm.rank() == 0)
    absl::PrintF("OK: %d ranks follow the training in one process for %d steps.\n", comm.size(),
                 steps);
  return absl::OkStatus();
}

}  // namespace
}  // namespace example::train

int main(int argc, char** argv) {
  return example::RunOnRanks(argc, argv, "trains four MoE layers: [--tokens N] [--steps N]",
                             example::train::Train);
}
