"""What the scheduler and the workers send each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .. import Chunk, Identity


@dataclass
class Introduction(KVConnectorHandshakeMetadata):  # type: ignore[misc, unused-ignore]
    """A worker's word at start-up."""

    identity: Identity
    host: str


@dataclass
class Load:
    job: int
    request_id: str
    # Without chunks, the load is to be reported as failed.
    chunks: list[Chunk]


@dataclass
class Store:
    job: int
    chunks: list[Chunk]


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc, unused-ignore]
    """One step's jobs, which every rank runs."""

    loads: list[Load] = field(default_factory=list)
    store: Store | None = None


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc, unused-ignore]
    """The jobs that have ended since the last report, with the number of ranks that say so."""

    ended: Counter[int] = field(default_factory=Counter)
    failed: set[int] = field(default_factory=set)

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Report":
        assert isinstance(other, Report)
        return Report(self.ended + other.ended, self.failed | other.failed)
