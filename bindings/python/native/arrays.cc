#include "bindings/python/native/arrays.h"

#include <algorithm>
#include <vector>

#include "bindings/python/native/opaque_dtypes.h"
#include "bindings/python/native/torch_api.h"

namespace mori::python {
namespace {

// How to read the instances of a type. mori._arrays.reader_of() chooses which one field is set.
struct Reader {
  const DLPackExchangeAPI* exchange = nullptr;
  nb::handle dtypes;   // for NumPy: our code for each dtype
  nb::handle convert;  // gives another array, or a DLPack capsule
};

[[gnu::cold]] Reader ChooseReader(nb::handle type) {
  const nb::handle chosen =
      CallPython(nb::module_::import_("mori._arrays").attr("reader_of"), nb::make_tuple(type))
          .release();
  Reader reader;
  if (PyCapsule_CheckExact(chosen.ptr())) {
    reader.exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_GetPointer(chosen.ptr(), "dlpack_exchange_api"));
    if (reader.exchange == nullptr) throw nb::python_error();
    if (reader.exchange->header.version.major != DLPACK_MAJOR_VERSION ||
        reader.exchange->dltensor_from_py_object_no_sync == nullptr) {
      reader = {.convert = nb::module_::import_("mori._arrays").attr("export_tensor")};
    }
  } else {
    (PyDict_Check(chosen.ptr()) ? reader.dtypes : reader.convert) = chosen;
  }
  return reader;
}

Reader ReaderOf(nb::handle type) {
  // A linear search is enough, since a program passes few types.
  static auto* const kReaders = new std::vector<std::pair<nb::handle, Reader>>;
  for (const auto& [known, reader] : *kReaders) {
    if (known.is(type)) return reader;
  }
  const Reader reader = ChooseReader(type);
  kReaders->emplace_back(type.inc_ref(), reader);
  return reader;
}

mori_dtype DTypeOf(DLDataType type) {
  struct Known {
    uint8_t code;
    uint8_t bits;
    mori_dtype dtype;
  };
  static constexpr Known kKnown[] = {{kDLBfloat, 16, MORI_BFLOAT16},
                                     {kDLFloat, 32, MORI_FLOAT32},
                                     {kDLInt, 64, MORI_INT64},
                                     {kDLInt, 32, MORI_INT32},
                                     {kDLFloat, 16, MORI_FLOAT16},
                                     {kDLFloat, 64, MORI_FLOAT64},
                                     {kDLUInt, 8, MORI_UINT8},
                                     {kDLFloat8_e4m3fn, 8, MORI_FLOAT8_E4M3FN},
                                     {kDLFloat8_e4m3fnuz, 8, MORI_FLOAT8_E4M3FNUZ},
                                     {kDLFloat8_e5m2, 8, MORI_FLOAT8_E5M2}};
  for (const Known& known : kKnown) {
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return known.dtype;
  }
  return 0;
}

std::string NameOf(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
      return "cpu";
    case kDLCUDA:
      return "cuda:" + std::to_string(device.device_id);
    case kDLROCM:
      return "hip:" + std::to_string(device.device_id);
    default:
      return "a device of DLPack's type " + std::to_string(device.device_type);
  }
}

std::string Text(nb::handle object) { return nb::str(object).c_str(); }

}  // namespace

