#include "mori/proxy/runtime.h"

#include "absl/strings/numbers.h"
#include "mori/base/fork.h"
#include "mori/base/socket.h"
#include "mori/base/status.h"
#include "mori/base/system.h"
#include "mori/device/retire.h"
#include "mori/proxy/unwatched.h"

namespace mori::proxy {
namespace {

// With a transport that was asked for by name, a peer is lost once no rail has reached it for so
// long.
constexpr absl::Duration kPatienceForRails = absl::Seconds(30);

struct Runtimes {
  Mutex mutex;
  std::vector<std::pair<RuntimeOptions, std::weak_ptr<Runtime>>> all ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::Of(const RuntimeOptions& options) {
  auto& runtimes = PerProcess<Runtimes>();
  const MutexLock lock(runtimes.mutex);
  std::erase_if(runtimes.all, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [its_options, weak] : runtimes.all) {
    if (its_options != options) continue;
    if (std::shared_ptr<Runtime> runtime = weak.lock()) return runtime;
  }
  std::shared_ptr<Runtime> runtime(new Runtime(options));
  MORI_RETURN_IF_ERROR(runtime->OpenNics());
  MORI_RETURN_IF_ERROR(runtime->Start());
  runtime = LeftToParent(std::move(runtime));
  runtimes.all.emplace_back(options, runtime);
  return runtime;
}

std::string Runtime::SecretFor(const std::string& group_secret, const std::string& id) {
  return DeriveSecret(group_secret, absl::StrCat("connections to the runtime ", id));
}

absl::Status Runtime::OpenNics() {
  Settings settings;
  settings.transport = options_.transport;
  settings.rdma_devices = options_.rdma_devices;
  settings.rdma = options_.rdma;
  settings.socket_interfaces = ReadSettings().value_or(Settings{}).socket_interfaces;
  const bool is_hooked = options_.hooks != nullptr && options_.hooks->open_nics;
  absl::StatusOr<net::Nics> nics =
      is_hooked ? options_.hooks->open_nics() : net::OpenNics(settings);
  why_no_nics_ = nics.status();
  if (nics.ok()) nics_ = *std::move(nics);
  address_.transport = nics_.empty() ? Transport::kTcp : nics_[0]->info().transport;
  // A list of devices with a mistake in it is refused. A machine without RDMA is an error only if
  // that was asked for.
  const bool is_required = options_.transport > Transport::kTcp;
  return is_required || absl::IsInvalidArgument(why_no_nics_) ? why_no_nics_ : absl::OkStatus();
}

absl::Status Runtime::Start() {
  MORI_ASSIGN_OR_RETURN(address_.id, RandomToken());
  MORI_ASSIGN_OR_RETURN(Fd listener, ListenTcp({options_.host, 0}));
  MORI_ASSIGN_OR_RETURN(const uint16_t port, PortOf(listener));
  address_.listener = {options_.host, port};
  std::vector<int> cores;
  const net::NicSet nearest = net::Nearest(nics_, gpu());
  for (size_t i = 0; i < nics_.size(); ++i) {
    if (nearest[i]) std::ranges::copy(nics_[i]->info().near_cores, std::back_inserter(cores));
  }
  MORI_ASSIGN_OR_RETURN(loop_, net::Loop::Start(cores));
  const std::scoped_lock lock(*loop_);
  if (gpu() != nullptr) MORI_RETURN_IF_ERROR(loop_->StagingFor(gpu()).status());
  const auto secrets = [this](const std::string& name) -> std::optional<std::string> {
    uint32_t key = 0;
    if (!absl::SimpleAtoi(name, &key) || !members_.contains(key)) return std::nullopt;
    return members_.at(key).secret;
  };
  net::ConnectionOptions options{
      .regions = &regions_, .nics = nics_, .gpu = gpu(), .rdma = options_.rdma};
  if (options_.transport > Transport::kTcp) options.patience_for_rails = kPatienceForRails;
  manager_.emplace(*loop_, address_, Gate(std::move(listener), secrets), std::move(options),
                   options_.hooks ? options_.hooks->wrap_socket : nullptr);
  loop_->Add(*this);
  return absl::OkStatus();
}

Runtime::~Runtime() {
  if (!manager_) return;
  const std::scoped_lock lock(*loop_);
  loop_->Step(net::kLongSlice);  // answers an atomic that a GPU has just done
  loop_->Remove(*this);
  for (const std::shared_ptr<SharedConnection>& shared : manager_->connections())
    shared->connection = nullptr;
  manager_.reset();
}

uint32_t Runtime::NewKey() {
  while (members_.contains(++last_key_)) {
  }
  return last_key_;
}

void Runtime::Add(uint32_t key, Client& client, const std::string& group_secret) {
  members_[key] = {&client, SecretFor(group_secret, address_.id)};
  loop_->Nudge();
}

bool Runtime::Uses(const net::Region& region) const {
  return std::ranges::any_of(manager_->connections(), [&](const auto& shared) {
    return shared->connection != nullptr && shared->connection->Uses(region);
  });
}

void Runtime::Retire(KeptRegion kept) {
  const Unwatched unwatched;
  for (const std::shared_ptr<SharedConnection>& shared : manager_->connections()) {
    if (shared->connection != nullptr) shared->connection->Withdraw(*kept.region);
  }
  // The loop must not be the one to give memory back to a driver.
  const bool is_last = kept.memory.use_count() == 1;
  if (is_last || Uses(*kept.region)) retired_.push_back(std::move(kept));
}

void Runtime::Watch(net::Poller& poller) {
  manager_->Watch(poller);
  for (const std::shared_ptr<SharedConnection>& shared : manager_->connections()) {
    if (shared->connection != nullptr) shared->connection->Watch(poller);
  }
  const auto has_work = [](const auto& entry) { return entry.second.client->has_work(); };
  if (poller.sleeps() && std::ranges::any_of(members_, has_work)) poller.StayAwake();
}

net::Pace Runtime::Drive(SharedConnection& shared, int64_t slice) {
  const absl::StatusOr<net::Pace> pace = [&] {
    const Unwatched unwatched;
    return shared.connection->Progress(slice);
  }();
  if (shared.connection->has_refusals()) {
    for (const net::Refusal& refusal : shared.connection->TakeRefusals()) {
      const auto member = members_.find(static_cast<uint32_t>(refusal.tag / 2));
      if (member != members_.end()) member->second.client->TakeRefusal(shared, refusal);
    }
  }
  if (!pace.ok()) ConnectionManager::Break(shared, pace.status());
  return pace.value_or(net::Pace::kMoving);
}

net::Pace Runtime::Progress(int64_t slice) {
  net::Pace pace = net::Pace::kIdle;
  for (const auto& [key, member] : members_) {
    if (member.client->Post()) pace = net::Pace::kMoving;
  }
  pace = std::max(pace, manager_->Progress());
  for (const std::shared_ptr<SharedConnection>& shared : manager_->connections()) {
    if (shared->connection != nullptr) pace = std::max(pace, Drive(*shared, slice));
  }
  const bool has_moved = pace == net::Pace::kMoving;
  for (const auto& [key, member] : members_)
    pace = std::max(pace, member.client->Complete(has_moved));
  retired_.remove_if([this](KeptRegion& kept) {
    if (Uses(*kept.region)) return false;
    ReleaseLater(std::make_shared<KeptRegion>(std::move(kept)), [] { return true; });
    return true;
  });
  return pace;
}

}  // namespace mori::proxy
