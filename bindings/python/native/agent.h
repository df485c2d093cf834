// The handles of the transfer engine. Closing never removes one from its Python object, so a call
// that has the object can use the handle without the GIL.
#pragma once

#include "bindings/python/native/standalone.h"

namespace mori::python {

using Agent = Handle<mori_agent>;
using RemoteRegion = Handle<mori_remote_region>;

// An agent's region. It keeps a registered array alive until no peer can reach the array, and so
// leaks it if deregistering fails.
struct LocalRegion {
  LocalRegion(Handle<mori_region> its_handle, DLDevice its_place, nb::object its_array)
      : array(std::move(its_array)), handle(std::move(its_handle)), place(its_place) {}
  LocalRegion(LocalRegion&&) = default;
  ~LocalRegion() {
    if (handle.owned == nullptr) return;
    const Unlocked unlocked;
    if (mori_region_deregister(raw()) != MORI_OK) array.release();
  }

  mori_region* raw() const { return handle.owned->raw; }

  nb::object array;
  Handle<mori_region> handle;  // shared with the views of allocated memory
  DLDevice place;
};

}  // namespace mori::python
