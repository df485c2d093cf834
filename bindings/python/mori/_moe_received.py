"""What a dispatch gives, and the shapes of its arrays.

native/moe_dispatcher.cc fills the slots of `Route`, `Rows` and `Received` without their `__init__`.
"""

import dataclasses
from typing import Any, Generic, NamedTuple

from mori import _core
from mori._arguments import DType, dtype_code
from mori._arrays import A, adopt
from mori._errors import InvalidArgumentError
from mori._moe_options import LAYOUTS

_SCALE_GROUP = 128

# A slot's version counters, as in native/moe_slot.h: that of each array of `Received`, and that of
# the combine buffer. Arrays that experts may write to have their own, so that autograd does not
# take a write to one for a write to the others.
_COUNTERS = 0, 1, 3, 3, 3, 3, 2, 3, 3
_COMBINE_COUNTER = 4


class Route:
    """Where a dispatch sent this rank's tokens: all that combine and a replay need.

    Any number of routes can be alive, and each can be used more than once. `num_tokens` is the
    number of tokens that were sent.
    """

    __slots__ = ("_array", "_loan", "num_tokens")

    def __init__(self, array: Any, num_tokens: int) -> None:
        self._array, self.num_tokens = array, num_tokens
        self._loan: object = None  # see native/moe_routes.h

    @property
    def array(self) -> Any:
        """The device memory of the route, as an array. Its contents are private to mori."""
        if self._loan is not None:
            _core.keep_route(self._loan)  # the array may outlive the route
        return self._array

    def __reduce__(self) -> tuple[Any, ...]:
        return Route, (self.array, self.num_tokens)


@dataclasses.dataclass(eq=False, slots=True)
class Rows(Generic[A]):
    """The rows that a rank has received, from a replay. Arrays have room for `moe.capacity` rows.

    With an `expert_capacity`, the rows have two axes: `[local_experts, expert_capacity]`. Without
    `copy=True` the arrays are views of the plan, and are valid until the stream reaches the slot's
    next dispatch.
    """

    tokens: A
    scales: A | None
    """The scales of each row, or None if the call had no scales."""
    count: A
    """One int32: where the rows end."""
    expert_counts: A | None
    """In the expert layout, each local expert's number of rows, without padding."""
    expert_offsets: A | None
    """In the expert layout, each local expert's first row, and then `count`."""


@dataclasses.dataclass(eq=False, slots=True)
class Received(Rows[A]):
    """The result of a dispatch: rows with their ids, weights and sources, and the route back."""

    expert_ids: A
    """Global ids: `top_k` for each row, or one in the expert layout. -1 where there is none."""
    weights: A
    """The routing weights, shaped like `expert_ids`."""
    source_ranks: A
    """The rank that each row came from."""
    source_indices: A
    """The index of each row's token on its source rank."""
    route: Route
    """Where this rank's own tokens went, for the combine."""


ROW_ARRAYS = len(dataclasses.fields(Rows))


