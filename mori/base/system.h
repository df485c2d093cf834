// Threads, randomness and identity from the operating system, with errors as statuses.
#pragma once

#include <functional>
#include <string>
#include <thread>

#include "absl/status/statusor.h"

namespace mori {

// Starts a thread that takes none of the application's signals.
absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);

// Whether the thread that first asked could run on only one core, as under `srun` without
// `--cpus-per-task`.
bool HasOneCore();

// Lets other threads run, for a thread that polls. With one core it sleeps briefly, since a yield
// to a thread that spins would last a whole time slice.
void Relax();

// 128 secret random bits as 32 hexadecimal digits.
absl::StatusOr<std::string> RandomToken();

// An id that is the same in all threads of a process, and different in any other process, also
// after a fork or in another container.
absl::StatusOr<std::string> ProcessId();

// An id that is the same for all processes under one running kernel.
std::string KernelId();

// An id that is the same for all processes that share a kernel and a network namespace, and so a
// loopback interface.
std::string NetworkId();

std::string HostName();

}  // namespace mori
