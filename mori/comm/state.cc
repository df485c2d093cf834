#include "mori/comm/state.h"

#include <algorithm>
#include <atomic>

#include "mori/base/log.h"
#include "mori/base/settings.h"
#include "mori/bootstrap/survivors.h"
#include "mori/channel/call_text.h"
#include "mori/comm/faults.h"
#include "mori/comm/tracer.h"
#include "mori/device/cpu_device.h"
#include "mori/device/device_op_queue.h"
#include "mori/kernels/cpu_lane.h"
#include "mori/memory/heap.h"
#include "mori/proxy/direct_links.h"
#include "mori/proxy/proxy.h"

namespace mori {
namespace {

static_assert(sizeof(Health) <= Device::kHostPageBytes);

// Atomic access to a word that kernels use at the same time.
template <class Word>
std::atomic_ref<Word> Shared(Word& word) {
  return std::atomic_ref(word);
}

absl::StatusOr<KernelCounters> Read(Device& device, KernelCounters& counters) {
  if (device.info().kind == DeviceKind::kCpu)
    return KernelCounters{Shared(counters.operations), Shared(counters.bytes),
                          Shared(counters.wait_ticks)};
  const OutsideCapture now;
  MORI_ASSIGN_OR_RETURN(const Memory page, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(const Stream stream, device.NewStream());
  MORI_RETURN_IF_ERROR(device.Copy(page.get(), &counters, sizeof(counters), stream.get()));
  MORI_RETURN_IF_ERROR(device.Synchronize(stream.get()));
  return *reinterpret_cast<const KernelCounters*>(page.get());
}

}  // namespace

CommunicatorState::CommunicatorState(std::unique_ptr<Group> group,
                                     const CommunicatorOptions& options)
    : group_(std::move(group)),
      options_(options),
      device_(*options.device),
      departures_(device_.info().kind != DeviceKind::kCpu),
      host_counters_(group_->size()) {}

CommunicatorState::~CommunicatorState() { Close(); }

absl::Status CommunicatorState::Prepare() {
  MORI_ASSIGN_OR_RETURN(health_, device_.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(reinterpret_cast<Health*>(health_.get())->late_device_ops,
                        DeviceOpQueue::LateRingOf(device_));
  MORI_ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  if (settings.trace.empty()) return absl::OkStatus();
  MORI_ASSIGN_OR_RETURN(tracer_,
                        Tracer::Open(settings.trace, device_, group_->rank(), group_->size()));
  return absl::OkStatus();
}

absl::Status CommunicatorState::FindNodes(Connect connect) {
  MORI_ASSIGN_OR_RETURN(gpus_, SurveyGpus(*group_, device_, Prepare()));
  while (gpus_.island.has_value()) {
    if (!gpus_.no_peer_access.empty()) {
      options_.no_peer_access = gpus_.no_peer_access;
      Log(LogLevel::kInfo, absl::StrCat(no_peer_access(), ", so data goes through host memory"));
    }
    absl::StrAppend(&options_.island, "/", *gpus_.island);
    MORI_ASSIGN_OR_RETURN(group_, connect(options_.island));
    MORI_ASSIGN_OR_RETURN(gpus_, SurveyGpus(*group_, device_, absl::OkStatus()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<CommunicatorState>> CommunicatorState::Create(
    Connect connect, const CommunicatorOptions& options) {
  MORI_ASSIGN_OR_RETURN(std::unique_ptr<Group> connected, connect(options.island));
  std::shared_ptr<CommunicatorState> state(new CommunicatorState(std::move(connected), options));
  MORI_RETURN_IF_ERROR(state->FindNodes(connect));
  Device& device = state->device();
  Group& group = state->group();
  const DeviceInfo& info = device.info();
  // Across nodes, room is kept for the kernel that does the proxy's device ops.
  const int kept = info.kind != DeviceKind::kCpu && group.nodes().count() > 1 ? 1 : 0;
  state->resident_blocks_ = (info.resident_blocks - kept) / state->gpus_.sharers;
  MORI_ASSIGN_OR_RETURN(
      state->control_,
      AllocateSymmetric(group, device,
                        sizeof(ChannelControl) + (group.size() + 1) * sizeof(KernelCounters)));
  state->context_ = {group.rank(), group.size(), reinterpret_cast<Health*>(state->health_.get()),
                     state->control_.region()};
  if (state->tracer_ != nullptr) state->context_.trace = state->tracer_->ring();
  state->SetTimeout(group.timeout());
  state->Poll();  // polling sets the kernels' clock
  if (group.nodes().count() > 1) {
    MORI_ASSIGN_OR_RETURN(
        state->direct_,
        proxy::DirectLinks::Start(group, device, state->context_,
                                  options.hooks ? options.hooks->open_direct_nic : nullptr));
    DirectNetwork* const direct = state->direct_ ? state->direct_->network() : nullptr;
    MORI_ASSIGN_OR_RETURN(
        state->proxy_,
        proxy::Proxy::Start(group, device, state->context_,
                            {options.connections.value_or(1), direct, options.hooks,
                             options.node_id.value_or("") + state->options_.island}));
    state->context_.network = state->proxy_->network();
    if (direct != nullptr) MORI_RETURN_IF_ERROR(state->direct_->ConnectRails(state->topology()));
  }
  group.Observe(state.get());
  Log(LogLevel::kInfo, {group.rank(), device.name()},
      absl::StrCat("made a communicator of size ", group.size(), " on ", group.nodes().count(),
                   group.nodes().count() == 1 ? " node" : " nodes", ", with a timeout of ",
                   absl::FormatDuration(group.timeout()), ". This rank has ", info.model));
  return state;
}

void CommunicatorState::Close() {
  // The goodbye must not overtake the last bytes.
  if (proxy_ != nullptr) proxy_->Drain();
  if (proxy_ != nullptr && direct_ != nullptr && Check().ok()) direct_->Drain();
  group_->Close();
  if (direct_ != nullptr) direct_->Abort();
  if (proxy_ != nullptr) proxy_->Close();
  if (tracer_ != nullptr) tracer_->track().Flush();
}

Track* CommunicatorState::track() const { return tracer_ == nullptr ? nullptr : &tracer_->track(); }

void CommunicatorState::Count(int peer, int64_t bytes) {
  host_counters_[peer].operations.fetch_add(1, std::memory_order_relaxed);
  host_counters_[peer].bytes.fetch_add(bytes, std::memory_order_relaxed);
}

absl::StatusOr<PeerCounters> CommunicatorState::ReadCounters(int peer) {
  MORI_ASSIGN_OR_RETURN(const KernelCounters own, Read(device_, *context_.CountersOf(peer)));
  MORI_ASSIGN_OR_RETURN(const KernelCounters all, Read(device_, *context_.CountersOfAll()));
  const HostCounters& host = host_counters_[peer];
  const net::Traffic traffic = proxy_ == nullptr ? net::Traffic{} : proxy_->traffic(peer);
  const double tick_ns = 1e9 / static_cast<double>(device_.info().ticks_per_second);
  return PeerCounters{
      .operations = static_cast<int64_t>(own.operations + all.operations) + host.operations,
      .bytes = static_cast<int64_t>(own.bytes + all.bytes) + host.bytes,
      .network_bytes = traffic.bytes,
      .retries = traffic.full_sends + traffic.replays,
      .wait_ns = static_cast<int64_t>(static_cast<double>(own.wait_ticks) * tick_ns)};
}

Topology CommunicatorState::topology() const {
  return proxy_ == nullptr ? Topology{} : proxy_->topology();
}

CommunicatorOptions CommunicatorState::Inherited() const {
  CommunicatorOptions options = options_;
  options.timeout = group_->timeout();
  return options;
}

void CommunicatorState::Add(const SymmetricMemory& memory) {
  catalog_.Add(memory, context_.health);
  if (proxy_ == nullptr) return;
  const SymmetricView view = memory.view();
  memory.state()->exposure =
      proxy_->Expose(view.region.key, {view.local, static_cast<size_t>(view.bytes)},
                     memory.registered() ? nullptr : memory.state()->owner);
}

void CommunicatorState::NoteOnlyFlags(const SymmetricMemory& memory) {
  if (proxy_ != nullptr) proxy_->NoteOnlyFlags(memory.region().key);
}

absl::Status CommunicatorState::TellOtherNodes(const SymmetricMemory& added) {
  if (all_mapped()) return absl::OkStatus();
  const absl::Status status = direct_ == nullptr ? absl::OkStatus() : direct_->Update(added);
  return group_->AllGather("telling other nodes of symmetric memory", {}, status).status();
}

absl::Status CommunicatorState::ConnectAllDirectQueues() {
  return direct_ == nullptr ? absl::OkStatus() : direct_->ConnectAll();
}

Regrouping& CommunicatorState::regrouping() {
  if (regrouping_ == nullptr) regrouping_ = std::make_unique<Regrouping>(*group_);
  return *regrouping_;
}

absl::Status CommunicatorState::CheckRanks() {
  MORI_RETURN_IF_ERROR(CheckOrigin());
  if (const std::optional<int> ended = departures_.Report()) {
    ReportFault();
    group_->Fail(DepartedRank(*ended, /*ended=*/true));
  }
  return Failure();
}

absl::Status CommunicatorState::Check() {
  MORI_RETURN_IF_ERROR(CheckOrigin());
  departures_.NoteCall();
  return Failure();
}

absl::Status CommunicatorState::Failure() {
  // A kernel that has just run on this thread may have seen `failed`, which is set after `stop`.
  AcquireFence();
  if (Shared(context_.health->stop) == 0) return absl::OkStatus();
  // Whoever set `stop` is about to give the reason.
  for (const Deadline deadline(absl::Seconds(10)); !group_->failed(); std::this_thread::yield()) {
    ReportFault();
    if (deadline.passed()) group_->Fail(DescribeFault(FaultKind::kNone, context_.rank));
  }
  return group_->status();
}

void CommunicatorState::Abort() {
  if (origin_.inherited()) return;
  if (shrinking_) group_->Close();
  if (!Check().ok()) return;
  group_->Fail({absl::StatusCode::kAborted, context_.rank,
                absl::StrCat("rank ", context_.rank, " aborted the communicator")});
}

void CommunicatorState::SetTimeout(absl::Duration timeout) {
  group_->SetTimeout(timeout);
  // A wait starts from a reading of its clock that is up to a tick old.
  Shared(context_.health->timeout_ticks) = TicksOf(timeout + Group::kTick);
}

uint64_t CommunicatorState::TicksOf(absl::Duration time) const {
  return static_cast<uint64_t>(absl::ToDoubleSeconds(time) *
                               static_cast<double>(device_.info().ticks_per_second));
}

void CommunicatorState::ReportFault() {
  if (proxy_ != nullptr && proxy_->failure() != nullptr && !group_->failed())
    group_->Fail(*proxy_->failure());
  Health& health = *context_.health;
  const auto kind = static_cast<FaultKind>(CpuLane::LoadAcquire(&health.fault_kind));
  if (kind == FaultKind::kNone || group_->failed()) return;
  const auto value = [&](int i) {
    return static_cast<int64_t>(Shared(health.fault_values[i]).load());
  };
  const CallName call = CallName::FromBits(Shared(health.fault_call));
  if (kind == FaultKind::kLate) return ReportLateness(static_cast<int>(value(0)), call);
  if (kind == FaultKind::kClosed) {
    // A rank that has closed may have done so because another had ended.
    const std::optional<int> ended = departures_.first();
    return group_->Fail(
        DepartedRank(ended.value_or(static_cast<int>(value(0))), ended.has_value()));
  }
  if (kind == FaultKind::kUnreachable) {
    const auto peer = static_cast<int>(value(0));
    return group_->Fail(LostRank(peer, absl::StrCat("cannot be reached from rank ", context_.rank,
                                                    ": ", direct_->StatusOf(peer).message())));
  }
  group_->Fail(DescribeFault(kind, context_.rank, call, value(0), value(1), value(2)));
}

void CommunicatorState::ReportLateness(int rank, CallName call) {
  if (rank == context_.rank) {
    return group_->Fail(
        {absl::StatusCode::kDeadlineExceeded, rank,
         absl::StrCat("rank ", rank, " waited in ", CallText(call), " for ",
                      absl::FormatDuration(group_->timeout()), " for a signal that did not come")});
  }
  std::vector<Missing> ranks(context_.size);
  for (int peer = 0; peer < context_.size; ++peer)
    ranks[peer] = BitCast<Missing>(Shared(context_.health->missing[peer]).load());
  group_->FailLate(rank, DescribeWait(call, ranks));
}

void CommunicatorState::PollDepartures() {
  const auto may_come = [&](int rank) { return proxy_ != nullptr && proxy_->IsConnectedTo(rank); };
  const auto drained = [&](int rank) {
    if (!group_->OnThisNode(rank)) group_->TellDrained(rank);
  };
  if (const std::optional<int> ended = departures_.Poll(*context_.health, may_come, drained))
    group_->Fail(DepartedRank(*ended, /*ended=*/true));
}

std::optional<int> CommunicatorState::Poll() {
  ReportFault();
  PollDepartures();
  // Kernels subtract readings, so the clock must not go back.
  std::atomic_ref clock = Shared(context_.health->running_ticks);
  clock = std::max(clock.load(), TicksOf(absl::FromChrono(RunningClock::Now())));
  const auto awaited = static_cast<int>(Shared(context_.health->waiting_for).load());
  return awaited == 0 || awaited - 1 == context_.rank ? std::nullopt : std::optional(awaited - 1);
}

void CommunicatorState::OnFailure(const RankError& error) {
  if (tracer_ != nullptr && !group_->closed())
    tracer_->track().AddInstant("failure", error.message);
  Shared(context_.health->stop) = 1;
  if (direct_ != nullptr) direct_->Abort();  // first, as the proxy may be waiting for the GPU
  if (proxy_ != nullptr) proxy_->Halt();
  // Kernels that have to wait see `stop` anyway. This makes the queued ones return at once.
  const auto owner = std::make_shared<std::pair<Memory, SymmetricMemory>>(health_, control_);
  device_.Poke(&context_.OwnControl()->failed, &context_.health->stop, owner).IgnoreError();
}

void CommunicatorState::OnLeft(int rank, bool ended) {
  if (!ended) {
    CpuLane::StoreRelease(&context_.health->closed[rank], 1);
    return;
  }
  if (group_->OnThisNode(rank)) return departures_.Add(rank, -1);
  proxy_->NoteEnded(rank);
  const int gateway = topology().LocalGateway(rank);
  departures_.Add(rank, gateway == context_.rank ? -1 : gateway);
}

void CommunicatorState::OnDrained(int rank) { departures_.NoteDrained(rank); }

}  // namespace mori
