// The `mori` command: its command line.
#include <cctype>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "capi/mori.h"
#include "mori/base/status.h"
#include "mori/bootstrap/local_job.h"
#include "tools/cli/bench_allreduce.h"
#include "tools/cli/bench_collectives.h"
#include "tools/cli/bench_moe.h"
#include "tools/cli/bench_put.h"
#include "tools/cli/bench_transfer.h"
#include "tools/cli/check_command.h"
#include "tools/cli/info.h"
#include "tools/cli/info_self_test.h"

namespace mori::cli {
namespace {

// The parser would take `-np` for `-n p`. The program's own arguments are left alone.
void SpellOutNp(std::span<char*> arguments) {
  static char long_form[] = "--np";
  for (char*& argument : arguments) {
    if (argument[0] != '-' && std::isdigit(static_cast<unsigned char>(argument[0])) == 0) return;
    if (std::string_view(argument) == "-np") argument = long_form;
  }
}

absl::StatusOr<int> Main(int argc, char** argv) {
  CLI::App app("mori: communication between GPUs, and between CPUs", "mori");
  app.set_version_flag("--version", "mori " MORI_VERSION);
  app.require_subcommand(1);
  CLI::App* info = app.add_subcommand("info", "Show the devices, and why any is unavailable");
  bool self_test = false;
  info->add_flag("--self-test", self_test, "Have each device's kernels try their queues");
  CheckCommand check(
      *app.add_subcommand("check", "Try every pair of ranks and every operation, and name faults"));

  int processes = 0;
  std::vector<std::string> program;
  CLI::App* run = app.add_subcommand("run", "Start a program's ranks on this machine");
  // The option also has the names that mpirun and torchrun give it.
  run->add_option("-n,--np,--ranks,--nproc-per-node,--nproc_per_node", processes, "How many")
      ->required();
  bool keep_going = false;
  run->add_flag("-k,--keep-going", keep_going, "Leave the other ranks running when one fails");
  run->footer("The program and its arguments come last: mori run -n 4 -- ./program --flag");
  run->prefix_command();

  CLI::App* bench = app.add_subcommand("bench", "Time an operation, with its results checked");
  bench->require_subcommand(1);
  BenchMoeCommand moe(*bench->add_subcommand("moe", "MoE dispatch and combine"));
  BenchAllReduceCommand all_reduce(*bench->add_subcommand("allreduce", "A sum over all ranks"));
  BenchCollectivesCommand collectives(
      *bench->add_subcommand("collectives", "The other collectives"));
  BenchPutCommand put(*bench->add_subcommand("put", "Puts from a kernel, between two ranks"));
  BenchTransferCommand transfer(
      *bench->add_subcommand("transfer", "Writes and reads between two agents"));

  // What follows `--` belongs to the program, and no parser may touch it.
  char** const end = argv + argc;
  char** const dashes = argc > 1 && std::string_view(argv[1]) == "run"
                            ? std::find(argv, end, std::string_view("--"))
                            : end;
  if (argc > 1 && std::string_view(argv[1]) == "run") SpellOutNp({argv + 2, dashes});
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (info->parsed()) {
    std::cout << DescribeMachine();
    return !self_test || TestQueues(std::cout) ? 0 : 1;
  }
  if (check.parsed()) return check.Run({argv + 1, argv + argc});
  for (BenchCommand* command :
       std::initializer_list<BenchCommand*>{&moe, &all_reduce, &collectives, &put, &transfer}) {
    if (command->parsed()) return command->Run({argv + 1, argv + argc});
  }
  program = run->remaining();
  program.insert(program.end(), program.empty() && dashes != end ? dashes + 1 : dashes, end);
  return RunLocalJob(program, processes,
                     keep_going ? OnFailure::kKeepGoing : OnFailure::kStopTheRest);
}

}  // namespace
}  // namespace mori::cli

// Outside of parsing, CLI11 throws only for a mistake in this file.
// NOLINTNEXTLINE(bugprone-exception-escape)
int main(int argc, char** argv) {
  const absl::StatusOr<int> code = mori::cli::Main(argc, argv);
  if (!code.ok()) std::cerr << absl::StrCat("mori: ", code.status().message(), "\n");
  return code.value_or(1);
}
