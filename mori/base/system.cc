#include "mori/base/system.h"

#include <pthread.h>
#include <sched.h>
#include <sys/random.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/escaping.h"
#include "mori/base/status.h"

namespace mori {
namespace {

// Read when the library is loaded, since later the process may have no descriptor to spare.
const std::string* const kBootId = [] {
  auto* const id = new std::string;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> *id;
  return id;
}();

}  // namespace

absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &before, nullptr); };
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("starting the thread ", name, ": ", error.what(), " (see `ulimit -u`)"));
  }
}

bool HasOneCore() {
  static const bool kHasOne = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof(cores), &cores) == 0 && CPU_COUNT(&cores) == 1;
  }();
  return kHasOne;
}

void Relax() {
  HasOneCore() ? std::this_thread::sleep_for(std::chrono::microseconds(20))
               : std::this_thread::yield();
}

absl::StatusOr<std::string> RandomToken() {
  std::string bytes(16, '\0');
  if (TEMP_FAILURE_RETRY(getrandom(bytes.data(), bytes.size(), 0)) != std::ssize(bytes)) {
    return SystemError("getrandom");
  }
  return absl::BytesToHexString(bytes);
}

absl::StatusOr<std::string> ProcessId() {
  static const auto* const kToken = new absl::StatusOr<std::string>(RandomToken());
  if (!kToken->ok()) return kToken->status();
  return absl::StrCat(**kToken, "-", getpid());
}

std::string KernelId() { return kBootId->empty() ? HostName() : *kBootId; }

std::string NetworkId() {
  std::array<char, 64> name{};
  std::ignore = readlink("/proc/self/ns/net", name.data(), name.size() - 1);
  return absl::StrCat(KernelId(), " ", name.data());
}

std::string HostName() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

}  // namespace mori
