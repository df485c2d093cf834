// The handles that more than one part of the C interface uses.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "capi/arguments.h"
#include "capi/boundary.h"
#include "mori/base/mutex.h"
#include "mori/comm/communicator.h"
#include "mori/comm/state.h"

struct mori_device {
  // The process's one handle for `device`. It is never freed.
  static mori_device* Of(mori::Device& device);

  explicit mori_device(mori::Device& own) : device(own), name(own.name()) {}

  mori::Device& device;
  const std::string name;
  mori::Mutex mutex;
  // The owners of the memory and the streams that the caller holds by their addresses alone.
  std::map<void*, std::shared_ptr<void>> allocations ABSL_GUARDED_BY(mutex);
  std::map<void*, std::shared_ptr<void>> streams ABSL_GUARDED_BY(mutex);
};

struct mori_comm {
  mori::Communicator communicator;
  mori::capi::Turn turn;
  mori::Origin origin = {};
};

struct mori_symmetric {
  mori::SymmetricMemory memory;
  int ranks;
  mori::Origin origin = {};
};

namespace mori::capi {

inline CommunicatorState* StateOf(mori_comm* comm) {
  return comm == nullptr ? nullptr : comm->communicator.state().get();
}

// Runs a collective call of the hosts. `work` runs only if `comm` is not null.
inline mori_status CallOnHosts(mori_comm* comm, Work work) {
  return CallAndWait(StateOf(comm), [&] {
    MORI_REQUIRE(comm);
    return comm->turn.Take("the communicator", work);
  });
}

// Tells the graph that this thread is capturing, if there is one, of a call's communicator.
void AddToCapturingGraph(const std::shared_ptr<CommunicatorState>& communicator);

// Runs a call on a handle whose member `communicator` is a communicator's state.
template <class Handle>
mori_status CallOn(const char* name, Handle* handle, Work work) {
  if (handle == nullptr) return Call([name] { return InvalidArgument(name, " is null"); });
  return CallAndWait(handle->communicator.get(), [&] {
    MORI_RETURN_IF_ERROR(handle->communicator->CheckOrigin());
    AddToCapturingGraph(handle->communicator);
    return work();
  });
}

// Deletes a handle. In a forked child, ending an inherited handle in any way succeeds and does
// nothing.
template <class Handle>
mori_status Destroy(Handle* handle) {
  return Call([handle] {
    if (!IsInherited(handle)) delete handle;
    return absl::OkStatus();
  });
}

// Gives the caller a result.
template <class T>
absl::Status Give(const char* name, T* result, std::type_identity_t<T> value) {
  if (result == nullptr) return InvalidArgument(name, " is null");
  *result = value;
  return absl::OkStatus();
}

}  // namespace mori::capi
