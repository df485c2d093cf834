#include "mori/queue/host/direct_backend.h"

namespace mori::queue {

absl::Status DirectBackend::Finish(const QueueView& view, absl::Duration timeout) {
  MORI_ASSIGN_OR_RETURN(memory_, ViewMemory::Create(device_, view, timeout));
  return absl::OkStatus();
}

absl::Status DirectBackend::Connect(absl::string_view peer) {
  MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle handle, RdmaEndpointHandle::Parse(peer));
  // Kernels may have the view already, and they number packets by the MTU in it.
  const RetransmissionTable& table = view().sends.rings.table;
  if (table.entries != nullptr && handle.mtu < 1 << table.mtu_shift) {
    return absl::FailedPreconditionError(absl::StrCat(
        "direct queues on ", pair().domain().info.name, " need a peer whose MTU is at least ",
        1 << table.mtu_shift, ", but ", Quoted(handle.name), " has ", handle.mtu,
        "; give both ports the same, or use the proxy"));
  }
  const MutexLock lock(mutex_);
  return pair_.Connect(handle, [] {});
}

std::string DirectBackend::peer() const {
  const MutexLock lock(mutex_);
  return pair_.peer();
}

void DirectBackend::Abort() {
  const MutexLock lock(mutex_);
  pair_.Fail(absl::AbortedError("the endpoint was aborted"));
}

}  // namespace mori::queue
