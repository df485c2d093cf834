// The command-line flags that every test takes.
#pragma once

namespace mori::testing {

struct Flags {
  // --require_gpu: a test that finds no GPU fails, and is not skipped.
  bool require_gpu = false;
  // --rank_of_job N: this process is a rank of the test's Nth job.
  int rank_of_job = -1;
};

inline Flags& TheFlags() {
  static Flags flags;
  return flags;
}

}  // namespace mori::testing
