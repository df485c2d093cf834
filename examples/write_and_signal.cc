// Two agents swap descriptors by notification. The initiator's kernel then writes to the target's
// region and signals, and the target's kernel waits for that and sums the bytes.
//
//   write_and_signal --mode target &
//   write_and_signal --mode initiator
//
// Between machines, give each the other's address with --peer-ip, and both the same MORI_TOKEN.
#include <algorithm>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "examples/write_and_signal_kernels.h"
#include "mori/base/deadline.h"
#include "mori/base/interfaces.h"
#include "mori/base/settings.h"
#include "mori/base/status.h"
#include "mori/device/device.h"
#include "mori/device/kernel_source.h"
#include "mori/io/agent.h"
#include "mori/io/agent_queue.h"

ABSL_FLAG(std::string, mode, "", "target or initiator");
ABSL_FLAG(std::string, device, "cpu", "cpu, cuda or hip");
ABSL_FLAG(int64_t, size, 1 << 20, "Bytes to write; the same on both sides");
ABSL_FLAG(std::string, peer_ip, "127.0.0.1", "The other side's address; also --peer-ip");
ABSL_FLAG(int, port, 18600, "The target's port. With 0, it picks one and prints it.");
ABSL_FLAG(bool, time, false, "The initiator first times such writes beside plain copies");

