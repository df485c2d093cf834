#include "mori/transport/nics.h"

#include <algorithm>

#include "mori/base/log.h"
#include "mori/base/status.h"

namespace mori::transport {

absl::StatusOr<std::vector<Nic>> OpenNics(const std::string& list) {
  NicList nics(list);
  MORI_ASSIGN_OR_RETURN(const std::span<const Nic> active, nics.Refresh());
  return std::vector(active.begin(), active.end());
}

absl::Status NicList::AddActive() {
  if (!rdma_) {
    MORI_ASSIGN_OR_RETURN(rdma_, RdmaContext::Create());
    if (!list_.empty()) rdma_->Allow(list_);
  }
  MORI_ASSIGN_OR_RETURN(const std::vector<RdmaActivePort> ports, rdma_->GetActivePorts());
  for (const RdmaActivePort& active : ports) {
    const auto is_it = [&](const Nic& nic) {
      return nic.context.info().name == active.device.info().name && nic.port == active.port.number;
    };
    if (nics_.size() == kMaxNics || std::ranges::any_of(nics_, is_it)) continue;
    MORI_ASSIGN_OR_RETURN(RdmaDeviceContext context, active.device.CreateRdmaDeviceContext());
    nics_.push_back({std::move(context), active.port.number});
  }
  return absl::OkStatus();
}

absl::StatusOr<std::span<const Nic>> NicList::Refresh() {
  const MutexLock lock(mutex_);
  absl::Status status = AddActive();
  if (nics_.empty()) return status;
  if (!status.ok()) Log(LogLevel::kInfo, status.message());
  return std::span<const Nic>(nics_);
}

}  // namespace mori::transport
