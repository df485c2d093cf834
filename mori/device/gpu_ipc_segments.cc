// A segment's descriptor is a lease, which holds the IPC handle. The runtime may give freed memory
// to the owner's next allocation although a peer still writes to it, so the owner frees a segment
// only when no peer holds its lease. If the owner dies, the kernel keeps what peers have mapped.
#include "mori/device/gpu_ipc_segments.h"

#include <map>
#include <tuple>

#include "mori/base/mutex.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/device/gpu_user_memory.h"
#include "mori/device/lease.h"
#include "mori/device/retire.h"

namespace mori::gpu {
namespace {

// What a segment's lease says.
struct IpcTerms {
  static absl::StatusOr<IpcTerms> Read(const std::string& text) {
    WireReader reader(text);
    IpcTerms terms{reader.String(), reader.Int(), reader.String(), reader.String()};
    MORI_RETURN_IF_ERROR(reader.Finish("a peer's segment"));
    return terms;
  }
  std::string Write() const {
    return WireWriter().String(id).Int(bytes).String(exported).String(refusal).Take();
  }

  std::string id;
  int64_t bytes;
  std::string exported;  // from ExportAllocation()
  std::string refusal;   // why `exported` is empty
};

// This process's segments by id. A process cannot open its own IPC handle.
struct OwnSegments {
  struct Entry {
    std::weak_ptr<char> memory;
    int ordinal;
  };

  Mutex mutex;
  std::map<std::string, Entry> by_id ABSL_GUARDED_BY(mutex);
};

// Another process's segment, which this process may have open several times.
class PeerSegment {
 public:
  static std::shared_ptr<PeerSegment> WithId(const std::string& id) {
    auto& all = PerProcess<All>();
    const MutexLock lock(all.mutex);
    std::erase_if(all.by_id, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<PeerSegment> segment = all.by_id[id].lock();
    if (segment == nullptr) all.by_id[id] = segment = std::make_shared<PeerSegment>();
    return segment;
  }

  absl::StatusOr<char*> Open(const Context& context, const std::string& exported) {
    const MutexLock lock(mutex_);
    MORI_ASSIGN_OR_RETURN(const OpenedAllocation opened, OpenAllocation(context, exported));
    char* const data = static_cast<char*>(opened.base);
    ++opens_[data];
    return data;
  }

  // In HIP 6, closing a handle unmaps the memory and only then forgets its address. If another
  // thread has been given that address in between, the runtime forgets that thread's memory.
  // Freeing takes the same steps in the right order, but forgets an address that is still open.
  void Close(const Context& context, char* data) {
    constexpr int kClosesInOrder = 70'200'000;  // freeing is sound before that, so this errs high
    const MutexLock lock(mutex_);
    const Scope driver(context);
    int version = 0;
    driver->version(&version);
    const bool last = --opens_[data] == 0;
    (last && version < kClosesInOrder ? driver->free : driver->close_ipc)(data);
  }

 private:
  struct All {
    Mutex mutex;
    std::map<std::string, std::weak_ptr<PeerSegment>> by_id ABSL_GUARDED_BY(mutex);
  };

  Mutex mutex_;
  std::map<char*, int> opens_ ABSL_GUARDED_BY(mutex_);  // by the address that the runtime gave
};

// From ROCm 7.2 until its fix in 7.14, memory that has had an IPC handle is never given back,
// unless ROCr is in its legacy mode.
bool ExportsLeak(const DriverApi& driver) {
  int version = 0;
  driver.version(&version);
  return version >= 70'200'000 && version < 71'400'000 && !ReadLegacyHsaIpc();
}

// Allocations that freeing would leak, and that serve later segments instead.
class SpareAllocations {
 public:
  static void Keep(int ordinal, int64_t bytes, char* data) {
    auto& spares = PerProcess<SpareAllocations>();
    const MutexLock lock(spares.mutex_);
    spares.by_size_.emplace(std::pair(ordinal, bytes), data);
  }

  // Gives the smallest that has `bytes`, and its size, unless that is over twice as large.
  static std::pair<char*, int64_t> Take(int ordinal, int64_t bytes) {
    auto& spares = PerProcess<SpareAllocations>();
    const MutexLock lock(spares.mutex_);
    const auto found = spares.by_size_.lower_bound({ordinal, bytes});
    if (found == spares.by_size_.upper_bound({ordinal, 2 * bytes})) return {nullptr, bytes};
    const auto taken = spares.by_size_.extract(found);
    return {taken.mapped(), taken.key().second};
  }

