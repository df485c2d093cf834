"""What a communicator or an agent counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Counters:
    """The traffic with one peer, from `Communicator.counters()` or `Agent.counters()`.

    `bytes` counts payload, and `network_bytes` what went by TCP or RDMA. docs/diagnosis.md defines
    all the fields.
    """

    operations: int
    bytes: int
    network_bytes: int
    retries: int
    wait_ns: int
