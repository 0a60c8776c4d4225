"""The connector's half in vLLM's scheduler: decides what is loaded and stored, and when."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from .. import IdentityStats, Tier
from ..connector.candidates import Candidates, Check
from ..connector.errands import Errands
from ..connector.finder import Finder, Found
from ..connector.geometry import Geometry
from ..connector.jobs import Jobs, Running, patience_seconds
from ..connector.metrics import amounts_of
from ..connector.misses import note_offer
from ..connector.offers import Offer, Offers
from ..connector.pace import Pace
from ..connector.progress import Progress, Source
from ..connector.searches import Searches
from ..connector.server import Lookout, Place, connect, disconnect
from ..connector.settings import Settings
from ..connector.shorts import Shorts
from ..connector.split import HostView, Split
from ..connector.steering import Steering, follow_up
from ..connector.survey import log_holdings, survey
from ..connector.ways import Timetable, Way
from ._engine import Engine
from ._events import Announcer
from ._handovers import MOST_WAITING, Handovers
from ._internals import longest_hit
from ._keys import KeySpace
from ._limits import hints_of, limits_of
from ._log import logger
from ._messages import Introduction, Orders, Report
from ._metrics import Ledger
from ._migration import Migration
from ._overlaps import Overlaps
from ._pins import Pins
from ._provenance import Provenance
from ._requests import Requests
from ._stores import blocks_to_zero, finished_by, left_by
from ._support import may_overlap, may_overtake, shares_experts
from ._tables import tables_of
from ._worker import WorkerSide

_SOURCES = {
    Tier.RAM: CacheHitSource.HOST,
    Tier.DISK: CacheHitSource.DISK,
    Tier.PEER: CacheHitSource.P2P,
    Tier.SHARED: CacheHitSource.DISK,
}


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        geometry: Geometry,
        split: Split,
        introductions: Sequence[Introduction],
        engine: Engine,
        is_alone: bool,
    ) -> None:
        """Unless it is alone, another connector could store or send what a step computed from a failed load."""
        identity, cache = split.whole, engine.scheduler.kv_cache_config
        seats, workers = split.seats_at(Place.here(settings)), len(split.seats)
        self._hosts = len(split.places)
        assert config.kv_transfer_config is not None
        self._loads_wanted = config.kv_transfer_config.is_kv_consumer
        self._stores_wanted = config.kv_transfer_config.is_kv_producer
        self._config = config
        self._settings = settings
        self._geometry = geometry
        self._engine = engine
        self._schedulers = schedulers = engine.schedulers
        self._manager = manager = engine.scheduler.kv_cache_manager
        near = (word for word in introductions if word.place == split.places[seats[0].host])
        self._cache = connect(settings, min(word.most_ram_bytes for word in near))
        self.counts = counts = Ledger(engine.wake)
        self._lookout = Lookout(self._cache, settings, lambda is_up: counts.tell(connected=int(is_up)))
        self.namespace = namespace = HostView(self._cache, seats)
        first_needed = [group.get_num_skipped_tokens for group in manager.coordinator.single_type_managers]
        self._finder = Finder(namespace, identity, geometry, first_needed)
        self._searches = Searches(self._finder)
        self._shorts = Shorts(identity, geometry, self._finder, first_needed)
        self._offers = Offers(self._finder, self._shorts, geometry)
        self._handovers = Handovers(config.kv_transfer_config, namespace.digest, self._finder, is_alone)
        # A load that ends inside a block would leave there what vLLM has counted on it to overwrite.
        self._zeroes_before_loads = cache.needs_kv_cache_zeroing
        self._to_zero: list[tuple[int, int]] = []
        self._requests: dict[str, Progress] = {}
        self._checked_epoch = 0
        self.pace = Pace()
        # Something may have written to the weights since they were last read whole.
        self.suspects_change = False
        self.keys = KeySpace(config, geometry.chunk_tokens, schedulers, settings.tenant)
        self.provenance = Provenance(manager, geometry)
        self.candidates = Candidates(partial(Pins, manager.block_pool), workers)
        self.jobs = Jobs(partial(Pins, manager.block_pool), workers, schedulers.now)
        self._overtakes = is_alone and may_overtake(config, cache)
        self._may_overlap = is_alone and may_overlap(config, cache, self._hosts)
        # A report that goes with a step has to wait for that step's loads, and the next launch waits behind it.
        self.asks_for_reports = self._may_overlap and engine.has_worker_in_process()
        most_tokens = engine.scheduler.max_num_scheduled_tokens
        layers, speed = min(word.layers for word in introductions), settings.prefill_tokens_per_second
        self._timetable = Timetable(layers, self._overtakes, most_tokens, geometry.chunk_tokens, speed)
        self._overlaps = Overlaps(engine, self._timetable)
        errands = Errands(namespace, self._finder, geometry, partial(counts.tell, refused_hints=1))
        self._steering = Steering(errands if schedulers.is_first() else None, self.keys.start)
        self.requests = Requests(settings, self._steering, counts, is_alone)
        publishes = config.kv_events_config is not None and config.kv_events_config.enable_kv_cache_events
        self.announcer = Announcer(namespace.subscribe(), self._finder, geometry, manager) if publishes else None
        old, *others = (word.old_identity for word in introductions)
        old = None if split.has_several_hosts() or any(other != old for other in others) else old
        self._migration = Migration(self._cache, old, geometry, first_needed)
        survey(self._cache, self._take_stock)

    def _take_stock(self, listed: Sequence[IdentityStats]) -> None:
        log_holdings(self.namespace.digest, listed)
        self._migration.consider(listed)

    def offer(self, request: Request, computed: int) -> int | None:
        """Returns how many tokens are worth loading after those that vLLM has, or None to be asked again."""
        self.provenance.offer(request, computed)
        self._overlaps.offered = None
        if (progress := self._progress(request)) is None:
            return 0
        progress.chain.extend()
        limits = progress.limits
        may_load = self._loads_wanted and progress.may_load and not request.skip_reading_external_kv
        longest = longest_hit(self._engine.scheduler, request)
        most = min(longest, computed + limits.load_tokens) if may_load else 0
        anywhere = may_load and limits.may_ask_other_hosts()
        if (offer := self._schedulers.decide(lambda: self._choose(progress, computed, most, anywhere))) is None:
            return None
        progress.begin(*offer)
        note_offer(progress, longest, most)
        hit, allowed = offer.hit, offer.offered
        # A step writes to the block after a hit before it waits for the load.
        may_overlap = self._may_overlap and not hit.is_awaited and not hit.end % self._geometry.aligned_tokens
        if may_overlap and hit.end > hit.start and (size := self._finder.bytes_in_ram(allowed, hit)):
            rate = allowed.rates.get(Tier.RAM)
            seconds = size / rate if rate else None
            progress.way, progress.arrival = self._overlaps.plan(seconds, request.num_tokens - hit.end)
            self._overlaps.offered = request if progress.way is Way.WITHIN else None
        return hit.end - computed

    def _choose(self, progress: Progress, computed: int, most: int, anywhere: bool) -> Offer | None:
        """Is all of an offer that depends on a server or a clock."""
        stored = self._handovers.promise(progress) if most else 0
        end = min(stored, most)
        is_promised = (
            end > computed and self._shorts.can_serve(stored, end) and self.jobs.count_awaited() < MOST_WAITING
        )
        if (found := self._find(progress, anywhere and not is_promised)) is None:
            return None
        if is_promised:
            return self._offers.promised(progress, found, stored, computed, end)
        speed = None if self._handovers.has_ticket(progress.request) else self._speed()
        offer = self._offers.best(progress, found, computed, most, speed)
        return self._migration.improve(progress, offer, most, speed, anywhere)

    def loads_within_step(self, request: Request) -> bool:
        """Says so of the offer that has just been made."""
        return request is self._overlaps.offered

    def _speed(self) -> float | None:
        """Is one host's part of the speed, since each loads only its own share."""
        speed = self._timetable.tokens_per_second()
        return speed and speed / self._hosts

    def _find(self, progress: Progress, anywhere: bool) -> Found | None:
        keys, tenant = progress.chain.keys, progress.chain.tenant
        if progress.hit:
            return self._finder.find_again(keys, tenant, progress.found)
        if anywhere:
            return self._searches.find(progress.request.request_id, keys, tenant)
        return self._finder.find(keys, tenant, local=True)

    def _progress(self, request: Request) -> Progress | None:
        progress = self._requests.get(request.request_id)
        if progress is not None and self.keys.root(request) == progress.chain.root:
            return progress
        self._give_up(request.request_id)
        if (keys := self.keys.start(request)) is None:
            return None
        hints = hints_of(request, self._settings)
        limits = limits_of(request, hints, self._settings.offload_prompt_only)
        unsettled = max(self._config.num_hash_lookahead_tokens, self._config.num_reprefillable_tokens)
        prompt_end = max(0, request.num_prompt_tokens - unsettled)
        roles = self._handovers.is_prefill(request), self._handovers.is_decode(request)
        progress = Progress(request, keys, self._geometry, limits, self._shorts, prompt_end, *roles, hints)
        self._requests[request.request_id] = progress
        return progress

    def admit(self, request: Request, blocks: KVCacheBlocks, tokens: int) -> None:
        """Starts the load that was offered, unless vLLM takes no tokens from this connector."""
        self.provenance.admit(request, loads=tokens > 0)
        self._overlaps.offered = None
        progress = self._requests.get(request.request_id)
        if progress is None or (hit := progress.hit) is None:
            return
        progress.hit, progress.was_admitted = None, True
        self.counts.add(declined_tokens=hit.available - hit.end)
        if tokens:
            sources = progress.to_load(hit, tables_of(blocks), self._finder) if tokens == hit.end - hit.start else []
            chunks = [source.chunk for source in sources]
            patience = None if progress.way is Way.BEFORE else patience_seconds(self._finder.bytes_of(chunks))
            if hit.is_old:
                sources, holds = self._migration.redirect(progress, sources)
            else:
                holds = self._finder.hold(chunks, progress.chain.tenant)
            if self._hosts > 1:
                hit = replace(hit, saved_seconds=hit.saved_seconds / self._hosts)
            load = self.jobs.start_load(request.request_id, hit, sources, holds, patience)
            if self._overtakes and self._engine.has_worker_in_process():
                # The bus need not stand idle while the rest of a crowd is scheduled.
                self._engine.call_own_workers(WorkerSide.start_ahead, load)
            if progress.way is not Way.BEFORE:
                pins = Pins(self._manager.block_pool, sources)
                self._overlaps.begin(request, load.job, progress.way, progress.arrival, pins)
            progress.loaded, progress.received_end = range(hit.start, hit.end), hit.stored * hit.is_promised
            if progress.is_prefill and not self._shorts.are_possible:
                progress.handed_end = hit.end
            for group, position in self._shorts.open_blocks(hit.end) if self._zeroes_before_loads and sources else ():
                self._to_zero.append((group, blocks.blocks[group][position].block_id))

    def hit_sources(self, request: Request) -> dict[CacheHitSource, int]:
        progress, size = self._requests[request.request_id], self._geometry.chunk_tokens
        assert progress.offered is not None
        groups = range(len(self._geometry.groups))
        tokens: Counter[CacheHitSource] = Counter()
        start, end = progress.loaded.start, progress.loaded.stop
        for chunk in range(start // size, math.ceil(end / size)):
            slowest = max(progress.offered.tier(group, chunk) for group in groups)
            source = _SOURCES.get(slowest, CacheHitSource.EXTERNAL_UNSPECIFIED)
            tokens[source] += min(end, (chunk + 1) * size) - max(start, chunk * size)
        return dict(tokens)

    def orders(self, step: SchedulerOutput) -> Orders:
        self._searches.end_step()
        self._migration.end_step()
        if step.total_num_scheduled_tokens:
            self._steering.end_step(self._engine.queue)
        self.provenance.follow(step)
        self.candidates.follow(step)
        orders = Orders(self.jobs.take_loads(), self.jobs.take_stores(), oldest_job=self.jobs.oldest())
        orders.awaited, orders.loads_overtake = self._overlaps.begin_step(step), self._overtakes
        if orders.awaited:
            # Only then does vLLM call the workers' connectors before the forward pass.
            step.has_sync_kv_loads = True
        orders.to_zero, self._to_zero = [*self._to_zero, *blocks_to_zero(step, self._requests, self._manager)], []
        finished = finished_by(step, self._requests, self._config, self._manager) if self._may_store() else ()
        sources = [source for source in finished if not self.provenance.doubts(source.request.request_id)]
        if any(load.job in orders.awaited for load in orders.loads):
            orders.early_check = self.check()
        if sources:
            self.candidates.add(step, sources)
        if (orders.loads and not orders.early_check) or self._is_check_due(step, sources):
            orders.check = self.check()
        else:
            orders.glance = bool(sources)
        return orders

    def _may_store(self) -> bool:
        return bool(self._stores_wanted and not self.jobs.is_late())

    def _is_check_due(self, step: SchedulerOutput, sources: list[Source]) -> bool:
        """Chunks of generated tokens wait for a later step's check, unless there is a reason not to."""
        # Workers have to see any new weights with the first step that uses them.
        if step.total_num_scheduled_tokens and (self.suspects_change or self._checked_epoch != self.keys.epoch):
            return True
        # Other engines rely on its experts, whether or not it has chunks of its own.
        computes_for_others = step.total_num_scheduled_tokens and shares_experts(self._config)
        if computes_for_others and self._schedulers.decide(self.pace.is_due):
            return True
        engine, size = self._engine, self._geometry.chunk_tokens
        return self.candidates.needs_check() and (
            self.pace.is_due()
            or not step.total_num_scheduled_tokens
            or any(s.is_handed or (s.number + 1) * size <= s.request.num_prompt_tokens for s in sources)
            or engine.is_paused()
            # Its caller can replace a tensor between any two steps, and put it back, which no glance would notice.
            or engine.is_in_callers_process()
            or (engine.may_lack_blocks() and self.candidates.check_would_free_blocks())
        )

    def check(self, between_steps: bool = False) -> Check:
        check = self.candidates.check(self.keys.epoch, self.suspects_change, may_overtake=between_steps)
        if not between_steps:
            self._checked_epoch, self.suspects_change = self.keys.epoch, False
        self.pace.note_check()
        self.counts.add(weight_checks=1)
        return check

    def accept(self, step: SchedulerOutput, output: ModelRunnerOutput) -> bool:
        """Takes a step whose output vLLM is about to use. Returns False if vLLM has dropped earlier ones."""
        self._overlaps.end_step(step)
        requests = self._engine.scheduler.requests
        if not (is_next := self.candidates.accept(step)):
            self.provenance.doubt_all(requests)
        if spoiled := {request_id for request_id, nans in (output.num_nans_in_logits or {}).items() if nans}:
            self.candidates.drop_requests(spoiled)
            for request in filter(None, map(requests.get, spoiled)):
                self.provenance.doubt_from(
                    request.request_id, request.num_computed_tokens - request.num_in_flight_tokens
                )
        return is_next

    def hear(self, report: Report) -> None:
        for read in report.adapter_reads:
            self.keys.adapters.note(read)
        if self.keys.epoch in report.changed_epochs:
            logger.info("The weights have changed, so Telpher gives this engine keys of its own")
            self.renew_keys()
        if report.checked:
            self.candidates.hear(report.checked)
            self.pace.note_cost(report.check_seconds)
        for job in self.jobs.settle(report.ended, report.failed):
            is_current = len(self._current(job.sources)) == len(job.sources)
            if job.hit and not is_current:
                job.failed = True
                if job.patience is None:
                    self._engine.fail_load(job.request_id)
            elif job.failed and (progress := self._requests.get(job.request_id)):
                progress.distrust()
            request = self._overlaps.request_of(job.number)
            self._count(job, self._end_overlap(request, not job.failed) if request else Way.BEFORE)
            if not job.hit:
                follow_up(job.sources)
            if wanted := [s for s in job.sources if s.is_handed and self._handovers.wants_ticket(s.request)]:
                self._handovers.hold([source.chunk for source in wanted], wanted[0].progress.chain.tenant)
            if self.announcer and job.sources and is_current and not job.failed and not (job.hit and job.hit.is_old):
                self.announcer.announce(job.sources)

    def _end_overlap(self, request: Request, succeeded: bool) -> Way:
        if not succeeded:
            self.candidates.drop_requests({request.request_id})
        return self._overlaps.end(request, succeeded)

    def has_unproven_loads(self, jobs: Sequence[int] | None = None) -> bool:
        """Asks about those that a step may read, or about some of them."""
        return bool(self._overlaps) if jobs is None else any(map(self._overlaps.request_of, jobs))

    def fail_unproven_loads(self) -> None:
        """Is for when the workers have drained."""
        for request in self._overlaps.requests():
            self._end_overlap(request, succeeded=False)

    def let_join(self) -> None:
        self._overlaps.let_join()

    def store_proven(self) -> None:
        for sources in self.candidates.take_proven():
            if current := self._current(sources):
                # A drafter runs on after its step's output.
                is_urgent = self._config.speculative_config is None and any(source.is_handed for source in current)
                self.jobs.start_store(current, is_urgent)

    def is_handing_over(self) -> bool:
        return self.jobs.has_urgent_stores() or self.candidates.has_handed()

    def _current(self, sources: Sequence[Source]) -> list[Source]:
        """Leaves out the chunks whose weights or adapter have changed since their keys were made."""
        roots = {request: self.keys.root(request) for request in dict.fromkeys(source.request for source in sources)}
        return [source for source in sources if source.progress.chain.root == roots[source.request]]

    def _count(self, job: Running, way: Way) -> None:
        size = self._finder.bytes_of([source.chunk for source in job.sources])
        self.counts.add(**amounts_of(job, way, size, self._schedulers.now()))

    def is_storing(self) -> bool:
        """vLLM's pause waits until this is false, which a stuck server must not put off."""
        return bool(self.candidates) or (
            self.jobs.is_storing() and not (self.jobs.is_late() and self._engine.is_paused())
        )

    def needs_steps(self) -> bool:
        """Only a step brings the workers' reports, and vLLM does not wait for that of an aborted request's load."""
        return self.is_storing() or any(request.is_finished() for request in self._overlaps.requests())

    def will_free_blocks(self) -> bool:
        """Says whether waiting a moment does as well as preempting a request."""
        if self.candidates.check_would_free_blocks():
            self.pace.hurry()
        pins = chain(self.candidates.pins(), self.jobs.pins())
        return not self.jobs.is_late() and any(some.will_free_blocks() for some in pins)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """Returns the answer's kv_transfer_params, which a proxy passes to a decode engine."""
        progress, ticket = self._requests.get(request.request_id), None
        is_doubtful = self.provenance.doubts(request.request_id) or request in self._overlaps.requests()
        if progress and not is_doubtful and request.status != RequestStatus.FINISHED_ERROR:
            if self._may_store() and (sources := left_by(progress, self._config, self._manager)):
                self.candidates.add_late(sources)
            if self._handovers.wants_ticket(request) and request.status != RequestStatus.FINISHED_ABORTED:
                self._handovers.hold(progress.chunks_until(progress.handed_end), progress.chain.tenant)
                ticket = self._handovers.ticket(progress)
                self.counts.add(handovers_sent=1)
        self.provenance.forget(request.request_id)
        self._give_up(request.request_id)
        report = self.requests.finish(request, progress)
        return (ticket or {}) | report if report else ticket

    def _give_up(self, request_id: str) -> None:
        self._searches.forget(request_id)
        self._migration.forget(request_id)
        self._requests.pop(request_id, None)

    def renew_keys(self) -> None:
        """What vLLM has computed so far, and all that it goes on to compute from that, is not for the new keys."""
        self.keys.renew()
        # Workers see no further change until their next check begins the epoch.
        self.pace.hurry()
        self.provenance.doubt_all(self._engine.scheduler.requests)
        for request_id in list(self._requests):
            self._give_up(request_id)
        if self.announcer:
            self.announcer.withdraw_all()

    def close(self) -> None:
        self._steering.close()
        self._searches.close()
        self._migration.close()
        self._lookout.close()
        disconnect(self._cache)
