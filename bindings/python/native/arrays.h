// Reading an argument that is an array, and refusing it by name if it does not suit.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <initializer_list>
#include <span>

#include "bindings/python/native/boundary.h"

namespace mori::python {

using Shape = std::span<const int64_t>;

// Formats a shape as Python prints a tuple, with a negative extent as "any".
std::string Describe(Shape shape);

// The contiguous memory of an array argument. It stays valid for the life of this object.
class Array {
 public:
  enum Use : uint8_t { kRead = 0, kWrite = 1, kOptional = 2, kOrHost = 4, kNoAutograd = 8 };

  // `use` is a combination of Use flags. An optional array that is None has no bytes, and passes
  // all checks. A tensor whose gradient the call would drop is refused; `kNoAutograd` is for one
  // whose values the call does not take, such as one that is registered.
  Array(const char* name, nb::handle object, DLDevice device, int use = kRead)
      : name_(name), object_(object) {
    if (given() || (use & kOptional) == 0) ReadFor(device, use);
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  bool given() const { return !object_.is_none(); }
  nb::handle object() const { return object_; }
  bool on_host() const { return device_.device_type == kDLCPU; }
  Shape shape() const { return {shape_.data(), dimensions_}; }
  int64_t item_bytes() const { return item_bytes_; }
  int64_t count() const { return count_; }
  // The library's code for the dtype, or zero for a type that it can only move as bytes.
  mori_dtype dtype() const { return dtype_; }
  mori_dtype dtype_or_bytes() const { return dtype_ == 0 ? opaque_dtype_ : dtype_; }
  // False for a PyTorch tensor.
  bool of_numpy() const { return buffer_.obj != nullptr; }
  // The array's `dtype` attribute: an object of NumPy or PyTorch.
  nb::object dtype_object() const;
  mori_const_buffer input() const { return {data_, count_ * item_bytes_}; }
  mori_buffer output() const { return {data_, count_ * item_bytes_}; }

  // Tells autograd that a call has written the array, so that backward() refuses saved values.
  void MarkWritten() const;
  // Makes a mori._pins.Pin, which keeps the memory in place beyond the life of this object.
  nb::object Pin() const;

  void RequireDType(std::initializer_list<mori_dtype> allowed) const {
    for (const mori_dtype dtype : allowed) {
      if (dtype == dtype_) return;
    }
    if (given()) RefuseDType(allowed);
  }
  void RequireDTypeOf(const Array& other) const;
  // Refuses any shape but `wanted`, in which a negative extent matches any.
  void RequireShape(Shape wanted) const {
    if (!given()) return;
    bool fits = wanted.size() == dimensions_;
    for (size_t i = 0; fits && i < wanted.size(); ++i)
      fits = wanted[i] < 0 || wanted[i] == shape_[i];
    if (!fits) RefuseShape(Describe(wanted));
  }
  void RequireShape(std::initializer_list<int64_t> wanted) const {
    RequireShape(Shape(wanted.begin(), wanted.size()));
  }
  [[noreturn]] void RefuseShape(const std::string& wanted) const;

 private:
  struct Buffer : Py_buffer {
    ~Buffer() {
      if (obj != nullptr) PyBuffer_Release(this);
    }
  };

  void ReadFor(DLDevice device, int use);
  void Read(nb::handle object);
  void ReadNumPy(nb::handle array, nb::handle dtypes);
  void ReadTensor(nb::handle object, const DLTensor& tensor);
  // Raises the reason, if there is one, why the bytes of `tensor` are not its values.
  [[gnu::cold]] void RequirePlain(nb::handle tensor) const;
  // Stores the shape, and refuses strides that are not contiguous. `unit` is the stride of one
  // element. Null `strides` mean contiguous.
  void SetShape(Shape shape, const int64_t* strides, int64_t unit);
  [[noreturn]] void RefuseDType(std::initializer_list<mori_dtype> allowed) const;
  [[noreturn]] void RefuseDType(const std::string& wanted) const;

  std::string Name() const { return name_; }

  const char* name_;
  nb::handle object_;
  nb::object converted_;
  Buffer buffer_{};
  void* data_ = nullptr;
  DLDevice device_{kDLCPU, 0};
  mori_dtype dtype_ = 0;
  mori_dtype opaque_dtype_ = 0;
  int64_t item_bytes_ = 0;
  int64_t count_ = 0;
  size_t dimensions_ = 0;
  std::array<int64_t, 64> shape_;  // NumPy's limit
  bool read_only_ = false;
};

// Raises if the tensor of `pin` has been given other memory. `pin` may be null.
void CheckPin(nb::handle pin, bool written = false);

}  // namespace mori::python
