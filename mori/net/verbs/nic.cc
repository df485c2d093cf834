#include "mori/net/verbs/nic.h"

#include <algorithm>
#include <array>
#include <map>

#include "mori/base/log.h"
#include "mori/base/mutex.h"
#include "mori/base/wire.h"
#include "mori/device/device.h"
#include "mori/verbs/context.h"
#include "mori/verbs/internal/path.h"
#include "mori/verbs/internal/poller.h"

namespace mori::net {
namespace {

constexpr int kIdleEntries = 4096;

// A word must follow earlier writes, so it takes the registration that PCIe keeps in order.
template <class Kind>
struct Orderings {
  const Kind& For(const RailRequest& request) const {
    return relaxed.size() == 0 || request.is_word ? strict : relaxed;
  }

  Kind strict;
  Kind relaxed;  // empty without relaxed ordering
};

struct VerbsRegistration final : Registration, Orderings<RdmaMemoryRegion> {
  std::string Key() const override {
    return WireWriter()
        .String(strict.Descriptor())
        .String(relaxed.size() == 0 ? "" : relaxed.Descriptor())
        .Take();
  }
};

struct VerbsKey final : RemoteKey, Orderings<RdmaRemoteRegion> {};

class VerbsRail final : public Rail {
 public:
  VerbsRail(RdmaDeviceContext context, RdmaEndpoint endpoint)
      : context_(std::move(context)), endpoint_(std::move(endpoint)) {}

  std::string Handle() const override { return endpoint_.handle().Serialize(); }
  absl::Status Connect(absl::string_view peer_handle) override {
    MORI_ASSIGN_OR_RETURN(const RdmaEndpointHandle peer, RdmaEndpointHandle::Parse(peer_handle));
    return context_.ConnectEndpoint(endpoint_, peer);
  }

  int room() const override { return endpoint_.room(); }

  void Post(std::span<const RailRequest> requests) override {
    chain_.clear();
    for (const RailRequest& request : requests) {
      const auto& local = static_cast<const VerbsRegistration&>(*request.local);
      const auto& remote = static_cast<const VerbsKey&>(*request.remote);
      RdmaRequest& link =
          chain_.emplace_back(RdmaRequest{.op = request.reads ? RdmaOp::kRead : RdmaOp::kWrite,
                                          .remote = remote.For(request).At(request.remote_offset),
                                          .bytes = request.bytes,
                                          .signaled = false,
                                          .id = ++posted_});
      if (!request.reads && request.host_bytes != nullptr && request.bytes <= inline_bytes_) {
        link.inline_data = request.host_bytes;
      } else {
        // A get's completion must follow its bytes into memory.
        link.local = (request.reads ? local.strict : local.For(request)).At(request.local_offset);
      }
    }
    chain_.back().signaled = true;
    if (refusal_.ok()) refusal_ = endpoint_.Post(chain_);
  }

  absl::Status Poll(uint64_t& completed) override {
    MORI_ASSIGN_OR_RETURN(const int count, queue_.Poll(completions_));
    for (const RdmaCompletion& completion : std::span(completions_).first(count)) {
      MORI_RETURN_IF_ERROR(completion.status);
      completed += completion.id - std::exchange(completed_, completion.id);
    }
    return count == 0 ? refusal_ : absl::OkStatus();
  }

 private:
  const RdmaDeviceContext context_;
  const RdmaEndpoint endpoint_;
  const RdmaCompletionQueue queue_ = endpoint_.completion_queue();
  const int inline_bytes_ = endpoint_.inline_bytes();
  std::vector<RdmaRequest> chain_;
  std::array<RdmaCompletion, 16> completions_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  absl::Status refusal_;  // of a chain
};

std::string NameOf(const RdmaActivePort& port) {
  return absl::StrCat(port.device.info().name, ":", port.port.number);
}

NicInfo InfoOf(const RdmaActivePort& port, const RdmaEndpointHandle& address,
               const RdmaSettings& settings) {
  return {.name = NameOf(port),
          .details = absl::StrCat(port.port.gigabits_per_second, " Gb/s, ",
                                  address.gids.empty() ? absl::StrCat("LID ", address.lid)
                                                       : "GID " + address.gids[0].ToString(),
                                  ", traffic class ", settings.traffic_class.value_or(0),
                                  ", service level ", settings.service_level.value_or(0)),
          .near_cores = port.device.info().near_cores};
}

class VerbsNic final : public Nic {
 public:
  static absl::StatusOr<std::shared_ptr<Nic>> Open(const RdmaContext& rdma,
                                                   const RdmaActivePort& port,
                                                   const RdmaSettings& settings) {
    MORI_ASSIGN_OR_RETURN(RdmaDeviceContext context, port.device.CreateRdmaDeviceContext());
    MORI_ASSIGN_OR_RETURN(const auto idle, verbs::Poller::Create(context.domain(), kIdleEntries));
    const RdmaEndpointOptions passive{.port = port.port.number,
                                      .send_depth = 1,
                                      .receive_depth = 1,
                                      .pieces = 1,
                                      .inline_bytes = 0,
                                      .completion_queue = RdmaCompletionQueue(idle)};
    MORI_ASSIGN_OR_RETURN(const RdmaEndpoint endpoint, context.CreateRdmaEndpoint(passive));
    return std::make_shared<VerbsNic>(InfoOf(port, endpoint.handle(), settings), rdma, context,
                                      passive, idle, endpoint.handle(), settings.relaxed_ordering);
  }

