#include "bindings/python/native/torch_api.h"

#include <memory>

namespace mori::python {

TorchApi::TorchApi()
    : increment_version_(nb::module_::import_("torch._C").attr("_increment_version")),
      forward_ad_(nb::module_::import_("torch.autograd.forward_ad").attr("__dict__")) {
  const nb::module_ internals = nb::module_::import_("mori._torch_internals");
  const auto ask = [&](const char* question, const nb::tuple& arguments) {
    const nb::object answer = CallPython(internals.attr(question), arguments);
    complete_ = complete_ && !answer.is_none();
    return answer.is_none() ? 0 : nb::cast<uintptr_t>(answer);
  };
  const auto find = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(ask("function_address", nb::make_tuple(symbol)));
  };
  offset_ = ask("tensor_offset", nb::tuple());
  if (!nb::cast<bool>(CallPython(internals.attr("changes_show"),
                                 nb::make_tuple(kFieldsOffset, sizeof(Fields)))))
    complete_ = false;
  find(get_storage_offset_, "aoti_torch_get_storage_offset");
  find(get_storage_size_, "aoti_torch_get_storage_size");
  find(is_grad_enabled_, "aoti_torch_grad_mode_is_enabled");
  // PyTorch's stable C interface lacks the next three functions. Their C++ names spell out their
  // parameters, so one whose parameters change is no longer found.
  find(is_neg_, "_ZN2at6native6is_negERKNS_6TensorE");
  find(requires_grad_, "_ZNK3c1010TensorImpl13requires_gradEv");
  find(bump_version_, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
}

// Loading runs Python, so another thread may load meanwhile. The first to finish is kept for good.
const TorchApi& TorchApi::Load() {
  std::unique_ptr<TorchApi> loaded(new TorchApi);
  if (instance == nullptr) instance = loaded.release();
  return *instance;
}

void TorchApi::IncrementVersion(nb::handle tensor) const {
  try {
    CallPython(increment_version_, nb::make_tuple(nb::make_tuple(tensor)));
  } catch (const nb::python_error& error) {
    // An inference tensor whose `.data` was replaced passes for a normal one, and has no counter.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
}

}  // namespace mori::python
