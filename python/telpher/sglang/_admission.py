"""Offers SGLang a hit when it is about to admit a request, and keeps the request waiting for a lookup or a load."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.managers.schedule_policy import AddReqResult
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import ExternalCacheHitMarker

from .. import Tier
from ..connector.finder import Found
from ..connector.misses import note_offer
from ..connector.offers import Offer, Offers
from ..connector.progress import Progress
from ..connector.searches import Searches
from ..connector.ways import Batch, Timetable, Way
from ._keys import KeyChain
from ._link import Link
from ._loads import Loads
from ._retries import Retries, may_retry

# What a waiting request has loaded may be evicted before it runs, and that could go on for ever.
_MOST_LOADS_IN_A_ROW = 3


class Admission:
    def __init__(self, link: Link, loads: Loads, retries: Retries, timetable: Timetable) -> None:
        self._link = link
        self._loads = loads
        self._retries = retries
        self._timetable = timetable
        self._searches = Searches(link.finder)
        self._offers = Offers(link.finder, link.shorts, link.geometry)
        # Another host may have to fetch its share from a slow tier, and SGLang copies a state before it calls any hook.
        self._may_overlap = not (link.split.has_several_hosts() or link.tree.is_mamba_enabled)
        self._latest_match = "", 0
        self._tries: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def note_match(self, key: Any, request: Any, result: Any) -> Any:
        """Takes the place of SGLang's lookup, which would hash every page of every waiting request at every step."""
        self._latest_match = request.rid, len(key)
        return result

    def add(self, add: Callable[..., Any], adder: Any, request: Any, **options: object) -> Any:
        """SGLang has just matched the request with its tree."""
        if self._retries.is_void(request) or self._loads.is_loading(request) or self._lacks_seat(adder):
            return self._pass_over(request)
        if (progress := self._link.begin(request)) and not self._offer(progress, request, adder):
            return self._pass_over(request)
        result = add(adder, request, **options)
        self._link.tree.linker.hit_markers.pop(request.rid, None)
        if self._loads.is_loading(request):
            self._tries[request] = self._tries.get(request, 0) + 1
            return self._pass_over(request)
        if progress and progress.hit and adder.can_run_list and adder.can_run_list[-1] is request:
            self._link.counts.add({"declined_tokens": progress.hit.available - progress.hit.end})
            progress.hit, progress.was_admitted = None, True
            self._tries.pop(request, None)
        return result

    def _lacks_seat(self, adder: Any) -> bool:
        """A request that loads has a seat, by which SGLang sizes its pool of states, but SGLang does not count it."""
        if not self._loads:
            return False
        admitted, running = adder.can_run_list, adder.running_batch
        held = sum(request.kv.holds_kv for request in admitted)
        seats = self._link.scheduler.get_num_allocatable_reqs(len(running.reqs), None, running, held)
        return bool(len(self._loads) + len(admitted) >= seats)

    def _pass_over(self, request: Any) -> Any:
        # With priorities SGLang may have preempted others for it, which must not get its place. To give back what its
        # match has taken for a recurrent state, SGLang has to be told that it was not admitted.
        has_to_stop = self._link.scheduler.enable_priority_preemption or request.kv.holds_mamba
        return AddReqResult.OTHER if has_to_stop else AddReqResult.CONTINUE

    def _offer(self, progress: Progress, request: Any, adder: Any) -> bool:
        """Returns False if the request has to wait."""
        link, start = self._link, request.prefix_len
        if progress.hit and progress.loaded and start >= progress.loaded.stop:
            return True
        progress.chain.extend()
        matched, most = self._latest_match
        may_load = matched == request.rid and progress.may_load and self._tries.get(request, 0) < _MOST_LOADS_IN_A_ROW
        most = min(most, progress.chain.known_tokens()) if may_load and link.worker else 0
        if (choice := link.ranks.decide(lambda: self._choose(progress, request, most, adder))) is None:
            return False
        offer, way, arrival = choice
        progress.begin(*offer)
        note_offer(progress, len(request.full_untruncated_fill_ids) - 1, most)
        progress.way, progress.arrival = way, arrival
        if (end := offer.hit.end) > start:
            if self._loads.covers(progress, start):
                return False
            self._mark(request, start, end)
        return True

    def _choose(self, progress: Progress, request: Any, most: int, adder: Any) -> tuple[Offer, Way, float] | None:
        """Is all of an offer that depends on a server or a clock."""
        link, keys, tenant = self._link, progress.chain.keys, progress.chain.tenant
        if progress.hit:
            found: Found | None = link.finder.find_again(keys, tenant, progress.found)
        else:
            found = self._searches.find(request.rid, keys, tenant)
        if found is None:
            return None
        offer = self._best(progress, found, request.prefix_len, most)
        hit = offer.hit
        may_overlap = hit.end > hit.start and self._may_overlap and may_retry(request)
        if not (may_overlap and (size := link.finder.bytes_in_ram(offer.offered, hit))):
            return offer, Way.BEFORE, 0
        rate, left = offer.offered.rates.get(Tier.RAM), len(request.full_untruncated_fill_ids) - hit.end
        seconds = size / rate if rate else None
        way, arrival = self._timetable.plan(seconds, self._loads.queued_until(), left, self._others(adder))
        # SGLang can put a load under no step but the one that admits its request.
        return offer, Way.WITHIN if way is Way.WITHIN else Way.BEFORE, arrival

    def _others(self, adder: Any) -> Batch:
        decoders = len(adder.running_batch.reqs) if adder.running_batch else 0
        admitted = sum(request.extend_len for request in adder.can_run_list)
        return Batch(decoders + len(self._link.scheduler.waiting_queue) - 1, decoders + admitted)

    def _best(self, progress: Progress, found: Found, start: int, most: int) -> Offer:
        link, chain, speed = self._link, progress.chain, self._timetable.tokens_per_second()
        assert isinstance(chain, KeyChain)
        while True:
            # Each host loads only its own share.
            offer = self._offers.best(progress, found, start, most, speed and speed / len(link.split.places))
            hit = offer.hit
            most = max(start, chain.clear_of_media(hit.end, link.tree.page_size))
            # Full attention can stop at any page.
            if most == hit.end or len(link.pools) == 1:
                return offer._replace(hit=replace(hit, end=most, available=hit.available - hit.end + most))

    def _mark(self, request: Any, start: int, end: int) -> None:
        """Does what SGLang's own lookup does after a hit, with the pages' numbers for their hashes."""
        page = self._link.tree.page_size
        self._link.tree.linker.hit_markers[request.rid] = ExternalCacheHitMarker(range((end - start) // page), start)
        request.last_host_node, request.host_hit_length = request.best_match_node, end - start
        request.num_matched_prefix_tokens = end
        for pool in self._link.pools:
            if pool.group.reach:
                request.swa_host_hit_length = min(pool.group.reach, end - start)
            elif pool.group.is_state:
                request.mamba_host_hit_length = 1

    def end_step(self) -> None:
        self._searches.end_step()

    def forget(self, request_id: str) -> None:
        self._searches.forget(request_id)

    def close(self) -> None:
        self._searches.close()
