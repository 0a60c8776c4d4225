"""vLLM's real planner and scheduler, stepped by hand so that a test can act between any two steps."""

import itertools
import pickle
import time
from collections import Counter, deque
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from queue import SimpleQueue

from support import is_up
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from .layers import BLOCK, FULL
from .rank import GARBAGE, IS_035, Rank, Work

WRONG_DRAFT = 7
PATIENT = f"{__package__}.patient"
_CLOCK_REALTIME_COARSE = 5


def prompt(length, seed=0):
    return [1000 + (seed * 7919 + position * 31) % 40000 for position in range(length)]


def answer(position):
    """The token that the model gives at a position."""
    return 100 + position % 800


def telpher_config(settings, module="telpher.vllm"):
    return {
        "kv_connector": "TelpherConnector",
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {name: value for name, value in settings.items() if value is not None},
    }


def transfer_config(settings, beside=(), fields=None, module="telpher.vllm"):
    """beside lists the connectors of a MultiConnector, with None for Telpher."""
    connector = telpher_config(settings, module)
    if beside:
        children = {"connectors": [child or connector for child in beside]}
        connector = {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children}
    return KVTransferConfig(**connector | {"kv_load_failure_policy": "recompute"} | (fields or {}))


def make_config(model, settings, beside=(), transfer=None, **arguments):
    defaults = {"max_num_batched_tokens": 1024, "max_num_seqs": 8, "enable_prefix_caching": True, "dtype": "bfloat16"}
    return EngineArgs(
        model=str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        kv_transfer_config=transfer_config(settings, beside, transfer),
        **defaults | {"block_size": BLOCK} | arguments,
    ).create_engine_config()


