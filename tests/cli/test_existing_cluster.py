"""Runs on a cluster whose nodes share nothing but the object store. Its head has no CPUs."""

import json
import multiprocessing
import os
import shutil
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import jori
from jori.cli import exit_status
from jori.infra import storage, versions
from jori.infra.cluster import RayRunner, cluster
from jori.infra.concurrency import run_loop
from jori.infra.errors import UserError
from jori.tasks.engine.garbage import find_garbage
from tests.conftest import use_s3
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, read_result, read_table, write_jsonl
from tests.processes import finish, set_flags, start, wait_until
from tests.ray_nodes import can_mount, ray_cluster
from tests.seaweed import free_ports
from tests.store_proxy import store_proxy

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def store(seaweed_endpoint):
    with pytest.MonkeyPatch.context() as patch:
        yield use_s3(patch, seaweed_endpoint)


@pytest.fixture(scope="module")
def proxy(seaweed_endpoint):
    with store_proxy(seaweed_endpoint) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def nodes(store):
    # By default Ray takes half a minute to give a node up.
    quickly = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}
    with ray_cluster(0, **quickly) as nodes:
        yield nodes


@pytest.fixture
def unseen(nodes, tmp_path, monkeypatch):
    """The test's own folder is hidden from the nodes that it adds."""
    monkeypatch.setattr(nodes, "hidden", tmp_path)


@contextmanager
def workers(nodes, count, *flags, **environment):
    added = [nodes.add(1, *flags, wait=False, **environment) for _ in range(count)]
    try:
        wait_until(lambda: all(node.is_up() for node in added))
        yield added
    finally:
        for node in added:
            node.stop()


def upload(folder, to):
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        storage.write(f"{to}/{path.relative_to(folder)}", path.read_bytes())
    return to


def doing(node):
    """What its Ray workers are called, which is what they are running."""
    names = []
    for process in psutil.Process(node.process.pid).children(recursive=True):
        with suppress(psutil.Error):
            names += process.cmdline()[:1]
    return " ".join(names)


def refusal(process):
    stdout, stderr = process.communicate(timeout=400)
    assert (process.returncode, stdout) == (2, "") and "Traceback" not in stderr, stderr
    return stderr.splitlines()[-1]


