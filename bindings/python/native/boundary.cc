#include "bindings/python/native/boundary.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace mori::python {
namespace {

thread_local Unlocked* innermost = nullptr;

// An interpreter that is ending unwinds the stack of a daemon thread that asks for the GIL. The
// destructors on that stack would touch Python objects, so this guard stops the unwinding: the
// thread sleeps until the process ends.
struct SleepOnUnwind {
  ~SleepOnUnwind() {
    while (armed) pause();
  }
  bool armed = true;
};

void TakeGil(PyThreadState* thread) {
  SleepOnUnwind guard;
  PyEval_RestoreThread(thread);
  guard.armed = false;
}

}  // namespace

nb::object CallPython(nb::handle function, const nb::tuple& arguments) {
  SleepOnUnwind guard;
  PyObject* const result = PyObject_CallObject(function.ptr(), arguments.ptr());
  guard.armed = false;
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object GetAttribute(nb::handle object, nb::handle name) {
  SleepOnUnwind guard;
  PyObject* const result = PyObject_GetAttr(object.ptr(), name.ptr());
  guard.armed = false;
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::handle Intern(const char* name) {
  PyObject* const interned = PyUnicode_InternFromString(name);
  if (interned == nullptr) throw nb::python_error();
  return interned;
}

void Raise(mori_status status, const std::string& message, int32_t rank) {
  const nb::object error = CallPython(nb::module_::import_("mori._errors").attr("error_of"),
                                      nb::make_tuple(status, nb::bytes(message.c_str()), rank));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

Unlocked::Unlocked() : outer_(innermost), thread_(PyEval_SaveThread()) {
  innermost = this;
  mori_set_interrupt_check(RunSignalHandlers, this);
}

Unlocked::~Unlocked() {
  innermost = outer_;
  mori_set_interrupt_check(outer_ == nullptr ? nullptr : RunSignalHandlers, outer_);
  TakeGil(thread_);
}

Relocked::Relocked() : unlocked_(*innermost) { TakeGil(unlocked_.thread_); }

Relocked::~Relocked() { unlocked_.thread_ = PyEval_SaveThread(); }

int32_t Unlocked::RunSignalHandlers(void* self) {
  Unlocked& unlocked = *static_cast<Unlocked*>(self);
  // Python runs signal handlers only on the main thread.
  if (!unlocked.raised_ && syscall(SYS_gettid) == getpid()) {
    TakeGil(unlocked.thread_);
    unlocked.raised_ = PyErr_CheckSignals() != 0;
    unlocked.thread_ = PyEval_SaveThread();
  }
  return unlocked.raised_ ? 1 : 0;
}

}  // namespace mori::python
