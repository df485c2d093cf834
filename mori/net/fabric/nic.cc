#include "mori/net/fabric/nic.h"

#include <fstream>

#include "mori/device/device.h"
#include "mori/net/fabric/engine.h"

namespace mori::net {
namespace fabric {
namespace {

// cxi's keys have 32 bits, so among some thousands of random ones two can be equal.
constexpr int kTriesOfKeys = 4;

class FabricRegistration final : public Pinned {
 public:
  explicit FabricRegistration(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  ~FabricRegistration() override {
    engine_->aliases().Remove(*this);
    engine_->Release(*this);
    registration.reset();  // before its domain
  }

 private:
  const std::shared_ptr<Engine> engine_;
};

class ActiveEnd final : public Rail {
 public:
  ActiveEnd(std::shared_ptr<Engine> engine, int depth)
      : engine_(std::move(engine)), flow_(std::max(depth, kLeastDepth)) {}
  ~ActiveEnd() override { engine_->Remove(flow_); }

  absl::Status Open() {
    MORI_ASSIGN_OR_RETURN(handle_, engine_->Add(flow_));
    return absl::OkStatus();
  }

  std::string Handle() const override { return handle_.Serialize(); }
  absl::Status Connect(absl::string_view peer_handle) override {
    MORI_ASSIGN_OR_RETURN(const auto peer, fabric::Handle::Parse(peer_handle, handle_));
    return engine_->Connect(flow_, peer);
  }
  int room() const override {
    return static_cast<int>(flow_.ring.size() - (flow_.posted - flow_.completed));
  }
  void Post(std::span<const RailRequest> requests) override { engine_->Post(flow_, requests); }
  absl::Status Poll(uint64_t& completed) override { return engine_->Poll(flow_, completed); }

 private:
  const std::shared_ptr<Engine> engine_;
  Flow flow_;
  fabric::Handle handle_;
};

// Without an endpoint of its own, it shares the domain's target. It fences with one, or with a
// salt.
class PassiveEnd final : public Rail {
 public:
  PassiveEnd(std::shared_ptr<Engine> engine, std::unique_ptr<Endpoint> own, uint64_t salt)
      : engine_(std::move(engine)), own_(std::move(own)), salt_(salt) {}
  ~PassiveEnd() override {
    if (salt_ != 0) engine_->aliases().RemoveSalt(salt_);
    engine_->Leave(endpoint_, peer_, std::move(own_));
  }

  std::string Handle() const override {
    const fabric::Handle& place = endpoint_.handle();
    return fabric::Handle{place.network, place.name, salt_, own_ == nullptr}.Serialize();
  }
  absl::Status Connect(absl::string_view peer_handle) override {
    MORI_ASSIGN_OR_RETURN(const auto peer, fabric::Handle::Parse(peer_handle, endpoint_.handle()));
    MORI_RETURN_IF_ERROR(engine_->Meet(endpoint_, peer.name));
    peer_ = peer.name;
    return absl::OkStatus();
  }
  bool fences() const override { return own_ != nullptr || salt_ != 0; }
  int room() const override { return 0; }
  void Post(std::span<const RailRequest> /*requests*/) override {}
  absl::Status Poll(uint64_t& /*completed*/) override {
    engine_->Progress(reads_seen_);
    return absl::OkStatus();
  }
  void Watch(Poller& poller) override { engine_->Watch(poller); }

 private:
  const std::shared_ptr<Engine> engine_;
  std::unique_ptr<Endpoint> own_;
  const uint64_t salt_;
  Endpoint& endpoint_ = own_ != nullptr ? *own_ : *engine_->domain().target();
  std::string peer_;
  uint64_t reads_seen_ = 0;
};

NicInfo InfoOf(const Port& port, const std::string& sysfs) {
  const verbs::NicPort& place = port.place;
  std::string details = absl::StrCat("provider ", port.network);
  if (place.gigabits_per_second > 0)
    absl::StrAppend(&details, ", ", place.gigabits_per_second, " Gb/s");
  if ((port.info->caps & FI_HMEM) == 0) details += ", host memory only";
  std::string cores;
  std::ifstream(absl::StrCat(sysfs, "/bus/pci/devices/", place.bus_id, "/local_cpulist")) >> cores;
  return {.name = place.device,
          .transport = Transport::kLibfabric,
          .details = details,
          .ordered = false,
          .polls_passive_ends = true,
          // A provider over a stream of bytes writes those that have come, even half a word.
          .keeps_words_whole = port.provider != Provider::kOther,
          .near_cores = verbs::ParseCoreList(cores)};
}

class FabricNic final : public Nic {
 public:
  FabricNic(Port port, std::vector<verbs::NicPort> all, Surroundings surroundings)
      : Nic(InfoOf(port, surroundings.sysfs)),
        port_(std::move(port)),
        all_(std::move(all)),
        surroundings_(std::move(surroundings)) {}