class Field(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    by_column: bool = False


def fitting_bytes(name: str, width: int, dtype: Any, memory: _core.Memory, rows: int) -> int:
    if (needed := int(width * dtype.itemsize)) > (room := memory.nbytes // rows):
        raise InvalidArgumentError(
            f"a row of {name} has {needed} bytes, in {width} elements of {dtype}, "
            f"but the plan has room for {room}"
        )
    return needed


def rows_shape(plan: _core.MoEOptions) -> tuple[int, ...]:
    if plan.expert_capacity:
        return plan.local_experts, plan.expert_capacity
    return (plan.max_received,)


def route_words(handle: _core.MoE) -> int:
    return -(-handle.route_bytes(handle.options().max_tokens) // 8)


class CombineBuffer:
    """A slot's room for expert output, with the dtype and width of `like`."""

    def __init__(self, handle: _core.MoE, slot: int, like: Any) -> None:
        self._library, like = adopt("like", like)
        plan, memory = handle.options(), handle.combine_buffer(slot)
        fitting_bytes("like", like.shape[1], like.dtype, memory, plan.max_received)
        whole = self._library.view(memory, like.dtype, (*rows_shape(plan), like.shape[1]))
        self._original = self._library.counted(whole, handle.counters(slot), _COMBINE_COUNTER)
        self._kept = _core.KeptViews()
        self._renew()

    def view(self) -> Any:
        """Gives the same array object each time, until a caller has changed its form in place."""
        if not self._kept.intact():
            self._renew()
        return self._view

    def _renew(self) -> None:
        [self._view] = self._library.aliases([self._original])
        self._kept.keep([self._view])


class DispatchOutputs:
    """The arrays that one kind of dispatch fills on one slot, in the order of `Received`."""

    __slots__ = (
        "_fields",
        "_library",
        "_originals",
        "_route_words",
        "kept",
        "quantize",
        "views",
    )

    def __init__(
        self,
        handle: _core.MoE,
        slot: int,
        tokens: Any,
        sent_scales: Any,
        quantize_to: DType | None,
        by_column: bool,
    ) -> None:
        library, tokens = adopt("tokens", tokens)
        scales = None
        if sent_scales is not None:
            own, sent_scales = adopt("scales", sent_scales)
            if own is not library:
                raise InvalidArgumentError("scales and tokens must both be of NumPy, or of PyTorch")
            handle.check_rows("scales", sent_scales)
            scales = sent_scales.dtype, sent_scales.shape[1]
        plan, memory = handle.options(), handle.received(slot)
        quantize = 0 if quantize_to is None else dtype_code("quantize", quantize_to)
        rows = rows_shape(plan)
        dtype, width = tokens.dtype, tokens.shape[1]
        if quantize:
            dtype = library.dtype(_core.dtype_name(quantize))
            scales = library.float32, -(-width // _SCALE_GROUP)
        fitting_bytes("tokens", width, dtype, memory[0], plan.max_received)
        scale_field = None
        if scales is not None:
            name = "the scales that quantizing makes" if quantize else "scales"
            size = fitting_bytes(name, scales[1], scales[0], memory[1], plan.max_received)
            if not by_column:
                scale_field = Field(scales[0], (*rows, scales[1]))
            else:
                word = scales[0] if scales[0].itemsize == 4 else library.int32
                scale_field = Field(word, (*rows[:-1], size // 4, rows[-1]), True)
        by_expert = plan.layout == LAYOUTS["expert"]
        labels = rows if by_expert else (*rows, plan.top_k)
        self._fields = [
            Field(dtype, (*rows, width)),
            scale_field,
            Field(library.int32, (1,)),
            Field(library.int32, (plan.local_experts,)) if by_expert else None,
            Field(library.int32, (plan.local_experts + 1,)) if by_expert else None,
            Field(library.int32, labels),
            Field(library.float32, labels),
            Field(library.int32, rows),
            Field(library.int32, rows),
        ]
        self._library, self.quantize = library, quantize
        views = [
            field and library.view(part, field.dtype, field.shape)
            for field, part in zip(self._fields, memory, strict=True)
        ]
        counters = handle.counters(slot)
        # Callers get only aliases of these views, so nobody changes them in place.
        self._originals = [
            None if view is None else library.counted(view, counters, index)
            for view, index in zip(self.present(views), _COUNTERS, strict=True)
        ]
        self._route_words = route_words(handle)
        # The native dispatcher refers to `views` and `kept`, so they are updated, and never
        # replaced.
        self.views: list[Any] = []
        self.kept = _core.KeptViews()
        self.renew_views()

    def renew_views(self) -> None:
        """Makes new view objects, after a caller or autograd has changed one of them in place."""
        self.views[:] = self._library.aliases(self._originals)
        self.kept.keep(self.views)

    def allocate_route(self) -> Any:
        return self._library.empty(self._originals[0], (self._route_words,), self._library.int64)

    def allocate(self, replay: bool) -> list[Any]:
        """Allocates the arrays for a call with `copy=True`."""
        return [
            field and self._library.empty(self._originals[0], field.shape, field.dtype)
            for field in self._fields[: ROW_ARRAYS if replay else None]
        ]

    def present(self, arrays: list[Any]) -> list[Any]:
        """Transposes column-major scales, so that callers always index scales by row first."""
        return [
            array.swapaxes(-1, -2) if field and field.by_column else array
            for field, array in zip(self._fields, arrays, strict=False)
        ]
