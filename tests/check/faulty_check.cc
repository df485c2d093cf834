// One rank of `mori check --json`, with a fault planted in one rank for the time of one step.
//
// Usage: faulty_check DEVICE TIMEOUT_SECONDS RANK STEP FAULT
//
// DEVICE may be `lanes`, the simulator, which here has only the kernels of the steps up to speed.
// FAULT is one of:
//
//   die, stop, hang                  the process is killed, is stopped, or sleeps
//   terminate                        the process gets SIGTERM, and sleeps
//   bad-copies                       the CPU device's long copies change a byte
//   corrupt, reorder, delay          its links to other nodes do that; a delay is on only one link
//   host-name                        the host has a name that needs escaping
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <string_view>

#include "absl/strings/numbers.h"
#include "mori/base/settings.h"
#include "mori/comm/state.h"
#include "mori/device/cpu_device.h"
#include "mori/proxy/hooks.h"
#include "mori/shmem/command_kernel.h"
#include "tests/check/faulty_link.h"
#include "tests/support/lane_device.h"
#include "tools/check/check.h"
#include "tools/check/kernels.h"

namespace mori::testing {
namespace {

[[maybe_unused]] const bool kAdded =
    AddLaneKernels<shmem::CommandKernel, check::MoveKernel, check::LapsKernel, check::OrderKernel,
                   check::ContendKernel>();

bool simulated = false;
std::string_view planted;  // empty on a sound rank
std::atomic<bool> in_step = false;

class BadCopyDevice final : public CpuDevice {
 public:
  BadCopyDevice() : CpuDevice(Instance().info()) {}

  absl::Status Copy(void* to, const void* from, int64_t bytes, StreamHandle stream) override {
    absl::Status status = CpuDevice::Copy(to, from, bytes, stream);
    if (in_step && bytes >= 64 << 10) static_cast<unsigned char*>(to)[101] += 1;
    return status;
  }
};

LinkFault FaultNow() {
  if (!in_step) return LinkFault::kNone;
  if (planted == "corrupt") return LinkFault::kCorrupt;
  if (planted == "reorder") return LinkFault::kReorder;
  return LinkFault::kDelay;
}

absl::StatusOr<Communicator> Connect(Bootstrap& bootstrap, CommunicatorOptions options) {
  static auto* const kBadDevice = new BadCopyDevice;
  if (planted == "bad-copies") options.device = kBadDevice;
  if (simulated) options.device = &LaneDevice(bootstrap.size() % 2 == 0 ? 32 : 64);
  if (planted == "corrupt" || planted == "reorder" || planted == "delay") {
    options.hooks = std::make_shared<proxy::Hooks>(
        nullptr, [](Fd fd) { return std::make_unique<FaultyLink>(std::move(fd), FaultNow); });
  }
  return Communicator::Create(bootstrap, options);
}

absl::Status Main(std::span<char*> arguments) {
  double timeout = 0;
  int rank = 0;
  if (arguments.size() != 6 || !absl::SimpleAtod(arguments[2], &timeout) ||
      !absl::SimpleAtoi(arguments[3], &rank))
    return InvalidArgument("usage: faulty_check DEVICE TIMEOUT_SECONDS RANK STEP FAULT");
  MORI_ASSIGN_OR_RETURN(const std::optional<JobSettings> job, ReadJobSettings());
  MORI_ASSIGN_OR_RETURN(const std::unique_ptr<Bootstrap> bootstrap, EnvironmentBootstrap());
  if (bootstrap->rank() == rank) planted = arguments[5];
  simulated = arguments[1] == std::string_view("lanes");
  const auto on_step = [&](const std::string& step) {
    in_step = step == arguments[4];
    if (in_step && planted == "die") raise(SIGKILL);
    if (in_step && planted == "stop") raise(SIGSTOP);
    if (in_step && planted == "terminate") kill(getpid(), SIGTERM);
    while (in_step && (planted == "hang" || planted == "terminate")) pause();
  };
  check::RunAndExit(*bootstrap, job.value_or(JobSettings{}).local_rank,
                    {.device = simulated ? "cpu" : arguments[1],
                     .duration = absl::Milliseconds(500),
                     .timeout = absl::Seconds(timeout),
                     .json = true,
                     .connect = Connect,
                     .on_step = on_step});
}

}  // namespace
}  // namespace mori::testing

// Takes the place of the C library's. Its parameters have reserved names there.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int gethostname(char* name, size_t bytes) noexcept {
  std::snprintf(name, bytes, "%s",
                mori::testing::planted == "host-name" ? "a\"b\\c\n\x01\xff\xc3\xa9" : "host");
  return 0;
}

int main(int argc, char** argv) {
  const absl::Status status = mori::testing::Main({argv, argv + argc});
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return 2;
}
