"""Events for a router, metrics, and life beside another connector."""

import prometheus_client
import pytest
from servers import Server, stats
from support import eventually
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

from .engine import prompt, telpher_config
from .layers import BLOCK, FULL

SYNCHRONOUS = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
EVENTS = {"kv_events_config": KVEventsConfig(enable_kv_cache_events=True, publisher="null")}


def blocks(engine, medium):
    """Returns what a router would believe: for each block's hash, its parent, tokens and extra keys."""
    known = {}
    for event in engine.events:
        if isinstance(event, BlockStored) and event.medium == medium:
            parents = [event.parent_block_hash, *event.block_hashes]
            for i, name in enumerate(event.block_hashes):
                tokens = list(event.token_ids[i * BLOCK : (i + 1) * BLOCK])
                known[name] = (parents[i], tokens, event.extra_keys[i], event.block_size, event.kv_cache_spec_kind)
        elif isinstance(event, BlockRemoved) and event.medium == medium:
            for name in event.block_hashes:
                del known[name]
    return known


def test_events_describe_blocks_as_vllm_does(start):
    for _ in "a store", "a load after a restart":
        engine = start(**EVENTS)
        engine.ask(prompt(200), cache_salt="ann")
        assert len(blocks(engine, "CPU")) == 12
        assert blocks(engine, "CPU") == blocks(engine, "GPU")


def test_evicted_chunks_are_withdrawn(start, server):
    server.stop()
    server.start("--ram=2MiB", "--policy=lru")
    engine = start(layers=[FULL] * 8, **EVENTS)
    for seed in range(12):
        engine.ask(prompt(260, seed))
    assert stats(server.socket).ram_evictions > 0

    def router_agrees():
        engine.ask(prompt(5))
        return len(blocks(engine, "CPU")) == 4 * stats(server.socket).chunks

    eventually(router_agrees)


@pytest.mark.parametrize("cause", ["reset", "server"])
def test_everything_is_withdrawn_when_it_is_out_of_reach(start, server, cause):
    engine = start(**EVENTS)
    engine.ask(prompt(200))
    assert blocks(engine, "CPU")
    engine.scheduler.reset_connector_cache() if cause == "reset" else server.kill()
    eventually(lambda: engine.ask(prompt(5)) == 0 and not blocks(engine, "CPU"))


@pytest.mark.parametrize("alone", [True, False])
def test_metrics(start, server, alone):
    start().ask(prompt(200))
    server.stop()
    server.start()
    engine = start(beside=() if alone else (None, SYNCHRONOUS))
    engine.ask(prompt(193))
    registry, transfer = prometheus_client.CollectorRegistry(), engine.config.kv_transfer_config
    kinds = {
        kind: lambda kind=kind, **fields: kind(**fields, registry=registry)
        for kind in (prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram)
    }
    page = KVConnectorFactory.get_connector_class(transfer).build_prom_metrics(
        engine.config, kinds, ["engine"], {0: [0]}
    )
    log, lines = KVConnectorLogging(transfer), []
    for data in filter(None, (step.kv_connector_stats for step in engine.stats)):
        log.observe(data)
        page.observe(data)
    log.log(lambda *parts: lines.append(str(parts)))
    assert registry.get_sample_value("vllm:telpher_loaded_tokens_total", {"engine": "0"}) == 192
    assert (
        registry.get_sample_value("vllm:telpher_loaded_bytes_total", {"engine": "0"}) == 24 * FULL.spec.page_size_bytes
    )
    assert "loaded_tokens" in lines[0]
    assert engine.stats[0].connector_prefix_cache_stats.hits_by_source == {"disk": 192}


def test_the_first_connector_with_a_hit_loads_and_all_store(start, server):
    second = Server(server.socket.with_name("second.sock"), server.folder.with_name("second"))
    try:
        settings = {"server": str(second.socket)}
        start(settings=settings).ask(prompt(200))
        engine = start(beside=(None, telpher_config(settings | {"chunk_tokens": 64})))
        assert engine.ask(prompt(300)) == 192
        assert stats(server.socket).loaded_bytes == 0
        assert [stats(each.socket).chunks for each in (server, second)] == [5, 5]
        assert start(beside=(None, telpher_config(settings | {"chunk_tokens": 64}))).ask(prompt(300)) == 288
        assert stats(second.socket).loaded_bytes == 24 * FULL.spec.page_size_bytes
    finally:
        second.stop()
