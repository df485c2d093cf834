#include "mori/io/agent_queue.h"

#include "mori/base/settings.h"
#include "mori/io/agent_state.h"
#include "mori/io/carrier.h"
#include "mori/queue/proxy/proxy.h"

namespace mori {

absl::StatusOr<AgentQueue> AgentQueue::Create(const std::vector<const LocalRegion*>& local,
                                              const std::vector<const RemoteRegion*>& remote,
                                              const AgentQueueOptions& options) {
  MORI_RETURN_IF_ERROR(CheckRange("depth", options.depth, 1, queue::kMaxDepth));
  if (remote.empty()) return InvalidArgument("a queue needs a remote region, which names its peer");
  io::CarriedRegions regions;
  for (const RemoteRegion* region : remote) {
    if (region == nullptr || region->attachment_ == nullptr ||
        region->attachment_->session() != remote[0]->attachment_->session()) {
      return InvalidArgument("remote region ", regions.remote.size(),
                             " is null, or of another peer or connection than the first");
    }
    regions.remote.push_back(region->attachment_->buffer());
    regions.attachments.push_back(region->attachment_);
  }
  const io::AgentState& agent = *remote[0]->agent_;
  for (const LocalRegion* region : local) {
    if (region == nullptr || region->agent_.get() != &agent)
      return InvalidArgument("local region ", regions.local.size(), " is not this agent's");
    regions.local.push_back(region->buffer_);
  }
  MORI_RETURN_IF_ERROR(agent.CheckOpen());
  const absl::Duration timeout = options.timeout.value_or(agent.context.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  MORI_ASSIGN_OR_RETURN(Device* const device,
                        options.on_gpu != nullptr ? options.on_gpu : Device::Open("cpu"));
  MORI_ASSIGN_OR_RETURN(auto carrier, io::NewCarrier(remote[0]->attachment_->session(),
                                                     std::move(regions), agent.context.timeout));
  MORI_ASSIGN_OR_RETURN(
      auto proxy,
      queue::StartProxy(*device, std::move(carrier),
                        {.send_depth = options.depth, .receive_depth = 1, .timeout = timeout}));
  return AgentQueue(QueueEndpoint(std::move(proxy)));
}

QueueAddress AgentQueue::Local(int index) {
  return {.key = io::CarriedRegions::kFirstLocalKey + index};
}

QueueAddress AgentQueue::Remote(int index) {
  return {.key = io::CarriedRegions::kFirstRemoteKey + index};
}

}  // namespace mori
