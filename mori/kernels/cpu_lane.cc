#include "mori/kernels/cpu_lane.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

#include "hwy/cache_control.h"

namespace mori {

void CpuLane::FlushWrites() { hwy::FlushStream(); }

void CpuLane::Pause() { hwy::Pause(); }

void CpuLane::Yield() { sched_yield(); }

void CpuLane::Sleep(Doorbell* bell, uint32_t rings) {
  // Short, because a failure of the communicator rings no bell.
  const timespec nap{.tv_nsec = 10'000'000};
  syscall(SYS_futex, &bell->rings, FUTEX_WAIT, rings, &nap);
}

void CpuLane::Wake(Doorbell* bell) {
  __atomic_fetch_add(&bell->rings, 1, __ATOMIC_RELEASE);
  syscall(SYS_futex, &bell->rings, FUTEX_WAKE, INT_MAX);
}

uint64_t CpuLane::Now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return uint64_t{1'000'000'000} * now.tv_sec + now.tv_nsec;
}

}  // namespace mori
