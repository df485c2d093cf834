#include "mori/proxy/proxy.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_join.h"
#include "mori/base/log.h"
#include "mori/base/system.h"
#include "mori/base/wire.h"
#include "mori/memory/heap.h"

namespace mori::proxy {
namespace {

constexpr absl::string_view kConnecting = "connecting the nodes";

// How long the loop's thread stands aside for a rank that has helped.
constexpr std::chrono::microseconds kParking(1000);
// How long dropping memory waits for the commands that may name it, and then for the peers' NICs.
constexpr absl::Duration kWaitForCommands = absl::Seconds(1);
constexpr absl::Duration kBriefWait = absl::Milliseconds(100);

std::vector<int32_t> TableOf(const Nodes& nodes, int ranks) {
  std::vector<int32_t> table(Topology::TableWords(ranks, nodes.count()));
  int first = 0;
  for (int node = 0; node < nodes.count(); ++node) {
    for (int index = 0; const int rank : nodes.RanksOf(node)) {
      table[rank] = node;
      table[ranks + rank] = index++;
      table[2 * ranks + first++] = rank;
    }
    table[3 * ranks + node + 1] = first;
  }
  return table;
}

int PeersPerNode(const Nodes& nodes) {
  size_t least = kMaxRanks;
  size_t most = 0;
  for (int node = 0; node < nodes.count(); ++node) {
    least = std::min(least, nodes.RanksOf(node).size());
    most = std::max(most, nodes.RanksOf(node).size());
  }
  return static_cast<int>(DivideUp(most, least));
}

// The device's memory for a Network: the struct itself, the rings' counters, and the topology's
// table.
constexpr int64_t kCountersAt = 128;
constexpr int64_t kTableAt = kCountersAt + kMaxRings * sizeof(RingProgress);
static_assert(sizeof(Network) <= kCountersAt);
static_assert(kMaxRings * sizeof(queue::ProxySlots) + 128 <= Device::kStagingBytes);

queue::ProxySlots* SlotsIn(const Memory& pinned) {
  return reinterpret_cast<queue::ProxySlots*>(
      RoundUp<uintptr_t>(reinterpret_cast<uintptr_t>(pinned.get()), 128));
}

absl::StatusOr<std::shared_ptr<Runtime>> RuntimeOf(const Group& group, Device& device,
                                                   const Options& options,
                                                   const Settings& settings) {
  int index = 0;
  for (int rank = 0; rank < group.rank(); ++rank) index += group.InThisProcess(rank) ? 1 : 0;
  return Runtime::Of({&device, options.node, index, group.host(), options.hooks, settings.transport,
                      settings.rdma_devices, settings.rdma});
}

}  // namespace

// What a rank tells the others of itself.
struct Proxy::Introduction {
  std::string Serialize() const {
    WireWriter writer;
    writer.String(runtime.id).String(runtime.listener.host).Int(runtime.listener.port);
    return writer.Int(static_cast<int>(runtime.transport)).Int(key).String(machine).Take();
  }
  static absl::StatusOr<Introduction> Parse(absl::string_view bytes) {
    WireReader in(bytes);
    Introduction parsed{
        {in.String(),
         {in.String(), in.Int<uint16_t>(1, UINT16_MAX)},
         static_cast<Transport>(in.Int(1, static_cast<int>(Transport::kLibfabric)))},
        in.Int<uint32_t>(0, UINT32_MAX),
        in.String()};
    MORI_RETURN_IF_ERROR(in.Finish("a rank's address"));
    return parsed;
  }

