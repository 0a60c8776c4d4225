import gzip
import io
import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from peer import Peer, noise

from telpher import ClosedError, DeniedError, InvalidError, LimitError, NoPathError, StaleError, transfer

MISTAKES = [
    ("endpoint.put(region, key.span(1, 64))", InvalidError, "64 bytes at offset 1 lie outside"),
    ("endpoint.put(region, key.span(2**63 - 1, 64))", InvalidError, "outside"),
    ("endpoint.put(region, key.span(2**63))", InvalidError, "out of range"),
    ("endpoint.put(region, key.span(-1))", InvalidError, "offset is -1"),
    ("endpoint.put(region, key.span(0, 8))", InvalidError, "local side has 64 bytes"),
    ("endpoint.put(region, key.span(0, 8, count=8, stride=4))", InvalidError, "overlap"),
    ("endpoint.put(region, key.span(0, 1, count=2**40))", LimitError, "descriptors"),
    ("endpoint.put(region, key.ranges([0, -32], 32))", InvalidError, "index -32"),
    ("endpoint.put(region, key.ranges([0, 32], [32]))", InvalidError, "2 offsets, and 1 sizes"),
    ("endpoint.put(region, key.ranges([0, 32], [96, -32]))", InvalidError, "96 bytes"),
    ("endpoint.put(region, readable)", DeniedError, "not registered for writing"),
    ("endpoint.put(region, closed)", StaleError, "not registered"),
    ("endpoint.put(key, region)", InvalidError, "none of this agent's regions"),
    ("endpoint.put(data, key)", InvalidError, "ndarray: want a Span"),
    ("endpoint.put(region, str(key))", InvalidError, "str: want a Span"),
    ("endpoint.put(region, key, notify='text')", InvalidError, "str: want bytes"),
    ("endpoint.put(region, key, notify=bytes(1 << 17))", LimitError, "131072 bytes"),
    ("endpoint.put(region, key, timeout=-1)", InvalidError, "timeout is -1"),
    ("endpoint.put(region, key, stream=7)", InvalidError, "no stream of host"),
    ("endpoint.get(agent.register(bytes(64)), key)", InvalidError, "read-only"),
    ("endpoint.prepare(agent.register(bytes(64)), key).get()", InvalidError, "read-only"),
    ("endpoint.fetch_add(key, 4, 1)", InvalidError, "multiple of 8"),
    ("endpoint.fetch_add(key, 0, 2**64)", InvalidError, "delta is 18446744073709551616"),
    ("endpoint.fetch_add(readable, 0, 1)", DeniedError, "writing"),
    ("pages.put([8], [0])", InvalidError, "is 8, in a list of 8"),
    ("pages.put([-1], [0])", InvalidError, "is -1"),
    ("pages.put([0.5], [0])", InvalidError, "not a list of 64-bit integers"),
    ("pages.put(3, 3)", InvalidError, "not a list"),
    ("pages.put(np.ones(8, bool))", InvalidError, "type bool"),
    ("pages.put([False, True], [True, False])", InvalidError, "local holds booleans"),
    ("pages.put(np.zeros((2, 4), int))", InvalidError, r"shape \(2, 4\)"),
    ("pages.put([], None)", InvalidError, "local side has 0 bytes"),
    ("pages.close() or pages.put()", ClosedError, "list"),
    ("region.close() or endpoint.put(region, key)", ClosedError, "deregistered"),
    ("region.close() or pages.put()", ClosedError, "deregistered"),
    ("endpoint.close() or endpoint.put(region, key)", ClosedError, "endpoint"),
    ("agent.close() or endpoint.put(region, key)", ClosedError, "endpoint"),
    ("agent.close() or agent.receive()", ClosedError, "agent"),
    ("region.span_of(data[[1, 2]])", InvalidError, "not within the region"),
    ("agent.register(data[1:]).span_of(data[::-1])", InvalidError, "not within the region"),
    ("region.span_of(np.broadcast_to(data, (1 << 23, 8, 8)))", LimitError, "8388608 separate runs"),
    ("region.pages(data[:, ::2])", InvalidError, "not dense"),
    ("region.memory()", InvalidError, "not from Agent.alloc"),
    ("pickle.dumps(region)", InvalidError, "send its key"),
    ("pickle.dumps(agent)", InvalidError, "send its address"),
    ("pickle.dumps(endpoint)", InvalidError, "Endpoint cannot"),
    ("pickle.dumps(pages)", InvalidError, "List cannot"),
    ("agent.register(data[:, :4])", InvalidError, r"strides \(8, 1\).*register its base"),
    ("agent.register([1])", InvalidError, "is a list"),
    ("agent.register(np.array([None]))", InvalidError, "Python objects"),
    ("agent.register(b'text', 'read-write')", InvalidError, "tensor is read-only"),
    ("agent.register(data, 'read')", InvalidError, "access is 'read'"),
    ("agent.register_file('name')", InvalidError, "want an open file"),
    ("agent.register_file(10**6)", InvalidError, "bad file descriptor"),
    ("agent.register_file(io.BytesIO(b'text'))", InvalidError, "BytesIO: want an open file"),
    ("agent.register_file(gzip.open(os.devnull))", InvalidError, "GzipFile: want an open file"),
    ("agent.alloc(-1)", InvalidError, "-1 bytes"),
    ("agent.connect(agent.address, path='rdma')", InvalidError, '"rdma"'),
    ("agent.connect(agent.address, path='ucx')", NoPathError, "ucx"),
    ("transfer.Agent(secret='')", InvalidError, "secret is empty"),
    ("transfer.Agent(secret='short')", InvalidError, "5 bytes"),
    ("transfer.Agent(listen='127.0.0.1')", InvalidError, "missing port"),
]


@pytest.fixture(scope="module")
def target():
    with Peer() as peer:
        closed = peer.offer(noise(64))
        peer("region.close()")
        readable = peer("(other := agent.register(noise(64), 'read-only')).key")
        yield SimpleNamespace(peer=peer, closed=closed, readable=readable, key=peer.offer(noise(64)))


@pytest.mark.parametrize(("source", "error", "words"), MISTAKES, ids=[source for source, *_ in MISTAKES])
def test_a_mistake_is_named_and_changes_no_byte(agent, target, source, error, words):
    data = np.zeros((8, 8), np.uint8)
    region, endpoint = agent.register(data), agent.connect(target.peer.address)
    pages = endpoint.prepare(region.pages(), target.key.span(0, 8, count=8))
    modules = {"gzip": gzip, "io": io, "np": np, "os": os, "pickle": pickle, "transfer": transfer}
    names = modules | vars(target) | locals()
    with pytest.raises(error, match=words):
        eval(source, names).wait()
    assert not data.any()
    assert np.array_equal(target.peer("data"), noise(64))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("agent.connect(text.encode(), secret='s' * 16)", "address is a bytes"),
        ("agent.connect(text, secret='s' * 16)", "only the host and port"),
        ("agent.connect(agent.address, secret='s' * 16)", "only the host and port"),
        ("transfer.Key(text.encode())", "key is a bytes"),
    ],
)
def test_an_address_in_the_wrong_place_is_not_quoted(agent, source, words):
    text = agent.address.reveal()
    with pytest.raises(InvalidError, match=words) as raised:
        eval(source, {"transfer": transfer} | locals())
    assert text.rpartition("/")[2][:16] not in str(raised.value)
