// The codes of types that the library can only move.
#pragma once

#include "bindings/python/native/boundary.h"

namespace mori::python {

// Gives the code for a dtype of NumPy or PyTorch. Dtypes of the same name get the same code.
mori_dtype OpaqueDTypeOf(nb::handle dtype);

}  // namespace mori::python
