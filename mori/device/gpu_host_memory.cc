#include "mori/device/gpu_host_memory.h"

#include <unistd.h>

#include <map>

#include "mori/base/mutex.h"
#include "mori/base/portable.h"
#include "mori/base/status.h"

namespace mori::gpu {
namespace {

// A driver registers a page only once, and NICs keep the words of many queues in one page.
struct Registrations {
  struct Entry {
    size_t bytes;
    int users;
  };

  Mutex mutex;
  std::map<char*, Entry> by_page ABSL_GUARDED_BY(mutex);
};

Registrations& AllRegistrations() {
  static auto* const all = new Registrations;
  return *all;
}

void Unregister(const Context& context, char* page) {
  const MutexLock lock(AllRegistrations().mutex);
  if (--AllRegistrations().by_page[page].users > 0) return;
  Scope(context)->unregister_host(page);
  AllRegistrations().by_page.erase(page);
}

absl::Status Register(const Context& context, char* page, size_t bytes, HostMemoryKind kind) {
  const MutexLock lock(AllRegistrations().mutex);
  const auto known = AllRegistrations().by_page.find(page);
  if (known != AllRegistrations().by_page.end() && known->second.bytes >= bytes) {
    ++known->second.users;
    return absl::OkStatus();
  }
  const bool registers = kind == HostMemoryKind::kRegisters;
  const Scope driver(context);
  MORI_RETURN_IF_ERROR(driver->Check(
      driver->register_host(page, bytes, kPortableMappedHost | (registers ? kIoMemory : 0)),
      registers ? "mapping a NIC's registers for the GPU" : "mapping host memory for the GPU"));
  AllRegistrations().by_page[page] = {bytes, 1};
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Memory> MapHostMemory(const Context& context, void* data, int64_t bytes,
                                     HostMemoryKind kind) {
  const size_t page_bytes = getpagesize();
  const size_t offset = reinterpret_cast<uintptr_t>(data) % page_bytes;
  char* const page = static_cast<char*>(data) - offset;
  MORI_RETURN_IF_ERROR(Register(context, page, RoundUp<size_t>(offset + bytes, page_bytes), kind));
  const Memory registration(page, [context](char* first) { Unregister(context, first); });
  const Scope driver(context);
  void* mapped = nullptr;
  MORI_RETURN_IF_ERROR(driver->Check(driver->host_address(&mapped, page, 0),
                                     "finding host memory's address on the GPU"));
  return Memory(registration, static_cast<char*>(mapped) + offset);
}

}  // namespace mori::gpu
