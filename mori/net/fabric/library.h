// libfabric, opened at run time. All but these few of its calls go through its objects.
#pragma once

#include <rdma/fabric.h>

#include <memory>

#include "absl/status/statusor.h"
#include "mori/base/fork.h"
#include "mori/base/status.h"

namespace mori::net::fabric {

// The first version that takes a dma-buf.
inline constexpr uint32_t kApiVersion = FI_VERSION(1, 20);

// A forked child closes nothing, since the NIC's queues are still its parent's.
struct Closer {
  template <class T>
  void operator()(T* object) const {
    if (!origin.inherited()) fi_close(&object->fid);
  }

  Origin origin;
};
template <class T>
using Owned = std::unique_ptr<T, Closer>;

struct Library {
  static absl::StatusOr<const Library*> Get();

  // The status of a call that has given `result`.
  absl::Status Check(ssize_t result, absl::string_view doing) const;

  // Has `open`, which takes a T**, make an object.
  template <class T, class Open>
  absl::Status Make(Owned<T>& object, absl::string_view doing, Open open) const {
    T* made = nullptr;
    MORI_RETURN_IF_ERROR(Check(open(&made), doing));
    object.reset(made);
    return absl::OkStatus();
  }

  decltype(&fi_getinfo) getinfo = nullptr;
  decltype(&fi_freeinfo) freeinfo = nullptr;
  decltype(&fi_fabric) fabric = nullptr;
  decltype(&fi_strerror) strerror = nullptr;
};

}  // namespace mori::net::fabric
