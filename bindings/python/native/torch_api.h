// Questions about a tensor that DLPack does not answer, and that take too long to ask in Python.
// The functions are found in the PyTorch that is running, so the extension links none.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "bindings/python/native/boundary.h"

namespace mori::python {

// With a PyTorch that lacks anything used here, every answer is the one that leaves the question
// to Python. None of them throws for a tensor that DLPack has exported.
class TorchApi {
 public:
  // The bytes of a c10::TensorImpl, after its reference counts, that tell its storage, offset,
  // shape, strides and dtype. Asking for each of those takes five times as long as comparing these.
  static constexpr size_t kFieldsOffset = 16;
  using Fields = std::array<char, 160>;

  // Gives the one instance. PyTorch must have been imported.
  static const TorchApi& Get() { return instance != nullptr ? *instance : Load(); }

  // Whether `bytes` from `data`, where `tensor` starts, are surely its values and in its storage.
  bool IsPlain(nb::handle tensor, const void* data, int64_t bytes, int64_t item_bytes) const {
    if (!complete_) return false;
    const Tensor* const own = TensorOf(tensor);
    int64_t offset = 0;
    int64_t size = 0;
    if (get_storage_offset_(own, &offset) != 0 || get_storage_size_(own, &size) != 0) return false;
    offset *= item_bytes;
    // A storage without memory is at address zero.
    return offset + bytes <= size && reinterpret_cast<intptr_t>(data) != offset && !is_neg_(own);
  }

  // False if autograd, in either mode, surely does not follow `tensor` now.
  bool MayHaveGradient(nb::handle tensor) const {
    if (!complete_ || (requires_grad_(TensorOf(tensor)->impl) && is_grad_enabled_())) return true;
    return PyDict_GetItemWithError(forward_ad_.ptr(), level_name_.ptr()) != no_level_.ptr();
  }

  Fields FieldsOf(nb::handle tensor) const {
    Fields fields{};
    if (complete_)
      std::memcpy(fields.data(), TensorOf(tensor)->impl + kFieldsOffset, fields.size());
    return fields;
  }

  // Whether `tensor` surely still has those `fields`, and requires no gradient.
  bool IsUnchanged(nb::handle tensor, const Fields& fields) const {
    if (!complete_) return false;
    const char* const impl = TensorOf(tensor)->impl;
    return std::memcmp(impl + kFieldsOffset, fields.data(), fields.size()) == 0 &&
           !requires_grad_(impl);
  }

  // Tells autograd that `tensor` has been overwritten, unless it is an inference tensor.
  void IncrementVersion(nb::handle tensor) const;

  // A quicker IncrementVersion(), for a tensor that is known to have a version counter.
  void IncrementCounter(nb::handle tensor) const {
    if (!complete_) return IncrementVersion(tensor);
    bump_version_(TensorOf(tensor));
  }

 private:
  // An at::Tensor. PyTorch's stable C functions call a pointer to one an AtenTensorHandle.
  struct Tensor {
    const char* impl;
  };

  using Getter = int32_t (*)(const Tensor*, int64_t*);

  TorchApi();
  [[gnu::cold]] static const TorchApi& Load();

  const Tensor* TensorOf(nb::handle tensor) const {
    return reinterpret_cast<const Tensor*>(reinterpret_cast<const char*>(tensor.ptr()) + offset_);
  }

  static inline const TorchApi* instance = nullptr;

  bool complete_ = true;
  int64_t offset_ = 0;
  Getter get_storage_offset_ = nullptr;
  Getter get_storage_size_ = nullptr;
  bool (*is_grad_enabled_)() = nullptr;
  bool (*is_neg_)(const Tensor*) = nullptr;
  bool (*requires_grad_)(const void* impl) = nullptr;
  void (*bump_version_)(const Tensor*) = nullptr;
  nb::object increment_version_;
  nb::object forward_ad_;  // the globals of torch.autograd.forward_ad
  nb::handle level_name_ = Intern("_current_level");
  nb::int_ no_level_{-1};
};

}  // namespace mori::python
