"""The low-latency mode: mori's expert layout, with fixed rows for each expert and two slots."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import mori
from deep_ep import _checks, _streams
from deep_ep._widths import widened
from mori._compat.tensors import contiguous, readable

SCALE_GROUP = 128
SLOTS = 2
_FP8 = "float8_e4m3fn"


class Shape(NamedTuple):
    """The shape of a low-latency call, or the largest shape that a plan has room for."""

    tokens: int
    """The most tokens that each rank may send."""
    hidden: int
    top_k: int
    experts: int

    def holds(self, other: "Shape") -> bool:
        return (
            self.experts == other.experts
            and self.tokens >= other.tokens
            and self.hidden >= other.hidden > 0
            and self.top_k >= other.top_k > 0
        )

    def options(self, ranks: int) -> mori.MoEOptions:
        """Gives a plan's options, with room for both bfloat16 and FP8: a caller may use either."""
        return mori.MoEOptions(
            num_experts=self.experts,
            top_k=self.top_k,
            hidden=self.hidden,
            max_tokens=self.tokens,
            dtype="bfloat16",
            layout="expert",
            expert_capacity=ranks * self.tokens,
            scale_bytes=4 * _groups(self.hidden),
            slots=SLOTS,
            split=True,
            merge_repeats=True,
        )


class Hook:
    """The receive of a send. It runs once, on the send's stream."""

    def __init__(self, receive: Callable[[], object], stream: torch.cuda.Stream | None) -> None:
        self._receive: Callable[[], object] | None = receive
        self._stream = stream

    def __call__(self) -> None:
        receive, self._receive = self._receive, None
        if receive is None:
            return
        if self._stream is None:
            receive()
        else:
            with torch.cuda.stream(self._stream):
                receive()


@dataclasses.dataclass(eq=False)
class _Slot:
    index: int
    unquantized: mori.Received[Tensor]
    quantized: mori.Received[Tensor]
    combine_buffer: Tensor
    address: int = dataclasses.field(init=False)
    """The address of the slot's received rows."""
    last: int = 0
    """The number of the dispatch whose rows are in the views, or zero."""
    handle: "weakref.ref[Handle] | None" = None
    """The handle of dispatch `last`, until its combine. None if the dispatch was captured."""
    holds: int = 0
    """The number of the dispatch whose rows await their combine here, or zero."""
    lent: bool = False
    """Whether peers may still be reading the combine buffer."""
    hook: Hook | None = None
    stream: torch.cuda.Stream | None = None

    def __post_init__(self) -> None:
        self.address = self.unquantized.tokens.data_ptr()

    def awaited(self) -> "Handle | None":
        """The handle with which the caller can still combine the rows that are here."""
        return None if self.handle is None else self.handle()


@dataclasses.dataclass(eq=False)
class Handle:
    """What `low_latency_combine()` needs to know of a dispatch."""

    mode: "LowLatency"
    slot: _Slot
    number: int
    """The number of the dispatch among its plan's, from one."""
    rows_shape: tuple[int, int, int]
    ids_shape: tuple[int, int]
    gpu_ids: "weakref.ref[Tensor] | None" = None
    """On a GPU, the `topk_idx` tensor that was dispatched."""
    host_ids: list[list[int]] | None = None
    """The ids that were dispatched. None on a GPU, where comparing them would take kernels."""
    route: mori.Route | None = None
    """None until the dispatch has been received."""
    zero_copy_rows: Tensor | None = None
    """Where the caller was told to put the experts' rows."""

    def was_given(self, ids: Tensor) -> bool:
        return self.gpu_ids is not None and self.gpu_ids() is ids


