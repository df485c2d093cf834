#include "mori/device/retire.h"

#include <chrono>
#include <list>

#include "mori/base/fork.h"
#include "mori/base/mutex.h"
#include "mori/base/system.h"

namespace mori {
namespace {

struct Retired {
  Mutex mutex;
  std::list<std::function<bool()>> entries ABSL_GUARDED_BY(mutex);
  bool sweeping ABSL_GUARDED_BY(mutex) = false;
};

void Sweep(Retired& retired) {
  std::list<std::function<bool()>> waiting;
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    waiting.remove_if([](const std::function<bool()>& idle) { return idle(); });
    const MutexLock lock(retired.mutex);
    waiting.splice(waiting.end(), retired.entries);
    retired.sweeping = !waiting.empty();
    if (!retired.sweeping) return;
  }
}

}  // namespace

void Retire(std::function<bool()> idle) {
  if (idle()) return;
  auto& retired = PerProcess<Retired>();
  const MutexLock lock(retired.mutex);
  retired.entries.push_back(std::move(idle));
  if (retired.sweeping) return;
  // If no thread can be had, the entry waits for the next call.
  absl::StatusOr<std::thread> thread = StartThread("mori-retire", [&retired] { Sweep(retired); });
  retired.sweeping = thread.ok();
  if (thread.ok()) thread->detach();
}

}  // namespace mori
