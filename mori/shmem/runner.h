// Runs the host's SHMEM commands on a rank's device, for any number of threads.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "mori/base/mutex.h"
#include "mori/comm/communicator.h"
#include "mori/comm/state.h"
#include "mori/shmem/command.h"

namespace mori::shmem {

class Runner {
 public:
  // Collective.
  static absl::StatusOr<std::shared_ptr<Runner>> Create(Communicator& communicator);

  CommunicatorState& communicator() const { return *communicator_; }
  const ShmemContext& context() const { return context_; }

  // Runs `commands`, which have been checked, in order. Without a stream it waits, and returns the
  // last command's result.
  absl::StatusOr<uint64_t> Run(std::span<const Command> commands,
                               std::optional<StreamHandle> stream);

  // Whether all that was enqueued has finished. No other call may be under way, so it takes no
  // lock.
  bool Idle() const ABSL_NO_THREAD_SAFETY_ANALYSIS;

 private:
  // What one thread needs for one call. A launcher knows only of its last launch, so each set
  // stays with one stream.
  struct CallResources {
    std::unique_ptr<Launcher> launcher;
    Stream own_stream;           // the stream for calls that block
    uint64_t* result = nullptr;  // for calls that block: a word of `results_`
  };

  // Runs before any other thread has the runner, so it needs no lock.
  absl::Status Prepare() ABSL_NO_THREAD_SAFETY_ANALYSIS;
  absl::StatusOr<CallResources> Take(std::optional<StreamHandle> stream);
  absl::Status Enqueue(CallResources& resources, Command command, bool last,
                       StreamHandle stream) const;

  std::shared_ptr<CommunicatorState> communicator_;
  Kernel kernel_;
  SymmetricMemory barriers_;
  ShmemContext context_;
  Memory results_;
  Mutex mutex_;
  int results_taken_ ABSL_GUARDED_BY(mutex_) = 0;
  std::multimap<std::optional<StreamHandle>, CallResources> free_resources_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace mori::shmem