@contextmanager
def reading(output):
    """Yields the versions that a reader has seen, with their ids. One that is not whole fails the test."""
    seen, done = {}, threading.Event()

    def read():
        while True:
            last, manifest = done.is_set(), versions.current(output)
            assert versions.finished(output, manifest.version)
            ids = [row["id"] for table in ("kept", "rejected") for row in read_table(output, table, manifest)]
            assert seen.setdefault(manifest.version, ids) == ids
            if last:
                return
            done.wait(1)

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            yield seen
        finally:
            done.set()
        reader.result()


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "head", "head:port", "ray://127.0.0.1:{port}", ":6379"])
def test_a_wrong_address_is_named_before_any_engine_starts(address, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("RAY_ADDRESS", address := address.format(port=free_ports(1)[0]))
    assert exit_status(["run", "interleaved", "--source", str(EXAMPLE), "--output", str(tmp_path)]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"RAY_ADDRESS={address}: " in message and not list(tmp_path.iterdir())


def test_a_wrong_token_or_a_port_that_is_not_rays_is_named(nodes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        other = f"127.0.0.1:{silent.getsockname()[1]}"
        wrong_token, _ = start(EXAMPLE, tmp_path, **nodes.environment | {"RAY_AUTH_TOKEN": "not-the-token"})
        not_ray, _ = start(EXAMPLE, tmp_path, **nodes.environment | {"RAY_ADDRESS": other})
        message = refusal(wrong_token)
        assert nodes.environment["RAY_ADDRESS"] in message and "RAY_AUTH_TOKEN" in message
        assert other in refusal(not_ray)


def test_a_run_outlasts_a_killed_node_an_outage_503s_and_gc(nodes, store, proxy, tmp_path):
    source, output, settings = f"{store}/faults/in", f"{store}/faults/out", [TEXT_ONLY, "shard_mb=0.1"]
    write_jsonl(tmp_path / "in/a.jsonl", [document(n, article(n)) for n in range(20)])
    old = curate(upload(tmp_path / "in", source), output, *settings)
    write_jsonl(tmp_path / "in/b.jsonl", [document(n, article(n % 1500, 12)) for n in range(20, 2000)])
    upload(tmp_path / "in", source)

    def has(folder, count):
        assert process.poll() is None, process.stderr.read()
        return len(storage.list_files(f"{output}/{folder}")) >= count

    through_proxy = {"AWS_ENDPOINT_URL": proxy.endpoint}
    with reading(output) as seen:
        process, _ = start(source, output, *set_flags(*settings), **nodes.environment, **through_proxy)
        assert any(line.startswith("Waiting for the Ray cluster") for line in process.stderr)
        with workers(nodes, 1, **through_proxy) as (first,):
            wait_until(lambda: has("cache/signals", 3), pause=0.2)
            proxy.down, since = True, time.monotonic()
            wait_until(lambda: proxy.faults["down"])
            first.kill()
        # This one's processes have never heard from the store, and it does all that is left.
        with workers(nodes, 1, **through_proxy):
            expected = curate(tmp_path / "in", tmp_path / "out", *settings)
            time.sleep(max(since + 20 - time.monotonic(), 0))
            proxy.loses_answer = lambda request: "If-Match" in request.headers and request.command == "PUT"
            proxy.down, proxy.busy_share = False, 0.1
            wait_until(lambda: has("versions", len(versions.files_of(output, old.manifest.version)) + 1), pause=0.1)
            assert "a run is under way" in find_garbage(output, delete=True).spared[0]
            wait_until(lambda: proxy.faults["lost"] or process.poll() is not None)
            proxy.loses_answer = lambda request: False
            manifest = finish(process)

    assert proxy.faults["busy"] > 10 and proxy.faults["lost"]
    assert read_result(output)[1:] == expected[1:]
    assert {version: len(ids) for version, ids in seen.items()} == {old.manifest.version: 20, manifest["version"]: 2000}


@pytest.mark.slow
def test_the_pipeline_goes_from_raw_files_to_a_scored_checkpoint_on_two_nodes(nodes, unseen, store, tmp_path):
    from tests.tiny_models import tiny_model
    from tests.train_runs import SMALL

    shutil.copytree(EXAMPLE, tmp_path / "in")
    questions = [{"question": f"What is {n}?", "options": ["One", "Two"], "answer": "A"} for n in range(2)]
    write_jsonl(tmp_path / "quiz/quiz.jsonl", questions)
    source, output = upload(tmp_path / "in", f"{store}/pipeline/in"), f"{store}/pipeline/out"
    config = {
        "curate": {"blogs": {"flow": "interleaved"}},
        "train": {"model": upload(tiny_model(tmp_path / "model", "idefics3"), f"{store}/pipeline/model")},
        "evaluate": {"benchmarks": [{"source": upload(tmp_path / "quiz", f"{store}/pipeline/quiz")}]},
    }
    (tmp_path / "pipeline.yaml").write_text(json.dumps(config))
    training = [f"train.{one}" for one in (*SMALL, "steps=2", "parallel.data=2")]
    flags = "--config", tmp_path / "pipeline.yaml", *set_flags(*training, "evaluate.max_tokens=4")

    with workers(nodes, 2) as pair:
        process, _ = start(source, output, *flags, flow="pipeline", **nodes.environment)
        ranks, models = set(), set()
        while process.poll() is None:
            for node in (nodes.nodes[0], *pair):
                busy = doing(node)
                ranks.update([node] * ("RankActor" in busy))
                models.update([node] * ("HostActor" in busy))
            time.sleep(0.5)
        manifest = finish(process)

    assert ranks == set(pair) and models and models <= set(pair)
    remote, local = read_result(f"{output}/blogs"), curate(tmp_path / "in", tmp_path / "out")
    assert str(remote[1:]) == str(local[1:]).replace(str(tmp_path / "in"), source)
    trained = versions.current(f"{output}/train")
    assert [row["step"] for row in read_table(f"{output}/train", "steps")] == [1, 2]
    assert manifest["evaluation"]["model"] == f"{output}/train/{trained.training.model}"
    assert len(read_table(f"{output}/evaluate", "replies")) == 2


_connection = ExitStack()


def _connect(environment):
    os.environ.update(environment)
    _connection.enter_context(cluster(None))


def _disconnect():
    _connection.close()


def _keep_busy():
    RayRunner(None).map("wait", time.sleep, [0.1] * 2000)


def _host_a_model():
    run_loop(RayRunner(None).host("builtins:str").call("__len__"))


def _require():
    RayRunner(None).require([])


def _gpus_given():
    import ray

    from jori.infra.train_launcher import cluster_gpus

    return RayRunner(None).map("gpus", lambda _: ray.get_gpu_ids(), [0]), cluster_gpus(1)


def _seen_by_actors():
    return RayRunner(None).map_on_actors("score", lambda task: (task, os.environ["CUDA_VISIBLE_DEVICES"]), range(5))


@pytest.fixture
def driver():
    """A process of its own, since Ray reads its token once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool.submit
        pool.submit(_disconnect)


@pytest.mark.slow
def test_nodes_that_cannot_do_the_work_are_refused_by_name(nodes, driver, tmp_path):
    named = f"The Ray node {socket.gethostname()} "
    other = shutil.copytree(Path(jori.__file__).parent, tmp_path / "other/jori")
    (other / "newer.py").touch()
    # Only the command that starts the node can import this one.
    hiding = f"import sys\nif sys.argv[0] != '-m': raise ModuleNotFoundError('jori')\n__path__ = [{str(other)!r}]"
    storage.write(f"{tmp_path}/none/jori/__init__.py", hiding.encode())
    with workers(nodes, 1, "--num-gpus=1"):
        driver(_connect, nodes.environment).result()
        assert driver(_gpus_given).result() == ([[]], 1)
        assert driver(_seen_by_actors).result() == [(task, "0") for task in range(5)]
        busy = driver(_keep_busy)
        with workers(nodes, 1, PYTHONPATH=str(other.parent)):
            with pytest.raises(UserError, match=f"{named}has another version of jori"):
                busy.result()
            with pytest.raises(UserError, match=f"{named}has another version of jori"):
                driver(_require).result()
    with workers(nodes, 1, PYTHONPATH=str(tmp_path / "none")):
        for call in (_require, _host_a_model):
            with pytest.raises(UserError, match=f"{named}cannot load jori"):
                driver(call).result()


@pytest.mark.slow
def test_local_files_that_a_node_cannot_see_are_refused_before_any_work(nodes, unseen, store, tmp_path):
    if not can_mount():
        pytest.skip("cannot hide a folder from a node")
    shutil.copytree(EXAMPLE, local := tmp_path / "in")
    remote, output = upload(local, f"{store}/unseen/in"), f"{store}/unseen/out"
    with workers(nodes, 1):
        runs = {
            local: start(local, output, **nodes.environment),
            tmp_path / "out": start(remote, tmp_path / "out", **nodes.environment),
        }
        for place, (process, _) in runs.items():
            assert f"cannot see {place}/" in refusal(process)
    assert not storage.list_files(output) and not storage.list_files(str(tmp_path / "out"))
