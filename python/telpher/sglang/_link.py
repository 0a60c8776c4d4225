"""One rank's link to its host's server: what its loads and its stores share."""

import sys
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed

from .. import Worker
from ..connector.finder import Finder
from ..connector.hints import Hints, read_hints
from ..connector.jobs import Running
from ..connector.limits import Limits
from ..connector.lockstep import Schedulers
from ..connector.log import logger
from ..connector.metrics import amounts_of
from ..connector.progress import Progress
from ..connector.server import Lookout, Place, connect, disconnect, ensure_server
from ..connector.settings import Settings
from ..connector.shorts import Shorts
from ..connector.split import HostView, Split
from ..connector.survey import log_holdings, survey
from ..connector.ways import Way
from ..connector.witness import Look
from ._adapters import Adapters
from ._identity import build_identity, describe_rank
from ._keys import KeyChain, KeySpace
from ._metrics import Counts
from ._pools import find_pools, geometry_of
from ._reserve import most_ram_bytes
from ._watch import Watch


class Link:
    """Each rank has its own scheduler, and all have to make the same calls here in the same order."""

    def __init__(self, scheduler: Any, arguments: Mapping[str, Any], settings: Settings) -> None:
        self.scheduler, self.tree, self.settings = scheduler, scheduler.tree_cache, settings
        self._group = scheduler.tp_group.cpu_group
        self.rank = torch.distributed.get_rank(self._group)
        self.ranks = Schedulers(torch.distributed.get_world_size(self._group), self._all_gather)
        self.pools = find_pools(self.tree)
        self.geometry = geometry_of(self.pools, settings.chunk_tokens)
        own = describe_rank(scheduler, arguments, settings, self.pools, self.geometry)
        everyones = self.ranks.gather(own)
        identity = build_identity(scheduler.model_config, scheduler.tp_worker.model_runner.kv_cache_dtype, everyones)
        self.split = Split.of(identity, [everyones], [rank.place for rank in everyones])
        self.seat = self.split.seats[self.rank]
        if settings.server is None:
            ensure_server(settings)
        self.cache = connect(settings, most_ram_bytes(scheduler))
        self.view = view = HostView(self.cache, self.split.seats_at(Place.here(settings)))
        first_needed = [pool.first_needed() for pool in self.pools]
        self.finder = Finder(view, identity, self.geometry, first_needed)
        self.shorts = Shorts(identity, self.geometry, self.finder, first_needed)
        adapters = Adapters(getattr(scheduler.tp_worker.model_runner, "lora_manager", None), self.ranks)
        self.keys = KeySpace(self.geometry.chunk_tokens, adapters, self.ranks, settings.tenant)
        self.counts = Counts(scheduler)
        self.watch = Watch(scheduler)
        # The tree may hold the KV of earlier weights, and all that is computed from that is no better.
        self.is_stale = False
        self._requests: WeakKeyDictionary[Any, Progress] = WeakKeyDictionary()
        self.worker: Worker | None = None
        self.attach()
        self._lookout = None
        if self.rank == 0:
            self._lookout = Lookout(self.cache, settings, self.counts.note_connection)
            survey(self.cache, lambda listed: log_holdings(view.digest, listed))

    def _all_gather(self, own: object) -> tuple[int, list[Any]]:
        everyones: list[Any] = [None] * torch.distributed.get_world_size(self._group)
        torch.distributed.all_gather_object(everyones, own, self._group)
        return self.rank, everyones

    def attach(self) -> None:
        if self.worker is None:
            tensors = self.seat.arrange([pool.tensors for pool in self.pools])
            layers = self.seat.arrange([pool.layers for pool in self.pools])
            self.worker = self.cache.namespace(self.seat.identity).attach(*tensors, rank=self.seat.rank, layers=layers)

    def detach(self) -> None:
        if self.worker:
            self.worker.close()
        self.worker = None

    def progress_of(self, request: Any) -> Progress | None:
        """Returns None if the request's keys are no longer those that it began with."""
        progress = self._requests.get(request)
        if progress and isinstance(chain := progress.chain, KeyChain):
            return progress if chain.follows(request) and chain.root == self.keys.root(request) else None
        return None

    def begin(self, request: Any) -> Progress | None:
        """Is for a request that waits. Returns None if it is not to be cached."""
        if not self.watch.can_look():
            self.watch.begin()
        if (progress := self.progress_of(request)) is None and (chain := self.keys.start(request)):
            length = len(request.origin_input_ids)
            hints = self.hints_of(request)
            limits = Limits(0 if hints.stores_nothing else length if self.settings.offload_prompt_only else sys.maxsize)
            progress = Progress(request.rid, chain, self.geometry, limits, self.shorts, length, False, False, hints)
            self._requests[request] = progress
        return progress

    def hints_of(self, request: Any) -> Hints:
        parameters = request.sampling_params.custom_params
        return read_hints(parameters, request.kv_hints, request.session_id, self.settings.most_pin_seconds)

    def look(self, thorough: bool = False) -> Look:
        self.counts.add({"weight_checks": 1})
        look: Look = self.watch.look(thorough)
        return look

    def read_weights(self) -> None:
        """Compares every byte of every rank's weights, unless they are asleep."""
        if self.watch.can_look():
            self.scheduler.device_module.synchronize()
            if any(self.ranks.gather(self.look(thorough=True).saw_change())):
                self.note_new_weights()

    def note_new_weights(self) -> None:
        if not self.keys.doubts_media:
            logger.info("The weights have changed, so Telpher gives this engine keys of its own")
        self.keys.renew()
        self.keys.doubts_media = True
        self.watch.end()
        is_idle = self.scheduler.is_fully_idle(ignore_waiting=True) and self.scheduler.cur_batch_for_debug is None
        self.is_stale = any(self.tree.total_size()) or not is_idle

    def count(self, job: Running, way: Way = Way.BEFORE) -> None:
        size = self.finder.bytes_of([source.chunk for source in job.sources])
        self.counts.add(amounts_of(job, way, size, self.ranks.now()))

    def close(self) -> None:
        if self._lookout:
            self._lookout.close()
        disconnect(self.cache)
