from contextlib import contextmanager

import pytest

from jori.infra import on_demand
from jori.infra.runner import InProcess


class Cluster(InProcess):
    def __init__(self):
        super().__init__(3)
        self.events = []

    def preload(self, function):
        self.events.append(function)

    def map(self, label, function, *arguments):
        self.events.append(list(arguments[0]))
        return super().map(label, function, *arguments)


@pytest.fixture
def cluster(monkeypatch):
    """Its first event is its start. A call takes as many seconds as its first argument says."""
    started, clock = Cluster(), [0.0]

    @contextmanager
    def start(_):
        started.events.append("start")
        yield started
        started.events.append("stop")

    def work(seconds, name):
        clock[0] += seconds
        return name

    monkeypatch.setattr(on_demand, "cluster", start)
    monkeypatch.setattr(on_demand, "monotonic", lambda: clock[0])
    started.work = work
    return started


def test_little_work_starts_no_cluster(cluster):
    with on_demand.on_demand(None), on_demand.runner_for(None) as runner:
        assert runner.map("", cluster.work, [1, 0.1, 0.1], "abc") == [*"abc"]
        assert runner.map("", cluster.work, [100], "d") == ["d"]
        assert runner.map_on_actors("", len, []) == []
    assert not cluster.events


def test_the_rest_of_much_work_goes_to_one_cluster_with_what_was_preloaded(cluster):
    with on_demand.on_demand(None), on_demand.runner_for(None) as runner:
        runner.preload(int)
        assert runner.map("", cluster.work, [0.1, 3, 3, 3], "abcd") == [*"abcd"]
        assert runner.map("", cluster.work, [0], "e") == ["e"] and runner.in_flight == 3
    assert cluster.events == ["start", int, [3, 3], [0], "stop"]
