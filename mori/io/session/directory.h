// The buffers that an agent's peers can ask for, and the secrets that open them.
#pragma once

#include "mori/base/gate.h"
#include "mori/io/session/buffer.h"

namespace mori::io {

// The right to attach one buffer. Its secret follows from the key, the epoch and a secret that
// never leaves the owner's process, so neither number can be changed.
struct Pass {
  // The secret's name at the owner's gate.
  std::string name() const { return absl::StrCat("region/", key, "/", epoch); }
  // What shows the secret to the owner, in the session that has `nonce` and in no other.
  std::string ProofFor(absl::string_view nonce) const {
    return DeriveSecret(secret, absl::StrCat("attach/", nonce));
  }

  uint64_t key = 0;
  int64_t epoch = 0;
  std::string secret = {};
};

// Thread-safe.
class Directory {
 public:
  explicit Directory(std::string secret) : secret_(std::move(secret)) {}

  void Add(std::shared_ptr<Buffer> buffer);
  void Remove(const Buffer& buffer);

  // The secret that has a name, such as a pass's.
  std::string SecretOf(absl::string_view name) const { return DeriveSecret(secret_, name); }
  // A pass of the current epoch.
  Pass PassFor(const Buffer& buffer) const;
  // Starts a new epoch, and voids the passes of earlier ones for this peer.
  void Bar(const std::string& peer_name);

  // A peer's request for a buffer. Its pass has no secret.
  struct Request {
    Pass pass;
    std::string proof;
  };
  absl::StatusOr<std::shared_ptr<Buffer>> Find(Request request, absl::string_view nonce,
                                               const std::string& peer_name) const;

 private:
  const std::string secret_;
  mutable Mutex mutex_;
  net::RegionTable buffers_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, int64_t> barred_before_ ABSL_GUARDED_BY(mutex_);
  int64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace mori::io
