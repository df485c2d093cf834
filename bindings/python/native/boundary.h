// Crossing from Python into the library: the GIL, signals and errors.
#pragma once

#include <mori.h>
#include <nanobind/nanobind.h>

#include <string>

namespace mori::python {

namespace nb = nanobind;

// Calls a Python function. Always use this: Python code can give up the GIL, and a daemon thread
// that cannot get it back at exit must sleep, and not unwind.
nb::object CallPython(nb::handle function, const nb::tuple& arguments);

// Reads an attribute with the protection of CallPython(), since Python code may compute the
// attribute, as it does for a subclass of a tensor.
nb::object GetAttribute(nb::handle object, nb::handle name);

// Gives an interned string, which is quick to look up as an attribute's name and is never freed.
nb::handle Intern(const char* name);

// Raises the exception for `status`.
[[noreturn]] void Raise(mori_status status, const std::string& message, int32_t rank = -1);

[[noreturn]] inline void Refuse(const std::string& message) {
  Raise(MORI_ERROR_INVALID_ARGUMENT, message);
}

inline void Check(mori_status status) {
  if (status != MORI_OK) Raise(status, mori_error_message(), mori_error_rank());
}

// Releases the GIL for its lifetime. While the library waits, this thread's signal handlers run.
class Unlocked {
 public:
  Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  friend class Relocked;

  static int32_t RunSignalHandlers(void* self);

  Unlocked* const outer_;  // these nest, since a signal handler can call the library too
  PyThreadState* thread_;
  bool raised_ = false;
};

// Holds the GIL again while it lives, for a callback that the library makes on a thread that is
// inside an Unlocked.
class Relocked {
 public:
  Relocked();
  Relocked(const Relocked&) = delete;
  Relocked& operator=(const Relocked&) = delete;
  ~Relocked();

 private:
  Unlocked& unlocked_;
};

// Runs `call` without the GIL. Raises a signal handler's exception, or else the call's failure.
template <class Call>
void Run(Call call) {
  mori_status status = MORI_OK;
  {
    const Unlocked unlocked;
    status = call();
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  Check(status);
}

}  // namespace mori::python
