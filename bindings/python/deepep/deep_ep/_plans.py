"""The plans that a mode keeps for later calls.

Making a plan is collective, so all ranks must keep the same ones. What is kept therefore follows
from the calls alone, and never from the life of a handle, which keeps its own plan usable.
"""

import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import torch

import mori

# The most plans that a mode keeps, not counting those that graphs use.
MOST_PLANS = 8


class Plan(Protocol):
    in_graph: bool
    """Whether a call on the plan was captured. Nothing tells when that graph ends."""

    def close(self) -> None: ...


P = TypeVar("P", bound=Plan)


class Plans(Generic[P]):
    def __init__(self) -> None:
        # The plans from the oldest on, each with the number of its last use.
        self._kept: dict[P, int] = {}
        self._uses = 0
        self._alive: weakref.WeakSet[P] = weakref.WeakSet()

    def oldest(self, wanted: Callable[[P], bool]) -> P | None:
        return next(filter(wanted, self._kept), None)

    def last_used(self, wanted: Callable[[P], bool]) -> P | None:
        return max(filter(wanted, self._kept), key=self._kept.__getitem__, default=None)

    def use(self, plan: P) -> None:
        if plan not in self._kept:
            self._alive.add(plan)
        self._kept[plan] = self._uses = self._uses + 1

    def make_room(self, comm: mori.Communicator, outgrown: Callable[[P], bool]) -> list[P]:
        """Collective. Drops the plans that a new one replaces. Gives those that graphs keep."""
        if len(self._kept) < MOST_PLANS and not any(map(outgrown, self._kept)):
            return []
        marks = torch.tensor(
            [[int(plan.in_graph) for plan in self._kept]], device=comm.torch_device
        )
        table = comm.all_gather(marks)
        comm.synchronize()
        for plan, anywhere in zip(self._kept, table.any(0).tolist(), strict=True):
            plan.in_graph = anywhere
        free = sorted((p for p in self._kept if not p.in_graph), key=self._kept.__getitem__)
        useful = [plan for plan in free if not outgrown(plan)][1 - MOST_PLANS :]
        self._kept = {p: use for p, use in self._kept.items() if p.in_graph or p in useful}
        return list(filter(outgrown, self._kept))

    def close(self) -> None:
        self._kept.clear()
        for plan in list(self._alive):
            plan.close()
