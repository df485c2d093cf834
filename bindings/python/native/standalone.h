// Helpers for the parts that need no communicator: agents, RDMA and queues.
#pragma once

#include "bindings/python/native/handles.h"

namespace mori::python {

// Makes a handle that has no communicator, by running `create(&raw)` without the GIL.
template <class T, class Create>
Handle<T> Make(const char* name, mori_status (*destroy)(T*), Create create) {
  Handle<T> handle(name, std::make_shared<Context>(), nullptr, destroy);
  Run([&] { return create(&handle.owned->raw); });
  return handle;
}

inline mori_const_buffer BufferOf(const nb::bytes& bytes) {
  return {bytes.c_str(), static_cast<int64_t>(bytes.size())};
}

inline nb::bytes BytesOf(mori_const_buffer buffer) { return nb::bytes(buffer.data, buffer.bytes); }

inline mori_device* OpenDevice(const char* name) {
  mori_device* device = nullptr;
  Run([&] { return mori_device_open(name, &device); });
  return device;
}

inline DLDevice PlaceOf(mori_device* device) {
  mori_device_info info{.struct_size = sizeof(info)};
  Check(mori_device_get_info(device, &info));
  const DLDeviceType gpu = info.kind == MORI_DEVICE_CUDA ? kDLCUDA : kDLROCM;
  return {info.kind == MORI_DEVICE_CPU ? kDLCPU : gpu, info.ordinal};
}

}  // namespace mori::python
