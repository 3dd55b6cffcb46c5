import os
import time
from functools import partial

import pytest

from jori.infra import cluster as module
from jori.infra.errors import RunError, UserError

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def runner():
    before = dict(os.environ)
    with module.cluster(2) as connected:
        yield connected
    os.environ.clear()
    os.environ.update(before)


def test_results_keep_the_order_of_their_calls(runner):
    assert runner.map("add", lambda a, b: time.sleep(a % 3 / 50) or a + b, range(20), range(20)) == list(
        range(0, 40, 2)
    )
    assert runner.map("nothing", abs, []) == []


def test_a_cap_holds_on_a_larger_cluster(runner):
    def span(_):
        start = time.time()
        time.sleep(0.05)
        return start, time.time()

    spans = sorted(module.RayRunner(1).map("capped", span, range(8)))
    assert all(earlier[1] <= later[0] for earlier, later in zip(spans, spans[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize("failure", ["death", "lost connection"])
def test_a_task_is_tried_again(runner, tmp_path, failure):
    def fail_once(marker):
        if not marker.exists():
            marker.touch()
            if failure == "death":
                os._exit(1)
            raise ConnectionError
        return marker.name

    assert runner.map("flaky", fail_once, [tmp_path / "a", tmp_path / "b"]) == ["a", "b"]


def test_a_task_that_always_dies_fails_the_run_plainly(runner):
    with pytest.raises(RunError, match="could not finish 'doomed'"):
        runner.map("doomed", os._exit, [1])


def test_bad_input_is_not_retried_and_stops_the_waiting_calls(runner, tmp_path):
    def refuse(log, item):
        with log.open("a") as file:
            print(item, file=file)
        raise UserError("a.jsonl is damaged.")

    with pytest.raises(UserError, match=r"^a.jsonl is damaged.$"):
        runner.map("refuse", partial(refuse, tmp_path / "log"), range(100))
    calls = (tmp_path / "log").read_text().split()
    assert len(calls) == len(set(calls)) <= 4


def test_a_ray_that_does_not_start_is_tried_again_and_then_gives_one_message(monkeypatch, tmp_path):
    failures = []

    def init(*_, **__):
        if failures:
            raise failures.pop()

    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr(module, "_shut_down", lambda: None)
    failures += [Exception("The current node timed out during startup.")] * 2
    module._start(1, str(tmp_path))
    assert not failures
    failures += [RuntimeError("Failed to start GCS.\nSee its log.")] * 3
    with pytest.raises(RunError, match=r"Ray did not start in 3 tries \(Failed to start GCS. See its log\)"):
        module._start(1, str(tmp_path))


def test_the_ranks_of_a_node_are_neighbours_and_each_finds_its_gpu_by_its_local_rank(runner):
    from jori.infra.train_launcher import rank_environments

    locations = [("a", ["5"]), ("b", ["0"]), ("a", ["2"])]
    environments = rank_environments(locations)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"
    assert [(actor, *map(variables.get, names)) for actor, variables in environments.items()] == [
        (2, "0", "3", "0", "2", "2,5"),
        (0, "1", "3", "1", "2", "2,5"),
        (1, "2", "3", "0", "1", "0"),
    ]
    assert "CUDA_VISIBLE_DEVICES" not in rank_environments([("a", [])])[0]
