from contextlib import suppress

import pytest
from support import eventually

import telpher
from telpher.connector.pulse import Pulse


@pytest.fixture
def cache(server, monkeypatch):
    monkeypatch.setattr("telpher.connector.pulse._STUCK_SECONDS", 1)
    with telpher.Cache(server=server.socket) as cache:
        yield cache


def is_connected(cache):
    with suppress(telpher.UnavailableError):
        return bool(cache.stats())
    return False


def test_a_server_that_goes_on(server, cache):
    pulse = Pulse(cache)
    server.pause()
    eventually(pulse.has_stopped)
    server.resume()
    eventually(lambda: not pulse.has_stopped())


def test_a_stuck_servers_successor_is_not_taken_for_stuck(server, cache):
    pulse = Pulse(cache)
    server.pause()
    eventually(pulse.has_stopped)
    server.lose_all()
    eventually(lambda: is_connected(cache))
    assert not pulse.has_stopped()
