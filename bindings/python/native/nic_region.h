// An array that is registered with a NIC, which can refuse to let go of it.
#pragma once

#include <memory>

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/standalone.h"

namespace mori::python {

template <class Raw, mori_status (*kDeregister)(Raw*)>
struct NicRegion {
  // Keeps the array alive until the NIC has let go of it, and so leaks it if deregistering fails.
  struct Registration {
    explicit Registration(nb::handle its_array) : array(nb::borrow(its_array)) {}
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration() {
      const Unlocked unlocked;
      if (End() != MORI_OK) array.release();
    }

    mori_status End() {
      const mori_status status = kDeregister(raw);
      if (status == MORI_OK) raw = nullptr;
      return status;
    }

    nb::object array;
    Raw* raw = nullptr;
  };

  // `call` is the library's function that registers memory with `context`.
  template <class Owner, class Call>
  static NicRegion Create(const Handle<Owner>& context, Call call, nb::handle object,
                          const char* device_name, mori_rdma_access access) {
    mori_device* const device = OpenDevice(device_name);
    const int use = access == MORI_RDMA_ACCESS_READ_ONLY ? Array::kRead : Array::kWrite;
    const Array array("array", object, PlaceOf(device), use | Array::kNoAutograd);
    NicRegion region{std::make_shared<Registration>(array.Pin()), array.output().bytes};
    context([&](Owner* raw) {
      return call(raw, device, array.output(), access, &region.registration->raw);
    });
    return region;
  }

  std::shared_ptr<Registration> Use() const {
    if (registration == nullptr) Raise(MORI_ERROR_FAILED_PRECONDITION, "the region is closed");
    std::shared_ptr<Registration> used = registration;
    CheckPin(used->array);
    return used;
  }

  void Close() {
    const std::shared_ptr<Registration> last = std::exchange(registration, nullptr);
    if (last.use_count() == 1) Run([&] { return last->End(); });
  }

  std::shared_ptr<Registration> registration;
  int64_t bytes;
};

}  // namespace mori::python