def plan(config, layers, layout, blocks):
    """Returns each rank's KV cache config, and the scheduler's."""
    config.cache_config.kv_cache_layout, config.cache_config.num_gpu_blocks_override = layout, blocks
    ranks = config.parallel_config.world_size
    stages = config.parallel_config.pipeline_parallel_size
    named = [
        {f"model.layers.{n}.attn": layer for n, layer in enumerate(layers) if n * stages // len(layers) == stage}
        for stage in range(stages)
        for _ in range(ranks // stages)
    ]
    groups = kv_cache_planning.get_global_kv_cache_groups(config, named)
    if IS_035:
        caches = kv_cache_planning.get_kv_cache_configs(config, named, [1 << 30] * ranks, groups)
        cache = kv_cache_utils.generate_scheduler_kv_cache_config(caches)
    else:
        cache, caches = kv_cache_planning.plan_kv_cache(config, named, [1 << 30] * ranks, groups)
    config.cache_config.num_gpu_blocks = blocks
    return caches, cache


class Executor:
    def __init__(self, ranks):
        self._ranks = ranks
        self.before_next_call = None

    def prepare(self):
        hook, self.before_next_call = self.before_next_call, None
        if hook:
            hook()

    def collective_rpc(self, method, args):
        self.prepare()
        return [
            pickle.loads(pickle.dumps(rank.run(*pickle.loads(pickle.dumps((method, args)))))) for rank in self._ranks
        ]


class Engine:
    def __init__(
        self,
        model,
        settings,
        *,
        layers=(FULL, FULL),
        layout="LBHNC",
        blocks=256,
        kernel_block=None,
        overlap=False,
        adjust=None,
        make_rank=Rank,
        in_process=False,
        only_rank=None,
        worker_apart=False,
        **arguments,
    ):
        """overlap is async scheduling, which vLLM turns off on a CPU. adjust may change the config likewise.

        in_process makes it pass for an engine in its caller's process, which is stepped only for requests.
        With only_rank it has just that worker, as under vLLM's external_launcher.
        As on a GPU, a lone worker passes for one in the scheduler's process, unless worker_apart.
        """
        self.config = config = make_config(model, settings, **{"max_model_len": 512} | arguments)
        config.scheduler_config.async_scheduling = overlap
        if config.parallel_config.world_size == 1 and not worker_apart:
            config.parallel_config.distributed_executor_backend = "uni"
        # Files get their times from a clock that lags, and whatever a test writes from now on has to look new.
        while time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) < int(config.instance_id):
            time.sleep(0.001)
        if adjust:
            adjust(config)
        caches, cache = plan(config, layers, layout, blocks)
        self._own = range(len(caches)) if only_rank is None else [only_rank]
        self.ranks = [make_rank(config, deepcopy(caches[number]), number, kernel_block) for number in self._own]
        block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            config, cache, StructuredOutputManager(config), block_size, hash_size, collect_stats=True
        )
        self.model_executor = Executor(self.ranks)
        if not in_process:
            self.run_busy_loop, self.input_queue, self.output_queue = self.drain, SimpleQueue(), SimpleQueue()
        self.introduce()
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_size, sha256, config.num_hash_lookahead_tokens)
        self._aggregator = KVOutputAggregator(len(self.ranks))
        self._unanswered = deque()
        self._depth = config.max_concurrent_batches
        self._numbers = itertools.count()
        self._flavours, self._positions = {}, {}
        self.weights = Path(model, "pytorch_model.bin").read_bytes()
        # Lets a request read what other weights or another connector left in vLLM's own cache.
        self.is_credulous = False
        self.nans = Counter()
        self.computed = Counter()
        self.counts = Counter()
        self.stats = []
        self.transfer_params = {}
        self.events = []
        self.scheduler.kv_event_publisher.publish = lambda batch: self.events.extend(batch.events)

    def introduce(self):
        keys = [divmod(number, self.config.parallel_config.tensor_parallel_size) for number in self._own]
        words = {key: rank.call("get_handshake_metadata") for key, rank in zip(keys, self.ranks, strict=True)}
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(pickle.loads(pickle.dumps(words)))

    @property
    def identity(self):
        return self.scheduler.connector._scheduler.namespace.identity

    def is_connected(self):
        """A server counts a client before that has heard of it."""
        sides = [self.scheduler.connector._scheduler, *(rank.telpher_sides[0] for rank in self.ranks)]
        return all(is_up(side._cache) for side in sides)

    def add(self, tokens, new_tokens=1, flavour="", sampling=None, limits=None, **fields):
        extra = limits and {"kv_transfer_params": limits}
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, extra_args=extra, **sampling or {})
        request = Request(str(next(self._numbers)), tokens, params, None, block_hasher=self._hasher, **fields)
        self._flavours[request.request_id] = flavour
        self.scheduler.add_request(request)
        return request

    def train(self, rank=0, step=100):
        """Changes one in so many of a rank's weights, and tells nobody."""
        self.ranks[rank].model.weight.data.view(-1)[step - 1 :: step] += 1
        self.weights += b" trained"

    @contextmanager
    def paused(self):
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True)
        yield
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def collective_rpc(self, function):
        return [getattr(rank, function)() if isinstance(function, str) else function(rank) for rank in self.ranks]

    def _notify_idle_state_callbacks(self):
        pass

    def execute_dummy_batch(self):
        pass

    def abort_requests(self, request_ids):
        self.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED)

    def ask(self, tokens, new_tokens=1, **fields):
        """Runs a request to its end, and returns how many of its prompt's tokens were not computed."""
        request = self.add(tokens, new_tokens, **fields)
        self.drain()
        assert request.num_output_tokens == new_tokens
        return request.num_tokens - 1 - self.computed[request.request_id]

    def run_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the engine hangs"
            self.step()

    def drain(self):
        self.run_until(lambda: not self.scheduler.has_requests() and not self._unanswered)
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, "blocks have leaked"
        assert not any(block.ref_cnt for block in pool.blocks if not block.is_null)

    def lose_outputs(self):
        """Is how vLLM recovers from a fault in the steps under way."""
        self._unanswered.clear()
        self.scheduler.processed_step_seq = self.scheduler.sched_step_seq
        self.abort_requests(None)

    def step(self, before_workers=None):
        if busy := self.scheduler.has_requests():
            self.model_executor.before_next_call = before_workers
            step = self.scheduler.schedule()
            self.model_executor.prepare()
            self._unanswered.append((step, self._execute(step)))
        if self._unanswered and (len(self._unanswered) >= self._depth or not busy):
            self._answer(*self._unanswered.popleft())

    def _execute(self, step):
        self._positions.update({new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs})
        for new in step.scheduled_new_reqs:
            if self.scheduler.requests[new.req_id].drop_stale_output and not new.num_computed_tokens:
                # What it computed from a failed load counts for nothing.
                self.computed[new.req_id] = 0
        ids = list(step.num_scheduled_tokens)
        works = [self._work(step, self.scheduler.requests[request_id]) for request_id in ids]
        sampled = [self._sample(self.scheduler.requests[request_id]) for request_id in ids]
        output = ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled, num_nans_in_logits=dict(self.nans))
        sent = pickle.dumps((step, works, output))
        outputs = [rank.execute_model(*pickle.loads(sent)) for rank in self.ranks]
        for tokens, *others in zip(*(output.sampled_token_ids for output in outputs), strict=True) if works else ():
            tokens[:] = [GARBAGE] if [GARBAGE] in others else tokens
        if not works:
            time.sleep(0.001)
        return self._aggregator.aggregate(pickle.loads(pickle.dumps(outputs)))

    def _work(self, step, request):
        name, manager = request.request_id, self.scheduler.kv_cache_manager
        drafts = len(step.scheduled_spec_decode_tokens.get(name, ()))
        start, count = self._positions[name], step.num_scheduled_tokens[name] - drafts
        self._positions[name] += count
        self.computed[name] += count
        known = list(request.all_token_ids)[: start + count]
        tokens = known + [answer(position) for position in range(len(known), start + count)] + [WRONG_DRAFT] * drafts
        reads_from = [max(0, group.get_num_skipped_tokens(start)) for group in manager.coordinator.single_type_managers]
        if self.is_credulous:
            reads_from = [start] * len(reads_from)
        saved = {} if IS_035 else step.mamba_prefill_checkpoints or {}
        detached = {group: states[name] for group, states in saved.items() if name in states}
        flavour = repr((self.weights, self._flavours[name]))
        return Work(tokens, start, manager.get_block_ids(name), reads_from, flavour, detached)

    def _sample(self, request):
        position = self._positions[request.request_id]
        return [answer(position)] if position >= request.num_tokens else []

    def _answer(self, step, output):
        for outputs in self.scheduler.update_from_output(step, output).values():
            assert not any(GARBAGE in sent.new_token_ids for sent in outputs.outputs), "vLLM has sent a wrong token"
            self.transfer_params |= {sent.request_id: sent.kv_transfer_params for sent in outputs.outputs}
            if stats := outputs.scheduler_stats:
                self.stats.append(stats)
                data = stats.kv_connector_stats or {}
                self.counts.update(data.get("TelpherConnector", data))
        if (drafts := self.config.num_speculative_tokens) and self._depth == 1:
            ids = [request.request_id for request in self.scheduler.running]
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, [[WRONG_DRAFT] * drafts for _ in ids]))

    def close(self):
        self.scheduler.shutdown()
        while self.ranks:
            self.ranks.pop().call("shutdown")
