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


class Room(NamedTuple):
    """What a call needs of a plan, or what one has. It is the same on all ranks."""

    tokens: int
    rows: int
    row_bytes: int
    scale_bytes: int = 0

    def holds(self, other: "Room") -> bool:
        return all(have >= need for have, need in zip(self, other, strict=True))

    def grown(self, need: "Room") -> "Room":
        tokens, rows, row_bytes, scale_bytes = map(max, self, need)
        return Room(_roomy(tokens), _roomy(rows), row_bytes + row_bytes % 2, scale_bytes)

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


_NO_ROOM = Room(0, 0, 0)


def _roomy(count: int) -> int:
    return 1 << (max(count, _FEWEST_TOKENS) - 1).bit_length()


def first_plan_bytes(row_bytes: int, ranks: int) -> int:
    room = _NO_ROOM.grown(Room(_FEWEST_TOKENS, ranks * _FEWEST_TOKENS, row_bytes))
    return room.options(ranks, 1).slot_bytes(ranks)


def row_bytes(rows: Tensor | None) -> int:
    return 0 if rows is None else rows.shape[1] * rows.element_size()


@dataclasses.dataclass(eq=False)
class Handle:
    """A dispatch's way back. It has the ids too, since a route ends with its outgrown plan."""

    mode: "Normal"
    number: int
    """Of the dispatch, which is the same on all ranks."""
    widths: Widths
    ids: Tensor
    rows: int
    """That this rank has received."""
    room: Room
    """Of the plan that filled `route`."""
    route: mori.Route


class Normal:
    """The calls for one number of experts and one top-k. They go on the current stream."""

    def __init__(self, comm: mori.Communicator, num_experts: int, top_k: int) -> None:
        self.comm, self.num_experts, self.top_k = comm, num_experts, top_k
        self.in_graph = False
        self.widths: Widths | None = None
        """Of the last dispatch, once a rank has had tokens."""
        self._dispatches = 0
        self._device = torch.device(comm.torch_device)
        self._room = _NO_ROOM
        self._moe: mori.MoE | None = None
        # What graphs may still use.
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
        """`rows` are those of each rank. The result has views of the plan."""
        # FP8 comes back as bfloat16.
        widest = max(row_bytes(x), 2 * x.shape[1])
        moe = self._plan(Room(most_tokens, max(rows), widest, row_bytes(scales)))
        widths = Widths.of(x, scales, ids.shape[1])
        ids = widened(ids, self.top_k, -1).clone(memory_format=torch.contiguous_format)
        weights = None if weights is None else widened(weights, self.top_k, 0)
        got = moe.dispatch(x.contiguous(), ids, _contiguous(weights), scales=_contiguous(scales))
        self._dispatches += 1
        own = rows[self.comm.rank]
        return got, Handle(self, self._dispatches, widths, ids, own, self._room, got.route)

    def replay(self, x: Tensor, scales: Tensor | None, handle: Handle) -> mori.Rows[Tensor]:
        moe = self._plan_for(handle, x, scales)
        return moe.replay(x.contiguous(), handle.route, scales=_contiguous(scales))

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        moe = self._plan_for(handle, rows, None)
        return moe.combine(rows.contiguous(), handle.route)

    def localize(self, got: mori.Received[Tensor], handle: Handle) -> tuple[Tensor, Tensor]:
        """Ids that count from this rank's first expert, and weights; -1 and 0 for other experts."""
        local_experts = self.num_experts // self.comm.size
        used = slice(handle.rows), slice(handle.widths.top_k)
        ids = got.expert_ids[used].to(handle.ids.dtype) - self.comm.rank * local_experts
        here = (ids >= 0) & (ids < local_experts)
        return torch.where(here, ids, -1), torch.where(here, got.weights[used], 0)

    def close(self) -> None:
        for moe in self._moe, *self._in_graphs:
            if moe is not None:
                moe.close()

    def _plan(self, need: Room) -> mori.MoE:
        if self._moe is None or not self._room.holds(need):
            _streams.refuse_capture(self._device, "it allocates, so make it once before")
            room = self._room.grown(need)
            options = room.options(self.num_experts, self.top_k)
            options.slot_bytes(self.comm.size)  # which refuses bad ones while the old plan stands
            self.comm.synchronize()
            if self._moe is not None and self._moe not in self._in_graphs:
                self._moe.close()
            self._moe = None
            self._moe, self._room = mori.MoE(self.comm, **vars(options)), room
        if _streams.capturing(self._device):
            self._in_graphs.add(self._moe)
            self.in_graph = True
        return self._moe

    def _plan_for(self, handle: Handle, rows: Tensor, scales: Tensor | None) -> mori.MoE:
        """A plan that takes those rows, and to which the handle's route then belongs."""
        moe = self._plan(Room(0, 0, row_bytes(rows), row_bytes(scales)))
        if handle.room is not self._room:
            _streams.refuse_capture(
                self._device, "its handle is out of date, so make it once before"
            )
            # The same ids give the same order of rows. The ranks compare their width, and so are
            # told if their handles are of different dispatches.
            width = 1 + handle.number % self._room.row_bytes
            blanks = handle.ids.new_zeros((handle.ids.shape[0], width), dtype=torch.uint8)
            handle.route, handle.room = moe.dispatch(blanks, handle.ids).route, self._room
        if _streams.capturing(self._device):
            self._routes_in_graphs.add(handle.route)
        return moe


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
