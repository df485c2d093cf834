"""The options of a MoE plan."""

import dataclasses

from mori import _constants as c
from mori import _core
from mori._arguments import INT64_MAX, DType, dtype_code, integer, keyword, positive_or_default

LAYOUTS = {"token": c.MORI_MOE_LAYOUT_TOKEN, "expert": c.MORI_MOE_LAYOUT_EXPERT}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEOptions:
    """The options of a plan: the keywords of `mori.MoE`, which explains them.

    In `moe.options`, the defaults are filled in.
    """

    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    dtype: DType
    layout: str = "token"
    combine_dtype: DType | None = None
    scale_bytes: int = 0
    slots: int = 1
    blocks: int | None = None
    local_experts: int | None = None
    max_received: int | None = None
    alignment: int | None = None
    expert_capacity: int | None = None
    split: bool = False
    zero_padding: bool = False
    merge_repeats: bool = False

    def slot_bytes(self, ranks: int, ranks_per_node: int | None = None) -> int:
        """Returns the device memory that each slot of such a plan would take on each of `ranks`.

        Each node has `ranks_per_node` ranks, and the last has the rest. None means one node.
        """
        per_node = 0 if ranks_per_node is None else integer("ranks_per_node", ranks_per_node, 1)
        return to_native(self).slot_bytes(integer("ranks", ranks, 1), per_node)


def to_native(options: MoEOptions) -> _core.MoEOptions:
    native = _core.MoEOptions()
    for name in "num_experts", "top_k", "hidden", "max_tokens", "slots":
        setattr(native, name, integer(name, getattr(options, name), 1))
    for name in "blocks", "local_experts", "max_received", "alignment", "expert_capacity":
        setattr(native, name, positive_or_default(name, getattr(options, name)))
    native.scale_bytes = integer("scale_bytes", options.scale_bytes, 0, INT64_MAX)
    native.dtype = dtype_code("dtype", options.dtype)
    if options.combine_dtype is not None:
        native.combine_dtype = dtype_code("combine_dtype", options.combine_dtype)
    native.layout = keyword("layout", options.layout, LAYOUTS)
    native.flags = c.MORI_MOE_SPLIT if options.split else 0
    native.flags |= c.MORI_MOE_ZERO_PADDING if options.zero_padding else 0
    native.flags |= c.MORI_MOE_MERGE_REPEATS if options.merge_repeats else 0
    return native


def from_native(native: _core.MoEOptions) -> MoEOptions:
    by_expert = native.layout == LAYOUTS["expert"]
    return MoEOptions(
        num_experts=native.num_experts,
        top_k=native.top_k,
        hidden=native.hidden,
        max_tokens=native.max_tokens,
        dtype=_core.dtype_name(native.dtype),
        layout="expert" if by_expert else "token",
        combine_dtype=_core.dtype_name(native.combine_dtype),
        scale_bytes=native.scale_bytes,
        slots=native.slots,
        blocks=native.blocks,
        local_experts=native.local_experts,
        max_received=native.max_received,
        alignment=native.alignment if by_expert else None,
        expert_capacity=native.expert_capacity or None,
        split=bool(native.flags & c.MORI_MOE_SPLIT),
        zero_padding=bool(native.flags & c.MORI_MOE_ZERO_PADDING),
        merge_repeats=bool(native.flags & c.MORI_MOE_MERGE_REPEATS),
    )
