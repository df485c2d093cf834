"""The configurations of an engine and of its backends."""

import dataclasses
import enum


class BackendType(enum.IntEnum):
    """A kind of backend. Neither kind chooses a link: each pair of regions takes its best."""

    XGMI = 1
    RDMA = 2


class PollCqMode(enum.IntEnum):
    """How AMD's MORI waits for completions. mori accepts either value, and ignores it."""

    POLLING = 0
    EVENT = 1


@dataclasses.dataclass
class IOEngineConfig:
    """Where an engine listens. An empty host is loopback, and port 0 is any that is free."""

    host: str = ""
    port: int = 0


@dataclasses.dataclass
class RdmaBackendConfig:
    """The options of an RDMA backend. All are ignored but `enable_notification`.

    With that option, each transfer that succeeds is reported to the peer's
    `pop_inbound_transfer_status()`.
    """

    qp_per_transfer: int = 1
    post_batch_size: int = -1
    num_worker_threads: int = -1
    poll_cq_mode: PollCqMode = PollCqMode.POLLING
    enable_notification: bool = True
    notif_per_qp: int = 1024
    enable_transfer_chunking: bool = False
    chunk_bytes: int = 65536
    max_chunks_per_transfer: int = 64
    num_nics_per_transfer: int = 1


@dataclasses.dataclass
class XgmiBackendConfig:
    """The options of an XGMI backend, all of which are ignored."""

    num_streams: int = 64
    num_events: int = 64
