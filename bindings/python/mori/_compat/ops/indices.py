"""Tells whether the `indices` of a combine are those of the operator's last dispatch."""

import itertools
import weakref

import torch
from torch import Tensor

from mori._compat.tensors import has_no_rows, readable
from mori._errors import InvalidArgumentError

# The attribute of received ids that has the number of their dispatch, among those of all operators.
_DISPATCH = "_mori_dispatch"
_numbers = itertools.count(1)


class SentIndices:
    """The last dispatch's ids. Engines pass back the sent ids, or all or the first received."""

    def __init__(self, num_experts: int) -> None:
        self._num_experts = num_experts
        self._last: weakref.ref[Tensor] | None = None
        self._previous: weakref.ref[Tensor] | None = None
        self._sent = torch.empty(0)
        self._number = 0

    def record(self, given: Tensor, sent: Tensor) -> None:
        """Records a dispatch. `sent` is a copy of `given`, with -1 for ids past the last expert."""
        self._previous, self._last, self._sent = self._last, weakref.ref(given), sent
        self._number = next(_numbers)

    def alias(self, received: Tensor) -> Tensor:
        """Gives the caller a tensor for the received ids, tagged with the dispatch's number.

        All dispatches' ids lie in the same memory, so only the tag tells them apart.
        """
        alias = received.detach()
        setattr(alias, _DISPATCH, self._number)
        return alias

    def check(self, indices: object, received: Tensor, rows: int) -> None:
        """Refuses `indices` of another dispatch. `rows` is the length of the combine's input."""
        if indices is None or (self._last and indices is self._last()):
            return
        if getattr(indices, _DISPATCH, None) == self._number:
            return
        if not isinstance(indices, Tensor):
            raise InvalidArgumentError(
                f"indices is a {type(indices).__name__}, but must be a tensor or None"
            )
        if has_no_rows(indices) and 0 in (len(self._sent), rows):
            return
        if not self._match(readable("indices", indices), received, rows):
            raise InvalidArgumentError(
                "indices are not those that the last dispatch sent or received, and an operator "
                "combines only its last dispatch: use an operator for each batch in flight"
            )

    def _match(self, indices: Tensor, received: Tensor, rows: int) -> bool:
        if indices.dim() != 2 or indices.shape[1] != received.shape[1]:
            return False
        for each in indices, indices._base:
            if getattr(each, _DISPATCH, self._number) != self._number:
                return False
        if indices.data_ptr() == received.data_ptr():
            return True
        known = [self._sent, received, received[:rows]]
        known = [ids for ids in known if len(ids) == len(indices)]
        if indices.is_cpu and received.is_cpu:
            return any(torch.equal(self._used(indices), self._used(ids)) for ids in known)
        # Comparing a GPU's values would have to wait for it.
        return bool(known) and not (self._previous and indices is self._previous())

    def _used(self, ids: Tensor) -> Tensor:
        return torch.where((ids >= 0) & (ids < self._num_experts), ids.long(), -1)
