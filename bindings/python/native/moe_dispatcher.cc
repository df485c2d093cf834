// A dispatch's route and results. Decoding waits for this host code, so a dispatch of a kind that
// has been seen before runs no Python, unless it makes a copy.
#include <map>

#include "bindings/python/native/kept_views.h"
#include "bindings/python/native/methods.h"
#include "bindings/python/native/moe.h"
#include "bindings/python/native/moe_routes.h"
#include "bindings/python/native/slotted_class.h"

namespace mori::python {
namespace {

// Compares two dtypes by value only if they are of one library, since others cannot be compared.
bool Same(nb::handle a, nb::handle b) { return a.is(b) || (a.type().is(b.type()) && a.equal(b)); }

struct RowKind {
  explicit RowKind(const Array& rows) {
    if (!rows.given()) return;
    of_numpy = rows.of_numpy();
    code = rows.dtype();
    // PyTorch exports uint1 to uint7 as uint8.
    if (code == 0 || code == MORI_UINT8) dtype = rows.dtype_object();
    width = rows.shape().size() == 2 ? rows.shape()[1] : 0;
  }

  bool operator==(const RowKind& other) const {
    return width == other.width && of_numpy == other.of_numpy && code == other.code &&
           Same(dtype, other.dtype);
  }

  bool of_numpy = false;
  mori_dtype code = 0;
  nb::object dtype = nb::none();  // set only where `code` does not identify the type
  int64_t width = 0;
};

// The arguments of a dispatch that decide the shapes and dtypes of its outputs.
struct Kind {
  bool operator==(const Kind& other) const {
    return slot == other.slot && by_column == other.by_column && tokens == other.tokens &&
           scales == other.scales && Same(quantize, other.quantize);
  }

  int32_t slot;
  bool by_column;
  RowKind tokens;
  RowKind scales;
  nb::object quantize;
};

// A mori._moe_received.DispatchOutputs, with the attributes that every call reads.
struct DispatchOutputs {
  DispatchOutputs(Kind its_kind, nb::object made)
      : kind(std::move(its_kind)),
        object(std::move(made)),
        views(object.attr("views")),
        kept(nb::cast<const KeptViews&>(object.attr("kept"))),
        quantize(nb::cast<mori_dtype>(object.attr("quantize"))) {}

  void RenewViewsIfChanged() const {
    if (!kept.Intact()) CallPython(object.attr("renew_views"), nb::tuple());
  }

  Kind kind;
  nb::object object;
  nb::list views;
  const KeptViews& kept;
  mori_dtype quantize;
  std::map<uintptr_t, std::shared_ptr<SpareRoutes>> spares;  // by stream
};

nb::object ClassNamed(const char* name) {
  return nb::module_::import_("mori._moe_received").attr(name);
}

SlottedClass Dataclass(const char* name) {
  const nb::object type = ClassNamed(name);
  return {type, type.attr("__match_args__")};
}

class Dispatcher {
 public:
  // `make_outputs` must not refer to the owner of the Dispatcher: the garbage collector cannot see
  // that reference, and so could never free the cycle.
  Dispatcher(const Moe& moe, nb::object make_outputs)
      : moe_(moe), make_outputs_(std::move(make_outputs)) {}

  // Dispatches, or replays `old_route`, and gives a Received or a Rows. If `copy` is None it only
  // sends, and gives the DispatchOutputs and the route.
  static nb::object Call(Dispatcher& self, int32_t slot, nb::handle token_array, nb::handle ids,
                         nb::handle weights, nb::handle scale_array, nb::handle quantize,
                         uint32_t flags, const Memory* placement, nb::handle load,
                         nb::handle old_route, nb::handle copy, uintptr_t stream) {
    const DLDevice place = self.moe_.context->place;
    const Array tokens("tokens", token_array, place);
    RequireRows(tokens);
    const Array scales("scales", scale_array, place, Array::kOptional);
    const std::shared_ptr<DispatchOutputs> outputs =
        self.OutputsFor(slot, tokens, scales, quantize, flags);

    int32_t capturing = 0;
    Check(mori_stream_is_capturing(self.moe_.context->device, StreamOf(stream), &capturing));
    const bool replay = (flags & MORI_DISPATCH_REPLAY) != 0;
    const int64_t count = tokens.shape()[0];
    const Route route = replay ? self.OldRoute(old_route, count)
                               : self.NewRoute(*outputs, count, stream, capturing != 0);
    const nb::object copied =
        copy.ptr() == Py_True ? CallPython(outputs->object.attr("allocate"), nb::make_tuple(replay))
                              : nb::none();
    Dispatch(self.moe_, {.slot = slot,
                         .tokens = tokens,
                         .ids = ids,
                         .weights = weights,
                         .scales = scales,
                         .route = route.buffer,
                         .placement = placement,
                         .load = load,
                         .quantize = outputs->quantize,
                         .flags = flags,
                         .copy = copied,
                         .only_send = copy.is_none(),
                         .stream = stream});
    MoeSlot& state = self.moe_.slots[slot];
    state.last_route = route.dispatched ? route.buffer.data : nullptr;
    state.captured = state.captured || capturing != 0;
    // The views are renewed after the launch, so that the kernel does not wait for that.
    outputs->RenewViewsIfChanged();
    if (copy.is_none()) return nb::make_tuple(outputs->object, route.object);

    const nb::object presented =
        copied.is_none() ? nb::object()
                         : CallPython(outputs->object.attr("present"), nb::make_tuple(copied));
    PyObject* const arrays = presented.is_valid() ? presented.ptr() : outputs->views.ptr();
    return (replay ? self.rows_ : self.received_).Make([&](size_t i) -> nb::handle {
      return i < std::size(kReceivedArrays) ? PyList_GetItem(arrays, static_cast<Py_ssize_t>(i))
                                            : route.object.ptr();
    });
  }

