#include "tools/cli/bench_transfer.h"

#include "mori/base/keyword.h"

namespace mori::cli {

// No kernel waits for the other rank, so processes can share a GPU.
BenchTransferCommand::BenchTransferCommand(CLI::App& command)
    : BenchCommand(command, {.launch = "processes"}) {
  AddSizesFlag(options_.sizes, "The transfers in one piece");
  command.add_option("--pieces", options_.pieces, "Pieces of the scattered transfers; 0 for none");
  command.add_option("--piece-size", options_.piece_bytes, "Of each of those, such as 16KiB")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->type_name("BYTES");
  command.add_option("--link", link_, "auto, tcp, verbs or libfabric");
  command.add_option("--memory", memory_, "allocated by the agents, or registered with them");
}

absl::Status BenchTransferCommand::Resolve() {
  static constexpr Keyword<LinkChoice> kLinks[] = {{"auto", LinkChoice::kAuto},
                                                   {"tcp", LinkChoice::kTcp},
                                                   {"verbs", LinkChoice::kVerbs},
                                                   {"libfabric", LinkChoice::kLibfabric}};
  MORI_ASSIGN_OR_RETURN(options_.link, ParseKeyword<LinkChoice>("--link", link_, kLinks));
  static constexpr Keyword<bool> kMemories[] = {{"allocated", true}, {"registered", false}};
  MORI_ASSIGN_OR_RETURN(options_.allocated, ParseKeyword<bool>("--memory", memory_, kMemories));
  return absl::OkStatus();
}

}  // namespace mori::cli
