// A queue pair whose rings a NIC reads itself. The host connects it, and never touches the rings.
#pragma once

#include <memory>
#include <vector>

#include "mori/base/mutex.h"
#include "mori/device/device.h"
#include "mori/queue/host/backend.h"
#include "mori/queue/host/view_memory.h"
#include "mori/verbs/internal/queue_pair.h"

namespace mori::queue {

class DirectBackend final : public Backend, public EndpointConnection {
 public:
  // The objects that must outlive the queue pair.
  using Parents = std::vector<std::shared_ptr<const void>>;

  DirectBackend(Device& device, verbs::QueuePair pair, Parents parents)
      : device_(device), parents_(std::move(parents)), pair_(std::move(pair)) {}

  // Use pair() only for what never changes in the pair (its handle, domain and ibv_qp), which needs
  // no lock.
  const verbs::QueuePair& pair() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return pair_; }

  // Gives the address at which kernels reach `data`.
  template <class T>
  absl::StatusOr<T*> Map(void* data, int64_t bytes,
                         HostMemoryKind kind = HostMemoryKind::kOrdinary) {
    MORI_ASSIGN_OR_RETURN(Memory mapping, device_.MapHostMemory(data, bytes, kind));
    return reinterpret_cast<T*>(mappings_.emplace_back(std::move(mapping)).get());
  }

  // The last step of set-up. `view` comes with its provider, and with each queue's rings and depth.
  absl::Status Finish(const QueueView& view, absl::Duration timeout);

  const QueueView& view() const override { return memory_.view; }
  EndpointConnection& connection() override { return *this; }

  std::string Handle() const override { return pair().handle().Serialize(); }
  absl::Status Connect(absl::string_view peer) override;
  std::string peer() const override;
  void Abort() override;

 private:
  Device& device_;
  mutable Mutex mutex_;
  // The order matters: each of these members must be destroyed before those above it.
  Parents parents_;
  verbs::QueuePair pair_ ABSL_GUARDED_BY(mutex_);
  std::vector<Memory> mappings_;
  ViewMemory memory_;
};

}  // namespace mori::queue
