// What a forked child has of the library. It keeps none of the parent's descriptors or shared
// memory, can use none of the parent's objects, and can make objects of its own.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace mori {

// The process in which an object was made. A check takes one load, and no system call.
class Origin {
 public:
  bool inherited() const { return forks_ != all_forks_.load(std::memory_order_relaxed); }

  // Refuses a forked child the use of `what`.
  absl::Status Check(absl::string_view what) const {
    return inherited() ? Refuse(what) : absl::OkStatus();
  }
  [[gnu::cold]] static absl::Status Refuse(absl::string_view what);

 private:
  friend class ForkGuard;

  static inline std::atomic<uint32_t> all_forks_ = 0;
  uint32_t forks_ = all_forks_.load(std::memory_order_relaxed);
};

// While a ForkGuard lives, fork() waits, so no child sees a resource that has been made but not yet
// given to Withhold(). Guards nest, and the code under a guard must not block.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  // Makes a forked child close `fd`.
  void Withhold(int fd) const;
  // Denies a forked child access to these pages. Their addresses stay reserved, so that a stale
  // pointer faults and does not reach other memory.
  void Withhold(void* pages, size_t bytes) const;
  // Undoes Withhold(). Call it before the resource is closed or unmapped.
  void Forget(int fd) const;
  void Forget(void* pages) const;

 private:
  static void AfterForkInChild();
  static const int kInstalled;
};

// Shares `owner`. A forked child that drops its last copy destroys nothing, since that would wait
// for threads that it does not have, or undo what its parent still uses.
template <class T>
std::shared_ptr<T> LeftToParent(std::shared_ptr<T> owner) {
  T* const object = owner.get();
  return {object, [held = new std::shared_ptr<T>(std::move(owner)), origin = Origin()](T*) {
            if (!origin.inherited()) delete held;
          }};
}

// The process's one T. A forked child gets a new one, since the parent's may be locked by a thread
// that the child does not have.
template <class T>
T& PerProcess() {
  struct Instance {
    Instance* inherited;  // stays reachable, for leak checkers
    Origin origin = {};
    T value = {};
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* found = current.load(std::memory_order_acquire);
  if (found != nullptr && !found->origin.inherited()) return found->value;
  auto* const made = new Instance{found};
  if (current.compare_exchange_strong(found, made)) return made->value;
  delete made;
  return found->value;
}

}  // namespace mori
