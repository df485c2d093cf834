// Tells on standard error that a long benchmark is getting on. A short one stays silent.
#pragma once

#include <cstdio>

#include "mori/base/deadline.h"

namespace mori::bench {

class Progress {
 public:
  explicit Progress(bool shown) : shown_(shown) {}

  // Call it before each timed run of a measurement, from `run` -1, which is the warm-up.
  void Before(int run, int runs) {
    if (run < 0) ++measurement_;
    if (!shown_ || !next_.passed()) return;
    next_ = Deadline(kInterval);
    std::fprintf(stderr, "mori: at %.0f s, measurement %d has done %d of %d runs\n",
                 std::chrono::duration<double>(Deadline::Clock::now() - start_).count(),
                 measurement_, run + 1, runs + 1);
  }

 private:
  static constexpr absl::Duration kInterval = absl::Seconds(3);

  bool shown_;
  int measurement_ = 0;
  Deadline::Clock::time_point start_ = Deadline::Clock::now();
  Deadline next_{kInterval};
};

}  // namespace mori::bench
