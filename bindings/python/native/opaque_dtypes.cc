#include "bindings/python/native/opaque_dtypes.h"

#include <string>
#include <string_view>

namespace mori::python {

mori_dtype OpaqueDTypeOf(nb::handle dtype) {
  // The codes are cached: naming a dtype takes microseconds, and a program passes few.
  static const nb::handle kCodes = nb::dict().release();
  if (PyObject* const known = PyDict_GetItem(kCodes.ptr(), dtype.ptr()))
    return nb::cast<mori_dtype>(nb::handle(known));
  const nb::str text(
      CallPython(nb::handle(reinterpret_cast<PyObject*>(&PyUnicode_Type)), nb::make_tuple(dtype)));
  std::string_view name = text.c_str();
  if (name.starts_with("torch.")) name.remove_prefix(name.find('.') + 1);
  mori_dtype code = 0;
  Check(mori_opaque_dtype(std::string(name).c_str(), &code));
  kCodes[dtype] = code;
  return code;
}

}  // namespace mori::python
