"""The normal mode: mori's token layout, in a plan that grows with the calls."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

import mori
from deep_ep import _streams
from deep_ep._widths import Widths, widened

# Smaller plans would only be outgrown sooner.
_FEWEST_TOKENS = 256


class Capacity(NamedTuple):
    """The sizes that a call needs of a plan, or that a plan has. They are equal on all ranks."""

    tokens: int
    rows: int
    row_bytes: int
    scale_bytes: int = 0

    def holds(self, other: "Capacity") -> bool:
        return all(have >= need for have, need in zip(self, other, strict=True))

    def grown(self, need: "Capacity") -> "Capacity":
        tokens, rows, row_bytes, scale_bytes = map(max, self, need)
        return Capacity(
            _rounded_up(tokens), _rounded_up(rows), row_bytes + row_bytes % 2, scale_bytes
        )

    def options(self, num_experts: int, top_k: int) -> mori.MoEOptions:
        return mori.MoEOptions(
            num_experts=num_experts,
            top_k=top_k,
            hidden=self.row_bytes // 2,
            dtype="bfloat16",
            max_tokens=self.tokens,
            max_received=self.rows,
            scale_bytes=self.scale_bytes,
        )


_NO_CAPACITY = Capacity(0, 0, 0)


def _rounded_up(count: int) -> int:
    return 1 << (max(count, _FEWEST_TOKENS) - 1).bit_length()


def first_plan_bytes(row_bytes: int, ranks: int) -> int:
    capacity = _NO_CAPACITY.grown(Capacity(_FEWEST_TOKENS, ranks * _FEWEST_TOKENS, row_bytes))
    return capacity.options(ranks, 1).slot_bytes(ranks)


def row_bytes(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.shape[1] * rows.element_size()


@dataclasses.dataclass(eq=False)
class Handle:
    """What `combine()` needs of a dispatch. Its ids give a new route if the plan is outgrown."""

    mode: "Normal"
    number: int
    """The number of the dispatch, which is the same on all ranks."""
    widths: Widths
    ids: Tensor
    rows: int
    """The number of rows that this rank has received."""
    capacity: Capacity
    """The capacity of the plan that filled `route`."""
    route: mori.Route


class Normal:
    """The calls for one number of experts and one top-k. They go on the current stream."""

    def __init__(self, comm: mori.Communicator, num_experts: int, top_k: int) -> None:
        self.comm, self.num_experts, self.top_k = comm, num_experts, top_k
        self.in_graph = False
        self.widths: Widths | None = None
        """The widths of the last dispatch, once a rank has had tokens."""
        self._dispatches = 0
        self._device = torch.device(comm.torch_device)
        self._capacity = _NO_CAPACITY
        self._moe: mori.MoE | None = None
        # The plans and routes that captured graphs may still use.
        self._in_graphs: set[mori.MoE] = set()
        self._routes_in_graphs: set[mori.Route] = set()

    def dispatch(
        self,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        weights: Tensor | None,
        most_tokens: int,
        rows: list[int],
    ) -> tuple[mori.Received[Tensor], Handle]:
        """Dispatches, and gives views of the plan. `rows` counts what each rank receives."""
        # FP8 comes back as bfloat16.
        widest = max(row_bytes(x), 2 * x.shape[1])
        moe = self._plan(Capacity(most_tokens, max(rows), widest, row_bytes(scales)))
        widths = Widths.of(x, scales, ids.shape[1])
        ids = widened(ids, self.top_k, -1).clone(memory_format=torch.contiguous_format)
        weights = None if weights is None else widened(weights, self.top_k, 0)
        got = moe.dispatch(x.contiguous(), ids, _contiguous(weights), scales=_contiguous(scales))
        self._dispatches += 1
        own = rows[self.comm.rank]
        return got, Handle(self, self._dispatches, widths, ids, own, self._capacity, got.route)

    def replay(self, x: Tensor, scales: Tensor | None, handle: Handle) -> mori.Rows[Tensor]:
        moe = self._plan_for(handle, x, scales)
        return moe.replay(x.contiguous(), handle.route, scales=_contiguous(scales))

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        moe = self._plan_for(handle, rows, None)
        return moe.combine(rows.contiguous(), handle.route)

    def localize(self, got: mori.Received[Tensor], handle: Handle) -> tuple[Tensor, Tensor]:
        """Gives local expert ids and their weights, with -1 and 0 for other ranks' experts."""
        local_experts = self.num_experts // self.comm.size
        used = slice(handle.rows), slice(handle.widths.top_k)
        ids = got.expert_ids[used].to(handle.ids.dtype) - self.comm.rank * local_experts
        here = (ids >= 0) & (ids < local_experts)
        return torch.where(here, ids, -1), torch.where(here, got.weights[used], 0)

    def close(self) -> None:
        for moe in self._moe, *self._in_graphs:
            if moe is not None:
                moe.close()

    def _plan(self, need: Capacity) -> mori.MoE:
        if self._moe is None or not self._capacity.holds(need):
            _streams.refuse_capture(self._device, "it allocates, so make it once before")
            capacity = self._capacity.grown(need)
            options = capacity.options(self.num_experts, self.top_k)
            options.slot_bytes(self.comm.size)  # refuses bad options before the old plan closes
            self.comm.synchronize()
            if self._moe is not None and self._moe not in self._in_graphs:
                self._moe.close()
            self._moe = None
            self._moe, self._capacity = mori.MoE(self.comm, **vars(options)), capacity
        if _streams.capturing(self._device):
            self._in_graphs.add(self._moe)
            self.in_graph = True
        return self._moe

    def _plan_for(self, handle: Handle, rows: Tensor, scales: Tensor | None) -> mori.MoE:
        """Gives a plan with room for `rows`. For a new plan, it renews the handle's route."""
        moe = self._plan(Capacity(0, 0, row_bytes(rows), row_bytes(scales)))
        if handle.capacity is not self._capacity:
            _streams.refuse_capture(
                self._device, "its handle is out of date, so make it once before"
            )
            # The same ids give the same order of rows. The ranks compare the width of their rows,
            # which here encodes the dispatch's number, so they get an error if their handles are of
            # different dispatches.
            width = 1 + handle.number % self._capacity.row_bytes
            blanks = handle.ids.new_zeros((handle.ids.shape[0], width), dtype=torch.uint8)
            handle.route, handle.capacity = moe.dispatch(blanks, handle.ids).route, self._capacity
        if _streams.capturing(self._device):
            self._routes_in_graphs.add(handle.route)
        return moe


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
