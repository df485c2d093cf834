#include "tests/support/soft_network.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "absl/strings/numbers.h"
#include "mori/base/status.h"
#include "mori/device/device.h"
#include "mori/kernels/cpu_lane.h"

namespace mori::testing {

// The mutex guards all of the network's objects.
struct SoftNetwork::State {
  struct Area {
    std::span<char> memory;
    Device* gpu;
    RdmaAccess access;
    int nic;
  };
  // A write that a NIC has acknowledged, and that is not in memory yet.
  struct Write {
    int64_t area;
    char* to;
    std::string bytes;
    bool is_word;
  };

  explicit State(SoftNetworkOptions its_options) : options(std::move(its_options)) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    std::unique_lock lock(mutex);
    stopping = true;
    lock.unlock();
    changed.notify_one();
  }

  static void Apply(const Write& write) {
    uint64_t word = 0;
    if (!write.is_word) return void(std::memcpy(write.to, write.bytes.data(), write.bytes.size()));
    std::memcpy(&word, write.bytes.data(), write.bytes.size());
    write.bytes.size() == 8 ? CpuLane::StoreRelease(reinterpret_cast<uint64_t*>(write.to), word)
                            : CpuLane::StoreRelease(reinterpret_cast<uint32_t*>(write.to), word);
  }
  // Lands the held writes of the rails and memories that `matches`.
  template <class Matches>
  void Land(Matches matches) {
    std::erase_if(held, [&](const auto& entry) {
      if (!matches(entry.first.first, entry.first.second)) return false;
      for (const Write& write : entry.second) Apply(write);
      return true;
    });
  }
  void LandAll() {
    Land([](int64_t /*rail*/, Device* /*memory*/) { return true; });
  }
  void Drain() {
    std::unique_lock lock(mutex);
    while (!stopping) {
      changed.wait(lock, [&] { return stopping || !held.empty(); });
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      lock.lock();
      Land([&](int64_t /*rail*/, Device* /*memory*/) { return random() % 2 == 0; });
    }
  }

  const SoftNetworkOptions options;
  std::mutex mutex;
  std::condition_variable changed;
  bool stopping = false;
  std::mt19937 random{options.seed};
  int64_t last_id = 0;
  std::map<int64_t, Area> areas;
  std::map<int64_t, int> ends;                                     // each end's NIC
  std::map<std::pair<int64_t, Device*>, std::vector<Write>> held;  // by passive end and memory
  std::set<int> down;
  int fails_every = 0;
  std::optional<uint64_t> fatal_word;
  int64_t failures = 0;
  std::map<std::pair<int, int>, Counts> counts;
  std::jthread drainer{[this] { Drain(); }};
};

namespace {

using State = SoftNetwork::State;

struct SoftRegistration final : net::Registration {
  SoftRegistration(std::shared_ptr<State> its_state, int64_t its_id)
      : state(std::move(its_state)), id(its_id) {}
  ~SoftRegistration() override {
    const std::scoped_lock lock(state->mutex);
    state->LandAll();
    state->areas.erase(id);
  }
  std::string Key() const override { return absl::StrCat(id); }

  std::shared_ptr<State> state;
  int64_t id;
};

struct SoftKey final : net::RemoteKey {
  int64_t id = 0;
};

class SoftRail final : public net::Rail {
 public:
  SoftRail(std::shared_ptr<State> state, int machine, int nic, int depth)
      : state_(std::move(state)), machine_(machine), nic_(nic), depth_(depth) {
    const std::scoped_lock lock(state_->mutex);
    id_ = ++state_->last_id;
    state_->ends[id_] = nic;
  }
  ~SoftRail() override {
    const std::scoped_lock lock(state_->mutex);
    state_->Land([&](int64_t rail, Device* /*memory*/) { return rail == id_; });
    state_->ends.erase(id_);
  }

  std::string Handle() const override { return absl::StrCat(id_); }
  absl::Status Connect(absl::string_view peer) override {
    return absl::SimpleAtoi(peer, &peer_) ? absl::OkStatus() : InvalidArgument("a bad handle");
  }
  int room() const override { return depth_ - static_cast<int>(pending_.size()); }

  void Post(std::span<const net::RailRequest> requests) override {
    if (std::cmp_greater(requests.size(), room())) std::abort();
    for (const net::RailRequest& request : requests) {
      pending_.push_back({request, static_cast<const SoftRegistration*>(request.local)->id,
                          static_cast<const SoftKey*>(request.remote)->id});
    }
    int64_t bytes = 0;
    for (const Pending& each : pending_) bytes += each.request.bytes;
    const std::scoped_lock lock(state_->mutex);
    SoftNetwork::Counts& counts = state_->counts[{machine_, nic_}];
    ++counts.chains;
    counts.requests += std::ssize(requests);
    counts.most_in_flight = std::max(counts.most_in_flight, bytes);
  }

  absl::Status Poll(uint64_t& completed) override {
    const std::scoped_lock lock(state_->mutex);
    std::mt19937& random = state_->random;
    // An ack comes some time after its request has taken effect, and is lost if the rail fails
    // first.
    for (; !state_->fatal_word && !pending_.empty() && pending_[0].done && random() % 16 != 0;
         ++completed)
      pending_.pop_front();
    for (size_t i = 0; i < pending_.size() && status_.ok(); ++i) {
      if (pending_[i].done) continue;
      if (state_->options.shuffles ? random() % 2 == 0 : random() % 16 == 0) {
        if (state_->options.shuffles) continue;
        break;
      }
      status_ = Run(pending_[i]);
      state_->failures += status_.ok() ? 0 : 1;
    }
    return status_;
  }

