// Element types, devices, and their memory and streams.
#include <array>

#include "capi/handles.h"
#include "mori/base/dtype_name.h"

using mori::Device;
using mori::DeviceKind;
using mori::capi::Call;
using mori::capi::Give;

namespace {

using Held = std::map<void*, std::shared_ptr<void>>;

// Keeps `owner` alive in the device's map `held`, and gives the caller its address.
absl::Status Lend(mori_device& device, Held mori_device::* held, std::shared_ptr<void> owner,
                  void** address) {
  const mori::MutexLock lock(device.mutex);
  if (owner != nullptr) (device.*held).emplace(owner.get(), owner);
  *address = owner.get();
  return absl::OkStatus();
}

absl::Status TakeBack(mori_device& device, Held mori_device::* held, void* address,
                      const char* error) {
  mori::MutexLock lock(device.mutex);
  const Held::node_type owner = (device.*held).extract(address);
  lock.Unlock();  // releasing the memory or the stream can wait for kernels
  return owner.empty() && address != nullptr ? mori::InvalidArgument(error) : absl::OkStatus();
}

}  // namespace

mori_device* mori_device::Of(Device& device) {
  static mori::Mutex mutex;
  static auto* const kOpened ABSL_PT_GUARDED_BY(mutex) = new std::map<Device*, mori_device>;
  const mori::MutexLock lock(mutex);
  return &kOpened->try_emplace(&device, device).first->second;
}

mori_status mori_dtype_parse(const char* name, mori_dtype* dtype) {
  return Call([&] {
    MORI_REQUIRE(name);
    MORI_ASSIGN_OR_RETURN(const mori::DType parsed, mori::ParseDType(name));
    return Give("dtype", dtype, static_cast<mori_dtype>(parsed));
  });
}

mori_status mori_dtype_name(mori_dtype dtype, const char** name) {
  return Call([&] {
    static const auto* const kNames = [] {
      auto* names = new std::array<std::string, MORI_FLOAT64 + 1>;
      for (int i = 1; i <= MORI_FLOAT64; ++i)
        (*names)[i] = mori::DTypeName(static_cast<mori::DType>(i));
      return names;
    }();
    MORI_RETURN_IF_ERROR(mori::capi::DTypeOf("dtype", dtype).status());
    return Give("name", name, (*kNames)[dtype].c_str());
  });
}

mori_status mori_device_count(mori_device_kind kind, int32_t* count) {
  return Call([&] {
    MORI_RETURN_IF_ERROR(mori::CheckRange("kind", kind, MORI_DEVICE_CPU, MORI_DEVICE_HIP));
    MORI_ASSIGN_OR_RETURN(const int found,
                          Device::Count(static_cast<DeviceKind>(kind - MORI_DEVICE_CPU)));
    return Give("count", count, found);
  });
}

mori_status mori_device_open(const char* name, mori_device** device) {
  return Call([&] {
    MORI_REQUIRE(name);
    MORI_ASSIGN_OR_RETURN(Device* const opened, Device::Open(name));
    return Give("device", device, mori_device::Of(*opened));
  });
}

mori_status mori_device_get_info(mori_device* device, mori_device_info* info) {
  return Call([&] {
    MORI_REQUIRE(device);
    const mori::DeviceInfo& own = device->device.info();
    return mori::capi::Write("info",
                             {.kind = MORI_DEVICE_CPU + static_cast<int32_t>(own.kind),
                              .ordinal = own.ordinal,
                              .memory_bytes = own.memory_bytes,
                              .name = device->name.c_str(),
                              .model = own.model.c_str()},
                             info);
  });
}

mori_status mori_allocate(mori_device* device, int64_t bytes, void** data) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_REQUIRE(data);
    MORI_ASSIGN_OR_RETURN(mori::Memory memory, device->device.Allocate(bytes));
    return Lend(*device, &mori_device::allocations, std::move(memory), data);
  });
}

mori_status mori_free(mori_device* device, void* data) {
  return Call([&] {
    MORI_REQUIRE(device);
    return TakeBack(*device, &mori_device::allocations, data,
                    "data is not from mori_allocate() on this device, or has been freed");
  });
}

mori_status mori_copy(mori_device* device, mori_buffer to, mori_const_buffer from, void* stream) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_RETURN_IF_ERROR(mori::capi::CheckBuffer("from", from));
    MORI_RETURN_IF_ERROR(mori::capi::CheckSize("to", to, from.bytes));
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    return device->device.Copy(to.data, from.data, from.bytes, stream);
  });
}

mori_status mori_stream_create(mori_device* device, void** stream) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_REQUIRE(stream);
    MORI_ASSIGN_OR_RETURN(mori::Stream made, device->device.NewStream());
    return Lend(*device, &mori_device::streams, std::move(made), stream);
  });
}

mori_status mori_stream_destroy(mori_device* device, void* stream) {
  return Call([&] {
    MORI_REQUIRE(device);
    return TakeBack(*device, &mori_device::streams, stream,
                    "stream is not from mori_stream_create() on this device, or was destroyed");
  });
}

mori_status mori_stream_is_capturing(mori_device* device, void* stream, int32_t* capturing) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    MORI_ASSIGN_OR_RETURN(const bool recorded, device->device.IsCapturing(stream));
    return Give("capturing", capturing, recorded ? 1 : 0);
  });
}

mori_status mori_stream_is_idle(mori_device* device, void* stream, int32_t* idle) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    MORI_ASSIGN_OR_RETURN(const bool ended, device->device.IsIdle(stream));
    return Give("idle", idle, ended ? 1 : 0);
  });
}

mori_status mori_synchronize(mori_device* device, void* stream) {
  return Call([&] {
    MORI_REQUIRE(device);
    MORI_RETURN_IF_ERROR(mori::capi::CheckStream(stream));
    return device->device.Synchronize(stream);
  });
}