std::string Describe(Shape shape) {
  std::string text;
  for (const int64_t extent : shape)
    text += (text.empty() ? "" : ", ") + (extent < 0 ? "any" : std::to_string(extent));
  return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

void Array::ReadFor(DLDevice device, int use) {
  Read(object_);
  if (count_ == 0) data_ = nullptr;
  if (dtype_ == 0) opaque_dtype_ = OpaqueDTypeOf(dtype_object());
  const bool there = device_.device_type == device.device_type &&
                     (on_host() || device_.device_id == device.device_id);
  if (!there && !(on_host() && (use & kOrHost) != 0))
    Refuse(Name() + " is on " + NameOf(device_) + ", but the communicator is on " + NameOf(device));
  if (read_only_ && (use & kWrite) != 0)
    Refuse(Name() + " is read-only, but the call writes to it");
  const bool integers = dtype_ == MORI_INT32 || dtype_ == MORI_INT64;
  if (of_numpy() || integers || (use & kNoAutograd) != 0) return;
  if (TorchApi::Get().MayHaveGradient(object_)) {
    CallPython(nb::module_::import_("mori._tensors").attr("refuse_gradient"),
               nb::make_tuple(name_, object_, (use & kWrite) != 0));
  }
}

void Array::Read(nb::handle object) {
  const Reader reader = ReaderOf(object.type());
  if (reader.dtypes) return ReadNumPy(object, reader.dtypes);
  if (reader.exchange != nullptr) {
    DLTensor tensor;
    if (reader.exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
      const std::string cause = Text(nb::python_error().value());
      RequirePlain(object);
      Refuse(Name() + " has no plain memory: " + cause.substr(0, cause.find('\n')));
    }
    return ReadTensor(object, tensor);
  }
  const nb::object kept = nb::borrow(object);  // `object` may be `converted_`, replaced below
  converted_ = CallPython(reader.convert, nb::make_tuple(name_, object));
  if (!PyCapsule_CheckExact(converted_.ptr())) return Read(converted_);
  const void* const managed = PyCapsule_GetPointer(converted_.ptr(), "dltensor");
  if (managed == nullptr) throw nb::python_error();
  ReadTensor(kept, static_cast<const DLManagedTensor*>(managed)->dl_tensor);
}

// Reads the array through the buffer protocol, without asking for a format. NumPy refuses the types
// of ml_dtypes both in DLPack and in a buffer with a format.
void Array::ReadNumPy(nb::handle array, nb::handle dtypes) {
  dtype_ = nb::cast<mori_dtype>(dtypes[dtype_object()]);
  if (dtype_ < 0) RefuseDType("a type without Python objects, in this machine's byte order");
  if (PyObject_GetBuffer(array.ptr(), &buffer_, PyBUF_STRIDES) != 0) throw nb::python_error();
  data_ = buffer_.buf;
  item_bytes_ = buffer_.itemsize;
  read_only_ = buffer_.readonly != 0;
  SetShape({buffer_.shape, static_cast<size_t>(buffer_.ndim)}, buffer_.strides, item_bytes_);
}

void Array::ReadTensor(nb::handle object, const DLTensor& tensor) {
  data_ = static_cast<char*>(tensor.data) + tensor.byte_offset;
  const DLDeviceType type = tensor.device.device_type;
  if (type != kDLCUDAHost && type != kDLROCMHost) device_ = tensor.device;
  dtype_ = DTypeOf(tensor.dtype);
  const int bits = tensor.dtype.bits * tensor.dtype.lanes;
  if (bits % 8 != 0) RefuseDType("a type of whole bytes");
  item_bytes_ = bits / 8;
  SetShape({tensor.shape, static_cast<size_t>(tensor.ndim)}, tensor.strides, 1);
  // Only a complex tensor can be a conjugate view.
  if (tensor.dtype.code == kDLComplex ||
      (count_ != 0 && !TorchApi::Get().IsPlain(object, data_, count_ * item_bytes_, item_bytes_)))
    RequirePlain(object);
}

void Array::RequirePlain(nb::handle tensor) const {
  CallPython(nb::module_::import_("mori._tensors").attr("plain_tensor"),
             nb::make_tuple(name_, tensor));
}

void Array::MarkWritten() const {
  if (given() && !of_numpy() && count_ != 0) TorchApi::Get().IncrementVersion(object_);
}

nb::object Array::Pin() const {
  return CallPython(nb::module_::import_("mori._pins").attr("Pin"), nb::make_tuple(object_));
}

void Array::SetShape(Shape shape, const int64_t* strides, int64_t unit) {
  if (shape.size() > shape_.size()) Refuse(Name() + " has more than 64 dimensions");
  dimensions_ = shape.size();
  count_ = 1;
  bool contiguous = true;
  for (size_t i = dimensions_; i-- > 0; count_ *= shape[i]) {
    shape_[i] = shape[i];
    contiguous &= strides == nullptr || shape[i] == 1 || strides[i] == count_ * unit;
  }
  if (contiguous || count_ == 0) return;
  Refuse(Name() + " has strides that are not contiguous, and is never copied for you; use " +
         "contiguous() or numpy.ascontiguousarray()");
}

nb::object Array::dtype_object() const {
  static const nb::handle kName = Intern("dtype");
  const bool imported = converted_.is_valid() && !PyCapsule_CheckExact(converted_.ptr());
  return GetAttribute(imported ? converted_ : object_, kName);
}

void Array::RefuseDType(const std::string& wanted) const {
  const nb::handle typed = nb::hasattr(object_, "dtype") ? object_ : converted_;
  Refuse(Name() + " has dtype " + Text(typed.attr("dtype")) + ", but must have " + wanted);
}

void Array::RefuseDType(std::initializer_list<mori_dtype> allowed) const {
  std::string wanted;
  for (const mori_dtype& dtype : allowed) {
    const char* name = nullptr;
    Check(mori_dtype_name(dtype, &name));
    if (!wanted.empty()) wanted += &dtype + 1 == allowed.end() ? " or " : ", ";
    wanted += name;
  }
  RefuseDType(wanted);
}

void Array::RequireDTypeOf(const Array& other) const {
  if (other.dtype_ != 0) return RequireDType({other.dtype_});
  const auto name = [](const Array& array) {
    const nb::handle typed = nb::hasattr(array.object_, "dtype") ? array.object_ : array.converted_;
    return Text(nb::str(nb::handle(typed.attr("dtype"))).attr("removeprefix")("torch."));
  };
  if (name(*this) != name(other)) RefuseDType(name(other));
}

void Array::RefuseShape(const std::string& wanted) const {
  Refuse(Name() + " has shape " + Describe(shape()) + ", but must have " + wanted);
}

void CheckPin(nb::handle pin, bool written) {
  static const nb::handle kName = Intern("check");
  if (pin.is_valid()) CallPython(GetAttribute(pin, kName), nb::make_tuple(written));
}

}  // namespace mori::python
