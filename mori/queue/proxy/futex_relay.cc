#include "mori/queue/proxy/futex_relay.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::queue {

absl::StatusOr<std::unique_ptr<FutexRelay>> FutexRelay::Start(Waker& waker, net::Loop& loop) {
  std::unique_ptr<FutexRelay> relay(new FutexRelay(waker));
  const auto run = [self = relay.get(), &loop, seen = CpuLane::Load(&waker.wakes)] {
    self->Run(loop, seen);
  };
  MORI_ASSIGN_OR_RETURN(relay->thread_, StartThread("mori-queue", run));
  return relay;
}

FutexRelay::~FutexRelay() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  Arm(true);
  CpuLane::Wake(&waker_);
  thread_.join();
}

// CpuLane::Wake() changes `sleepers` too, so either a kernel sees the relay armed, or the caller
// sees that kernel's work.
void FutexRelay::Arm(bool armed) {
  if (std::exchange(armed_, armed) != armed)
    __atomic_exchange_n(&waker_.sleepers, armed ? 1 : 0, __ATOMIC_ACQ_REL);
}

void FutexRelay::Run(net::Loop& loop, uint32_t seen) {
  // The turn that comes without a wake-up finds a peer that has gone, where no descriptor shows it.
  constexpr timespec kSecond{1, 0};
  while (true) {
    syscall(SYS_futex, &waker_.wakes, FUTEX_WAIT, seen, &kSecond);
    seen = CpuLane::LoadAcquire(&waker_.wakes);
    if (stopping_) return;
    // Taking the turn here starts a request without waiting for a second thread to wake.
    const std::scoped_lock lock(loop);
    loop.Step();
    loop.Nudge();  // the turn has disarmed the relays, so the loop must not sleep on
  }
}

}  // namespace mori::queue
