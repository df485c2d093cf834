// Views that are given out again and again, and whether a caller has changed one in place.
#pragma once

#include <array>
#include <vector>

#include "bindings/python/native/boundary.h"
#include "bindings/python/native/torch_api.h"

namespace mori::python {

class KeptViews {
 public:
  // Each of `views` is None, or a NumPy array or a tensor that mori has just made.
  void Keep(const nb::list& views);

  // Whether each has the memory, shape, strides and dtype that it had, and nothing of autograd's.
  bool Intact() const;

 private:
  // Of an array of up to three dimensions, which is the most that a plan's have.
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
