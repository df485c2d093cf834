// Joins the targets to libFuzzer. The script `run` starts it.
#include <fstream>

#include "absl/strings/str_cat.h"
#include "tests/fuzz/target.h"

namespace {

const mori::testing::FuzzTarget* target = nullptr;

// g++ reports each basic block by a call, which libFuzzer does not take. So edges are counted here.
__attribute__((section("__libfuzzer_extra_counters"))) uint8_t edges[1 << 16];
thread_local uintptr_t last_block = 0;

}  // namespace

extern "C" __attribute__((no_sanitize("address", "undefined"))) void
__wrap___sanitizer_cov_trace_pc() {
  const auto block = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  ++edges[(block ^ last_block) % sizeof(edges)];
  last_block = block >> 1;
}
extern "C" void __sanitizer_cov_trace_cmpf(float /*first*/, float /*second*/) {}
extern "C" void __sanitizer_cov_trace_cmpd(double /*first*/, double /*second*/) {}

// libFuzzer leaves arguments with two dashes alone. The seeds go to the last argument, which is its
// corpus.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const auto& [name, each] : mori::testing::FuzzTargets()) {
    if (*argc == 1) std::printf("%s\n", name.c_str());
    if (*argc > 1 && (*argv)[1] == "--" + name) target = &each;
  }
  if (*argc == 1) std::exit(0);  // NOLINT(concurrency-mt-unsafe): there is no other thread
  mori::testing::Require(target != nullptr, "the first argument is two dashes and a target");
  for (int i = 0; const std::string& seed : target->seeds())
    std::ofstream(absl::StrCat((*argv)[*argc - 1], "/seed", i++)) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  last_block = 0;
  target->run({data, size});
  return 0;
}
