// Views that are given out again and again, and whether a caller has changed one in place.
#pragma once

#include <array>
#include <vector>

#include "bindings/python/native/boundary.h"
#include "bindings/python/native/torch_api.h"

namespace mori::python {

class KeptViews {
 public:
  // Records the state of `views`. Each is None, or a NumPy array or a tensor that mori has just
  // made.
  void Keep(const nb::list& views);

  // Whether each view still has its memory, shape, strides and dtype, and requires no gradient.
  bool Intact() const;

 private:
  // The address, dtype, writability, shape and strides of a NumPy array. There is room for three
  // dimensions, which is the most that a plan's arrays have.
  using NumPyFields = std::array<intptr_t, 10>;

  template <class Fields>
  struct View {
    nb::object array;
    Fields fields;
  };

  static NumPyFields FieldsOf(nb::handle array);

  std::vector<View<TorchApi::Fields>> tensors_;
  std::vector<View<NumPyFields>> arrays_;
};

void DefineKeptViews(nb::module_& module);

}  // namespace mori::python
