"""What the scheduler and the workers send each other, through vLLM."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .. import Identity
from ..connector.candidates import Check
from ..connector.jobs import Load, Store
from ..connector.server import Place
from ._checkpoints import Checkpoint
from ._identity import Description


@dataclass
class Introduction(KVConnectorHandshakeMetadata):  # type: ignore[misc, unused-ignore]
    """A worker's word at start-up."""

    description: Description
    place: Place
    # No other worker has it.
    name: str
    # Which of the worker's Telpher connectors this is: MultiConnector may list several.
    slot: int
    # In how many layers a step can take a load.
    layers: int
    # The one that the first release gave this engine.
    old_identity: Identity | None
    # The largest RAM tier that its GPU has room for, or 0 for any.
    most_ram_bytes: int


class AdapterRead(NamedTuple):
    adapter_id: int
    path: str
    # None if it is not known what the worker got. Among several hosts, each with its copy, it is a fingerprint.
    files: Checkpoint | str | None


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc, unused-ignore]
    """One step's jobs, which every rank runs. Loads come with a check; stores are of steps that have passed theirs."""

    loads: list[Load] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    check: Check | None = None
    # The step finishes chunks that wait for a later check, and takes samples of the weights for that.
    glance: bool = False
    # Is made before the forward pass, and takes the other's place for loads: the step's output has to wait for it.
    early_check: Check | None = None
    # The loads, of this step or of earlier ones, whose blocks it reads.
    awaited: list[int] = field(default_factory=list)
    # Nothing that the device has yet to run touches the loads' blocks.
    loads_overtake: bool = False
    # The groups and blocks to fill with zeros before anything else.
    to_zero: list[tuple[int, int]] = field(default_factory=list)
    # No job before this one will be named again.
    oldest_job: int = 0


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc, unused-ignore]
    """What has happened since the last report. Jobs and checks come with the number of ranks that have ended them."""

    ended: Counter[int] = field(default_factory=Counter)
    failed: set[int] = field(default_factory=set)
    checked: Counter[int] = field(default_factory=Counter)
    changed_epochs: set[int] = field(default_factory=set)
    adapter_reads: list[AdapterRead] = field(default_factory=list)
    # The longest that one of those checks kept a rank's host busy.
    check_seconds: float = 0

    def is_empty(self) -> bool:
        return not (self.ended or self.checked or self.changed_epochs or self.adapter_reads)

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Report":
        assert isinstance(other, Report)
        return Report(
            self.ended + other.ended,
            self.failed | other.failed,
            self.checked + other.checked,
            self.changed_epochs | other.changed_epochs,
            self.adapter_reads + other.adapter_reads,
            max(self.check_seconds, other.check_seconds),
        )
