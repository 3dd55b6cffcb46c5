"""`jori run` as users start it: a process of its own, with real engines."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from jori.infra import storage
from tests.helpers import EXAMPLE, TEXT_ONLY, article, curate, document, read_result, write_jsonl
from tests.kernels import LEFT_OUT, PACKAGE, lend_kernels
from tests.processes import finish, start, wait_until
from tests.seaweed import free_ports

pytestmark = pytest.mark.integration

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """One file that takes many tasks, and the rows that it should give."""
    folder = tmp_path_factory.mktemp("corpus")
    source = write_jsonl(folder / "in/all.jsonl", [document(n, article(n % 5000, 12)) for n in range(6000)])
    return source, curate(source, folder / "out", TEXT_ONLY)


MANY_SHARDS = ("--set", TEXT_ONLY, "--set", "shard_mb=0.1")


@pytest.fixture
def site(tmp_path):
    """The folder that pip has installed a copy of this checkout in."""
    shutil.copytree(CHECKOUT / "jori", tmp_path / "project/jori", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "LICENSE", "README.md"):
        shutil.copy(CHECKOUT / name, tmp_path / "project")
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, tmp_path / "project"], check=True)
    lend_kernels(lambda folder: site / "jori" / folder.relative_to(PACKAGE) / "__pycache__")
    return site


def test_an_installed_copy_ignores_the_users_modules_stays_on_loopback_and_leaves_nothing(site, tmp_path):
    work = shutil.copytree(EXAMPLE, tmp_path / "work/data").parent
    (work / "flows").mkdir()
    for name in ("tasks.py", "flows/__init__.py", "infra.py", "jori.py", "numba.py"):
        (work / name).write_text("raise SystemExit('a module of the user was imported')")
    (home := tmp_path / "home").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    environment = {"PYTHONPATH": str(site), "HOME": str(home), "TMPDIR": str(temporary), "XDG_CACHE_HOME": ""}
    process, family = start("data", "out", "--set", "workers=1", command=[site / "bin/jori"], cwd=work, **environment)
    addresses, programs = set(), set()
    while process.poll() is None:
        for member in family():
            with suppress(psutil.Error):
                programs.update(member.cmdline()[:3])
                addresses.update(end.ip for c in member.net_connections() for end in (c.laddr, c.raddr) if end)
        time.sleep(0.2)
    manifest = finish(process)

    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert any(name.endswith("raylet") for name in programs)
    assert not any(name.endswith("dashboard.py") for name in programs)  # it would ask the cloud who it is
    wait_until(lambda: not family(), 10)
    assert [path.name for path in home.iterdir()] == [".cache"] and not list(temporary.iterdir())
    assert manifest == json.loads((work / "out/manifest.json").read_text())
    assert manifest["format"] == 1 and manifest["stages"][0] | {"name": "read", "in": 17} == manifest["stages"][0]
    assert manifest["tables"]["kept"]["rows"] == 8 and (work / "out" / manifest["report"]).is_file()
    assert list(site.rglob(f"{LEFT_OUT}*.nbi"))  # the workers ran this copy
    assert read_result(work / "out")[1:] == curate(work / "data", tmp_path / "plain")[1:]


def test_stopped_by_each_signal_and_with_its_workers_killed_it_resumes_to_the_same_rows(corpus, tmp_path):
    source, expected = corpus
    finished = {}

    def cached():
        return list(tmp_path.glob("cache/signals/*.arrow"))

    for stop, status, workers in [(signal.SIGINT, 130, 2), (signal.SIGTERM, 130, 1), (signal.SIGKILL, -9, 1)]:
        flags = *MANY_SHARDS, "--set", f"workers={workers}"
        process, family = start(source, tmp_path, *flags, PYTHONHASHSEED=str(stop.value))
        wait_until(lambda: len(cached()) >= len(finished) + 10)
        # A terminal sends Ctrl-C to the whole group; kill names one process.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == status and "Traceback" not in stderr, stop
        wait_until(lambda family=family: not family(), 10)
        assert not (tmp_path / "manifest.json").exists()
        finished.update({path: path.stat().st_mtime_ns for path in cached() if path not in finished})

    process, family = start(source, tmp_path, *MANY_SHARDS, "--set", "workers=2")
    wait_until(lambda: len(cached()) > len(finished))
    workers = [member for member in family() if member.name().startswith(("ray::run_call", "ray::IDLE"))]
    wait_until(lambda: any(tmp_path.glob("versions/*/kept/*.parquet")))
    assert workers and not (tmp_path / "manifest.json").exists()
    for worker in workers:  # while they write
        worker.kill()
    manifest = finish(process)
    assert read_result(tmp_path)[1:] == expected[1:]
    assert manifest["work"]["measured"] < 6000 - 10 * len(finished)
    assert all(path.stat().st_mtime_ns == stamp for path, stamp in finished.items())


def test_a_file_found_unreadable_in_mid_run_gets_one_message_and_changes_nothing(tmp_path):
    for shard in range(20):
        write_jsonl(tmp_path / f"in/{shard:02}.jsonl", [document(shard, article(shard))])
    good = curate(tmp_path / "in", tmp_path / "out", TEXT_ONLY)
    for shard in range(20):
        (tmp_path / f"in/{shard:02}.jsonl").touch()
    (tmp_path / "in/z.parquet").write_text("not a table")
    process, _ = start(tmp_path / "in", tmp_path / "out", "--set", TEXT_ONLY, "--set", "workers=1")
    stdout, stderr = process.communicate(timeout=180)
    reading, message = stderr.splitlines()
    assert (process.returncode, stdout) == (2, "") and reading.startswith("Reading")
    assert "z.parquet is damaged" in message and read_result(tmp_path / "out") == good


@pytest.mark.slow
def test_from_and_to_a_real_s3_server_with_a_named_prefect_server_that_records_the_run(real_bucket, tmp_path):
    for path in filter(Path.is_file, EXAMPLE.rglob("*")):
        storage.write(f"{real_bucket}/in/{path.relative_to(EXAMPLE)}", path.read_bytes())
    (port,) = free_ports(1)
    api = f"http://127.0.0.1:{port}/api"
    command = [sys.executable, *f"-m uvicorn --factory prefect.server.api.server:create_app --port {port}".split()]
    settings = {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_UI_ENABLED": "0"}
    settings["PREFECT_SERVER_REGISTER_BLOCKS_ON_START"] = "0"

    def stored(kind):
        with suppress(httpx.TransportError):
            return httpx.post(f"{api}/{kind}/filter").json()

    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: stored("flows") == [], pause=0.3)
            process, _ = start(f"{real_bucket}/in", f"{real_bucket}/out", "--set", "workers=1", PREFECT_API_URL=api)
            manifest = finish(process)
            assert [run["state_type"] for run in stored("flow_runs")] == ["COMPLETED"]
            (funnel,) = (one for one in stored("artifacts") if one["key"] == "interleaved-funnel")
            assert json.loads(funnel["data"])[0] == {
                "name": "read",
                "unit": "documents",
                "in": 17,
                "rejected": 1,
                "kept": 16,
            }
            wait_until(
                lambda: {"measure_source", "commit"} <= {t["name"].split("-")[0] for t in stored("task_runs")},
                pause=0.3,
            )
        finally:
            server.kill()
    remote, local = read_result(f"{real_bucket}/out"), curate(EXAMPLE, tmp_path / "local")
    assert str(remote[1:]) == str(local[1:]).replace(str(EXAMPLE), f"{real_bucket}/in")
    assert storage.stat(f"{real_bucket}/out/{manifest['report']}")
    assert not storage.list_files(f"{real_bucket}/out/cache/scratch")


@pytest.mark.slow
def test_a_raylet_that_takes_longer_than_ray_expects_is_waited_for(tmp_path):
    process, family = start(EXAMPLE, tmp_path, "--set", "workers=1")
    wait_until(lambda: any(member.name() == "raylet" for member in family()), pause=0.001)
    (raylet,) = [member for member in family() if member.name() == "raylet"]
    raylet.suspend()
    time.sleep(35)
    raylet.resume()
    assert finish(process)["tables"]["kept"]["rows"]


def test_a_prefect_that_does_not_answer_in_time_gives_one_message(tmp_path):
    impatient = {"PREFECT_API_REQUEST_TIMEOUT": "0.000001", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    process, _ = start(EXAMPLE, tmp_path, "--set", "workers=1", **impatient)
    stderr = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "Traceback" not in stderr and "does not answer" in stderr.splitlines()[-1]