  // A port is opened at its first use: a machine can have 32, of which a rank needs four.
  absl::StatusOr<std::shared_ptr<Engine>> Opened() {
    MORI_RETURN_IF_ERROR(origin_.Check("a NIC"));
    const MutexLock lock(mutex_);
    if (engine_ != nullptr) return engine_;
    const auto opened = Engine::Open(port_, surroundings_.patience);
    MORI_RETURN_IF_ERROR(Annotate(opened.status(), info().name));
    return engine_ = *opened;
  }

  int DistanceFrom(Device* gpu) override {
    const MutexLock lock(mutex_);
    const auto [entry, is_new] = distances_.try_emplace(gpu, kMaxNics);
    if (!is_new) return entry->second;
    const std::string bus_id = gpu == nullptr ? "" : gpu->info().bus_id;
    for (const auto& [index, distance] : verbs::RankNics(all_, bus_id, surroundings_.sysfs)) {
      if (all_[index] == port_.place) entry->second = distance;
    }
    return entry->second;
  }

  // On these networks any NIC reaches any other.
  std::string Address() const override { return port_.network; }
  std::optional<int> DistanceTo(absl::string_view address) const override {
    return address == port_.network ? std::optional(0) : std::nullopt;
  }

  absl::StatusOr<std::unique_ptr<Registration>> Register(std::span<char> memory, Device* gpu,
                                                         RdmaAccess access) override {
    MORI_ASSIGN_OR_RETURN(const std::shared_ptr<Engine> engine, Opened());
    for (int tries = 1;; ++tries) {
      auto registration = std::make_unique<FabricRegistration>(engine);
      MORI_ASSIGN_OR_RETURN(const uint64_t key, engine->domain().RandomKey());
      absl::Status status = engine->domain().Register(memory, gpu, access, key, *registration);
      if (status.ok()) status = engine->aliases().Add(*registration, gpu, access);
      if (status.ok()) return registration;
      if (!absl::IsAlreadyExists(status) || tries == kTriesOfKeys) return status;
    }
  }

  absl::StatusOr<std::unique_ptr<RemoteKey>> ParseKey(absl::string_view key,
                                                      int64_t bytes) const override {
    MORI_ASSIGN_OR_RETURN(const Key parsed, Key::Parse(key, bytes));
    return std::make_unique<Key>(parsed);
  }

  absl::StatusOr<std::unique_ptr<Rail>> NewRail(const RailOptions& options) override {
    MORI_ASSIGN_OR_RETURN(const std::shared_ptr<Engine> engine, Opened());
    if (!options.passive) {
      auto rail = std::make_unique<ActiveEnd>(engine, options.depth);
      MORI_RETURN_IF_ERROR(rail->Open());
      return rail;
    }
    std::unique_ptr<Endpoint> own;
    uint64_t salt = 0;
    if (options.must_fence && engine->domain().binds_memory()) {
      MORI_ASSIGN_OR_RETURN(salt, engine->aliases().AddSalt());
    } else if (options.must_fence || engine->domain().is_emulated()) {
      MORI_ASSIGN_OR_RETURN(own, engine->NewEndpoint());
    }
    return std::make_unique<PassiveEnd>(engine, std::move(own), salt);
  }

 private:
  const Port port_;
  const std::vector<verbs::NicPort> all_;
  const Surroundings surroundings_;
  const Origin origin_;

  Mutex mutex_;
  std::shared_ptr<Engine> engine_ ABSL_GUARDED_BY(mutex_);
  std::map<Device*, int> distances_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace
}  // namespace fabric

absl::StatusOr<Nics> OpenFabricNics(const Settings& settings, const Nics& known,
                                    const fabric::Surroundings& surroundings) {
  const auto providers = fabric::ProvidersToTry(settings.transport, surroundings.sysfs);
  if (providers.empty()) return absl::FailedPreconditionError("there is no EFA or Slingshot NIC");
  const fabric::Library* library = surroundings.library;
  if (library == nullptr) {
    MORI_ASSIGN_OR_RETURN(library, fabric::Library::Get());
  }
  MORI_ASSIGN_OR_RETURN(std::vector<fabric::Port> ports,
                        fabric::FindPorts(*library, providers, settings));
  ports.resize(std::min<size_t>(ports.size(), kMaxNics));
  std::vector<verbs::NicPort> places(ports.size());
  std::ranges::transform(ports, places.begin(), &fabric::Port::place);
  Nics nics;
  absl::Status status;
  for (const fabric::Port& port : ports) {
    const auto found = std::ranges::find(known, port.place.device,
                                         [](const auto& nic) { return nic->info().name; });
    if (found != known.end()) {
      nics.push_back(*found);
      continue;
    }
    const auto nic = std::make_shared<fabric::FabricNic>(port, places, surroundings);
    // One port that opens shows that this process may use the provider at all.
    if (nics.empty()) status = nic->Opened().status();
    if (status.ok() || !nics.empty()) nics.push_back(nic);
  }
  if (nics.empty()) return status;
  return nics;
}

}  // namespace mori::net
