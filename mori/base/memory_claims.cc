#include "mori/base/memory_claims.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <list>

#include "absl/strings/str_cat.h"
#include "mori/base/fork.h"
#include "mori/base/mutex.h"
#include "mori/base/status.h"

namespace mori {
namespace {

// The claims of this process's live allocations, with one entry for each allocation.
struct Ledger {
  Mutex mutex;
  std::list<std::vector<MemoryClaim>> entries ABSL_GUARDED_BY(mutex);
};

int64_t WholeBytes(const MemoryClaim& claim) { return claim.bytes; }

int64_t UntouchedBytes(const MemoryClaim& claim) {
  constexpr int64_t kPagesAtOnce = 1 << 16;
  const int64_t page = getpagesize();
  std::vector<unsigned char> resident(kPagesAtOnce);
  int64_t untouched = 0;
  for (int64_t first = 0; first < claim.bytes / page; first += kPagesAtOnce) {
    const int64_t pages = std::min(kPagesAtOnce, claim.bytes / page - first);
    if (mincore(claim.pages + first * page, pages * page, resident.data()) != 0) return claim.bytes;
    untouched += page * std::count_if(resident.begin(), resident.begin() + pages,
                                      [](unsigned char bits) { return (bits & 1) == 0; });
  }
  return untouched;
}

int64_t SumUnder(const MemoryLimit& limit, const std::vector<MemoryClaim>& claims,
                 int64_t (*bytes_of)(const MemoryClaim&)) {
  int64_t sum = 0;
  for (const MemoryClaim& claim : claims) {
    if (claim.limits.empty() || std::ranges::count(claim.limits, limit.id) > 0)
      sum += bytes_of(claim);
  }
  return sum;
}

absl::Status CheckRoom(const MemoryLimit& limit, const std::vector<MemoryClaim>& claims,
                       const Ledger& ledger) ABSL_EXCLUSIVE_LOCKS_REQUIRED(ledger.mutex) {
  const int64_t wanted = SumUnder(limit, claims, WholeBytes);
  int64_t promised = 0;
  // Looking at the pages takes time, and is needed only near the limit.
  for (const auto bytes_of : {WholeBytes, UntouchedBytes}) {
    promised = 0;
    for (const std::vector<MemoryClaim>& entry : ledger.entries)
      promised += SumUnder(limit, entry, bytes_of);
    if (wanted + promised <= limit.free_bytes) return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat(
      "cannot allocate ", claims[0].bytes, " bytes",
      wanted == claims[0].bytes ? "" : absl::StrCat(" for each rank, or ", wanted, " in all"), ": ",
      limit.name, " has ", limit.free_bytes, " free",
      promised == 0 ? "" : absl::StrCat(", and earlier allocations may yet touch ", promised)));
}

}  // namespace

absl::StatusOr<std::shared_ptr<char>> ClaimMemory(std::shared_ptr<char> memory,
                                                  std::vector<MemoryClaim> claims,
                                                  const std::vector<MemoryLimit>& limits) {
  if (claims.empty()) return memory;
  auto& ledger = PerProcess<Ledger>();
  MutexLock lock(ledger.mutex);
  for (const MemoryLimit& limit : limits) MORI_RETURN_IF_ERROR(CheckRoom(limit, claims, ledger));
  std::erase_if(claims, [](const MemoryClaim& claim) { return claim.pages == nullptr; });
  const auto entry = ledger.entries.insert(ledger.entries.end(), std::move(claims));
  lock.Unlock();
  char* const data = memory.get();
  auto release = [&ledger, entry, memory = std::move(memory), origin = Origin()](char*) mutable {
    if (!origin.inherited()) {
      const MutexLock erasing(ledger.mutex);
      ledger.entries.erase(entry);
    }
    memory = nullptr;
  };
  return std::shared_ptr<char>(data, std::move(release));
}

}  // namespace mori
