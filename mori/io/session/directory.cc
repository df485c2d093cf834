#include "mori/io/session/directory.h"

namespace mori::io {

void Directory::Add(std::shared_ptr<Buffer> buffer) {
  const MutexLock lock(mutex_);
  buffers_.Add(std::move(buffer));
}

void Directory::Remove(const Buffer& buffer) {
  const MutexLock lock(mutex_);
  buffers_.Remove(buffer);
}

Pass Directory::PassFor(const Buffer& buffer) const {
  const MutexLock lock(mutex_);
  Pass pass{buffer.key(), epoch_};
  pass.secret = SecretOf(pass.name());
  return pass;
}

void Directory::Bar(const std::string& peer_name) {
  const MutexLock lock(mutex_);
  barred_before_[peer_name] = ++epoch_;
}

absl::StatusOr<std::shared_ptr<Buffer>> Directory::Find(Request request, absl::string_view nonce,
                                                        const std::string& peer_name) const {
  Pass& pass = request.pass;
  pass.secret = SecretOf(pass.name());
  // The time that it takes to compare two HMACs of the proofs tells nothing about the proofs.
  if (DeriveSecret(pass.secret, request.proof) != DeriveSecret(pass.secret, pass.ProofFor(nonce)))
    return absl::PermissionDeniedError("it has made no such descriptor");
  const MutexLock lock(mutex_);
  if (const auto bar = barred_before_.find(peer_name);
      bar != barred_before_.end() && pass.epoch < bar->second)
    return absl::PermissionDeniedError("it has revoked this peer since it made the descriptor");
  const auto found = buffers_.regions().find(StartOf(pass.key));
  if (found != buffers_.regions().end()) return std::static_pointer_cast<Buffer>(found->second);
  return absl::PermissionDeniedError("it has no such region; that may have been deregistered");
}

}  // namespace mori::io
