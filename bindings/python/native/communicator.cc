// Devices, communicators and their symmetric memory.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <exception>

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/handles.h"
#include "bindings/python/native/memory.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

struct Device {
  mori_device* raw = nullptr;
  mori_device_info info{.struct_size = sizeof(info)};
};

Device InfoOf(mori_device* raw) {
  Device device{raw};
  Check(mori_device_get_info(raw, &device.info));
  return device;
}

Comm Adopt(mori_comm* raw) {
  Comm comm("the communicator", std::make_shared<Context>(), raw, mori_comm_destroy);
  Context& context = *comm.context;
  context.comm = comm.owned;
  Check(mori_comm_device(raw, &context.device));
  Check(mori_comm_size(raw, &context.size));
  const mori_device_info info = InfoOf(context.device).info;
  context.place = info.kind == MORI_DEVICE_CPU
                      ? DLDevice{kDLCPU, 0}
                      : DLDevice{info.kind == MORI_DEVICE_CUDA ? kDLCUDA : kDLROCM, info.ordinal};
  return comm;
}

mori_comm_options OptionsOf(const Device& device, int64_t timeout_ms) {
  return mori_comm_options{
      .struct_size = sizeof(mori_comm_options), .device = device.raw, .timeout_ms = timeout_ms};
}

Comm FromEnvironment(const Device& device, int64_t timeout_ms) {
  const mori_comm_options options = OptionsOf(device, timeout_ms);
  mori_comm* raw = nullptr;
  Run([&] { return mori_comm_from_env(&options, &raw); });
  return Adopt(raw);
}

Comm FromId(const char* id, int32_t rank, int32_t size, const Device& device, int64_t timeout_ms) {
  const mori_comm_options options = OptionsOf(device, timeout_ms);
  mori_comm* raw = nullptr;
  Run([&] { return mori_comm_from_id(id, rank, size, &options, &raw); });
  return Adopt(raw);
}

// A Python function as a mori_all_gather_callback.
struct AllGather {
  static int32_t Call(void* user, const void* mine, void* all, int64_t bytes) {
    AllGather& self = *static_cast<AllGather*>(user);
    const Relocked relocked;
    if (PyErr_Occurred() != nullptr) return 1;  // a signal handler has raised
    try {
      const nb::bytes joined(CallPython(self.function, nb::make_tuple(nb::bytes(mine, bytes))));
      if (std::cmp_not_equal(joined.size(), bytes * self.ranks)) return 1;
      std::memcpy(all, joined.data(), joined.size());
      return 0;
    } catch (const std::exception&) {
      self.failure = std::current_exception();
      return 1;
    }
  }

  nb::handle function;  // takes this rank's bytes, and returns those of all ranks, joined
  int32_t ranks;
  std::exception_ptr failure;  // what `function` has raised, which must not cross the C interface
};

Comm FromAllGather(nb::handle function, int32_t rank, int32_t size, const Device& device,
                   int64_t timeout_ms) {
  const mori_comm_options options = OptionsOf(device, timeout_ms);
  AllGather gather{.function = function, .ranks = size};
  mori_comm* raw = nullptr;
  try {
    Run([&] {
      return mori_comm_from_callback(AllGather::Call, &gather, rank, size, &options, &raw);
    });
  } catch (const nb::python_error&) {
    if (gather.failure) std::rethrow_exception(gather.failure);
    throw;
  }
  return Adopt(raw);
}

std::optional<Comm> Split(const Comm& comm, int32_t color, int32_t key) {
  mori_comm* part = nullptr;
  comm([&](mori_comm* raw) { return mori_comm_split(raw, color, key, &part); });
  return part == nullptr ? std::nullopt : std::optional(Adopt(part));
}

nb::tuple Shrink(const Comm& comm) {
  std::vector<int32_t> old_ranks(comm.context->size);
  mori_comm* smaller = nullptr;
  comm([&](mori_comm* raw) {
    return mori_comm_shrink(raw, old_ranks.data(), std::ssize(old_ranks), &smaller);
  });
  comm.context->reported = true;
  Comm left = Adopt(smaller);
  old_ranks.resize(left.context->size);
  return nb::make_tuple(std::move(left), old_ranks);
}

Symmetric Adopt(const std::shared_ptr<Context>& context, mori_symmetric* raw) {
  return {"the symmetric memory", context, raw, mori_symmetric_destroy};
}

