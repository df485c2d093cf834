#include "mori/device/clock.h"

#include <map>

#include "absl/time/clock.h"
#include "mori/base/deadline.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"
#include "mori/device/clock_kernel.h"
#include "mori/device/kernel_source.h"
#include "mori/kernels/cpu_lane.h"

namespace mori {
namespace {

struct Readings {
  Mutex mutex;
  std::map<Device*, ClockReading> by_device ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<ClockReading> Measure(Device& device) {
  if (device.info().kind == DeviceKind::kCpu)
    return ClockReading{CpuLane::Now(), absl::GetCurrentTimeNanos()};
  MORI_ASSIGN_OR_RETURN(const Kernel kernel, device.Load(SourceOf<ClockKernel>(kClockImages)));
  MORI_ASSIGN_OR_RETURN(const Memory page, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
  MORI_ASSIGN_OR_RETURN(const auto launcher, device.NewLauncher(1));
  const ClockKernel::Args args{reinterpret_cast<uint64_t*>(page.get())};
  ClockReading best;
  // The host sees the word a microsecond after it was written, unless something delays the host. So
  // the quickest of several tries is kept.
  for (int64_t tries = 0, shortest = INT64_MAX; tries < 8; ++tries) {
    CpuLane::Store(args.ticks, 0);
    const int64_t start = absl::GetCurrentTimeNanos();
    MORI_RETURN_IF_ERROR(launcher->Launch(kernel, {.workers = 1}, &args, stream.get()));
    for (const Deadline spin(absl::Milliseconds(1));
         CpuLane::Load(args.ticks) == 0 && !spin.passed();) {
    }
    if (CpuLane::Load(args.ticks) == 0) MORI_RETURN_IF_ERROR(device.Synchronize(stream.get()));
    const ClockReading reading{CpuLane::Load(args.ticks), absl::GetCurrentTimeNanos()};
    if (reading.unix_ns - start < shortest) best = reading, shortest = reading.unix_ns - start;
  }
  return best;
}

}  // namespace

absl::StatusOr<ClockReading> ReadClocks(Device& device) {
  static auto* const kReadings = new Readings;
  const MutexLock lock(kReadings->mutex);
  if (const auto known = kReadings->by_device.find(&device); known != kReadings->by_device.end())
    return known->second;
  MORI_ASSIGN_OR_RETURN(const ClockReading reading, Measure(device));
  return kReadings->by_device[&device] = reading;
}

}  // namespace mori
