// The main() of every test.
#include <cstdlib>
#include <string_view>

#include "absl/strings/numbers.h"
#include "gmock/gmock.h"
#include "tests/support/flags.h"

int main(int argc, char** argv) {
  mori::testing::Flags& flags = mori::testing::TheFlags();
  for (int i = 1; i < argc; ++i) {
    const std::string_view argument = argv[i];
    if (argument == "--require_gpu") flags.require_gpu = true;
    if (argument == "--brief") flags.brief = true;
    if (argument == "--jitter") flags.jitter = true;
    if (argument == "--gpus" && i + 1 < argc) flags.gpus = argv[i + 1];
    if (argument == "--nic" && i + 1 < argc) flags.nic = argv[i + 1];
    if (argument == "--rails" && i + 1 < argc) flags.rails = argv[i + 1];
    if (argument == "--nodes" && i + 1 < argc) flags.nodes = argv[i + 1];
    if (argument == "--rank_of_job" && i + 1 < argc &&
        !absl::SimpleAtoi(argv[i + 1], &flags.rank_of_job))
      return 2;
  }
  // NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
  if (flags.rank_of_job >= 0) {
    // A rank reports through its exit code, and leaves the runner's files to its parent.
    for (const char* name : {"XML_OUTPUT_FILE", "GTEST_OUTPUT", "TEST_PREMATURE_EXIT_FILE",
                             "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX"}) {
      unsetenv(name);
    }
  }
  // Ranks that are threads need a hardware queue each.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  setenv("GPU_MAX_HW_QUEUES", "32", 0);
  // NOLINTEND(concurrency-mt-unsafe)
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