  RuntimeAddress runtime;
  uint32_t key = 0;
  std::string machine;
};

absl::Status Proxy::WriteTables(Device& device, int ring_count, DirectNetwork* direct) {
  char* const tables = static_cast<char*>(tables_.data());
  Network network{.topology = topology_,
                  .rings = ring_count,
                  .serializes_atomics = runtime()->gpu() != nullptr,
                  .reorders_puts = !runtime()->nics().empty() || direct != nullptr,
                  .slots = SlotsIn(pinned_),
                  .counters = reinterpret_cast<RingProgress*>(tables + kCountersAt),
                  .driver = this,
                  .direct = direct};
  network.topology.table = reinterpret_cast<int32_t*>(tables + kTableAt);
  MORI_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
  MORI_RETURN_IF_ERROR(device.Copy(tables, &network, sizeof(network), stream.get()));
  MORI_RETURN_IF_ERROR(device.Copy(tables + kTableAt, topology_table_.data(),
                                   4 * std::ssize(topology_table_), stream.get()));
  return device.Synchronize(stream.get());
}

// Logs the rank's NICs. Of the ranks that have none, the first warns if that is likely to be a
// loss.
void Proxy::LogNics(std::span<const Introduction> all, Device& device) const {
  const LogSource source{group_.rank(), device.name()};
  const net::Nics& nics = runtime()->nics();
  const net::NicSet nearest = net::Nearest(nics, runtime()->gpu());
  for (size_t i = 0; i < nics.size(); ++i) {
    const net::NicInfo& nic = nics[i]->info();
    Log(LogLevel::kInfo, source,
        absl::StrCat("NIC ", i, " is ", nic.name, " (", net::TransportName(nic.transport), ", ",
                     nic.details, ")", nearest[i] ? "" : ", for failover"));
  }
  if (!nics.empty()) return;
  const auto has_none = [](const Introduction& rank) {
    return rank.runtime.transport == Transport::kTcp;
  };
  const bool spans_machines =
      std::ranges::count(all, all[0].machine, &Introduction::machine) < std::ssize(all);
  const bool is_loss =
      !std::ranges::all_of(all, has_none) || (runtime()->gpu() != nullptr && spans_machines);
  const std::string message =
      absl::StrCat("rank ", group_.rank(), " reaches other nodes by TCP, at ", group_.host(), ": ",
                   runtime()->why_no_nics().message());
  if (is_loss && asked_for_ == Transport::kAuto &&
      std::ranges::find_if(all, has_none) - all.begin() == group_.rank()) {
    return WarnOnce(source, message);
  }
  Log(LogLevel::kInfo, source, message);
}

absl::Status Proxy::StartEngine(Device& device, const ChannelContext& context,
                                const Options& options, std::span<const Introduction> all) {
  const bool on_gpu = runtime()->gpu() != nullptr;
  const int ring_count =
      on_gpu ? kMaxRings : static_cast<int>(std::bit_ceil<unsigned>(options.connections));
  MORI_ASSIGN_OR_RETURN(pinned_, device.AllocateStaging());
  const std::span slots(SlotsIn(pinned_), ring_count);
  std::memset(slots.data(), 0, slots.size_bytes());
  for (queue::ProxySlots& ring : slots) ring.awaited_peer = group_.rank();
  MORI_RETURN_IF_ERROR(WriteTables(device, ring_count, options.direct));
  LogNics(all, device);

  Engine::Options engine{context, slots,           options.connections,
                         {},      group_.secret(), group_.timeout() / 2};
  // Any rank of the node may be waiting for a word that lands here.
  if (!on_gpu)
    std::ranges::copy(group_.nodes().RanksOf(topology_.node), std::back_inserter(engine.sleepers));
  {
    const std::scoped_lock lock(runtime()->loop());
    for (int rank = 0; const Introduction& peer : all) {
      const std::string name = absl::StrCat("rank ", rank++, " at ", peer.runtime.listener.host);
      engine.ranks.push_back({runtime()->manager().Know(peer.runtime, name), peer.key});
    }
    engine_ = std::make_unique<Engine>(*runtime(), std::move(engine));
    runtime()->Add(key_, *engine_, group_.secret());
  }
  probe_ = Expose(Engine::kProbeAddress, {static_cast<char*>(tables_.data()), 8},
                  tables_.state()->owner);
  return absl::OkStatus();
}

// So the first call is one-sided too, and a fabric that does not work shows at the start.
absl::Status Proxy::ReachGateways(std::span<const Introduction> all) {
  net::Loop& loop = runtime()->loop();
  const std::scoped_lock lock(loop);
  for (int node = 0; node < topology_.nodes && !runtime()->nics().empty(); ++node) {
    const int gateway = topology_.Gateway(group_.rank(), node);
    if (node != topology_.node && all[gateway].runtime.transport == transport())
      engine_->Probe(gateway);
  }
  loop.HandBack();
  MORI_ASSIGN_OR_RETURN(const bool reached, loop.Await(Deadline(group_.timeout()), [this] {
    return engine_->Settle() || group_.failed();
  }));
  if (const RankError* const error = failure()) return error->ToStatus();
  return reached ? absl::OkStatus() : absl::DeadlineExceededError("no rail has come up in time");
}

void Proxy::Join(const std::shared_ptr<Runtime>& runtime) {
  transport_ = runtime->address().transport;
  presence_ = runtime->loop().presence();
  {
    const std::scoped_lock lock(runtime->loop());
    key_ = runtime->NewKey();
  }
  const MutexLock lock(mutex_);
  runtime_ = runtime;
}

absl::StatusOr<std::shared_ptr<Proxy>> Proxy::Start(Group& group, Device& device,
                                                    const ChannelContext& context,
                                                    const Options& options) {
  const Nodes& nodes = group.nodes();
  const Settings settings = ReadSettings().value_or(Settings{});  // the group has checked them
  std::shared_ptr<Proxy> proxy(new Proxy(group, settings.transport));
  proxy->self_ = proxy;
  proxy->topology_table_ = TableOf(nodes, group.size());
  proxy->topology_ = {group.size(), nodes.count(), nodes.NodeOf(group.rank()), PeersPerNode(nodes),
                      proxy->topology_table_.data()};
  MORI_ASSIGN_OR_RETURN(
      proxy->tables_,
      AllocateSymmetric(group, device, kTableAt + 4 * std::ssize(proxy->topology_table_)));

  const absl::StatusOr<std::shared_ptr<Runtime>> runtime =
      RuntimeOf(group, device, options, settings);
  Payload own;
  if (runtime.ok()) {
    proxy->Join(*runtime);
    own.bytes = Introduction{(*runtime)->address(), proxy->key_, KernelId()}.Serialize();
  }
  MORI_ASSIGN_OR_RETURN(const std::vector<Payload> payloads,
                        group.AllGather(kConnecting,
                                        {{"MORI_TRANSPORT", net::TransportName(settings.transport)},
                                         {"connections", options.connections}},
                                        runtime.status(), own));
  std::vector<Introduction> all;
  for (const Payload& payload : payloads) {
    MORI_ASSIGN_OR_RETURN(all.emplace_back(), Introduction::Parse(payload.bytes));
  }
  MORI_RETURN_IF_ERROR(
      group.AllGather(kConnecting, {}, proxy->StartEngine(device, context, options, all)).status());
  const auto has_nics = [](const Introduction& rank) {
    return rank.runtime.transport != Transport::kTcp;
  };
  if (options.direct == nullptr && std::ranges::any_of(all, has_nics))
    MORI_RETURN_IF_ERROR(group.AllGather(kConnecting, {}, proxy->ReachGateways(all)).status());
  return proxy;
}

std::shared_ptr<Runtime> Proxy::runtime() const {
  const MutexLock lock(mutex_);
  return runtime_;
}

std::shared_ptr<void> Proxy::Expose(uint64_t address, std::span<char> memory,
                                    std::shared_ptr<void> owner) {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return nullptr;
  const bool is_users = owner == nullptr;
  const auto region = std::make_shared<net::Region>(net::RemoteAddress{key_, address}, memory,
                                                    runtime->gpu(), RdmaAccess::kReadWrite);
  if (const absl::Status refusal = region->RegisterWithNearest(runtime->nics()); !refusal.ok())
    WarnOnce(
        absl::StrCat("memory that the NIC refuses goes through the host: ", refusal.message()));
  {
    const std::scoped_lock lock(runtime->loop());
    if (engine_->halted()) return nullptr;
    engine_->Expose({std::move(owner), region});
    if (!runtime->nics().empty()) runtime->loop().Step(net::kLongSlice);  // sends the keys
  }
  return LeftToParent(std::shared_ptr<net::Region>(
      region.get(), [region, is_users, weak = self_](net::Region* /*region*/) {
        if (const std::shared_ptr<Proxy> proxy = weak.lock()) proxy->Withdraw(*region, is_users);
        if (is_users) region->LeaveNics();
      }));
}

void Proxy::Withdraw(const net::Region& region, bool is_users) {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  net::Loop& loop = runtime->loop();
  const std::scoped_lock lock(loop);
  if (engine_->halted()) return;
  ExposedMemory& memory = engine_->memory();
  memory.Remove(region);
  const auto await = [&](absl::Duration time, absl::FunctionRef<bool()> done) {
    if (done()) return true;
    loop.HandBack();
    return loop.Await(Deadline(time), done).value_or(false);
  };
  // An allocation can outlive the call, but is best given back before the program allocates again.
  if (await(is_users ? kWaitForCommands : kBriefWait, [&] { return !memory.IsRemoving(region); })) {
    await(kBriefWait, [&] { return !runtime->Uses(region); });
  } else if (is_users) {
    engine_->Fail(
        ErrorOfRank(group_.rank(), InvalidArgument("a registration was dropped while a put "
                                                   "or a get of its memory was under way")));
  }
}

void Proxy::NoteOnlyFlags(uint64_t address) {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  const std::scoped_lock lock(runtime->loop());
  if (!engine_->halted()) engine_->memory().NoteOnlyFlags(address);
}

void Proxy::Push() {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  runtime->loop().NoteHelp(kParking);
  const std::unique_lock lock(runtime->loop(), std::try_to_lock);
  if (lock) engine_->Push();
}

bool Proxy::Help() {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return false;
  if (runtime->loop().Help(kParking)) return true;
  if (transport_ == Transport::kTcp) return false;
  // A NIC wakes no sleeper, so the rank must take it that a word may have landed.
  std::this_thread::yield();
  return true;
}

void Proxy::HandBack(bool at_once) {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  if (!at_once) {
    const std::unique_lock lock(runtime->loop(), std::try_to_lock);
    if (lock && !engine_->has_unsent()) return;
  }
  runtime->loop().HandBack();
}

void Proxy::Nudge() {
  if (!presence_->NeedsNudge()) return;
  if (const std::shared_ptr<Runtime> runtime = this->runtime()) runtime->loop().Nudge();
}

void Proxy::Halt() {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr || engine_ == nullptr) return;
  const std::scoped_lock lock(runtime->loop());
  engine_->Halt();
}

