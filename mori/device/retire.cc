#include "mori/device/retire.h"

#include <list>
#include <mutex>

namespace mori {
namespace {

struct Retired {
  std::mutex mutex;
  std::list<std::function<bool()>> entries;
};

Retired& TheRetired() {
  static auto* const kRetired = new Retired;
  return *kRetired;
}

}  // namespace

void Retire(std::function<bool()> idle) {
  if (idle()) return;
  const std::scoped_lock lock(TheRetired().mutex);
  TheRetired().entries.push_back(std::move(idle));
}

void ReleaseRetired() {
  std::list<std::function<bool()>> entries;
  {
    const std::scoped_lock lock(TheRetired().mutex);
    entries.swap(TheRetired().entries);
  }
  for (std::function<bool()>& idle : entries) Retire(std::move(idle));
}

}  // namespace mori
