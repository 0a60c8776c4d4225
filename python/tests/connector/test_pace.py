import pytest

from telpher.connector.pace import Pace


@pytest.mark.parametrize(("cost", "seconds"), [(0, 1), (0.0005, 1), (0.004, 4), (5, 10)])
def test_a_dear_check_comes_more_seldom(monkeypatch, cost, seconds):
    now = 100.0
    monkeypatch.setattr("telpher.connector.pace.monotonic", lambda: now)
    pace = Pace()
    assert pace.is_due()
    pace.note_check()
    pace.note_cost(cost)
    now += seconds - 0.01
    assert not pace.is_due()
    now += 0.02
    assert pace.is_due()
