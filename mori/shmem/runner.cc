#include "mori/shmem/runner.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "mori/base/track.h"
#include "mori/device/cpu_device.h"
#include "mori/device/kernel_source.h"
#include "mori/shmem/command_kernel.h"
#include "mori/shmem/images.h"

namespace mori::shmem {
namespace {

constexpr absl::string_view kNames[] = {"put",        "get",    "put_signal",   "put_value",
                                        "get_value",  "atomic", "compare_swap", "test",
                                        "wait_until", "quiet",  "barrier"};
static_assert(std::size(kNames) == static_cast<int>(Command::Kind::kBarrier) + 1);

bool ReachesPeer(const Command& command) { return command.kind <= Command::Kind::kCompareSwap; }

}  // namespace

absl::Status Runner::Prepare() {
  Device& device = communicator_->device();
  MORI_ASSIGN_OR_RETURN(kernel_, device.Load(SourceOf<CommandKernel>(kImages)));
  MORI_ASSIGN_OR_RETURN(results_, device.AllocateHostPage());
  MORI_ASSIGN_OR_RETURN(CallResources first, Take(std::nullopt));
  free_resources_.emplace(std::nullopt, std::move(first));
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Runner>> Runner::Create(Communicator& communicator) {
  auto runner = std::make_shared<Runner>();
  runner->communicator_ = communicator.state();
  MORI_RETURN_IF_ERROR(communicator.Check());
  communicator.state()->departures().NoteOneSidedUse();
  Group& group = communicator.state()->group();
  // Across nodes, each word's owner carries out the atomics, so no link needs to have them.
  const bool has_atomics = group.nodes().count() > 1 || communicator.state()->has_peer_atomics();
  // This round also keeps any rank from launching before all have loaded the kernel.
  MORI_ASSIGN_OR_RETURN(
      const std::vector<Payload> lacks,
      group.AllGather("creating a Shmem", {}, runner->Prepare(), {has_atomics ? "" : "atomics"}));
  MORI_RETURN_IF_ERROR(communicator.state()->ConnectAllDirectQueues());
  MORI_ASSIGN_OR_RETURN(runner->barriers_,
                        communicator.Allocate(BytesOf<uint64_t>(communicator.size())));
  runner->context_ = {communicator.state()->context(), runner->barriers_.At<uint64_t>(),
                      std::ranges::all_of(lacks, &std::string::empty, &Payload::bytes)};
  return runner;
}

absl::StatusOr<Runner::CallResources> Runner::Take(std::optional<StreamHandle> stream) {
  const MutexLock lock(mutex_);
  if (auto free = free_resources_.extract(stream)) return std::move(free.mapped());
  Device& device = communicator_->device();
  CallResources resources;
  MORI_ASSIGN_OR_RETURN(resources.launcher, device.NewLauncher(1));
  if (stream.has_value()) return resources;
  constexpr int kResults = Device::kHostPageBytes / sizeof(uint64_t);
  if (results_taken_ == kResults) {
    return absl::ResourceExhaustedError(
        absl::StrCat("more than ", kResults, " threads are blocked in calls of one Shmem"));
  }
  MORI_ASSIGN_OR_RETURN(resources.own_stream, device.NewStream());
  resources.result = reinterpret_cast<uint64_t*>(results_.get()) + results_taken_++;
  return resources;
}

absl::Status Runner::Enqueue(CallResources& resources, Command command, bool last,
                             StreamHandle stream) const {
  const bool puts = command.kind == Command::Kind::kPut;
  if (puts || command.kind == Command::Kind::kGet) {
    // The device's own copy is the fastest, and takes host memory too.
    const SymmetricMemory memory = communicator_->catalog().WithKey(command.at.view().region.key);
    if (char* part = static_cast<char*>(memory.PeerPointer(command.peer))) {
      void* const remote = part + command.at.offset();
      if (remote == command.local) return absl::OkStatus();
      return communicator_->device().Copy(puts ? remote : command.local,
                                          puts ? command.local : remote, command.bytes, stream);
    }
    const std::optional<int> gpu = communicator_->device().GpuHolding(command.local);
    if (const int own = communicator_->device().info().ordinal; gpu.value_or(own) != own) {
      return InvalidArgument("the local buffer is on GPU ", *gpu,
                             ", but for a peer on another node it must be on GPU ", own,
                             " or the host");
    }
    command.on_host = !gpu.has_value();
  } else if (resources.result != nullptr) {
    *resources.result = 0;
    command.local = resources.result;
  }
  CommandKernel::Args args{context_, command, last};
  args.context.channel.call = CallName(Operation::kShmem);
  return resources.launcher->Launch(kernel_, {.workers = 1}, &args, stream);
}

absl::StatusOr<uint64_t> Runner::Run(std::span<const Command> commands,
                                     std::optional<StreamHandle> stream) {
  MORI_RETURN_IF_ERROR(communicator_->Check());
  MORI_ASSIGN_OR_RETURN(CallResources resources, Take(stream));
  const absl::Cleanup give_back = [&] {
    const MutexLock lock(mutex_);
    free_resources_.emplace(stream, std::move(resources));
  };
  std::optional<OutsideCapture> now;
  if (!stream.has_value()) now.emplace();
  const StreamHandle target = stream.value_or(resources.own_stream.get());
  Track* const track = communicator_->track();
  const int64_t begin = track == nullptr ? 0 : absl::GetCurrentTimeNanos();
  for (const Command& command : commands)
    MORI_RETURN_IF_ERROR(Enqueue(resources, command, &command == &commands.back(), target));
  if (!stream.has_value()) MORI_RETURN_IF_ERROR(communicator_->device().Synchronize(target));
  const Command& first = commands.front();
  if (ReachesPeer(first)) communicator_->Count(first.peer, first.bytes);
  if (track != nullptr) {
    track->Add("SHMEM",
               {kNames[static_cast<int>(commands.back().kind)], begin, absl::GetCurrentTimeNanos()},
               ReachesPeer(first) ? absl::StrCat(first.bytes, " bytes, rank ", first.peer) : "");
  }
  MORI_RETURN_IF_ERROR(communicator_->Check());
  return resources.result != nullptr ? *resources.result : 0;
}

bool Runner::Idle() const {
  return std::ranges::all_of(free_resources_,
                             [](const auto& entry) { return entry.second.launcher->Idle(); });
}

}  // namespace mori::shmem
