"""All-reduce and the other collective calls, which `Communicator` and `Collectives` share."""

import itertools
from collections.abc import Iterable
from typing import Any

from mori import _constants as c
from mori import _core
from mori._arguments import INT64_MAX, integer, keyword, listed
from mori._arrays import A, adopt
from mori._closing import Closing
from mori._devices import Device
from mori._errors import InvalidArgumentError

_OPS = {
    "sum": c.MORI_SUM,
    "prod": c.MORI_PROD,
    "product": c.MORI_PROD,
    "min": c.MORI_MIN,
    "max": c.MORI_MAX,
    "avg": c.MORI_AVG,
    "mean": c.MORI_AVG,
}
_ALGORITHMS = {
    "auto": c.MORI_ALGORITHM_AUTO,
    "one-shot": c.MORI_ALGORITHM_ONE_SHOT,
    "two-shot": c.MORI_ALGORITHM_TWO_SHOT,
    "ring": c.MORI_ALGORITHM_RING,
    "recursive-doubling": c.MORI_ALGORITHM_RECURSIVE_DOUBLING,
}


def _rows_of(name: str, array: Any) -> int:
    if not array.shape:
        raise InvalidArgumentError(f"{name} has shape (), but must have an axis to divide")
    return int(array.shape[0])


def _each_rank(name: str, values: Iterable[int], ranks: int) -> list[int]:
    numbers = [integer(f"{name}[{i}]", n, 0, INT64_MAX) for i, n in enumerate(listed(name, values))]
    if len(numbers) != ranks:
        raise InvalidArgumentError(
            f"{name} has {len(numbers)} entries, but there are {ranks} ranks"
        )
    return numbers


def _portions(
    side: str, counts: Iterable[int], offsets: Iterable[int] | None, ranks: int
) -> tuple[list[int], list[int], int]:
    """Gives each rank's count and offset, and the number of rows that an array needs for them."""
    sizes = _each_rank(f"{side}_counts", counts, ranks)
    if offsets is None:
        offsets = itertools.accumulate(sizes[:-1], initial=0)
    starts = _each_rank(f"{side}_offsets", offsets, ranks)
    return sizes, starts, max(start + size for start, size in zip(starts, sizes, strict=True))


class CollectiveCalls(Closing):
    """One sequence of collectives. All ranks make the same calls in the same order.

    On a GPU a call is only enqueued on the current stream, and must run after the previous call.
    """

    _calls: _core.Collectives
    _device: Device
    _rank: int
    _size: int

    def all_reduce(
        self, x: A, op: str = "sum", *, out: A | None = None, algorithm: str = "auto"
    ) -> A:
        """Reduces `x` over all ranks, in place or into `out`, and returns the array written.

        `op` is "sum", "prod", "min", "max" or "avg". `algorithm` can force "one-shot", "two-shot",
        "ring" or "recursive-doubling".
        """
        out = x if out is None else out
        self._calls.all_reduce(
            x,
            out,
            keyword("op", op, _OPS),
            keyword("algorithm", algorithm, _ALGORITHMS),
            self._device.stream(),
        )
        return out

    def reduce_scatter(self, x: A, op: str = "sum", *, out: A | None = None) -> A:
        """Reduces `x` over all ranks, and returns this rank's equal part of the first axis.

        `op` is "sum", "prod", "min", "max" or "avg". The result goes to `out`, or to a new array.
        """
        if out is None:
            library, given = adopt("x", x)
            rows, rest = divmod(_rows_of("x", given), self._size)
            if rest:
                raise InvalidArgumentError(
                    f"x has shape {tuple(given.shape)}, but must have a first axis that divides "
                    f"among {self._size} ranks"
                )
            out = library.empty(given, (rows, *given.shape[1:]), given.dtype)
        self._calls.reduce_scatter(x, out, keyword("op", op, _OPS), self._device.stream())
        return out

    def all_gather(self, x: A, *, out: A | None = None) -> A:
        """Returns all ranks' `x`, joined along the first axis. An `out` may also stack them."""
        if out is None:
            library, given = adopt("x", x)
            rows, *rest = given.shape or (1,)
            out = library.empty(given, (self._size * rows, *rest), given.dtype)
        self._calls.all_gather(x, out, self._device.stream())
        return out

    def broadcast(self, x: A, root: int = 0) -> A:
        """Copies the `x` of rank `root` into every other rank's `x`, and returns `x`."""
        root = integer("root", root, 0, self._size - 1)
        self._calls.broadcast(x, root, root == self._rank, self._device.stream())
        return x

    def all_to_all(self, x: A, *, out: A | None = None) -> A:
        """Sends each rank an equal part of the first axis of `x`. Returns the parts received,
        joined.
        """
        if out is None:
            library, given = adopt("x", x)
            out = library.empty(given, given.shape, given.dtype)
        self._calls.all_to_all(x, out, self._device.stream())
        return out

    def all_to_all_v(
        self,
        x: A,
        send_counts: Iterable[int],
        receive_counts: Iterable[int],
        *,
        out: A | None = None,
        send_offsets: Iterable[int] | None = None,
        receive_offsets: Iterable[int] | None = None,
    ) -> A:
        """Sends each rank its own number of rows of `x`, and returns the rows received.

        Counts and offsets have an entry for each rank, and count along the first axis. Without
        offsets the parts follow each other. Rows between parts are not written.
        """
        library, given = adopt("x", x)
        sent, sent_at, read = _portions("send", send_counts, send_offsets, self._size)
        taken, taken_at, written = _portions("receive", receive_counts, receive_offsets, self._size)
        if out is None:
            out = library.empty(given, (written, *given.shape[1:]), given.dtype)
        for name, array, needed in ("x", given, read), ("out", adopt("out", out)[1], written):
            if (rows := _rows_of(name, array)) < needed:
                raise InvalidArgumentError(f"{name} has {rows} rows, but its counts need {needed}")
        self._calls.all_to_all_v(x, sent, sent_at, out, taken, taken_at, self._device.stream())
        return out

    def barrier(self) -> None:
        """Holds the stream until every rank's earlier work on its own stream has ended."""
        self._calls.barrier(self._device.stream())

    def algorithm_for(self, nbytes: int) -> str:
        """Names the algorithm that "auto" chooses for an all-reduce of `nbytes`."""
        return list(_ALGORITHMS)[self._calls.algorithm_for(integer("nbytes", nbytes, 0, INT64_MAX))]
