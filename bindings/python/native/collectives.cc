// All-reduce and the other collectives, on arrays.
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/python/native/arrays.h"
#include "bindings/python/native/handles.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

using Collectives = Handle<mori_collectives>;
using Numbers = std::vector<int64_t>;

struct Operands {
  Operands(const Collectives& own, nb::handle input, nb::handle output)
      : x("x", input, own.context->place),
        out(input.is(output) ? "x" : "out", output, own.context->place, Array::kWrite) {
    out.RequireDTypeOf(x);
  }

  void RequireReducible() const {
    x.RequireDType(
        {MORI_FLOAT32, MORI_BFLOAT16, MORI_FLOAT16, MORI_FLOAT64, MORI_INT32, MORI_INT64});
  }

  const Array x;
  const Array out;
};

// Whether `whole` is `ranks` of `part`: stacked, joined along the first axis, or with either flat.
bool IsMadeOf(const Array& whole, const Array& part, int64_t ranks) {
  if (whole.count() != part.count() * ranks) return false;
  const Shape outer = whole.shape();
  const Shape inner = part.shape();
  if (outer.size() <= 1 || inner.size() <= 1) return true;
  return std::ranges::equal(outer.subspan(1), inner) ||
         std::ranges::equal(outer.subspan(1), inner.subspan(1));
}

Collectives Create(const Comm& comm, int64_t blocks, int64_t workspace_bytes) {
  const mori_collectives_options options{
      .struct_size = sizeof(options), .blocks = blocks, .workspace_bytes = workspace_bytes};
  mori_collectives* made = nullptr;
  comm([&](mori_comm* raw) { return mori_collectives_create(raw, &options, &made); });
  return {"the communicator or its Collectives", comm.context, made, mori_collectives_destroy};
}

void AllReduce(const Collectives& own, nb::handle x, nb::handle out, mori_reduce_op op,
               mori_algorithm algorithm, uintptr_t stream) {
  const Operands a(own, x, out);
  a.RequireReducible();
  a.out.RequireShape(a.x.shape());
  own([&](mori_collectives* raw) {
    return mori_all_reduce(raw, a.x.input(), a.out.output(), a.x.dtype(), op, algorithm,
                           StreamOf(stream));
  });
  a.out.MarkWritten();
}

void ReduceScatter(const Collectives& own, nb::handle x, nb::handle out, mori_reduce_op op,
                   uintptr_t stream) {
  const Operands a(own, x, out);
  a.RequireReducible();
  if (const int ranks = own.context->size; !IsMadeOf(a.x, a.out, ranks)) {
    a.out.RefuseShape("that of one of " + std::to_string(ranks) + " equal parts of " +
                      Describe(a.x.shape()));
  }
  own([&](mori_collectives* raw) {
    return mori_reduce_scatter(raw, a.x.input(), a.out.output(), a.x.dtype(), op, StreamOf(stream));
  });
  a.out.MarkWritten();
}

void AllGather(const Collectives& own, nb::handle x, nb::handle out, uintptr_t stream) {
  const Operands a(own, x, out);
  if (const int ranks = own.context->size; !IsMadeOf(a.out, a.x, ranks))
    a.out.RefuseShape("that of " + std::to_string(ranks) + " times " + Describe(a.x.shape()));
  own([&](mori_collectives* raw) {
    return mori_all_gather(raw, a.x.input(), a.out.output(), a.x.dtype_or_bytes(),
                           StreamOf(stream));
  });
  a.out.MarkWritten();
}

void Broadcast(const Collectives& own, nb::handle object, int32_t root, bool is_root,
               uintptr_t stream) {
  const Array x("x", object, own.context->place, Array::kWrite);
  own([&](mori_collectives* raw) {
    return mori_broadcast(raw, x.output(), x.dtype_or_bytes(), root, StreamOf(stream));
  });
  if (!is_root) x.MarkWritten();
}

void AllToAll(const Collectives& own, nb::handle x, nb::handle out, uintptr_t stream) {
  const Operands a(own, x, out);
  if (const int ranks = own.context->size; a.x.shape().empty() || a.x.shape()[0] % ranks != 0)
    a.x.RefuseShape("a first axis that divides among " + std::to_string(ranks) + " ranks");
  a.out.RequireShape(a.x.shape());
  own([&](mori_collectives* raw) {
    return mori_all_to_all(raw, a.x.input(), a.out.output(), a.x.dtype_or_bytes(),
                           StreamOf(stream));
  });
  a.out.MarkWritten();
}

mori_portions PortionsOf(const Numbers& counts, const Numbers& offsets) {
  return mori_portions{
      .counts = counts.data(), .offsets = offsets.data(), .length = std::ssize(counts)};
}

// The caller has checked that counts and offsets, which are in rows, lie within the arrays.
void AllToAllV(const Collectives& own, nb::handle x, Numbers sent, Numbers sent_at, nb::handle out,
               Numbers received, Numbers received_at, uintptr_t stream) {
  const Operands a(own, x, out);
  Numbers rows(a.x.shape().begin(), a.x.shape().end());
  rows.at(0) = -1;
  a.out.RequireShape(rows);
  int64_t each = a.x.dtype() == 0 ? a.x.item_bytes() : 1;
  for (size_t axis = 1; axis < rows.size(); ++axis) each *= rows[axis];
  for (Numbers* numbers : {&sent, &sent_at, &received, &received_at}) {
    for (int64_t& number : *numbers) number *= each;
  }
  own([&](mori_collectives* raw) {
    return mori_all_to_all_v(raw, a.x.input(), PortionsOf(sent, sent_at), a.out.output(),
                             PortionsOf(received, received_at), a.x.dtype_or_bytes(),
                             StreamOf(stream));
  });
  a.out.MarkWritten();
}

}  // namespace

void DefineCollectives(nb::module_& module) {
  auto type = DefineHandle<Collectives>(module, "Collectives");
  Define<AllReduce>(type, "all_reduce");
  Define<ReduceScatter>(type, "reduce_scatter");
  Define<AllGather>(type, "all_gather");
  Define<Broadcast>(type, "broadcast");
  Define<AllToAll>(type, "all_to_all");
  Define<AllToAllV>(type, "all_to_all_v");
  type.def(nb::new_(&Create))
      .def("barrier",
           [](const Collectives& own, uintptr_t stream) {
             own([&](mori_collectives* raw) { return mori_barrier(raw, StreamOf(stream)); });
           })
      .def("options",
           [](const Collectives& own) {
             mori_collectives_options options{.struct_size = sizeof(options)};
             Check(mori_collectives_get_options(own.Use()->raw, &options));
             return nb::make_tuple(options.blocks, options.workspace_bytes);
           })
      .def("algorithm_for", [](const Collectives& own, int64_t bytes) {
        mori_algorithm algorithm = 0;
        Check(mori_collectives_algorithm_for(own.Use()->raw, bytes, &algorithm));
        return algorithm;
      });
}

}  // namespace mori::python
