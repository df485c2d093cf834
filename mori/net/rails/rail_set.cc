#include "mori/net/rails/rail_set.h"

#include <atomic>

#include "mori/kernels/cpu_lane.h"
#include "mori/net/rails/pairing.h"

namespace mori::net {
namespace {

// So that connections with little traffic do not all take the same one of several NICs.
size_t NextTurn() {
  static std::atomic<size_t> turn = 0;
  return turn++;
}

int FarEnds(const ActiveRail& rail, NicSet own, NicSet peer) {
  return (own[rail.own_nic()] ? 0 : 1) + (peer[rail.peer_nic()] ? 0 : 1);
}

}  // namespace

RailSet::RailSet(RailContext& context) : context_(context), turn_(NextTurn()) {
  WireWriter hello = RailContext::Compose(Topic::kHello);
  hello.Int(std::ssize(context.options.nics));
  for (const std::shared_ptr<Nic>& nic : context.options.nics) hello.String(nic->Address());
  context.Send(hello);
}

absl::Status RailSet::TakeHello(WireReader& message) {
  if (std::exchange(has_hello_, true)) return InvalidArgument("it has listed its NICs twice");
  addresses_.resize(message.Int(0, kMaxNics));
  for (std::string& address : addresses_) address = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("a list of NICs"));
  for (const auto& [own, peer] : PairNics(context_.options.nics, addresses_))
    active_.emplace_back(context_, active_.size(), own, peer, /*matched=*/true);
  return absl::OkStatus();
}

absl::Status RailSet::TakeOpen(WireReader& message) {
  const Nics& nics = context_.options.nics;
  const int number = message.Int(0, kMaxRails - 1);
  const std::shared_ptr<Nic>& nic = nics[message.Int<int64_t>(0, std::ssize(nics) - 1)];
  const std::string handle = message.String();
  MORI_RETURN_IF_ERROR(message.Finish("a request for a rail"));
  passive_.erase(number);
  Region& markers = context_.markers.region();
  auto* const marker = reinterpret_cast<uint64_t*>(markers.data()) + number;
  WireWriter answer = RailContext::Compose(Topic::kOpened);
  answer.Int(number)
      .Int(static_cast<int64_t>(CpuLane::LoadAcquire(marker)))
      .Int(all_fence_ ? 1 : 0);
  CpuLane::StoreRelease(marker, 0);
  const absl::Status status = [&]() -> absl::Status {
    if (handle.empty()) return InvalidArgument("the rail has no active end");
    RailOptions options = context_.options.rail;
    options.passive = true;
    MORI_ASSIGN_OR_RETURN(const Registration* const registration, markers.RegisteredWith(nic));
    MORI_ASSIGN_OR_RETURN(std::unique_ptr<Rail> rail, nic->NewRail(options));
    MORI_RETURN_IF_ERROR(rail->Connect(handle));
    answer.String(rail->Handle()).String(registration->Key());
    all_fence_ &= rail->fences();
    passive_[number] = std::move(rail);
    return absl::OkStatus();
  }();
  context_.Send(status.ok() ? answer : answer.String("").String(status.message()));
  return absl::OkStatus();
}

// Joins the nearest NICs of the two sides one to one, if no rail joins any of them yet.
void RailSet::AddCrossingRails(NicSet own, NicSet peer) {
  const auto is_best = [&](const ActiveRail& rail) { return FarEnds(rail, own, peer) == 0; };
  if (!context_.options.rdma.cross_nic || std::ranges::any_of(active_, is_best)) return;
  const Nics& nics = context_.options.nics;
  for (int i = 0; i < std::ssize(nics); ++i) {
    for (int j = 0; own[i] && j < std::ssize(addresses_) && active_.size() < kMaxRails; ++j) {
      if (!peer[j] || !nics[i]->DistanceTo(addresses_[j])) continue;
      active_.emplace_back(context_, active_.size(), i, j, /*matched=*/false);
      own[i] = peer[j] = false;
    }
  }
}

RailSet::Choice RailSet::Choose(NicSet own, NicSet peer) {
  if (!has_hello_) return {.is_coming = true};
  AddCrossingRails(own, peer);
  ++turn_;
  for (int far_ends = 0; far_ends <= 2; ++far_ends) {
    Choice choice;
    ActiveRail* spare = nullptr;
    for (size_t i = 0; i < active_.size(); ++i) {
      ActiveRail& rail = active_[(turn_ + i) % active_.size()];
      if (FarEnds(rail, own, peer) != far_ends) continue;
      const bool is_down = rail.state() == ActiveRail::State::kDown;
      if (is_down && rail.is_new() && far_ends > 0) {
        spare = &rail;  // those for failover start one at a time
      } else if (is_down && (rail.is_new() || rail.is_plausible())) {
        rail.Revive();
      }
      if (rail.state() != ActiveRail::State::kUp) {
        choice.is_coming |= rail.is_new() && rail.state() != ActiveRail::State::kDown;
      } else if (choice.rail == nullptr ||
                 rail.bytes_in_flight() < choice.rail->bytes_in_flight()) {
        choice.rail = &rail;
      }
    }
    if (choice.rail != nullptr || choice.is_coming) return choice;
    if (spare == nullptr) continue;
    spare->Revive();
    return {.is_coming = true};
  }
  for (ActiveRail& rail : active_) rail.Revive();
  return {};
}

bool RailSet::AnyIs(ActiveRail::State state) const {
  return std::ranges::count(active_, state, &ActiveRail::state) > 0;
}

absl::Status RailSet::problem() const {
  for (const ActiveRail& rail : active_) {
    if (!rail.problem().ok()) return absl::UnavailableError(rail.problem().message());
  }
  return absl::UnavailableError(
      has_hello_ && active_.empty()
          ? "no active port here has a kind of address that one of the peer's has"
          : "no rail has come up");
}

absl::StatusOr<bool> RailSet::Ready() {
  if (AnyIs(ActiveRail::State::kUp)) return true;
  const auto next = std::ranges::find_if(active_, &ActiveRail::is_new);
  if (next != active_.end()) next->Revive();
  if (!has_hello_ || next != active_.end()) return false;
  for (ActiveRail& rail : active_) rail.Revive();
  return problem();
}

bool RailSet::Poll() {
  bool moved = false;
  for (ActiveRail& rail : active_) moved |= rail.Poll();
  if (!context_.options.nics[0]->info().polls_passive_ends) return moved;
  for (const auto& [number, rail] : passive_) {
    uint64_t steps = 0;
    rail->Poll(steps).IgnoreError();  // the active end finds a failure too
    moved |= steps > 0;
  }
  return moved;
}

void RailSet::Watch(Poller& poller) {
  if (!poller.sleeps()) return;
  for (const auto& [number, rail] : passive_) rail->Watch(poller);
}

void RailSet::ClosePassiveEnds() { passive_.clear(); }

}  // namespace mori::net