Symmetric Allocate(const Comm& comm, int64_t bytes) {
  mori_symmetric* memory = nullptr;
  comm([&](mori_comm* raw) { return mori_symmetric_allocate(raw, bytes, &memory); });
  return Adopt(comm.context, memory);
}

Symmetric Register(const Comm& comm, nb::handle object) {
  const Array array("array", object, comm.context->place, Array::kWrite | Array::kNoAutograd);
  mori_symmetric* memory = nullptr;
  comm([&](mori_comm* raw) { return mori_symmetric_register(raw, array.output(), &memory); });
  return Adopt(comm.context, memory);
}

void Free(const Comm& comm, Symmetric& memory) {
  if (memory.Use().use_count() > 2)
    Raise(MORI_ERROR_FAILED_PRECONDITION, "another thread's call is using the symmetric memory");
  auto taken = std::exchange(memory.owned, nullptr);
  try {
    comm([&](mori_comm* raw) {
      const mori_status status = mori_symmetric_free(raw, taken->raw);
      if (status == MORI_OK) taken->raw = nullptr;
      return status;
    });
  } catch (const nb::python_error&) {
    if (taken->raw != nullptr) memory.owned = std::move(taken);
    throw;
  }
}

// Gives the part of `rank`, or this rank's if that is negative. The result has its own clone of the
// handle, so it stays valid after Free().
Memory PartOf(const Symmetric& memory, int32_t rank) {
  mori_symmetric* raw = nullptr;
  Check(mori_symmetric_clone(memory.Use()->raw, &raw));
  Memory part{Adopt(memory.context, raw).owned, {}, memory.context->place};
  Check(rank < 0 ? mori_symmetric_local(raw, &part.buffer)
                 : mori_symmetric_peer(raw, rank, &part.buffer));
  return part;
}

void DefineDevice(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def(nb::new_([](const char* name) {
        mori_device* raw = nullptr;
        Run([&] { return mori_device_open(name, &raw); });
        return InfoOf(raw);
      }))
      .def("is_idle",
           [](const Device& device, uintptr_t stream) {
             int32_t idle = 0;
             Run([&] { return mori_stream_is_idle(device.raw, StreamOf(stream), &idle); });
             return idle != 0;
           })
      .def_prop_ro("name", [](const Device& device) { return device.info.name; })
      .def_prop_ro("model", [](const Device& device) { return device.info.model; })
      .def_prop_ro("memory_bytes", [](const Device& device) { return device.info.memory_bytes; })
      .def_prop_ro("ordinal", [](const Device& device) { return device.info.ordinal; });
}

}  // namespace

void DefineCommunicator(nb::module_& module) {
  DefineDevice(module);
  DefineHandle<Symmetric>(module, "Symmetric").def("part", PartOf);
  auto type = DefineHandle<Comm>(module, "Comm");
  Define<Register>(type, "register");
  type.def_static("from_env", FromEnvironment)
      .def_static("from_id", FromId)
      .def_static("from_all_gather", FromAllGather)
      .def("split", Split)
      .def("shrink", Shrink)
      .def("allocate", Allocate)
      .def("free", Free)
      .def("rank",
           [](const Comm& comm) {
             int32_t rank = 0;
             Check(mori_comm_rank(comm.Use()->raw, &rank));
             return rank;
           })
      .def("size", [](const Comm& comm) { return comm.context->size; })
      .def("reported", [](const Comm& comm) { return comm.context->reported; })
      .def("check", [](const Comm& comm) { comm(mori_comm_check); })
      .def("host_barrier", [](const Comm& comm) { comm(mori_comm_host_barrier); })
      .def("counters",
           [](const Comm& comm, int32_t peer) {
             mori_counters counters{.struct_size = sizeof(counters)};
             comm([&](mori_comm* raw) { return mori_comm_counters(raw, peer, &counters); });
             return TupleOf(counters);
           })
      .def("abort",
           [](const Comm& comm) {
             comm(mori_comm_abort);
             comm.context->reported = true;
           })
      .def("synchronize",
           [](const Comm& comm, uintptr_t stream) {
             comm([&](mori_comm* raw) { return mori_comm_synchronize(raw, StreamOf(stream)); });
           })
      .def("set_timeout", [](const Comm& comm, int64_t timeout_ms) {
        comm([&](mori_comm* raw) { return mori_comm_set_timeout(raw, timeout_ms); });
      });
}

}  // namespace mori::python