void Proxy::Drain() {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  const auto progress = [&]() -> std::optional<uint64_t> {
    const std::scoped_lock lock(runtime->loop());
    if (engine_->Settle()) return std::nullopt;
    return engine_->CountCompleted();
  };
  {
    const std::scoped_lock lock(runtime->loop());
    engine_->FlushAnswers();
  }
  // A rail's first probe, or a failover, takes some seconds in which nothing completes.
  const absl::Duration stall = absl::Seconds(transport_ == Transport::kTcp ? 1 : 10);
  std::optional<uint64_t> last = progress();
  for (Deadline patience(stall); last && !patience.passed();) {
    if (!runtime->loop().Help(kParking)) std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (const auto before = std::exchange(last, progress()); before != last)
      patience = Deadline(stall);
  }
  runtime->loop().HandBack();
}

void Proxy::Close() {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return;
  {
    const std::scoped_lock lock(runtime->loop());
    if (engine_ != nullptr) engine_->Close();
    runtime->Remove(key_);
  }
  const MutexLock lock(mutex_);
  runtime_ = nullptr;
}

Sent Proxy::CountSent() const {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return {std::vector<SentCounts>(group_.size())};
  net::Loop& loop = runtime->loop();
  const std::scoped_lock lock(loop);
  if (engine_->has_commands()) {
    loop.HandBack();
    loop.Await(Deadline(group_.timeout()), [this] { return !engine_->has_commands(); })
        .IgnoreError();
  }
  return engine_->CountSent();
}

net::Traffic Proxy::traffic(std::optional<int> peer) const {
  const std::shared_ptr<Runtime> runtime = this->runtime();
  if (runtime == nullptr) return {};
  const std::scoped_lock lock(runtime->loop());
  return engine_->traffic(peer);
}

}  // namespace mori::proxy