  VerbsNic(NicInfo info, RdmaContext rdma, RdmaDeviceContext context, RdmaEndpointOptions passive,
           std::shared_ptr<verbs::Poller> idle, RdmaEndpointHandle address, bool relaxes)
      : Nic(std::move(info)),
        rdma_(std::move(rdma)),
        context_(std::move(context)),
        passive_(std::move(passive)),
        idle_(std::move(idle)),
        address_(std::move(address)),
        relaxes_(relaxes) {}

  int DistanceFrom(Device* gpu) override {
    const MutexLock lock(mutex_);
    const auto [entry, is_new] = distances_.try_emplace(gpu, kMaxNics);
    if (!is_new) return entry->second;
    const auto ports = rdma_.GetActivePortsNear(gpu == nullptr ? DeviceInfo() : gpu->info());
    for (const RdmaActivePort& port : ports.value_or(std::vector<RdmaActivePort>())) {
      if (NameOf(port) == info().name) entry->second = port.distance;
    }
    return entry->second;
  }

  std::string Address() const override { return address_.Serialize(); }

  std::optional<int> DistanceTo(absl::string_view address) const override {
    const absl::StatusOr<RdmaEndpointHandle> peer = RdmaEndpointHandle::Parse(address);
    if (!peer.ok()) return std::nullopt;
    const auto gids = verbs::ChooseGids(address_, *peer);
    if (!gids.ok()) return std::nullopt;
    if (!*gids) return 0;
    // Within what is most likely one subnet, the last bits say nothing.
    const int subnet = verbs::IsIpv4((*gids)->own) ? 120 : 64;
    return subnet - std::min(verbs::CommonBits((*gids)->own, (*gids)->peer), subnet);
  }

  absl::StatusOr<std::unique_ptr<Registration>> Register(std::span<char> memory, Device* gpu,
                                                         RdmaAccess access) override {
    auto registration = std::make_unique<VerbsRegistration>();
    const auto add = [&](bool relaxed) {
      return context_.RegisterRdmaMemoryRegion(memory.data(), std::ssize(memory),
                                               {access, gpu, relaxed});
    };
    MORI_ASSIGN_OR_RETURN(registration->strict, add(/*relaxed=*/false));
    if (relaxes_) {
      MORI_ASSIGN_OR_RETURN(registration->relaxed, add(/*relaxed=*/true));
    }
    return registration;
  }

  absl::StatusOr<std::unique_ptr<RemoteKey>> ParseKey(absl::string_view key,
                                                      int64_t bytes) const override {
    WireReader reader(key);
    auto parsed = std::make_unique<VerbsKey>();
    MORI_ASSIGN_OR_RETURN(parsed->strict, RdmaRemoteRegion::Parse(reader.String()));
    if (const std::string relaxed = reader.String(); !relaxed.empty()) {
      MORI_ASSIGN_OR_RETURN(parsed->relaxed, RdmaRemoteRegion::Parse(relaxed));
    }
    MORI_RETURN_IF_ERROR(reader.Finish("a key"));
    if (parsed->strict.size() != bytes) return InvalidArgument("a key is not for its region");
    return parsed;
  }

  absl::StatusOr<std::unique_ptr<Rail>> NewRail(const RailOptions& options) override {
    RdmaEndpointOptions shape = passive_;
    if (!options.passive) {
      const int depth =
          std::min(std::max(options.depth, Rail::kLeastDepth), context_.info().max_depth);
      MORI_ASSIGN_OR_RETURN(auto own,
                            verbs::Poller::Create(context_.domain(), 2 * depth + 2, idle_.get()));
      shape = {.port = passive_.port,
               .send_depth = depth,
               .receive_depth = 1,
               .pieces = 2,
               .completion_queue = RdmaCompletionQueue(std::move(own))};
    }
    MORI_ASSIGN_OR_RETURN(RdmaEndpoint endpoint, context_.CreateRdmaEndpoint(shape));
    return std::make_unique<VerbsRail>(context_, std::move(endpoint));
  }

 private:
  const RdmaContext rdma_;
  const RdmaDeviceContext context_;
  // Passive ends post nothing, and so share a completion queue. All ends share its descriptor.
  const RdmaEndpointOptions passive_;
  const std::shared_ptr<verbs::Poller> idle_;
  const RdmaEndpointHandle address_;
  const bool relaxes_;

  Mutex mutex_;
  std::map<Device*, int> distances_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<Nics> OpenVerbsNics(const Settings& settings, const Nics& known) {
  MORI_ASSIGN_OR_RETURN(RdmaContext rdma, RdmaContext::Create());
  if (!settings.rdma_devices.empty()) rdma.Allow(settings.rdma_devices);
  MORI_ASSIGN_OR_RETURN(const std::vector<RdmaActivePort> ports, rdma.GetActivePorts());
  Nics nics;
  absl::Status status;
  for (const RdmaActivePort& port : ports) {
    const auto found =
        std::ranges::find(known, NameOf(port), [](const auto& nic) { return nic->info().name; });
    absl::StatusOr<std::shared_ptr<Nic>> nic =
        found != known.end() ? *found : VerbsNic::Open(rdma, port, settings.rdma);
    status.Update(Annotate(nic.status(), NameOf(port)));
    if (nic.ok() && nics.size() < kMaxNics) nics.push_back(*std::move(nic));
  }
  if (nics.empty()) return status;
  if (!status.ok()) WarnOnce(absl::StrCat("a NIC is left out: ", status.message()));
  return nics;
}

}  // namespace mori::net
