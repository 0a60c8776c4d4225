import pytest
from support import eventually, is_up

import telpher
from telpher.connector.pulse import Pulse


@pytest.fixture
def cache(server, monkeypatch):
    monkeypatch.setattr("telpher.connector.pulse._STUCK_SECONDS", 1)
    with telpher.Cache(server=server.socket) as cache:
        yield cache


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
    eventually(lambda: is_up(cache))
    assert not pulse.has_stopped()
