"""SGLang's interface for a linker, and the places in its scheduler that the interface leaves out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from sglang.srt.environ import envs
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinker

from ..connector.hooks import intercept, required_caller
from ..connector.settings import read_settings
from ..connector.ways import Timetable
from ._admission import Admission
from ._calls import Calls
from ._gate import Gate
from ._identity import has_stock_backends
from ._link import Link
from ._loads import Loads
from ._requests import Requests
from ._reserve import release
from ._retries import Retries
from ._stores import Stores
from ._support import check_engine


class TelpherLinker(UnifiedCacheLinker):  # type: ignore[misc, unused-ignore]
    """Keeps SGLang's KV cache in a `telpher serve`. SGLang makes one in the scheduler of each rank."""

    def __init__(self, server_args: Any, params: Any, *, extra_config: Mapping[str, Any], **_: object) -> None:
        self._scheduler = required_caller("tp_worker", "scheduler")
        self._arguments = server_args.resolved_dict()
        self._settings = read_settings(extra_config, self._arguments["tp_size"])
        check_engine(self._arguments, self._scheduler.model_config)
        self.layer_done_counter = Gate()
        # SGLang asks only whether a window's pages are kept.
        self.pools = {PoolName.SWA: None}
        # The tree and most of the scheduler do not exist yet. This is the last that the scheduler's constructor does.
        intercept(self._scheduler, "init_startup_timing_summary", self._join)

    def _join(self, end_start: Callable[[], None]) -> None:
        scheduler, gate = self._scheduler, self.layer_done_counter
        release(scheduler)
        self._link = link = Link(scheduler, self._arguments, self._settings)
        layers = {layer for pool in link.pools for layer in pool.layers}
        gate.watch(layers, has_stock_backends(scheduler.tp_worker.model_runner))
        speed = self._settings.prefill_tokens_per_second
        is_one_graph = self._arguments["cuda_graph_config"]["prefill"]["backend"] == "full"
        waves = len(layers) if gate.trusts_hooks and not is_one_graph else 1
        most_tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        # A step under way may still write to the slots that SGLang hands out, so no load overtakes it.
        self._timetable = Timetable(waves, False, most_tokens, link.geometry.chunk_tokens, speed)
        self._retries = Retries(scheduler)
        self._loads, self._stores = Loads(link, gate, self._retries), Stores(link)
        self._requests = Requests(link)
        self._admission = Admission(link, self._loads, self._retries, self._timetable)
        self._calls = Calls(link, self._loads, self._stores)
        self._hook(scheduler, link.tree)
        end_start()

    def _hook(self, scheduler: Any, tree: Any) -> None:
        # With this the tree would hash every page that it takes, and offload by nodes.
        tree.tree_core.enable_external_cache_linker = False
        # With this a prompt would hit only where an earlier one has ended. The tree evicts those windows instead.
        envs.SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS.set(False)
        tree.linker.match = self._admission.note_match
        tree.check_hicache_events = self._advance
        intercept(tree, "checkpoint_into_tree", self._stores.follow_insert)
        intercept(tree, "checkpoint_into_tree", self._requests.follow_insert)
        intercept(scheduler, "_add_request_to_queue", self._requests.arrive)
        intercept(tree.linker, "load_back", self._loads.load_back)
        intercept(tree.linker, "release_request", self._release_request)
        intercept(scheduler.get_prefill_adder_class(), "add_one_req", self._admission.add)
        intercept(type(scheduler.output_streamer), "stream_output", self._retries.hide)
        intercept(scheduler, "_request_dispatcher", self._calls.dispatch)
        intercept(scheduler, "update_running_batch", self._decode)
        intercept(scheduler, "is_disable_overlap_for_batch", self._sends_tokens_first)
        intercept(scheduler, "run_batch", self._begin_step)
        intercept(scheduler, "process_batch_result", self._end_step)
        intercept(scheduler, "maybe_sleep_on_idle", self._sleep)

    def _advance(self) -> None:
        """Is the first that the scheduler does for each step. With nothing under way, the ranks do not speak."""
        if self._loads or self._stores:
            # SGLang tries to admit again only when a request has ended, but jobs give slots back too.
            self._scheduler.running_batch.batch_is_full = False
        self._retries.requeue()
        self._admission.end_step()
        self._loads.advance()
        self._stores.advance()

    def _release_request(self, forget: Callable[[str], None], request_id: str) -> None:
        forget(request_id)
        self._loads.cancel(request_id)
        self._admission.forget(request_id)

    def _decode(self, update: Callable[[Any], Any], batch: Any) -> Any:
        """Gives up the slots that jobs have, before SGLang retracts a request, or aborts the last, for want of them."""
        if self._stores and not batch.check_decode_mem():
            self._stores.drain()
        if self._loads and not batch.check_decode_mem():
            self._loads.cancel_all()
        return update(batch)

    def _sends_tokens_first(self, sends: Callable[..., object], batch: Any, last_batch: Any) -> bool:
        """The last step's tokens must not wait for this one's loads, which follow that step and then keep the host."""
        # A request that ended now would still be in a mixed step, without its windows, and write to the tree's slots.
        is_early = last_batch and self._loads.are_in_step() and not batch.forward_mode.is_mixed()
        return bool(sends(batch, last_batch) or is_early)

    def _begin_step(self, run: Callable[..., object], batch: Any, *rest: object) -> object:
        tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else len(batch.reqs)
        self._timetable.begin_step(self._scheduler.forward_ct + 1, tokens, self._loads.step_arrival())
        self._loads.begin_step()
        return run(batch, *rest)

    def _end_step(self, process: Callable[[Any, object], None], batch: Any, result: object) -> None:
        process(batch, result)
        self._timetable.end_step(batch.forward_iter)
        self._retries.end_step(batch.reqs)
        self._requests.end_step()

    def _sleep(self, sleep: Callable[[], None]) -> None:
        if not self._stores:
            sleep()

    # SGLang's interface.

    def load(self, rid: str, transfers: Sequence[Any]) -> bool:
        return self._loads.start_within(transfers)

    def cancel_queued_load(self, rid: str) -> bool:
        return self._loads.cancel(rid)

    def start_layer_wise_loading(self) -> int:
        self._loads.check_weights()
        return 0 if self._loads.are_in_step() else -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        """SGLang would abort all the step's loading requests if it heard of a failure."""
        self._loads.end_step()
        return True

    def reset(self) -> None:
        self._calls.flush()

    def close(self) -> None:
        """The ranks may be ending for different reasons, so this speaks to none."""
        if hasattr(self, "_admission"):
            self._admission.close()
            self._requests.close()
            self._link.close()

    def lookup(self, *arguments: object, **named: object) -> NoReturn:
        raise RuntimeError("Telpher finds and stores by request, and SGLang has gone past it to do so by node")

    offload = num_completed_offloads = pop_completed_offload = lookup
