// The flags of `mori bench moe`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "tools/benchmarks/moe_bench.h"
#include "tools/cli/ranks.h"

namespace mori::cli {

class BenchMoeCommand {
 public:
  // `command` fills this object when it is parsed.
  explicit BenchMoeCommand(CLI::App& command);

  // `arguments` are this process's own. Returns an exit code.
  absl::StatusOr<int> Run(std::vector<std::string> arguments);

 private:
  // Turns the words and what was left unset into options.
  absl::Status Resolve();

  RankOptions ranks_;
  bench::MoeBenchOptions options_{.plan = {.max_tokens = 128}};
  std::string model_ = "deepseek-v3";
  std::optional<int64_t> hidden_;
  std::optional<int> experts_;
  std::optional<int> top_k_;
  std::string layout_ = "token";
  std::string dtype_ = "fp8";
  std::optional<std::string> combine_dtype_;
  std::optional<int64_t> scale_bytes_;
  std::string scale_layout_ = "row";
  bool quantize_ = false;
  bool json_ = false;
};

}  // namespace mori::cli
