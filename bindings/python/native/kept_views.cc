#include "bindings/python/native/kept_views.h"

#include <algorithm>
#include <utility>

namespace mori::python {
namespace {

// The start of a PyArrayObject, which NumPy's ABI fixes.
struct NumPyArray {
  static constexpr int kWriteable = 0x400;

  PyObject head;
  void* data;
  int dimensions;
  intptr_t* extents;
  intptr_t* strides;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

}  // namespace

KeptViews::NumPyFields KeptViews::FieldsOf(nb::handle array) {
  const auto& own = *reinterpret_cast<const NumPyArray*>(array.ptr());
  NumPyFields fields{reinterpret_cast<intptr_t>(own.data), reinterpret_cast<intptr_t>(own.dtype),
                     own.flags & NumPyArray::kWriteable, own.dimensions};
  for (int i = 0; i < std::min(own.dimensions, 3); ++i) {
    fields[4 + i] = own.extents[i];
    fields[7 + i] = own.strides[i];
  }
  return fields;
}

void KeptViews::Keep(const nb::list& views) {
  const nb::object ndarray = nb::module_::import_("numpy").attr("ndarray");
  KeptViews kept;
  for (const nb::handle view : views) {
    if (view.type().is(ndarray)) {
      kept.arrays_.push_back({nb::borrow(view), FieldsOf(view)});
    } else if (!view.is_none()) {
      kept.tensors_.push_back({nb::borrow(view), TorchApi::Get().FieldsOf(view)});
    }
  }
  // Dropping a view can let other threads in, so the old views are dropped after the swap.
  std::swap(*this, kept);
}

bool KeptViews::Intact() const {
  for (const auto& [tensor, fields] : tensors_) {
    if (!TorchApi::Get().IsUnchanged(tensor, fields)) return false;
  }
  return std::ranges::all_of(arrays_,
                             [](const auto& view) { return FieldsOf(view.array) == view.fields; });
}

void DefineKeptViews(nb::module_& module) {
  nb::class_<KeptViews>(module, "KeptViews")
      .def(nb::init<>())
      .def("keep", &KeptViews::Keep)
      .def("intact", &KeptViews::Intact);
}

}  // namespace mori::python
