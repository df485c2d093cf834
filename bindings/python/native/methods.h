// Defines methods that accept None for any argument, so that mori's own error names the wrong one.
// nanobind would call those through its general dispatcher, which takes as long as reading a call's
// arrays.
#pragma once

#include <new>
#include <type_traits>
#include <utility>

#include "bindings/python/native/boundary.h"

namespace mori::python {

template <auto kFunction>
struct Method;

template <class Result, class Self, class... Arguments, Result (*kFunction)(Self&, Arguments...)>
struct Method<kFunction> {
  // Python has checked the type of `self`.
  static PyObject* Call(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    try {
      if (count != sizeof...(Arguments) || !nb::inst_ready(self)) throw nb::cast_error();
      return Apply(*nb::inst_ptr<std::remove_const_t<Self>>(self), given,
                   std::index_sequence_for<Arguments...>())
          .release()
          .ptr();
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const nb::cast_error&) {
      PyErr_Format(PyExc_TypeError, "%s() got an argument of a wrong type", definition.ml_name);
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }

  static inline PyMethodDef definition{
      nullptr, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Call)), METH_FASTCALL,
      nullptr};

 private:
  template <class T>
  static decltype(auto) From(nb::handle given) {
    if constexpr (std::is_same_v<T, nb::handle>) {
      return given;
    } else if constexpr (std::is_base_of_v<nb::object, std::remove_cvref_t<T>>) {
      return nb::cast<std::remove_cvref_t<T>>(given);
    } else {
      return nb::cast<T>(given);
    }
  }

  template <size_t... kIndex>
  static nb::object Apply(Self& self, PyObject* const* given,
                          std::index_sequence<kIndex...> /*indices*/) {
    if constexpr (std::is_void_v<Result>) {
      kFunction(self, From<Arguments>(given[kIndex])...);
      return nb::none();
    } else {
      return nb::cast(kFunction(self, From<Arguments>(given[kIndex])...));
    }
  }
};

// Adds a method to `type`. `kFunction` takes the object, and then the method's arguments, which are
// all positional.
template <auto kFunction>
void Define(nb::handle type, const char* name) {
  PyMethodDef& definition = Method<kFunction>::definition;
  definition.ml_name = name;
  PyObject* const method =
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition);
  if (method == nullptr) throw nb::python_error();
  type.attr(name) = nb::steal(method);
}

}  // namespace mori::python
