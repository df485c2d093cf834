"""What a communicator or an agent counts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Counters:
    """For one peer. docs/diagnosis.md says what counts."""

    operations: int
    bytes: int
    network_bytes: int
    retries: int
    wait_ns: int
