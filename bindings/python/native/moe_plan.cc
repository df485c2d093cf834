// A MoE plan's set-up and memory.
#include <nanobind/stl/vector.h>

#include "bindings/python/native/memory.h"
#include "bindings/python/native/module.h"
#include "bindings/python/native/moe.h"

namespace mori::python {
namespace {

void DefineOptions(nb::module_& module) {
  nb::class_<mori_moe_options>(module, "MoEOptions")
      .def("__init__",
           [](mori_moe_options* options) { *options = {.struct_size = sizeof(*options)}; })
      .def_rw("num_experts", &mori_moe_options::num_experts)
      .def_rw("top_k", &mori_moe_options::top_k)
      .def_rw("max_tokens", &mori_moe_options::max_tokens)
      .def_rw("hidden", &mori_moe_options::hidden)
      .def_rw("dtype", &mori_moe_options::dtype)
      .def_rw("combine_dtype", &mori_moe_options::combine_dtype)
      .def_rw("scale_bytes", &mori_moe_options::scale_bytes)
      .def_rw("slots", &mori_moe_options::slots)
      .def_rw("blocks", &mori_moe_options::blocks)
      .def_rw("layout", &mori_moe_options::layout)
      .def_rw("local_experts", &mori_moe_options::local_experts)
      .def_rw("max_received", &mori_moe_options::max_received)
      .def_rw("alignment", &mori_moe_options::alignment)
      .def_rw("expert_capacity", &mori_moe_options::expert_capacity)
      .def_rw("flags", &mori_moe_options::flags)
      .def("slot_bytes", [](const mori_moe_options& options, int32_t ranks, int32_t per_node) {
        int64_t bytes = 0;
        Check(mori_moe_slot_bytes_on_nodes(&options, ranks, per_node, &bytes));
        return bytes;
      });
}

Moe Create(const Comm& comm, const mori_moe_options& options) {
  mori_moe* made = nullptr;
  comm([&](mori_comm* raw) { return mori_moe_create(raw, &options, &made); });
  Moe moe("the MoE plan", comm.context, made, mori_moe_destroy);
  Check(mori_moe_get_options(made, &moe.options));
  for (int32_t i = 0; i < moe.options.slots; ++i) {
    MoeSlot& slot = moe.slots.emplace_back();
    mori_moe_received received{.struct_size = sizeof(received)};
    Check(mori_moe_get_received(made, i, &received));
    Check(mori_moe_combine_buffer(made, i, &slot.combine_buffer));
    slot.tokens = received.tokens;
  }
  return moe;
}

std::vector<Memory> ReceivedMemory(const Moe& moe, int32_t slot) {
  mori_moe_received received{.struct_size = sizeof(received)};
  Check(mori_moe_get_received(moe.Use()->raw, slot, &received));
  std::vector<Memory> arrays;
  for (const auto array : kReceivedArrays)
    arrays.push_back({moe.owned, received.*array, moe.context->place});
  return arrays;
}

Memory CombineMemory(const Moe& moe, int32_t slot) {
  Memory memory{moe.Use(), {}, moe.context->place};
  Check(mori_moe_combine_buffer(moe.owned->raw, slot, &memory.buffer));
  return memory;
}

Memory AllocatePlacement(const Moe& moe) {
  mori_device* const device = moe.context->device;
  mori_buffer buffer{};
  Check(mori_moe_placement_bytes(moe.Use()->raw, &buffer.bytes));
  Run([&] { return mori_allocate(device, buffer.bytes, &buffer.data); });
  const auto release = [device](void* data) {
    const Unlocked unlocked;
    mori_free(device, data);
  };
  return {{buffer.data, release}, buffer, moe.context->place};
}

void WritePlacement(const Moe& moe, const std::vector<int32_t>& experts, const Memory& placement,
                    uintptr_t stream) {
  moe([&](mori_moe* raw) {
    return mori_moe_write_placement(raw, experts.data(), std::ssize(experts), placement.buffer,
                                    StreamOf(stream));
  });
}

}  // namespace

void DefineMoe(nb::module_& module) {
  DefineOptions(module);
  auto type = DefineHandle<Moe>(module, "MoE");
  DefineMoeCalls(type);
  DefineDispatcher(module);
  type.def(nb::new_(&Create))
      .def("options", [](const Moe& moe) { return moe.options; })
      .def_rw("call_capacity", &Moe::call_capacity)
      .def("received", ReceivedMemory)
      .def("combine_buffer", CombineMemory)
      .def("counters", [](const Moe& moe, int32_t slot) { return moe.slots.at(slot).counters; })
      .def("allocate_placement", AllocatePlacement)
      .def("write_placement", WritePlacement)
      .def("route_bytes",
           [](const Moe& moe, int64_t tokens) {
             int64_t bytes = 0;
             Check(mori_moe_route_bytes(moe.Use()->raw, tokens, &bytes));
             return bytes;
           })
      .def("experts_of", [](const Moe& moe, int32_t rank) {
        int32_t begin = 0;
        int32_t end = 0;
        Check(mori_moe_experts_of(moe.Use()->raw, rank, &begin, &end));
        return nb::make_tuple(begin, end);
      });
}

}  // namespace mori::python
