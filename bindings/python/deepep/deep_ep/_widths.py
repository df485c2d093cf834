"""The widths and dtypes of a dispatch's arrays. A rank with no tokens may omit or misstate them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Widths(NamedTuple):
    """The widths and dtypes of a dispatch. A width of zero is unknown, and then so is its dtype."""

    hidden: int
    dtype: torch.dtype
    parts: int
    """The number of tensors in `x`: two if there are scales, and otherwise one."""
    scales: int
    scale_dtype: torch.dtype
    top_k: int

    @staticmethod
    def of(rows: Tensor, scales: Tensor | None, top_k: int) -> "Widths":
        if scales is None:
            return Widths(rows.shape[1], rows.dtype, 1, 0, torch.float32, top_k)
        return Widths(rows.shape[1], rows.dtype, 2, scales.shape[1], scales.dtype, top_k)

    def completed(self, earlier: "Widths") -> "Widths":
        """Gives these widths, with those of an earlier call in place of the unknown ones."""
        rows = self if self.hidden else earlier
        scales = self if self.scales or self.parts == 1 else earlier
        top_k = self.top_k or earlier.top_k
        return Widths(rows.hidden, rows.dtype, self.parts, scales.scales, scales.scale_dtype, top_k)

    def no_rows(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Makes the empty rows and scales of a rank that has no tokens."""
        rows = torch.empty((0, self.hidden or 1), dtype=self.dtype, device=device)
        if self.parts == 1:
            return rows, None
        return rows, rows.new_empty((0, self.scales or 1), dtype=self.scale_dtype)


class PlaceholderTopK:
    """Remembers a width of this rank's empty ids that no tokens have shown to be a real top-k."""

    def __init__(self) -> None:
        self._width = 0

    def learn(self, own: int, of_tokens: int | None) -> None:
        """Notes how this rank's width compares with the agreed top-k, which is None if all were
        idle.
        """
        if own != of_tokens:
            self._width = own
        elif own == self._width:
            self._width = 0

    def believed(self, width: int) -> int:
        """Gives `width`, or zero if it is the placeholder."""
        return 0 if width == self._width else width


def widened(slots: Tensor, top_k: int, unused: int) -> Tensor:
    """Pads ids or weights with `unused`, for a plan that has more top-k slots for each token."""
    extra = top_k - slots.shape[1]
    return torch.nn.functional.pad(slots, (0, extra), value=unused) if extra else slots
