"""The choice of a way to load, on a clock that the test winds."""

import pytest

from telpher.connector.ways import Batch, Timetable, Way

MS = 1e-3
IDLE, DECODERS = Batch(0, 0), Batch(8, 8)


class Clock:
    now = 100.0


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("telpher.connector.ways.monotonic", lambda: clock.now)
    return clock


def decoding(clock, layers=32, overtakes=True, under_way=True):
    """An engine whose steps take 7 ms, and 30 µs for each token, and which has just begun one."""
    table = Timetable(layers, overtakes, 8192, 256, 1 / 30e-6)
    for step in range(3):
        table.begin_step(step, 8, 0)
        clock.now += 7 * MS
        table.end_step(step)
    if under_way:
        table.begin_step("under way", 8, 0)
    return table


@pytest.mark.parametrize("seconds", [None, 1 * MS, 1000 * MS])
def test_an_idle_engine_loads_within_the_step(clock, seconds):
    assert decoding(clock, under_way=False).plan(seconds, 0, 8, IDLE)[0] is Way.WITHIN


def test_a_busy_engine_does_not_wait_for_a_load_of_unknown_length(clock):
    assert decoding(clock).plan(None, 0, 2048, DECODERS)[0] is Way.BEFORE


@pytest.mark.parametrize(
    ("load_ms", "tokens", "engine", "way"),
    [
        (28, 8, {}, Way.JOINING),
        (28, 2048, {}, Way.WITHIN),
        (28, 2048, {"layers": 1}, Way.JOINING),
        (20, 256, {}, Way.WITHIN),
        (20, 256, {"overtakes": False}, Way.JOINING),
        (20, 256, {"under_way": False}, Way.JOINING),
        (400, 100_000, {}, Way.JOINING),
    ],
)
def test_a_busy_engine_loads_within_a_step_that_hides_it(clock, load_ms, tokens, engine, way):
    assert decoding(clock, **engine).plan(load_ms * MS, 0, tokens, DECODERS)[0] is way


def test_a_load_waits_for_earlier_ones(clock):
    table = decoding(clock)
    way, first = table.plan(14 * MS, 0, 256, DECODERS)
    assert (way, first) == (Way.WITHIN, pytest.approx(clock.now + 14 * MS))
    assert table.plan(14 * MS, first, 8, DECODERS) == (Way.JOINING, pytest.approx(clock.now + 28 * MS))


def test_a_request_joins_the_first_step_that_hides_the_rest(clock):
    table = decoding(clock)
    _, arrival = table.plan(40 * MS, 0, 8, DECODERS)
    running, steps = "under way", 0
    while not table.may_join(arrival, 8, DECODERS):
        table.begin_step(steps, 8, 0)
        clock.now += 7 * MS
        table.end_step(running)
        running, steps = steps, steps + 1
    assert steps == 4, "the step after the one under way begins at 35 ms, and ends at 42"


def test_the_more_would_wait_the_less_they_may(clock):
    table = decoding(clock)
    assert [table.may_join(clock.now + 17 * MS, 8, Batch(count, count)) for count in (0, 1, 8)] == [True, True, False]


def test_a_step_that_waited_for_a_load_is_not_taken_for_computing(clock):
    table = decoding(clock, under_way=False)
    for step in range(20):
        table.begin_step(step, 8, clock.now + 50 * MS)
        clock.now += 50 * MS
        table.end_step(step)
    assert table.plan(28 * MS, 0, 8, DECODERS)[0] is Way.JOINING


def test_a_long_step_is_timed_from_the_end_of_the_one_before(clock):
    table = decoding(clock, under_way=False)
    assert table.plan(20 * MS, 0, 512, DECODERS)[0] is Way.WITHIN
    for step in range(3):
        table.begin_step(step, 8192, 0)
    for step in range(3):
        clock.now += 8192 * 15e-6
        table.end_step(step)
    assert [table.plan(20 * MS, 0, tokens, DECODERS)[0] for tokens in (512, 1024)] == [Way.JOINING, Way.WITHIN]


def test_the_speed_of_recomputing(clock):
    table = Timetable(32, True, 8192, 256, None)

    def speed_after(*steps, arrival=0):
        """Takes the tokens and milliseconds of steps that are all scheduled at once."""
        for name, (tokens, _) in enumerate(steps):
            table.begin_step(name, tokens, arrival)
        for name, (_, milliseconds) in enumerate(steps):
            clock.now += milliseconds * MS
            table.end_step(name)
        return table.tokens_per_second()

    assert speed_after((255, 7)) is None
    assert speed_after((2048, 80), arrival=clock.now + 70 * MS) is None, "it waited for a load"
    assert speed_after((8, 9), (300, 1)) == pytest.approx(30_000), "the first output was taken late"
    assert speed_after((4000, 100), (4000, 100)) == pytest.approx(40_000)


def test_a_given_speed_decides_what_is_recomputed_but_not_the_way(clock):
    table = Timetable(32, True, 8192, 256, 1)
    table.begin_step(0, 8192, 0)
    clock.now += 200 * MS
    table.end_step(0)
    assert (table.tokens_per_second(), table.plan(28 * MS, 0, 8, DECODERS)[0]) == (1, Way.JOINING)


def test_a_lost_step_is_forgotten(clock):
    table = decoding(clock, under_way=False)
    table.begin_step("lost", 8192, 0)
    table.begin_step("next", 8, 0)
    table.end_step("next")
    table.end_step("lost")
    assert table.plan(28 * MS, 0, 8, DECODERS)[0] is Way.JOINING