 private:
  struct Pending {
    net::RailRequest request;
    int64_t local;
    int64_t remote;
    bool done = false;
  };

  absl::Status Run(Pending& pending) {
    State& state = *state_;
    const net::RailRequest& request = pending.request;
    const auto peer = state.ends.find(peer_);
    if (peer == state.ends.end() || state.down.contains(nic_) ||
        state.down.contains(peer->second) || (state.options.isolated && peer->second != nic_) ||
        (state.fails_every > 0 && state.random() % state.fails_every == 0)) {
      return absl::UnavailableError("the peer does not answer");
    }
    const auto reach = [&](int64_t id, int nic, int64_t offset) -> const State::Area* {
      const auto area = state.areas.find(id);
      const bool allows = area != state.areas.end() && area->second.nic == nic && offset >= 0 &&
                          offset + request.bytes <= std::ssize(area->second.memory);
      return allows ? &area->second : nullptr;
    };
    const State::Area* const local = reach(pending.local, nic_, request.local_offset);
    const State::Area* const remote = reach(pending.remote, peer->second, request.remote_offset);
    if (local == nullptr || remote == nullptr || remote->access == RdmaAccess::kLocal ||
        (request.reads ? local : remote)->access == RdmaAccess::kReadOnly) {
      return absl::PermissionDeniedError("a key does not cover its bytes");
    }
    char* const here = &local->memory[request.local_offset];
    char* const there = &remote->memory[request.remote_offset];
    pending.done = true;
    state.counts[{machine_, nic_}].bytes += request.bytes;
    if (request.reads) {
      state.Land(
          [&](int64_t rail, Device* memory) { return rail == peer_ && memory == remote->gpu; });
      std::memcpy(here, there, request.bytes);
      return absl::OkStatus();
    }
    const State::Write write{pending.remote, there, std::string(here, request.bytes),
                             request.is_word};
    const bool is_lazy = remote->gpu != nullptr && !remote->gpu->info().orders_nic_writes;
    if (is_lazy ? request.is_word : state.options.shuffles) {
      State::Apply(write);
    } else {
      state.held[{peer_, remote->gpu}].push_back(write);
      state.changed.notify_one();
    }
    uint64_t word = 0;
    if (request.is_word) std::memcpy(&word, here, request.bytes);
    if (!request.is_word || state.fatal_word != word) return absl::OkStatus();
    state.fatal_word.reset();
    return absl::UnavailableError("the peer does not answer");
  }

  const std::shared_ptr<State> state_;
  const int machine_;
  const int nic_;
  const int depth_;
  int64_t id_ = 0;
  int64_t peer_ = 0;
  std::deque<Pending> pending_;
  absl::Status status_;
};

class SoftNic final : public net::Nic {
 public:
  SoftNic(std::shared_ptr<State> state, int machine, int nic)
      : Nic({.name = absl::StrCat("soft", nic), .ordered = !state->options.shuffles}),
        state_(std::move(state)),
        machine_(machine),
        nic_(nic) {}

  int DistanceFrom(Device* gpu) override {
    return state_->options.distance ? state_->options.distance(machine_, nic_, gpu) : 0;
  }
  std::string Address() const override { return absl::StrCat(nic_); }
  std::optional<int> DistanceTo(absl::string_view /*address*/) const override { return 0; }

  absl::StatusOr<std::unique_ptr<net::Registration>> Register(std::span<char> memory, Device* gpu,
                                                              RdmaAccess access) override {
    if (gpu != nullptr && state_->options.refuses_gpus)
      return absl::UnimplementedError("this NIC cannot reach a GPU");
    const std::scoped_lock lock(state_->mutex);
    ++state_->counts[{machine_, nic_}].registrations;
    state_->areas[++state_->last_id] = {memory, gpu, access, nic_};
    return std::make_unique<SoftRegistration>(state_, state_->last_id);
  }

  absl::StatusOr<std::unique_ptr<net::RemoteKey>> ParseKey(absl::string_view key,
                                                           int64_t /*bytes*/) const override {
    auto parsed = std::make_unique<SoftKey>();
    if (!absl::SimpleAtoi(key, &parsed->id)) return InvalidArgument("a bad key");
    return parsed;
  }

  absl::StatusOr<std::unique_ptr<net::Rail>> NewRail(const net::RailOptions& options) override {
    return std::make_unique<SoftRail>(state_, machine_, nic_,
                                      std::max(options.depth, net::Rail::kLeastDepth));
  }

 private:
  const std::shared_ptr<State> state_;
  const int machine_;
  const int nic_;
};

}  // namespace

SoftNetwork::SoftNetwork(SoftNetworkOptions options)
    : state_(std::make_shared<State>(std::move(options))) {}

net::Nics SoftNetwork::Open(int machine) const {
  net::Nics nics;
  for (int i = 0; i < state_->options.nics; ++i)
    nics.push_back(std::make_shared<SoftNic>(state_, machine, i));
  return nics;
}

void SoftNetwork::SetDown(int nic, bool down) const {
  const std::scoped_lock lock(state_->mutex);
  down ? void(state_->down.insert(nic)) : void(state_->down.erase(nic));
}

void SoftNetwork::FailRailsEvery(int requests) const {
  const std::scoped_lock lock(state_->mutex);
  state_->fails_every = requests;
}

void SoftNetwork::FailRailAfterWord(uint64_t value) const {
  const std::scoped_lock lock(state_->mutex);
  state_->fatal_word = value;
}

SoftNetwork::Counts SoftNetwork::CountsOf(int machine, int nic) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->counts[{machine, nic}];
}

int64_t SoftNetwork::failures() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->failures;
}

}  // namespace mori::testing