namespace example {

extern const mori::KernelImages kImages;

namespace {

constexpr char kByte = 42;

struct Side {
  mori::Device& device;
  const mori::Agent& agent;
  const mori::LocalRegion& region;
  int64_t bytes;
  absl::Duration patience;
  mori::Launcher& launcher;
  mori::StreamHandle stream;
};

absl::StatusOr<std::string> NextMessage(const Side& side, absl::string_view what) {
  MORI_ASSIGN_OR_RETURN(const auto all, side.agent.Notifications(side.patience));
  if (!all.empty()) return all[0].message;
  return absl::DeadlineExceededError(
      absl::StrCat(what, " has not come in ", absl::FormatDuration(side.patience)));
}

absl::StatusOr<mori::RemoteRegion> AttachPeer(const Side& side) {
  MORI_ASSIGN_OR_RETURN(const std::string descriptor, NextMessage(side, "the peer's descriptor"));
  return side.agent.Attach(descriptor);
}

absl::StatusOr<mori::AgentQueue> QueueTo(const Side& side, const mori::RemoteRegion& peers) {
  return mori::AgentQueue::Create({&side.region}, {&peers}, {.on_gpu = &side.device});
}

// Runs a kernel to its end, and returns how long that took.
template <class Kernel>
absl::StatusOr<absl::Duration> RunKernel(const Side& side, const typename Kernel::Args& args) {
  MORI_ASSIGN_OR_RETURN(const mori::Kernel kernel,
                        side.device.Load(mori::SourceOf<Kernel>(kImages)));
  const absl::Time start = absl::Now();
  MORI_RETURN_IF_ERROR(side.launcher.Launch(kernel, {}, &args, side.stream));
  MORI_RETURN_IF_ERROR(side.device.Synchronize(side.stream));
  return absl::Now() - start;
}

absl::Status Target(const Side& side) {
  absl::PrintF("listening on %s\n", side.agent.address());
  std::fflush(stdout);
  MORI_ASSIGN_OR_RETURN(const mori::RemoteRegion peers, AttachPeer(side));
  // The target posts nothing to this queue, but its kernel's wait ends if the queue's peer goes.
  MORI_ASSIGN_OR_RETURN(const mori::AgentQueue queue, QueueTo(side, peers));
  MORI_RETURN_IF_ERROR(side.agent.Notify(peers.peer(), side.region.Descriptor()));

  auto* const header = static_cast<Header*>(side.region.data());
  MORI_RETURN_IF_ERROR(RunKernel<WaitKernel>(side, {queue.view(), header, side.bytes}).status());
  MORI_RETURN_IF_ERROR(queue.status());
  uint64_t checksum = 0;
  MORI_RETURN_IF_ERROR(side.device.Copy(&checksum, &header->checksum, sizeof(checksum), nullptr));
  MORI_RETURN_IF_ERROR(side.device.Synchronize(nullptr));
  absl::PrintF("checksum %d\n", checksum);
  if (checksum != static_cast<uint64_t>(kByte * side.bytes))
    return absl::DataLossError(absl::StrCat("the checksum should be ", kByte * side.bytes));
  // The initiator's kernel may still be waiting for its completion.
  return NextMessage(side, "the initiator's farewell").status();
}

// Tries until the deadline, since the target may not have started yet.
absl::StatusOr<std::string> Connect(const Side& side, const mori::Address& target) {
  for (const mori::Deadline deadline(side.patience);; absl::SleepFor(absl::Milliseconds(100))) {
    absl::StatusOr<std::string> name = side.agent.Connect(target.ToString());
    if (!absl::IsUnavailable(name.status()) || deadline.passed()) return name;
  }
}

// Times the write beside a plain copy. The signal in `args` is zero, so the target goes on waiting.
absl::Status TimeBesideCopies(const Side& side, const WriteKernel::Args& args) {
  constexpr int kRuns = 15;
  MORI_ASSIGN_OR_RETURN(const mori::Memory other, side.device.Allocate(side.bytes));
  std::vector<absl::Duration> writes(kRuns), copies(kRuns);
  for (int run = 0; run < kRuns; ++run) {
    MORI_ASSIGN_OR_RETURN(writes[run], RunKernel<WriteKernel>(side, args));
    const absl::Time start = absl::Now();
    MORI_RETURN_IF_ERROR(side.device.Copy(other.get(), side.region.data(), side.bytes, nullptr));
    MORI_RETURN_IF_ERROR(side.device.Synchronize(nullptr));
    copies[run] = absl::Now() - start;
  }
  std::ranges::sort(writes);
  std::ranges::sort(copies);
  absl::PrintF("medians: write and signal %.0f us, copy %.0f us\n",
               absl::ToDoubleMicroseconds(writes[kRuns / 2]),
               absl::ToDoubleMicroseconds(copies[kRuns / 2]));
  return absl::OkStatus();
}

absl::Status Initiator(const Side& side, const mori::Address& address) {
  const std::vector<char> data(side.bytes, kByte);
  MORI_RETURN_IF_ERROR(side.device.Copy(static_cast<char*>(side.region.data()) + sizeof(Header),
                                        data.data(), side.bytes, nullptr));
  MORI_RETURN_IF_ERROR(side.device.Synchronize(nullptr));

  MORI_ASSIGN_OR_RETURN(const std::string target, Connect(side, address));
  MORI_RETURN_IF_ERROR(side.agent.Notify(target, side.region.Descriptor()));
  MORI_ASSIGN_OR_RETURN(const mori::RemoteRegion peers, AttachPeer(side));
  if (peers.size() != side.region.size()) {
    return mori::InvalidArgument("--size is ", side.bytes, ", but the target's is ",
                                 peers.size() - int64_t{sizeof(Header)});
  }
  MORI_ASSIGN_OR_RETURN(const mori::AgentQueue queue, QueueTo(side, peers));
  MORI_ASSIGN_OR_RETURN(const mori::LinkKind link, side.agent.LinkBetween(side.region, peers));

  WriteKernel::Args args{queue.view(), mori::AgentQueue::Local(0), mori::AgentQueue::Remote(0),
                         side.bytes, /*signal=*/0};
  if (absl::GetFlag(FLAGS_time)) MORI_RETURN_IF_ERROR(TimeBesideCopies(side, args));
  args.signal = 1;
  MORI_ASSIGN_OR_RETURN(const absl::Duration time, RunKernel<WriteKernel>(side, args));
  MORI_RETURN_IF_ERROR(queue.status());
  absl::PrintF("wrote %d bytes and a signal in %.0f us, link %s\n", side.bytes,
               absl::ToDoubleMicroseconds(time), mori::LinkName(link));
  return side.agent.Notify(target, "done");
}

absl::Status Run() {
  const std::string mode = absl::GetFlag(FLAGS_mode);
  if (mode != "target" && mode != "initiator")
    return mori::InvalidArgument("--mode is ", mori::Quoted(mode), ", not target or initiator");
  const bool is_target = mode == "target";
  const int64_t bytes = absl::GetFlag(FLAGS_size);
  MORI_RETURN_IF_ERROR(mori::CheckRange("--size", bytes, 1, int64_t{1} << 36));
  MORI_RETURN_IF_ERROR(
      mori::CheckRange("--port", absl::GetFlag(FLAGS_port), is_target ? 0 : 1, UINT16_MAX));
  const auto port = static_cast<uint16_t>(absl::GetFlag(FLAGS_port));
  MORI_ASSIGN_OR_RETURN(const mori::Settings settings, mori::ReadSettings());
  MORI_ASSIGN_OR_RETURN(mori::Device * device, mori::Device::Open(absl::GetFlag(FLAGS_device)));

  // Each side attaches the other's region, so both listen where the other can reach them.
  MORI_ASSIGN_OR_RETURN(const auto hosts, mori::Resolve(absl::GetFlag(FLAGS_peer_ip)));
  const std::string& peer = hosts.front();
  const std::string everywhere = absl::StrContains(peer, ':') ? "::" : "0.0.0.0";
  const mori::Address listen{mori::IsLoopback(peer) ? peer : everywhere,
                             is_target ? port : uint16_t{0}};
  MORI_ASSIGN_OR_RETURN(const mori::Agent agent,
                        mori::Agent::Create(mode, {.listen = listen.ToString()}));
  MORI_ASSIGN_OR_RETURN(const mori::LocalRegion region,
                        agent.Allocate(int64_t{sizeof(Header)} + bytes, {.device = device}));
  MORI_ASSIGN_OR_RETURN(const auto launcher, device->NewLauncher(1));
  MORI_ASSIGN_OR_RETURN(const mori::Stream stream, device->NewStream());
  const Side side{*device, agent, region, bytes, settings.timeout, *launcher, stream.get()};
  return is_target ? Target(side) : Initiator(side, {peer, port});
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "A write with a signal between two agents' kernels. --mode target|initiator "
      "[--device cpu|cuda|hip] [--size BYTES] [--peer-ip ADDRESS] [--port PORT] [--time]");
  for (int i = 1; i < argc; ++i) {
    if (absl::StartsWith(argv[i], "--peer-ip")) argv[i][6] = '_';  // a flag's name has no dash
  }
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  const absl::Status status =
      others.size() > 1 ? mori::InvalidArgument("unexpected argument ", mori::Quoted(others[1]))
                        : example::Run();
  if (!status.ok()) absl::FPrintF(stderr, "write_and_signal: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
