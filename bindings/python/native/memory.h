// A range of the library's memory with its owner, of which Python code makes arrays.
#pragma once

#include <dlpack/dlpack.h>

#include <memory>

#include "bindings/python/native/boundary.h"

namespace mori::python {

struct Memory {
  std::shared_ptr<void> owner;
  mori_buffer buffer;
  DLDevice place;
};

void DefineMemory(nb::module_& module);

}  // namespace mori::python
