#include "mori/io/agent_context.h"

#include "absl/time/clock.h"
#include "mori/base/system.h"

namespace mori::io {
namespace {

constexpr int64_t kMaxNameBytes = 256;

}  // namespace

absl::Status AgentContext::Configure(const std::string& name, const AgentOptions& options) {
  MORI_ASSIGN_OR_RETURN(settings_, ReadSettings());
  MORI_RETURN_IF_ERROR(CheckRange("the name's length", std::ssize(name), 1, kMaxNameBytes));
  MORI_RETURN_IF_ERROR(CheckRange("link", static_cast<int>(options.link), 0,
                                  static_cast<int>(LinkChoice::kLibfabric)));
  MORI_RETURN_IF_ERROR(CheckRange("queue_depth", options.queue_depth, 2, INT32_MAX));
  timeout = options.timeout.value_or(settings_.timeout);
  MORI_RETURN_IF_ERROR(CheckTimeout(timeout));
  identity.name = name;
  MORI_ASSIGN_OR_RETURN(identity.id, RandomToken());
  MORI_ASSIGN_OR_RETURN(std::string secret, RandomToken());
  directory = std::make_shared<Directory>(std::move(secret));
  token = given_token = options.token.empty() ? settings_.token : options.token;
  MORI_RETURN_IF_ERROR(CheckRange("the token's length", std::ssize(token), 0, kMaxTokenBytes));
  if (token.empty()) {
    MORI_ASSIGN_OR_RETURN(token, RandomToken());
  }
  if (!settings_.trace.empty()) {
    MORI_ASSIGN_OR_RETURN(track, Track::Open(settings_.trace, "agent " + name, kMaxRanks));
  }
  MORI_RETURN_IF_ERROR(
      CheckRange("the length of MORI_NODE_ID", std::ssize(settings_.node_id), 0, 64));
  link = options.link;
  queue_depth_ = options.queue_depth;
  if (link != LinkChoice::kAuto) {
    settings_.transport = link == LinkChoice::kVerbs       ? Transport::kVerbs
                          : link == LinkChoice::kLibfabric ? Transport::kLibfabric
                                                           : Transport::kTcp;
  }
  if (!options.rdma_devices.empty()) {
    settings_.rdma_devices = options.rdma_devices;
    settings_.rdma.avoid_verbs = false;
  }
  // A list of devices with a mistake in it is refused now. A machine without NICs is an error only
  // if they were asked for.
  if (!needs_nics() && settings_.rdma_devices.empty()) return absl::OkStatus();
  absl::Status status = Nics().status();
  return needs_nics() || absl::IsInvalidArgument(status) ? status : absl::OkStatus();
}

std::string AgentContext::LocalName(const Address& bound) const {
  return absl::StrCat("mori/", bound.ToString(), "/", settings_.node_id);
}

absl::StatusOr<net::Nics> AgentContext::Nics() {
  const MutexLock lock(mutex_);
  const absl::StatusOr<net::Nics> active = net::OpenNics(settings_, nics_);
  for (const std::shared_ptr<net::Nic>& nic : active.value_or(net::Nics())) {
    if (nics_.size() < net::kMaxNics && std::ranges::count(nics_, nic) == 0) nics_.push_back(nic);
  }
  return nics_.empty() ? active : nics_;
}

absl::StatusOr<SessionSetup> AgentContext::SetupFor(const Identity& peer, MessageSocket control,
                                                    MessageSocket data, bool same_node,
                                                    net::Nics nics) const {
  MORI_ASSIGN_OR_RETURN(std::shared_ptr<net::Loop> loop, net::Loop::Shared());
  const bool needs_rails = needs_nics() && !nics.empty();
  return SessionSetup{
      .loop = std::move(loop),
      .control = std::move(control),
      .data = std::move(data),
      .same_node = same_node,
      .peer = peer,
      .timeout = timeout,
      .on_notification = listen(peer),
      .connection = {.nics = std::move(nics),
                     .rdma = settings_.rdma,
                     .rail = {.depth = queue_depth_},
                     .patience_for_rails = needs_rails ? std::optional(timeout) : std::nullopt}};
}

std::function<void(const Work&)> AgentContext::TracerFor(const std::string& peer) const {
  if (track == nullptr) return nullptr;
  return [track = track, peer](const Work& work) {
    constexpr absl::string_view kNames[] = {"write", "read", "atomic"};
    const int64_t end = absl::GetCurrentTimeNanos();
    const int64_t started = work.started_ns == 0 ? end : work.started_ns;
    const Track::Slice phases[] = {{"wait to start", work.posted_ns, started},
                                   {"move data", started, end}};
    track->Add("transfers", {kNames[static_cast<int>(work.plan->op) - 1], work.posted_ns, end},
               absl::StrCat(work.plan->bytes, " bytes, peer ", peer, work.status.ok() ? "" : ": ",
                            work.status.message()),
               phases);
  };
}

}  // namespace mori::io
