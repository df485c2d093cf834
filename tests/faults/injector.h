// Brings a schedule's fault on this process. The library does not know of it: signals come from
// timers, and the linker sends the library's system calls through here.
#pragma once

#include <atomic>
#include <thread>

#include "tests/faults/schedule.h"

namespace mori::testing {

// A process can have only one at a time, since the faults' state is global.
class FaultInjector {
 public:
  // A long fault lasts for `outage`.
  FaultInjector(const Schedule& schedule, absl::Duration outage)
      : schedule_(schedule), outage_(outage) {}
  ~FaultInjector() { Finish(); }

  void SetOff();
  // Sets off the second fault. Call it just before the regrouping.
  void SetOffSecond();
  // Waits for a fault that is on its way, and calls off one that is waiting for a request.
  void Finish();

  // Whether a request to the system has been refused.
  static bool HasRefused();
  bool* spoils_registration() { return &spoils_registration_; }

 private:
  Schedule schedule_;
  absl::Duration outage_;
  std::thread timed_;
  bool spoils_registration_ = false;
};

}  // namespace mori::testing
