"""Which experts each rank has."""

import itertools
import weakref
from collections.abc import Iterable

from mori import _core
from mori._arguments import integer, listed
from mori._communicator import Communicator
from mori._errors import InvalidArgumentError

# The placements by number. A PyTorch operator takes no Python object, so mori.torch passes that.
PLACEMENTS: "weakref.WeakValueDictionary[int, Placement]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


class Placement:
    """Each rank's local experts, in device memory, from `moe.placement()`."""

    def __init__(
        self, comm: Communicator, plan: _core.MoE, experts: Iterable[Iterable[int]]
    ) -> None:
        self._comm, self._plan = comm, plan
        self._memory = plan.allocate_placement()
        self._number = next(_numbers)
        self.write(experts)
        PLACEMENTS[self._number] = self

    def __deepcopy__(self, memo: object) -> "Placement":
        return Placement(self._comm, self._plan, self._experts)

    @property
    def experts(self) -> list[list[int]]:
        """A list of expert ids for each rank, as last written."""
        return [list(own) for own in self._experts]

    def write(self, experts: Iterable[Iterable[int]]) -> None:
        """Replaces the placement by a list of expert ids for each rank.

        An id of -1 is an unused place, and an expert that is listed twice has replicas. The call
        waits for the current stream. Later dispatches follow the new lists, also those in a
        captured graph.
        """
        options, ranks = self._plan.options(), self._comm.size
        room, last = options.local_experts, options.num_experts - 1
        lists = [
            [
                integer(f"an expert of rank {rank}", e, -1, last)
                for e in listed(f"experts[{rank}]", own)
            ]
            for rank, own in enumerate(listed("experts", experts))
        ]
        if len(lists) != ranks:
            raise InvalidArgumentError(
                f"experts has {len(lists)} lists, but there are {ranks} ranks"
            )
        table: list[int] = []
        for rank, own in enumerate(lists):
            if len(own) > room:
                raise InvalidArgumentError(
                    f"experts gives rank {rank} {len(own)}, but the plan's local_experts is {room}"
                )
            table += own + [-1] * (room - len(own))
        self._plan.write_placement(table, self._memory, self._comm._device.stream())
        self._experts: list[list[int]] = lists
