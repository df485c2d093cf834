#include "mori/net/fabric/aliases.h"

namespace mori::net::fabric {

absl::Status Aliases::Register(const Pinned& memory, Original& original, uint64_t salt) const {
  return domain_.Register({memory.data, static_cast<size_t>(memory.key.bytes)}, original.gpu,
                          original.access, memory.key.key ^ salt, original.by_salt[salt]);
}

absl::Status Aliases::Add(const Pinned& memory, Device* gpu, RdmaAccess access) {
  if (!domain_.binds_memory() || access == RdmaAccess::kLocal) return absl::OkStatus();
  const MutexLock lock(mutex_);
  Original& original = originals_.try_emplace(&memory, Original{gpu, access}).first->second;
  for (const uint64_t salt : salts_) MORI_RETURN_IF_ERROR(Register(memory, original, salt));
  return absl::OkStatus();
}

void Aliases::Remove(const Pinned& memory) {
  if (origin_.inherited()) return;
  const MutexLock lock(mutex_);
  originals_.erase(&memory);
}

absl::StatusOr<uint64_t> Aliases::AddSalt() {
  const MutexLock lock(mutex_);
  uint64_t salt = 0;
  while (salt == 0 || std::ranges::count(salts_, salt) > 0) {
    MORI_ASSIGN_OR_RETURN(salt, domain_.RandomKey());
  }
  salts_.push_back(salt);
  for (auto& [memory, original] : originals_) {
    absl::Status status = Register(*memory, original, salt);
    if (status.ok()) continue;
    Forget(salt);
    return status;
  }
  return salt;
}

void Aliases::Forget(uint64_t salt) {
  std::erase(salts_, salt);
  for (auto& [memory, original] : originals_) original.by_salt.erase(salt);
}

void Aliases::RemoveSalt(uint64_t salt) {
  if (origin_.inherited()) return;
  const MutexLock lock(mutex_);
  Forget(salt);
}

}  // namespace mori::net::fabric
