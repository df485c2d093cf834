"""DeepEP's tuning of its normal mode."""

import dataclasses

from deep_ep import _checks, _normal


@dataclasses.dataclass
class Config:
    """DeepEP's tuning options. All are ignored: mori chooses its own blocks, and has no chunks."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Estimates the normal mode's bytes for small batches. Larger batches take more."""
        return _normal.first_plan_bytes(
            _checks.at_least("hidden_bytes", hidden_bytes, 1),
            _checks.at_least("num_ranks", num_ranks, 1),
        )

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Returns zero, since inter-node traffic has no buffer of its own."""
        return 0
