// Makes symmetric memory out of memory that the ranks allocated themselves.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "mori/base/mutex.h"
#include "mori/bootstrap/mesh.h"
#include "mori/channel/mailbox_proxy.h"
#include "mori/memory/symmetric_memory.h"

namespace mori {

class CommunicatorState;

// Each communicator has one. It takes no memory and no thread before it is used.
class Registrar {
 public:
  // Collective. `communicator` owns this object.
  absl::StatusOr<SymmetricMemory> Register(const std::shared_ptr<CommunicatorState>& communicator,
                                           void* data, int64_t bytes);

  // Waits until the mailbox proxy has answered the requests that it has carried out. It is called
  // before this rank says goodbye, which would fail a peer that still waits for an answer.
  void Settle() {
    if (proxy_ != nullptr) proxy_->Settle();
  }

 private:
  struct Registration;

  // Collective. It fills `spare_tables_` without the mutex, as no registration exists yet.
  absl::Status SetUp(CommunicatorState& communicator, bool proxied) ABSL_NO_THREAD_SAFETY_ANALYSIS;
  absl::Status WriteTable(Registration& registration, SymmetricMemory::State& memory);

  // On a GPU, kernels find the parts in a table. All tables are cut from this one allocation, as
  // freeing a table's own would wait for all kernels.
  SymmetricMemory tables_;
  Mutex mutex_;
  std::vector<char*> spare_tables_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<MailboxProxy> proxy_;
  bool set_up_ = false;
};

}  // namespace mori
