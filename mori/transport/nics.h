// The RDMA ports that the links of one owner share.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/verbs/context.h"

namespace mori::transport {

inline constexpr int kMaxNics = 64;

struct Nic {
  RdmaDeviceContext context;
  int port = 0;
};

// Opens the active ports that `list` allows. It has the form of MORI_RDMA_DEVICES, and overrides
// that variable unless it is empty.
absl::StatusOr<std::vector<Nic>> OpenNics(const std::string& list);

// The ports that OpenNics() would give, for an owner that lives so long that more may come up.
// Thread-safe.
class NicList {
 public:
  explicit NicList(std::string list) : list_(std::move(list)) { nics_.reserve(kMaxNics); }

  // The ports that are active, or were in an earlier call. Each result starts with the one before,
  // and stays valid. Once it has succeeded, it always does.
  absl::StatusOr<std::span<const Nic>> Refresh();

 private:
  absl::Status AddActive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string list_;
  Mutex mutex_;
  std::optional<RdmaContext> rdma_ ABSL_GUARDED_BY(mutex_);
  std::vector<Nic> nics_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::transport
