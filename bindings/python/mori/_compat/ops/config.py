"""An operator's configuration, and the plan that it asks for."""

import dataclasses
import enum

import torch

from mori._arguments import integer
from mori._communicator import Communicator
from mori._errors import InvalidArgumentError, UnsupportedError
from mori._moe import MoE


class EpDispatchCombineKernelType(enum.IntEnum):
    """The kernels of AMD's MORI, which all run one algorithm here.

    Only with `AsyncLL` does a send leave work for its receive.
    """

    IntraNode = 0
    InterNode = 1
    InterNodeV1 = 2
    InterNodeV1LL = 3
    AsyncLL = 4
    IntraNodeLL = 5


@dataclasses.dataclass
class EpDispatchCombineConfig:
    """What an `EpDispatchCombineOp` has room for. All ranks give the same values, but for `rank`.

    These are ignored: `warp_num_per_block`, `block_num`, `gpu_per_node`, `rdma_block_num` and
    `num_qp_per_pe`, which mori works out.

    Args:
        data_type: The dtype assumed for an empty input that has no width, until the first call.
            Otherwise each call's tensor gives its own.
        hidden_dim, max_token_type_size: A row, in either direction, has up to their product in
            bytes.
        scale_dim, scale_type_size: The number of a token's scales, and the bytes of each.
        max_total_recv_tokens: The rows that a rank has room for, rounded up to a multiple of
            `world_size`. With 0, it is the worst case.
        use_external_inp_buf: Whether combine reads its `input`, and not the registered buffer.
        quant_type: Only "none": combine sends rows as they are.
    """

    data_type: torch.dtype
    rank: int
    world_size: int
    hidden_dim: int
    scale_dim: int
    scale_type_size: int
    max_token_type_size: int
    max_num_inp_token_per_rank: int
    num_experts_per_rank: int
    num_experts_per_token: int
    warp_num_per_block: int = 8
    block_num: int = 80
    max_total_recv_tokens: int = 0
    use_external_inp_buf: bool = True
    kernel_type: EpDispatchCombineKernelType = EpDispatchCombineKernelType.IntraNode
    gpu_per_node: int = 8
    rdma_block_num: int = 0
    num_qp_per_pe: int = 1
    quant_type: str = "none"


def make_plan(comm: Communicator, config: EpDispatchCombineConfig) -> MoE:
    """Collective. Makes the plan for `config`. Its dtypes have one byte, so `hidden` is bytes."""
    _check(comm, config)

    def field(name: str, low: int = 1) -> int:
        return integer(name, getattr(config, name), low)

    tokens, top_k = field("max_num_inp_token_per_rank"), field("num_experts_per_token")
    share = -(-field("max_total_recv_tokens", 0) // comm.size)
    return MoE(
        comm,
        num_experts=comm.size * field("num_experts_per_rank"),
        top_k=top_k,
        # A token's weights are combined as a row too.
        hidden=max(field("hidden_dim") * field("max_token_type_size"), 4 * top_k),
        max_tokens=tokens,
        dtype="uint8",
        combine_dtype="float8_e4m3fn",
        scale_bytes=field("scale_dim", 0) * field("scale_type_size", 0),
        max_received=comm.size * min(share or tokens, tokens),
        split=config.kernel_type is EpDispatchCombineKernelType.AsyncLL,
    )


def _check(comm: Communicator, config: EpDispatchCombineConfig) -> None:
    if not isinstance(config, EpDispatchCombineConfig):
        raise InvalidArgumentError(
            f"config is a {type(config).__name__}, but must be an EpDispatchCombineConfig"
        )
    if (config.rank, config.world_size) != (comm.rank, comm.size):
        raise InvalidArgumentError(
            f"rank is {config.rank} and world_size is {config.world_size}, but in the group of "
            f"mori.shmem this is rank {comm.rank} of {comm.size}"
        )
    if not isinstance(config.kernel_type, EpDispatchCombineKernelType):
        raise InvalidArgumentError(
            f"kernel_type is {config.kernel_type!r}, but must be an EpDispatchCombineKernelType"
        )
    if str(config.quant_type).strip().lower() != "none":
        raise UnsupportedError(
            f"quant_type is {config.quant_type!r}, but combine does not quantize; use 'none'"
        )