 private:
  Mutex mutex_;
  std::multimap<std::pair<int, int64_t>, char*> by_size_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<Memory> AllocateUncached(const Context& context, int64_t bytes) {
  const Scope driver(context);
  void* data = nullptr;
  int64_t room = bytes;
  const auto allocate = [&] {
    std::tie(data, room) = SpareAllocations::Take(context.ordinal, bytes);
    if (data != nullptr) return absl::OkStatus();
    return driver->Check(driver->hip_allocate_with_flags(&data, bytes, kHipUncached),
                         absl::StrCat("allocating ", bytes, " bytes"));
  };
  absl::Status status = allocate();
  // Memory that the program has just dropped may still be on its way back.
  if (absl::IsResourceExhausted(status) && AwaitReleases(absl::Seconds(2))) status = allocate();
  const bool leaks = ExportsLeak(*context.driver);
  if (leaks && absl::IsResourceExhausted(status))
    status =
        Annotate(status, "this ROCm frees shared memory only with HSA_ENABLE_IPC_MODE_LEGACY=1");
  MORI_RETURN_IF_ERROR(status);
  return Memory(static_cast<char*>(data), [context, leaks, room](char* owned) {
    const Scope freeing(context);
    if (!leaks) {
      freeing->free(owned);
      return;
    }
    freeing->hip_synchronize();  // as freeing does
    SpareAllocations::Keep(context.ordinal, room, owned);
  });
}

}  // namespace

absl::StatusOr<Segment> NewIpcSegment(const Context& context, int64_t bytes) {
  MORI_ASSIGN_OR_RETURN(std::string id, RandomToken());
  MORI_ASSIGN_OR_RETURN(Memory allocation, AllocateUncached(context, bytes));
  allocation = ReleasedLater(std::move(allocation));
  // Where IPC is broken, the segment still serves its own process.
  const absl::StatusOr<std::string> exported =
      ExportAllocation(context, allocation.get(), "the driver gives no IPC handle");
  const IpcTerms terms{id, bytes, exported.value_or(""), std::string(exported.status().message())};
  MORI_ASSIGN_OR_RETURN(Lease lease, Lease::Offer(terms.Write()));

  auto& own = PerProcess<OwnSegments>();
  const Memory memory =
      LeftToParent(Memory(allocation.get(), [&own, id, allocation, lease](char* /*data*/) mutable {
        {
          const MutexLock lock(own.mutex);
          own.by_id.erase(id);
        }
        ReleaseLater(std::move(allocation), [ended = std::move(lease)] { return ended.End(); });
      }));
  const MutexLock lock(own.mutex);
  own.by_id.emplace(id, OwnSegments::Entry{memory, context.ordinal});
  return Segment{lease.fd(), memory};
}

absl::StatusOr<Memory> MapIpcSegment(const Context& context, int fd, int64_t bytes,
                                     std::span<const int> ordinals) {
  MORI_ASSIGN_OR_RETURN(const Lease::Held held, Lease::Take(fd));
  MORI_ASSIGN_OR_RETURN(const IpcTerms terms, IpcTerms::Read(held.terms));
  if (terms.bytes != bytes)
    return InvalidArgument("a peer's segment has ", terms.bytes, " bytes, and not ", bytes);

  auto& own = PerProcess<OwnSegments>();
  MutexLock lock(own.mutex);
  if (const auto found = own.by_id.find(terms.id); found != own.by_id.end()) {
    const OwnSegments::Entry entry = found->second;
    lock.Unlock();
    Memory memory = entry.memory.lock();
    if (memory == nullptr) return absl::FailedPreconditionError("its owner has freed the memory");
    for (const int ordinal : ordinals)
      MORI_RETURN_IF_ERROR(ReachDevice({context.driver, ordinal}, entry.ordinal));
    return memory;
  }
  lock.Unlock();

  if (terms.exported.empty()) return absl::FailedPreconditionError(terms.refusal);
  // An import is open to every GPU of this process that has peer access to the importing one.
  const std::shared_ptr<PeerSegment> segment = PeerSegment::WithId(terms.id);
  MORI_ASSIGN_OR_RETURN(char* const data, segment->Open(context, terms.exported));
  return ReleasedLater(Memory(data, [context, segment, hold = held.hold](char* opened) mutable {
    segment->Close(context, opened);
    hold.reset();  // only now may the owner free the memory
  }));
}

}  // namespace mori::gpu
