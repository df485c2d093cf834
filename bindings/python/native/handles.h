// The library's handles as Python objects, which can be closed while a call or a view uses them.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>
#include <utility>

#include "bindings/python/native/boundary.h"

namespace mori::python {

// Owns a handle of the library, and must be destroyed with the GIL held. It releases the GIL while
// it destroys the handle, since freeing GPU memory can wait for a kernel of another thread's rank.
template <class T>
struct Owned {
  Owned(T* handle, mori_status (*destroy_it)(T*)) : raw(handle), destroy(destroy_it) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    const Unlocked unlocked;
    destroy(raw);
  }

  T* raw;
  mori_status (*destroy)(T*);
};

// What a communicator shares with all that is made from it.
struct Context {
  std::weak_ptr<Owned<mori_comm>> comm;
  mori_device* device = nullptr;
  DLDevice place{};
  int32_t size = 0;
  bool reported = false;  // an exception has told of the communicator's failure
};

template <class T>
struct Handle {
  Handle(const char* its_name, std::shared_ptr<Context> shared, T* raw, mori_status (*destroy)(T*))
      : name(its_name),
        context(std::move(shared)),
        owned(std::make_shared<Owned<T>>(raw, destroy)) {}

  std::shared_ptr<Owned<T>> Use() const {
    if (owned == nullptr) Raise(MORI_ERROR_FAILED_PRECONDITION, std::string(name) + " is closed");
    return owned;
  }

  // Runs `call(raw)` without the GIL, and raises its failure. A concurrent close() takes effect
  // once the call has returned.
  template <class Call>
  void operator()(Call call) const {
    const std::shared_ptr<Owned<T>> used = Use();
    try {
      Run([&] { return call(used->raw); });
    } catch (const nb::python_error&) {
      if (const auto comm = context->comm.lock())
        context->reported = mori_comm_check(comm->raw) != MORI_OK;
      throw;
    }
  }

  const char* name;
  std::shared_ptr<Context> context;
  std::shared_ptr<Owned<T>> owned;
};

using Comm = Handle<mori_comm>;
using Symmetric = Handle<mori_symmetric>;

template <class H>
nb::class_<H> DefineHandle(nb::module_& module, const char* name) {
  return nb::class_<H>(module, name).def("close", [](H& handle) {
    const auto last = std::exchange(handle.owned, nullptr);
  });
}

inline void* StreamOf(uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace mori::python
