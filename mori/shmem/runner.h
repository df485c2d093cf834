// Runs the host's SHMEM commands on a rank's device, for any number of threads.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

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

  // In order. They have been checked. Without a stream it waits, and gives the last one's result.
  absl::StatusOr<uint64_t> Run(std::span<const Command> commands,
                               std::optional<StreamHandle> stream);

  // Whether all that was enqueued has finished. No other call may be under way.
  bool Idle() const;

 private:
  // What one thread needs for one call. A launcher knows only of its last launch, so each stays
  // with one stream.
  struct Port {
    std::unique_ptr<Launcher> launcher;
    Stream own_stream;           // for calls that block,
    uint64_t* result = nullptr;  // with a word of `results_`
  };

  absl::Status Prepare();
  absl::StatusOr<Port> Take(std::optional<StreamHandle> stream);
  absl::Status Enqueue(Port& port, Command command, bool last, StreamHandle stream) const;

  std::shared_ptr<CommunicatorState> communicator_;
  Kernel kernel_;
  SymmetricMemory barriers_;
  ShmemContext context_;
  Memory results_;
  std::mutex mutex_;  // guards the rest
  int results_taken_ = 0;
  std::multimap<std::optional<StreamHandle>, Port> free_ports_;
};

}  // namespace mori::shmem
