// SHMEM from the host, on arrays.
#include "bindings/python/native/arrays.h"
#include "bindings/python/native/handles.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/module.h"

namespace mori::python {
namespace {

using Shmem = Handle<mori_shmem>;

// A mori.Place, read for one call. It keeps the symmetric memory alive.
struct Place {
  explicit Place(nb::handle place)
      : memory(nb::cast<const Symmetric&>(place.attr("_handle")).Use()),
        word(mori_word{.place = mori_place{.memory = memory->raw,
                                           .offset = nb::cast<int64_t>(place.attr("_offset"))},
                       .type = nb::cast<mori_word_type>(place.attr("_word"))}) {
    if (const nb::object pin = place.attr("_memory").attr("_pin"); !pin.is_none()) CheckPin(pin);
  }

  std::shared_ptr<Owned<mori_symmetric>> memory;
  mori_word word;
};

// Waits for `stream`, and gives MORI_BLOCKING, to pass in place of a stream.
void* BlockAfter(const Shmem& shmem, uintptr_t stream) {
  if (shmem.context->place.device_type == kDLCPU) return MORI_BLOCKING;
  if (const auto comm = shmem.context->comm.lock())
    shmem([&](mori_shmem*) { return mori_comm_synchronize(comm->raw, StreamOf(stream)); });
  return MORI_BLOCKING;
}

// Nothing keeps an array on the host alive for a stream, so a call with one blocks.
void* StreamFor(const Shmem& shmem, const Array& array, uintptr_t stream) {
  return array.on_host() ? BlockAfter(shmem, stream) : StreamOf(stream);
}

Shmem Create(const Comm& comm) {
  mori_shmem* made = nullptr;
  comm([&](mori_comm* raw) { return mori_shmem_create(raw, &made); });
  return {"the Shmem", comm.context, made, mori_shmem_destroy};
}

void Put(const Shmem& shmem, nb::handle place, nb::handle object, int32_t peer, uintptr_t stream) {
  const Place to(place);
  const Array x("x", object, shmem.context->place, Array::kOrHost);
  void* const on = StreamFor(shmem, x, stream);
  shmem([&](mori_shmem* raw) { return mori_shmem_put(raw, to.word.place, x.input(), peer, on); });
}

void Get(const Shmem& shmem, nb::handle object, nb::handle place, int32_t peer, uintptr_t stream) {
  const Place from(place);
  const Array out("out", object, shmem.context->place, Array::kWrite | Array::kOrHost);
  void* const on = StreamFor(shmem, out, stream);
  shmem([&](mori_shmem* raw) {
    return mori_shmem_get(raw, out.output(), from.word.place, peer, on);
  });
  out.MarkWritten();
}

void PutSignal(const Shmem& shmem, nb::handle place, nb::handle object, nb::handle signal_place,
               uint64_t value, mori_signal_op op, int32_t peer, uintptr_t stream) {
  const Place to(place);
  const Place signal(signal_place);
  const Array x("x", object, shmem.context->place, Array::kOrHost);
  void* const on = StreamFor(shmem, x, stream);
  shmem([&](mori_shmem* raw) {
    return mori_shmem_put_signal(raw, to.word.place, x.input(), signal.word.place, value, op, peer,
                                 on);
  });
}

void PutValue(const Shmem& shmem, nb::handle place, uint64_t value, int32_t peer,
              uintptr_t stream) {
  const Place to(place);
  shmem([&](mori_shmem* raw) {
    return mori_shmem_put_value(raw, to.word, value, peer, StreamOf(stream));
  });
}

uint64_t GetValue(const Shmem& shmem, nb::handle place, int32_t peer, uintptr_t stream) {
  const Place from(place);
  uint64_t value = 0;
  BlockAfter(shmem, stream);
  shmem([&](mori_shmem* raw) { return mori_shmem_get_value(raw, from.word, peer, &value); });
  return value;
}

// An `op` of zero is a compare-and-swap. With `fetch` it blocks, and returns the old bits.
uint64_t Atomic(const Shmem& shmem, mori_atomic_op op, nb::handle place, uint64_t expected,
                uint64_t value, int32_t peer, nb::handle object, bool fetch, uintptr_t stream) {
  const Place at(place);
  const int64_t bytes = at.word.type >= MORI_WORD_INT64 ? 8 : 4;
  const Array out("out", object, shmem.context->place, Array::kWrite | Array::kOptional);
  if (out.given() && out.count() != 1) out.RefuseShape("one element");
  if (out.dtype() != 0 || out.item_bytes() != bytes)
    out.RequireDType({bytes == 8 ? MORI_INT64 : MORI_INT32});
  uint64_t old = 0;
  const mori_buffer fetched = fetch ? mori_buffer{&old, bytes} : out.output();
  void* const on = fetch ? BlockAfter(shmem, stream) : StreamOf(stream);
  shmem([&](mori_shmem* raw) {
    return op == 0 ? mori_shmem_compare_swap(raw, at.word, expected, value, peer, fetched, on)
                   : mori_shmem_atomic(raw, op, at.word, value, peer, fetched, on);
  });
  out.MarkWritten();
  return old;
}

void WaitUntil(const Shmem& shmem, nb::handle place, mori_compare compare, uint64_t value,
               int32_t from, uintptr_t stream) {
  const Place at(place);
  shmem([&](mori_shmem* raw) {
    return mori_shmem_wait_until(raw, at.word, compare, value, from, StreamOf(stream));
  });
}

bool Test(const Shmem& shmem, nb::handle place, mori_compare compare, uint64_t value,
          uintptr_t stream) {
  const Place at(place);
  int32_t holds = 0;
  BlockAfter(shmem, stream);
  shmem([&](mori_shmem* raw) { return mori_shmem_test(raw, at.word, compare, value, &holds); });
  return holds != 0;
}

template <mori_status (*kCall)(mori_shmem*, void*)>
void Order(const Shmem& shmem, uintptr_t stream) {
  shmem([&](mori_shmem* raw) { return kCall(raw, StreamOf(stream)); });
}

nb::bytes ContextOf(const Shmem& shmem, uint32_t version) {
  char context[MORI_SHMEM_CONTEXT_BYTES];
  Check(mori_shmem_get_context(shmem.Use()->raw, version, {context, sizeof(context)}));
  return nb::bytes(context, sizeof(context));
}

nb::bytes PointerOf(nb::handle place, uint32_t version) {
  char pointer[MORI_SYMMETRIC_PTR_BYTES];
  Check(mori_symmetric_get_pointer(Place(place).word.place, version, {pointer, sizeof(pointer)}));
  return nb::bytes(pointer, sizeof(pointer));
}

}  // namespace

void DefineShmem(nb::module_& module) {
  module.def("symmetric_pointer", PointerOf);
  auto type = DefineHandle<Shmem>(module, "Shmem");
  Define<Put>(type, "put");
  Define<Get>(type, "get");
  Define<PutSignal>(type, "put_signal");
  Define<Atomic>(type, "atomic");
  type.def(nb::new_(&Create))
      .def("put_value", PutValue)
      .def("get_value", GetValue)
      .def("wait_until", WaitUntil)
      .def("test", Test)
      .def("fence", Order<mori_shmem_fence>)
      .def("quiet", Order<mori_shmem_quiet>)
      .def("barrier", Order<mori_shmem_barrier>)
      .def("context", ContextOf);
}

}  // namespace mori::python