  // Dropping a view can let other threads in, so the list is emptied first.
  void Clear() { const auto dropped = std::exchange(known_outputs_, {}); }

 private:
  static constexpr int64_t kMostKindsPerSlot = 16;

  struct Route {
    nb::object object;
    mori_buffer buffer;
    bool dispatched = true;  // false for one that the caller has made
  };

  std::shared_ptr<DispatchOutputs> OutputsFor(int32_t slot, const Array& tokens,
                                              const Array& scales, nb::handle quantize,
                                              uint32_t flags) {
    const bool by_column = (flags & MORI_DISPATCH_COLUMN_SCALES) != 0;
    Kind kind{slot, by_column, RowKind(tokens), RowKind(scales), nb::borrow(quantize)};
    for (const std::shared_ptr<DispatchOutputs>& outputs : known_outputs_) {
      if (outputs->kind == kind) return outputs;
    }
    nb::object made = CallPython(
        make_outputs_, nb::make_tuple(slot, tokens.object(), scales.object(), quantize, by_column));
    // Dropping a view can let other threads in, so the oldest entry is destroyed only after the
    // list has been updated.
    std::shared_ptr<DispatchOutputs> oldest;
    if (std::ssize(known_outputs_) >= kMostKindsPerSlot * moe_.options.slots) {
      oldest = std::move(known_outputs_.front());
      known_outputs_.erase(known_outputs_.begin());
    }
    return known_outputs_.emplace_back(
        std::make_shared<DispatchOutputs>(std::move(kind), std::move(made)));
  }

  Route OldRoute(nb::handle route, int64_t count) const {
    const nb::object routed = route.attr("num_tokens");
    if (routed.not_equal(nb::int_(count))) {
      Refuse("tokens has " + std::to_string(count) + " rows, but the route is for " +
             nb::str(routed).c_str());
    }
    const nb::object array = route.attr("_array");
    return {nb::borrow(route), Array("route", array, moe_.context->place).output(),
            !route.attr("_loan").is_none()};
  }

  Route NewRoute(DispatchOutputs& outputs, int64_t count, uintptr_t stream, bool capturing) const {
    // A graph keeps using a route's memory, so during a capture that comes from PyTorch's
    // allocator, and is not reused for later routes.
    std::shared_ptr<SpareRoutes> spares;
    if (!capturing) {
      std::shared_ptr<SpareRoutes>& kept = outputs.spares[stream];
      if (kept == nullptr) kept = std::make_shared<SpareRoutes>();
      spares = kept;
    }
    RouteMemory memory;
    if (spares == nullptr || spares->empty()) {
      memory.array = CallPython(outputs.object.attr("allocate_route"), nb::tuple());
      memory.buffer = Array("route", memory.array, moe_.context->place, Array::kWrite).output();
    } else {
      memory = std::move(spares->back());
      spares->pop_back();
    }
    const mori_buffer buffer = memory.buffer;
    const nb::handle array = memory.array;
    const nb::int_ tokens(count);
    const nb::capsule loan = RouteLoan::Make(std::move(memory), std::move(spares));
    const nb::handle fields[] = {array, tokens, loan};
    return {route_.Make([&](size_t i) { return fields[i]; }), buffer};
  }

  const Moe& moe_;
  nb::object make_outputs_;
  SlottedClass rows_ = Dataclass("Rows");
  SlottedClass received_ = Dataclass("Received");
  SlottedClass route_{ClassNamed("Route"), nb::make_tuple("_array", "num_tokens", "_loan")};
  std::vector<std::shared_ptr<DispatchOutputs>> known_outputs_;
};

}  // namespace

void DefineDispatcher(nb::module_& module) {
  module.def("keep_route", RouteLoan::Keep);
  nb::class_<Dispatcher> type(module, "Dispatcher");
  type.def(nb::init<const Moe&, nb::object>(), nb::keep_alive<1, 2>())
      .def("clear", &Dispatcher::Clear);
  Define<Dispatcher::Call>(type, "dispatch");
}

}  // namespace mori::python
