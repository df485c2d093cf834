#include "mori/proxy/direct_links.h"

#include <atomic>
#include <future>

#include "mori/base/log.h"
#include "mori/base/settings.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/bootstrap/rounds.h"
#include "mori/device/kernel_source.h"
#include "mori/memory/heap.h"
#include "mori/proxy/settle_kernel.h"
#include "mori/verbs/context.h"

namespace mori::proxy {

extern const KernelImages kImages;

namespace {

constexpr absl::string_view kConnectingQueues = "connecting direct queues";
constexpr int kMaxAreas = DirectNetwork::kMaxAreas;

// The tables start with two words for probes. Then come a DirectNetwork and its four arrays.
constexpr int64_t kProbeBytes = 128;
constexpr int64_t kPeersAt = kProbeBytes + sizeof(DirectNetwork);

absl::StatusOr<DirectNic> OpenNearestNic(Device& device) {
  const auto open = [&]() -> absl::StatusOr<QueueContext> {
    MORI_ASSIGN_OR_RETURN(const RdmaContext rdma, RdmaContext::Create());
    MORI_ASSIGN_OR_RETURN(const auto ports, rdma.GetActivePortsNear(device.info()));
    MORI_ASSIGN_OR_RETURN(RdmaDeviceContext nic, ports.front().device.CreateRdmaDeviceContext());
    return QueueContext::On(std::move(nic), ports.front().port.number);
  };
  const absl::StatusOr<QueueContext> opened = open();
  if (!opened.ok()) return Annotate(opened.status(), "MORI_GPU_QUEUES is direct");
  const QueueContext& queues = *opened;
  return DirectNic{std::bind_front(&QueueContext::Register, queues),
                   std::bind_front(&QueueContext::CreateEndpoint, queues)};
}

WireWriter WriterOf(QueueAddress at) {
  WireWriter writer;
  writer.Int(static_cast<int64_t>(at.address)).Int(at.key);
  return writer;
}
QueueAddress ReadAddress(WireReader& in) {
  return {static_cast<uint64_t>(in.Int()), in.Int<uint32_t>(0, UINT32_MAX)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<DirectLinks>> DirectLinks::Start(Group& group, Device& device,
                                                                const ChannelContext& context,
                                                                DirectNic (*open_nic)()) {
  const bool direct = ReadSettings().value_or(Settings{}).direct_queues || open_nic != nullptr;
  MORI_RETURN_IF_ERROR(
      group.AllGather(kConnectingQueues, {{"MORI_GPU_QUEUES", direct ? "direct" : "proxy"}})
          .status());
  if (!direct) return nullptr;
  std::unique_ptr<DirectLinks> links(new DirectLinks(group, device, context));
  constexpr int64_t kRankBytes =
      sizeof(DirectPeer) + kMaxAreas * sizeof(QueueAddress) + 2 * sizeof(uint32_t);
  MORI_ASSIGN_OR_RETURN(links->tables_,
                        AllocateSymmetric(group, device, kPeersAt + group.size() * kRankBytes));
  MORI_RETURN_IF_ERROR(group.AllGather(kConnectingQueues, {}, links->Open(open_nic)).status());
  return links;
}

absl::Status DirectLinks::Open(DirectNic (*open_nic)()) {
  MORI_ASSIGN_OR_RETURN(nic_, open_nic != nullptr ? open_nic() : OpenNearestNic(device_));
  MORI_ASSIGN_OR_RETURN(probes_, nic_.add(tables_.data(), kProbeBytes, {.device = &device_}));
  MORI_ASSIGN_OR_RETURN(stream_, device_.NewStream());
  MORI_ASSIGN_OR_RETURN(settle_, device_.Load(SourceOf<SettleKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(launcher_, device_.NewLauncher(1));
  char* const tables = static_cast<char*>(tables_.data());
  network_ = reinterpret_cast<DirectNetwork*>(tables + kProbeBytes);
  peers_ = reinterpret_cast<DirectPeer*>(tables + kPeersAt);
  remotes_ = reinterpret_cast<QueueAddress*>(peers_ + group_.size());
  connected_ = reinterpret_cast<uint32_t*>(remotes_ + int64_t{kMaxAreas} * group_.size());
  numbers_ = connected_ + group_.size();
  const DirectNetwork network{.remotes = remotes_,
                              .peers = peers_,
                              .scratch = probes_.local.At(kProbeBytes / 2),
                              .grace_ticks = static_cast<uint64_t>(device_.info().ticks_per_second),
                              .connected = connected_,
                              .numbers = numbers_};
  return Write(network_, &network, sizeof(network));
}

absl::Status DirectLinks::ConnectRails(const Topology& topology) {
  const int rank = group_.rank();
  return Connect([&](int peer) {
    return topology.Gateway(rank, topology.NodeOf(peer)) == peer ||
           topology.LocalGateway(peer) == rank;
  });
}

absl::Status DirectLinks::ConnectAll() {
  if (has_all_) return absl::OkStatus();
  MORI_RETURN_IF_ERROR(Connect([](int /*peer*/) { return true; }));
  has_all_ = true;
  return absl::OkStatus();
}

// Returns what each new endpoint's peer needs: the address for probes, and the handle.
absl::StatusOr<BytesByPeer> DirectLinks::OpenEndpoints(absl::FunctionRef<bool(int peer)> wanted,
                                                       Endpoints& opened) const {
  const auto has_queue = [this](int peer) {
    const MutexLock lock(mutex_);
    return endpoints_.contains(peer);
  };
  BytesByPeer offers;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (group_.OnThisNode(peer) || !wanted(peer) || has_queue(peer)) continue;
    MORI_ASSIGN_OR_RETURN(
        const QueueEndpoint endpoint,
        nic_.open(
            {.on_gpu = &device_, .receive_depth = 1, .timeout = group_.timeout(), .direct = true}));
    offers[peer] = WriterOf(probes_.remote).String(endpoint.Handle()).Take();
    opened.emplace(peer, endpoint);
  }
  return offers;
}

absl::Status DirectLinks::Connect(absl::FunctionRef<bool(int peer)> wanted) {
  Endpoints opened;
  MORI_ASSIGN_OR_RETURN(const BytesByPeer offers,
                        SwapWithPeers(group_, kConnectingQueues, OpenEndpoints(wanted, opened)));
  std::map<int, DirectPeer> peers;
  absl::Status status;
  for (auto it = opened.begin(); it != opened.end() && status.ok(); ++it) {
    const auto& [peer, endpoint] = *it;
    WireReader in(offers.at(peer));
    peers[peer] = {endpoint.view(), ReadAddress(in)};
    const std::string handle = in.String();
    status = in.Finish("a rank's endpoint");
    if (status.ok()) status = endpoint.Connect(handle);
  }
  // No kernel may post before the other end of its queue is ready.
  MORI_RETURN_IF_ERROR(group_.AllGather(kConnectingQueues, {}, status).status());
  {
    const MutexLock lock(mutex_);
    for (const auto& [peer, endpoint] : opened) {
      if (aborted_) endpoint.Abort();
      endpoints_.emplace(peer, endpoint);
    }
  }
  return group_.AllGather(kConnectingQueues, {}, PublishQueues(peers)).status();
}

// A queue is counted before a kernel can post to it, so that every quiet covers it.
absl::Status DirectLinks::PublishQueues(const std::map<int, DirectPeer>& peers) {
  if (peers.empty()) return absl::OkStatus();
  std::vector<uint32_t> ranks;
  for (const auto& [peer, entry] : peers) {
    ranks.push_back(peer);
    MORI_RETURN_IF_ERROR(Write(peers_ + peer, &entry, sizeof(entry)));
  }
  auto number = static_cast<uint32_t>(connected_count_);
  MORI_RETURN_IF_ERROR(Write(connected_ + number, ranks.data(), ranks.size() * sizeof(ranks[0])));
  connected_count_ += ranks.size();
  MORI_RETURN_IF_ERROR(
      Write(&network_->connected_count, &connected_count_, sizeof(connected_count_)));
  for (const uint32_t peer : ranks) {
    ++number;
    MORI_RETURN_IF_ERROR(Write(numbers_ + peer, &number, sizeof(number)));
  }
  return absl::OkStatus();
}

absl::Status DirectLinks::Write(void* to, const void* from, size_t bytes) const {
  MORI_RETURN_IF_ERROR(device_.Copy(to, from, static_cast<int64_t>(bytes), stream_.get()));
  return device_.Synchronize(stream_.get());
}

absl::Status DirectLinks::Settle() {
  const MutexLock lock(settling_);
  MORI_RETURN_IF_ERROR(launcher_->Launch(settle_, {.workers = 1}, &context_, stream_.get()));
  return device_.Synchronize(stream_.get());
}

absl::Status DirectLinks::Update(const SymmetricMemory& memory) {
  std::string dropped(kMaxAreas, '\0');
  for (const auto& [index, area] : areas_) dropped[index] = area.handle.expired() ? '\1' : '\0';
  absl::Status status = dropped.find('\1') == std::string::npos ? absl::OkStatus() : Settle();
  const absl::StatusOr<QueueRegion> added =
      memory.bytes() == 0 ? QueueRegion{}
                          : nic_.add(memory.data(), memory.bytes(), {.device = &device_});
  status.Update(added.status());
  const QueueRegion region = added.value_or(QueueRegion{});
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> payloads,
                        group_.AllGather("showing the NICs an allocation", {}, status,
                                         {WriterOf(region.remote).String(dropped).Take()}));
  std::vector<QueueAddress> remotes;
  for (const Payload& payload : payloads) {
    WireReader in(payload.bytes);
    remotes.push_back(ReadAddress(in));
    std::string theirs = in.String();
    MORI_RETURN_IF_ERROR(in.Finish("a rank's allocations"));
    theirs.resize(kMaxAreas);
    for (int i = 0; i < kMaxAreas; ++i) dropped[i] = std::min(dropped[i], theirs[i]);
  }
  for (int i = 0; i < kMaxAreas; ++i) {
    if (dropped[i] == 0) continue;
    constexpr uint64_t kFree = 0;
    MORI_RETURN_IF_ERROR(Write(&network_->areas[i].bytes, &kFree, sizeof(kFree)));
    areas_.erase(i);
  }
  if (memory.bytes() == 0) return absl::OkStatus();
  int index = 0;
  while (areas_.contains(index)) ++index;
  if (index == kMaxAreas) {
    Log(LogLevel::kWarning,
        absl::StrCat("direct queues reach ", kMaxAreas, " allocations, and the proxy any more"));
    return absl::OkStatus();
  }
  areas_[index] = {memory.state(), memory.state()->owner, region};
  return Publish(index, memory.view(), region, remotes);
}

absl::Status DirectLinks::Publish(int index, const SymmetricView& view, const QueueRegion& region,
                                  const std::vector<QueueAddress>& remotes) {
  const DirectArea area{0, {view.region.key, reinterpret_cast<uint64_t>(view.local)}, region.local};
  DirectArea* const entry = &network_->areas[index];
  area_count_ = std::max<uint64_t>(area_count_, index + 1);
  MORI_RETURN_IF_ERROR(Write(remotes_ + index * remotes.size(), remotes.data(),
                             remotes.size() * sizeof(QueueAddress)));
  MORI_RETURN_IF_ERROR(Write(entry, &area, sizeof(area)));
  MORI_RETURN_IF_ERROR(Write(&entry->bytes, &view.bytes, sizeof(view.bytes)));
  return Write(&network_->area_count, &area_count_, sizeof(area_count_));
}

void DirectLinks::Drain() {
  std::promise<void> settled;
  absl::StatusOr<std::thread> timer =
      StartThread("mori-drain", [&, done = settled.get_future().share()] {
        if (done.wait_for(std::chrono::seconds(1)) == std::future_status::ready) return;
        // Failing the group also ends any kernel that is queued ahead of the settle kernel.
        group_.Fail(
            LostRank(group_.rank(), "has closed its communicator before its puts had arrived"));
      });
  if (!timer.ok()) return;
  Settle().IgnoreError();
  settled.set_value();
  timer->join();
}

void DirectLinks::Abort() {
  const MutexLock lock(mutex_);
  aborted_ = true;
  for (const auto& [peer, endpoint] : endpoints_) endpoint.Abort();
}

absl::Status DirectLinks::StatusOf(int peer) const {
  const MutexLock lock(mutex_);
  return endpoints_.at(peer).status();
}

}  // namespace mori::proxy
