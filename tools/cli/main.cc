// The `mori` command: its command line.
#include <iostream>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "mori/base/dtype_name.h"
#include "mori/base/status.h"
#include "mori/bootstrap/local_job.h"
#include "tools/benchmarks/moe_bench.h"
#include "tools/cli/info.h"
#include "tools/cli/ranks.h"

namespace mori::cli {
namespace {

struct BenchFlags {
  RankOptions ranks;
  bench::MoeBenchOptions moe{
      .plan = {.num_experts = 256, .top_k = 8, .max_tokens = 128, .hidden = 7168}};
  std::string dtype = "fp8";
  std::optional<std::string> combine_dtype;
  std::optional<int64_t> scale_bytes;
  bool json = false;
};

void AddBenchFlags(CLI::App& command, BenchFlags& flags) {
  MoeOptions& plan = flags.moe.plan;
  command.option_defaults()->always_capture_default();
  command.add_option("--device", flags.ranks.device, "cpu, cuda, hip, cuda:N or hip:N");
  command.add_option("-n,--ranks", flags.ranks.ranks, "Ranks; by default the launcher's, or 2");
  command.add_option("--launch", flags.ranks.launch,
                     "processes, threads, or auto: threads if ranks must share a GPU");
  command.add_option("--tokens", plan.max_tokens, "Tokens on each rank");
  command.add_option("--hidden", plan.hidden, "Elements in a row");
  command.add_option("--experts", plan.num_experts, "Experts in all");
  command.add_option("--top-k,--top_k,--topk", plan.top_k, "Experts for each token");
  command.add_option("--dtype", flags.dtype, "The type of dispatched rows");
  command.add_option("--combine-dtype", flags.combine_dtype,
                     "The type of combined rows; by default the same, or bf16 for 8-bit rows");
  command.add_option("--scale-bytes", flags.scale_bytes,
                     "Scale bytes in a row; by default a float for 128 values of 8 bits");
  command.add_option("--blocks", plan.blocks,
                     "Blocks, or CPU threads, for each rank; 0 for the default");
  command.add_option("--steps", flags.moe.steps, "Calls in each timed graph; 0 to choose by size");
  command.add_option("--repeats", flags.moe.repeats, "Timed replays, of which the median is given");
  command.add_flag("--json", flags.json, "Print one JSON object a line");
}

absl::StatusOr<int> BenchMoe(BenchFlags& flags) {
  MoeOptions& plan = flags.moe.plan;
  MORI_ASSIGN_OR_RETURN(plan.dtype, ParseDType(flags.dtype));
  if (flags.combine_dtype) {
    MORI_ASSIGN_OR_RETURN(plan.combine_dtype, ParseDType(*flags.combine_dtype));
  }
  plan.scale_bytes =
      flags.scale_bytes.value_or(SizeOf(plan.dtype) == 1 ? 4 * ((plan.hidden - 1) / 128 + 1) : 0);
  MORI_RETURN_IF_ERROR(bench::CheckMoeBench(flags.moe, flags.ranks.ranks.value_or(2)));
  return RunOnRanks(flags.ranks, [&flags](Communicator& communicator) {
    MORI_ASSIGN_OR_RETURN(const bench::Report report, bench::RunMoeBench(communicator, flags.moe));
    if (communicator.rank() == 0) std::cout << (flags.json ? AsJson(report) : AsTable(report));
    return absl::OkStatus();
  });
}

absl::StatusOr<int> Main(int argc, char** argv) {
  CLI::App app("mori: communication between GPUs, and between CPUs", "mori");
  app.require_subcommand(1);
  const CLI::App* info = app.add_subcommand("info", "Show the devices, and why any is unavailable");

  int processes = 0;
  std::vector<std::string> program;
  CLI::App* run = app.add_subcommand("run", "Start a program's ranks on this machine");
  run->add_option("-n,--ranks", processes, "How many")->required();
  run->footer("The program and its arguments come last: mori run -n 4 -- ./program --flag");
  run->prefix_command();

  BenchFlags flags{.ranks = {.arguments = {argv + 1, argv + argc}}};
  CLI::App* bench = app.add_subcommand("bench", "Time an operation, with its results checked");
  bench->require_subcommand(1);
  AddBenchFlags(*bench->add_subcommand("moe", "MoE dispatch and combine"), flags);

  // What follows `--` belongs to the program, and no parser may touch it.
  char** const end = argv + argc;
  char** const dashes = argc > 1 && std::string_view(argv[1]) == "run"
                            ? std::find(argv, end, std::string_view("--"))
                            : end;
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (info->parsed()) {
    std::cout << DescribeMachine();
    return 0;
  }
  if (!run->parsed()) return BenchMoe(flags);
  program = run->remaining();
  program.insert(program.end(), program.empty() && dashes != end ? dashes + 1 : dashes, end);
  return RunLocalJob(program, processes);
}

}  // namespace
}  // namespace mori::cli

// NOLINTNEXTLINE(bugprone-exception-escape): CLI11 throws otherwise only for a mistake in this
// file.
int main(int argc, char** argv) {
  const absl::StatusOr<int> code = mori::cli::Main(argc, argv);
  if (!code.ok()) std::cerr << absl::StrCat("mori: ", code.status().message(), "\n");
  return code.value_or(1);
}
