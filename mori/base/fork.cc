#include "mori/base/fork.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "mori/base/mutex.h"

namespace mori {
namespace {

// `guards` is the number of live ForkGuards, or kForking during a fork. It is not a pthread lock,
// because a child could not release a lock of its parent's.
constexpr int kForking = -1;
std::atomic<int> guards = 0;

// What a forked child must close or unmap. It is used only under a ForkGuard, so the mutex is free
// during a fork.
struct Withheld {
  Mutex mutex;
  std::set<int> fds ABSL_GUARDED_BY(mutex);
  std::map<void*, size_t> pages ABSL_GUARDED_BY(mutex);
};

void BeforeFork() {
  for (int none = 0; !guards.compare_exchange_weak(none, kForking); none = 0) sched_yield();
}

void AfterForkInParent() { guards = 0; }

Withheld& TheWithheld() {
  static auto* const kWithheld = new Withheld;
  return *kWithheld;
}

}  // namespace

const int ForkGuard::kInstalled = pthread_atfork(BeforeFork, AfterForkInParent, AfterForkInChild);

// This takes no lock: the child has one thread, and no thread held the mutex at the fork.
void ForkGuard::AfterForkInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const int error = errno;
  for (const int fd : TheWithheld().fds) close(fd);
  for (const auto& [pages, bytes] : TheWithheld().pages) {
    std::ignore = mmap(pages, bytes, PROT_NONE,
                       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  TheWithheld().fds.clear();
  TheWithheld().pages.clear();
  ++Origin::all_forks_;
  guards = 0;
  errno = error;
}

ForkGuard::ForkGuard() {
  const int error = errno;
  for (int seen = guards; seen == kForking || !guards.compare_exchange_weak(seen, seen + 1);
       seen = guards) {
    sched_yield();
  }
  errno = error;
}

ForkGuard::~ForkGuard() { --guards; }

void ForkGuard::Withhold(int fd) const {
  const MutexLock lock(TheWithheld().mutex);
  TheWithheld().fds.insert(fd);
}

void ForkGuard::Withhold(void* pages, size_t bytes) const {
  const MutexLock lock(TheWithheld().mutex);
  TheWithheld().pages[pages] = bytes;
}

void ForkGuard::Forget(int fd) const {
  const MutexLock lock(TheWithheld().mutex);
  TheWithheld().fds.erase(fd);
}

void ForkGuard::Forget(void* pages) const {
  const MutexLock lock(TheWithheld().mutex);
  TheWithheld().pages.erase(pages);
}

absl::Status Origin::Refuse(absl::string_view what) {
  return absl::FailedPreconditionError(absl::StrCat(
      what, " cannot be used after a fork: it belongs to the parent, so make one in this process"));
}

}  // namespace mori