class LowLatency:
    """A plan for the low-latency calls that fit in `capacity`. They go on the current stream."""

    def __init__(self, comm: mori.Communicator, capacity: Shape) -> None:
        self.comm, self.device = comm, torch.device(comm.torch_device)
        self._ranks, self._on_gpu = comm.size, self.device.type == "cuda"
        self.capacity = self.last = capacity
        self.in_graph = self.carried_tokens = False
        plan = capacity.options(comm.size)
        self._moe = moe = mori.MoE(comm, **vars(plan))
        self._dispatches = 0

        # A send must return the views that its receive will fill. They are always the same, so
        # dispatches of nothing can fetch them.
        x = torch.empty((0, plan.hidden), dtype=torch.bfloat16, device=self.device)
        ids = x.new_empty((0, plan.top_k), dtype=torch.int64)
        self._slots = [
            _Slot(
                index,
                moe.dispatch(x, ids, slot=index),
                moe.dispatch(x, ids, quantize=_FP8, column_scales=True, slot=index),
                moe.combine_buffer(like=x, slot=index),
            )
            for index in range(SLOTS)
        ]
        comm.synchronize()

    def settled(self) -> bool:
        """Whether calls can use this plan without asking the other ranks.

        A plan that was made while no rank had tokens may have a guessed shape.
        """
        return self.carried_tokens or self.in_graph or _streams.capturing(self.device)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        shape: Shape,
        totals: Tensor | None,
        *,
        idle: bool,
        fp8: bool,
        round_scale: bool,
        ue8m0: bool,
        split: bool,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, Handle, Hook | None]:
        captured = _streams.capturing(self.device)
        slot = self._enter(self._free_slot(captured))
        rows_shape = shape.experts // self._ranks, self._ranks * shape.tokens, shape.hidden
        gpu_ids = weakref.ref(ids) if self._on_gpu else None
        if idle:
            x = x.new_empty((0, shape.hidden), dtype=torch.bfloat16, device=self.device)
            ids = x.new_empty((0, self.capacity.top_k), dtype=torch.int64)
        tokens, top_k = ids.shape
        handle = Handle(self, slot, self._dispatches + 1, rows_shape, (tokens, top_k), gpu_ids)
        owner = weakref.ref(handle)  # a hook that is never called must not keep the handle alive
        views = slot.quantized if fp8 else slot.unquantized
        rows, counts = _rows_in(views.tokens, rows_shape), views.expert_counts
        scales = None if views.scales is None else _scales_in(views.scales, rows_shape)
        assert counts is not None
        packed = _room_for_exponents(scales) if ue8m0 and scales is not None else None

        def finish(got: mori.Received[Tensor]) -> None:
            slot.lent = False
            if (alive := owner()) is not None:
                alive.route = got.route
            if packed is not None and scales is not None:
                _pack_exponents(scales, packed)
            if totals is not None:
                totals.add_(counts)

        slots = self._slots_of("topk_idx", ids, -1)
        self._moe._handle.call_capacity = rows_shape[1]
        got = (self._moe.dispatch_send if split else self._moe.dispatch)(
            contiguous("x", x),
            slots,
            quantize=_FP8 if fp8 else None,
            power_of_two=fp8 and round_scale,
            column_scales=fp8,
            slot=slot.index,
        )
        if not self._on_gpu:  # the plan has checked that the ids can be read
            handle.host_ids = (slots if top_k == self.capacity.top_k else slots[:, :top_k]).tolist()
        self._dispatches = slot.holds = slot.last = handle.number
        slot.handle = None if captured else owner
        self.in_graph = self.in_graph or captured
        if got is None:
            moe = self._moe
            slot.hook = Hook(lambda: finish(moe.dispatch_receive(slot=slot.index)), slot.stream)
        else:
            finish(got)

        # Callers get tensors of their own for these bytes, since SGLang empties them with set_().
        if scales is None:
            return rows, counts.detach(), handle, slot.hook
        both = rows, (scales if packed is None else packed).detach()
        return both, counts.detach(), handle, slot.hook

    def combine(
        self, rows: Tensor, ids: Tensor, weights: Tensor, handle: Handle, out: Tensor, split: bool
    ) -> Hook | None:
        rows = contiguous("x", rows)
        self._check_ids(ids, handle)
        self._check_rows(rows, handle)
        if handle.rows_shape[1] != self._ranks * self.capacity.tokens:
            rows = rows.view(-1, rows.shape[2])
        weights = self._slots_of("topk_weights", weights, 0)
        slot = self._enter(handle.slot)
        if handle.route is None:
            self.comm.check()
            raise mori.InvalidArgumentError("handle is of a dispatch whose receive has failed")
        if split:
            self._moe.combine_send(rows, handle.route, out=out, weights=weights, slot=slot.index)
            slot.hook = Hook(lambda: self._moe.combine_receive(slot=slot.index), slot.stream)
            slot.lent = True
        else:
            self._moe.combine(rows, handle.route, out=out, weights=weights, slot=slot.index)
        if slot.holds == handle.number:
            slot.holds, slot.handle = 0, None
        self.in_graph = self.in_graph or _streams.capturing(self.device)
        handle.zero_copy_rows = None
        return slot.hook

    def zero_copy_buffer(self, handle: Handle) -> Tensor:
        """Gives the slot's combine buffer, or new memory if peers may still be reading that."""
        self._moe._refuse_child()
        slot = handle.slot
        buffer = _rows_in(slot.combine_buffer, handle.rows_shape)
        if slot.lent:
            buffer = torch.empty_like(buffer)
        handle.zero_copy_rows = buffer
        return buffer.detach()

    def close(self) -> None:
        self._moe.close()

    def _free_slot(self, captured: bool) -> _Slot:
        # The choice must not depend on the number of earlier round trips: ranks may replay
        # different graphs together, whose calls must meet in one slot.
        first, second = self._slots
        older, newer = (first, second) if first.holds <= second.holds else (second, first)
        if captured or older.awaited() is None:
            return older
        if newer.awaited() is None:
            return newer
        raise mori.FailedPreconditionError(
            "two low-latency dispatches await their combines, and a third would overwrite the rows "
            "of the first: combine one, or drop its handle"
        )

    def _slots_of(self, name: str, given: Tensor, unused: int) -> Tensor:
        """Pads ids or weights with `unused`, to a value for each of the plan's top-k slots."""
        if given.shape[1] == self.capacity.top_k:
            return contiguous(name, given)
        return widened(readable(name, given), self.capacity.top_k, unused).contiguous()

    def _check_ids(self, ids: Tensor, handle: Handle) -> None:
        if handle.host_ids is not None:
            ids = contiguous("topk_idx", ids)
            self._moe._handle.check_rows("topk_idx", ids)  # before PyTorch reads them
            differs = ids.tolist() != handle.host_ids
        else:
            other = self._slots[1 - handle.slot.index].awaited()
            differs = other is not None and other.was_given(ids) and not handle.was_given(ids)
        if differs:
            _checks.unsupported(
                "a topk_idx other than the one that was dispatched with this handle",
                "give a slot the weight 0 to drop it",
            )

    def _check_rows(self, rows: Tensor, handle: Handle) -> None:
        """Refuses the views of another dispatch. After a capture, what they hold is unknown."""
        for slot in () if self.in_graph else self._slots:
            if slot.last and slot.last != handle.number and rows.data_ptr() == slot.address:
                raise mori.InvalidArgumentError(
                    "x holds the rows of another dispatch than the handle's: after its combine, a "
                    "dispatch's rows last only until the next one"
                )

    def _enter(self, slot: _Slot) -> _Slot:
        """Readies a slot for a call, by running any receive that is still owed on it."""
        hook, slot.hook = slot.hook, None
        if hook is not None:
            hook()
        if self._on_gpu:
            slot.stream = _streams.follow(slot.stream, self.device)
        return slot


def _groups(hidden: int) -> int:
    return -(-hidden // SCALE_GROUP)


def _rows_in(view: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Makes a new tensor for the start of a plan's array, where a smaller call has its rows."""
    _, rows, hidden = shape
    if view.shape == shape:
        return view.detach()
    return view.as_strided(shape, (rows * hidden, hidden, 1))


def _scales_in(view: Tensor, rows_shape: tuple[int, int, int]) -> Tensor:
    experts, rows, hidden = rows_shape
    shape = experts, rows, _groups(hidden)
    return view if view.shape == shape else view.as_strided(shape, (rows * shape[2], 1, rows))


def _room_for_exponents(scales: Tensor) -> Tensor:
    experts, rows, groups = scales.shape
    return scales.new_empty((experts, groups // 4, rows), dtype=torch.int32).mT


def _pack_exponents(scales: Tensor, packed: Tensor) -> None:
    """Each word gets the biased exponents of four scales, the first in its lowest byte."""
    experts, rows, words = packed.shape
    bits = scales.mT.view(torch.int32).view(experts, words, 4, rows).mT
    # Not with out=: on a GPU, PyTorch then gives zeros for a narrower type.
    packed.mT.unsqueeze(-1).view(torch.uint8).copy_(bits >> 23)
