"""Gives each worker its part of the identity, by its pipeline stage, its rank and its host.

The library cuts described groups by itself. An opaque group is cut here, into one for each team: some ranks of one
stage on one host. So a host's server has whole chunks of its own teams' groups, and is asked only about those.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from .. import Cache, Chunk, DescribedGroup, Event, Group, Identity, Match, Subscription, Tally, Task
from .server import Place


class _Layer(Protocol):
    @property
    def group(self) -> int: ...


class Holding(Protocol):
    """One worker's caches: layer by layer if they are described, and as opaque pages for each group."""

    @property
    def shapes(self) -> Sequence[_Layer]: ...

    @property
    def pages(self) -> Sequence[Group]: ...


def is_described(identity: Identity) -> bool:
    return isinstance(identity.groups[0], DescribedGroup)


@dataclass(frozen=True)
class Seat:
    """One worker's place in a split."""

    identity: Identity
    stage: int
    rank: int
    host: int
    # For each of the engine's groups in which the worker has layers, the identity's.
    groups: dict[int, int]

    def own(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        groups = self.groups
        return [
            chunk if groups[chunk.group] == chunk.group else replace(chunk, group=groups[chunk.group])
            for chunk in chunks
            if chunk.group in groups
        ]

    def arrange(self, by_group: Sequence[list[Any]]) -> list[list[Any]]:
        """Takes a list for each of the engine's groups, and returns one for each of the identity's."""
        arranged: list[list[Any]] = [[] for _ in self.identity.groups]
        for group, number in self.groups.items():
            arranged[number] = by_group[group]
        return arranged


@dataclass(frozen=True)
class Split:
    # This has the engine's groups, each with the layers of all stages.
    whole: Identity
    # Stage by stage, and then rank by rank.
    seats: list[Seat]
    places: list[Place]

    @classmethod
    def of(cls, whole: Identity, stages: Sequence[Sequence[Holding]], places: Sequence[Place]) -> "Split":
        """Takes each worker's holding and place."""
        distinct = list(dict.fromkeys(places))
        hosts = [distinct.index(place) for place in places]
        return cls(whole, (_described_seats if is_described(whole) else _opaque_seats)(whole, stages, hosts), distinct)

    def has_several_hosts(self) -> bool:
        return len(self.places) > 1

    def seats_at(self, place: Place) -> list[Seat]:
        """Returns those of the workers whose server a scheduler there can ask."""
        # It may be in a container of its own.
        near = [other for other in self.places if other._replace(mounts=place.mounts) == place]
        if not near:
            raise ValueError(
                "Telpher does not support a scheduler on a host without any of its engine's workers, "
                f"since it asks its own host's server what they have stored. None uses {place.socket} on this host"
            )
        host = self.places.index(place if place in near else near[0])
        return [seat for seat in self.seats if seat.host == host]


def _described_seats(whole: Identity, stages: Sequence[Sequence[Holding]], hosts: list[int]) -> list[Seat]:
    seats = []
    for number, host in enumerate(hosts):
        stage, rank = divmod(number, whole.ranks)
        groups = {shape.group: shape.group for shape in stages[stage][rank].shapes}
        seats.append(Seat(replace(whole, hosts=hosts, host=host), stage, rank, host, groups))
    return seats


def _opaque_seats(whole: Identity, stages: Sequence[Sequence[Holding]], hosts: list[int]) -> list[Seat]:
    neighbours: dict[tuple[int, int], list[int]] = {}
    for number, host in enumerate(hosts):
        neighbours.setdefault((number // whole.ranks, host), []).append(number)
    # An identity has one number of ranks for all its groups.
    size = math.gcd(*map(len, neighbours.values()))
    teams = sorted(some[first : first + size] for some in neighbours.values() for first in range(0, len(some), size))
    groups: list[Group] = []
    numbers: list[dict[int, int]] = []
    for team in teams:
        own = {group: pages for group, pages in enumerate(stages[team[0] // whole.ranks][0].pages) if pages.page_bytes}
        numbers.append({group: number for number, group in enumerate(own, len(groups))})
        groups += own.values()
    extra = {**whole.extra, "teams": f"{teams} of {whole.ranks} ranks a stage"} if teams[1:] else whole.extra
    identity = replace(whole, ranks=size, groups=groups, extra=extra)
    seats = {
        worker: Seat(identity, 0, rank, hosts[worker], own_numbers)
        for team, own_numbers in zip(teams, numbers, strict=True)
        for rank, worker in enumerate(team)
    }
    return [seats[worker] for worker in sorted(seats)]


class HostView:
    """A namespace as a scheduler sees it: by the engine's groups, and only for the workers on its own host."""

    def __init__(self, cache: Cache, seats: Sequence[Seat]) -> None:
        self._namespace = cache.namespace(seats[0].identity)
        self.identity, self.digest = self._namespace.identity, self._namespace.digest
        self._engine_groups = {number: group for seat in seats for group, number in seat.groups.items()}

    def lookup(self, keys: Sequence[bytes], groups: Sequence[int], **options: Any) -> Match:
        return self._namespace.lookup(keys, groups=self._own(groups), **options)

    def pin(self, keys: Sequence[bytes], groups: Sequence[int], tenant: bytes, seconds: float) -> Task[Tally]:
        return self._namespace.pin(keys, seconds, tenant=tenant, groups=self._own(groups))

    def prefetch(self, keys: Sequence[bytes], groups: Sequence[int], tenant: bytes, each: bool) -> Task[Tally]:
        return self._namespace.prefetch(keys, tenant=tenant, groups=self._own(groups), each=each)

    def _own(self, groups: Sequence[int]) -> list[int]:
        """Where the host has no layer of those groups, its others answer: a wrong guess only fails a load."""
        own = [number for number, group in self._engine_groups.items() if group in groups]
        return sorted(own or self._engine_groups)

    def subscribe(self) -> "HostEvents":
        return HostEvents(self._namespace.subscribe(), self._engine_groups)


@dataclass(frozen=True)
class HostEvents:
    subscription: Subscription
    engine_groups: dict[int, int]

    def poll(self) -> list[Event]:
        return [replace(event, group=self.engine_groups.get(event.group, -1)) for event in self.subscription.poll()]
