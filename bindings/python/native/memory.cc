#include "bindings/python/native/memory.h"

namespace mori::python {
namespace {

struct Export {
  DLManagedTensor managed;
  int64_t bytes;
  std::shared_ptr<void> owner;
};

// The DLPack deleter. PyTorch can call it on any thread, and after the interpreter has ended.
void Release(DLManagedTensor* managed) {
  if (Py_IsInitialized() == 0) return;
  const nb::gil_scoped_acquire gil;
  delete static_cast<Export*>(managed->manager_ctx);
}

// The capsule's destructor. A consumer that has taken the tensor over has renamed the capsule.
void ReleaseUnused(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor") != 0)
    Release(static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor")));
}

nb::object ToDLPack(const Memory& memory) {
  auto made = std::make_unique<Export>();
  *made = {{.dl_tensor = {.data = memory.buffer.data,
                          .device = memory.place,
                          .ndim = 1,
                          .dtype = {kDLUInt, 8, 1},
                          .shape = &made->bytes},
            .manager_ctx = made.get(),
            .deleter = Release},
           memory.buffer.bytes,
           memory.owner};
  PyObject* const capsule = PyCapsule_New(&made.release()->managed, "dltensor", ReleaseUnused);
  if (capsule == nullptr) throw nb::python_error();
  return nb::steal(capsule);
}

}  // namespace

void DefineMemory(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def_prop_ro("address",
                   [](const Memory& own) { return reinterpret_cast<uintptr_t>(own.buffer.data); })
      .def_prop_ro("nbytes", [](const Memory& own) { return own.buffer.bytes; })
      .def("to_dlpack", ToDLPack);
}

}  // namespace mori::python
